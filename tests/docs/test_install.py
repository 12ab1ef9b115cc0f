"""A wheel, an sdist and a git URL each install and serve from outside the checkout, with cargo and without it."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import ranker, save

ROOT = Path(__file__).resolve().parents[2]
USE = """
import json, sys
from freshrank.runtime.launch import launch
from freshrank_client import Client
import freshrank, session_group, urllib.request

with launch(sys.argv[1], "--gateways=1") as server, Client(server.grpc) as client:
    inputs = {"user_id": [1], "history": [[2, 3]], "item_id": [4, 5], "price": [[0.5], [0.25]]}
    page = urllib.request.urlopen(f"http://{server.admin}/").status
    shape = client.predict("ctr", inputs)["score"].shape
    print(json.dumps([shape, page, server.log(), freshrank.__file__, session_group.__file__]))
"""

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a new virtual environment and an sdist."""
    folder = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    python = folder / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "build"], check=True)
    subprocess.run([python, "-m", "build", "--sdist", "--outdir", folder, ROOT], check=True, cwd=folder)
    return folder


def path_with(cargo, folder):
    if cargo == "working":
        return f"{Path(shutil.which('cargo') or pytest.skip('there is no cargo')).parent}:{os.defpath}"
    if cargo == "failing":
        (folder / "cargo").write_text("#!/bin/sh\necho 'feature `edition2024` is required' >&2; exit 101\n")
        (folder / "cargo").chmod(0o755)
    (folder / "git").symlink_to(shutil.which("git"))
    return str(folder)


@pytest.mark.parametrize(
    ("source", "cargo"),
    [*itertools.product(["wheel", "sdist", "git"], ["working", "absent"]), ("sdist", "failing")],
)
def test_an_install_serves_on_the_best_transport_that_it_could_build(home, tmp_path, source, cargo):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONP", "FRESHRANK_"))}
    environment["PATH"] = path_with(cargo, tmp_path)
    environment.setdefault("CARGO_TARGET_DIR", str(home / "target"))  # so that the libraries compile once

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout

    model, python = save(ranker(), tmp_path / "ctr.onnx"), home / "venv/bin/python"
    package = f"git+{ROOT.as_uri()}" if source == "git" else next(home.glob("freshrank-*.tar.gz"))
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (package,) = tmp_path.glob("freshrank-*-cp311-abi3-*.whl" if cargo == "working" else "freshrank-*-any.whl")
    run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "freshrank")
    run(python, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt", package)
    shape, page, log, *files = json.loads(run(python, "-c", USE, model))
    assert (shape, page) == ([2, 1], 200)
    assert all(Path(file).is_relative_to(home) for file in files)
    assert b"Tables: 2 of 2 lifted" in run(python.with_name("freshrank"), "inspect", model)
    said = f"gRPC transport: {'native' if cargo == 'working' else 'grpcio'} ("
    assert said in log
    assert said in run(python.with_name("freshrank"), "--version").decode()
