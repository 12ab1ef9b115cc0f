"""A wheel, and an install from git, serve a model from outside the checkout."""

import json
import os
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
    print(json.dumps([client.predict("ctr", inputs)["score"].shape, page, freshrank.__file__, session_group.__file__]))
"""


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_installs_serve_from_outside_the_checkout(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout

    model, python = save(ranker(), tmp_path / "ctr.onnx"), tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "venv")
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    for source in (next(tmp_path.glob("freshrank-*.whl")), f"git+{ROOT.as_uri()}"):
        run(python, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt", source)
        shape, page, *files = json.loads(run(python, "-c", USE, model))
        assert (shape, page) == ([2, 1], 200)
        assert all(Path(file).is_relative_to(tmp_path) for file in files)
        assert b"Tables: 2 of 2 lifted" in run(python.with_name("freshrank"), "inspect", model)
        run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "freshrank")
