"""TensorFlow Serving's unmodified stubs, and the manual's way from a Keras ranker to the same scores."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

VERSIONS = {"tensorflow-cpu": "2.22.1", "tf2onnx": "1.17.0", "tensorflow-serving-api": "2.21.0"}
ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/tensorflow-serving.md").read_text()
INSTALL, CONVERT, SERVE = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
RANKER, CALLER = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def run():
    """Runs shell commands in a venv that was made as the manual says."""
    venv = ROOT / f".tools/tensorflow-{VERSIONS['tensorflow-cpu']}"
    env = os.environ | {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "PIP_CONSTRAINT": str(venv / "constraints.txt"),
        "no_proxy": "127.0.0.1",
    }

    def run(commands, *arguments, cwd=None):
        return subprocess.check_output(["sh", "-ec", commands, "sh", *arguments], cwd=cwd, env=env, text=True)

    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        (venv / "constraints.txt").write_text("".join(f"{name}=={number}\n" for name, number in VERSIONS.items()))
        run(INSTALL)
        (venv / "installed").touch()
    return run


def test_the_real_stubs_predict_and_read_status_and_metadata(run, server):
    descriptors = ROOT / "server/freshrank/api/tensorflow/serving.binpb"
    run('python -P "$@"', ROOT / "tests/api/tensorflow_caller.py", server.http, server.grpc, descriptors)


def test_the_manual_takes_a_keras_ranker_to_the_same_scores(run, start, tmp_path):
    (tmp_path / "ranker.py").write_text(RANKER)
    run(CONVERT, cwd=tmp_path)
    assert SERVE == "freshrank serve models --grpc-port 8500 --http-port 8501\n"  # here the ports are free ones
    with start(tmp_path / "models") as server:
        caller = CALLER.replace("localhost:8500", server.grpc).replace("localhost:8501", server.http)
        (tmp_path / "caller.py").write_text(caller)
        assert "The same scores" in run("python caller.py", cwd=tmp_path)
