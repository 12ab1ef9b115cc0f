"""The command, with real servers."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from freshrank import Publisher
from freshrank.loadgen.original import open_original
from freshrank.runtime.launch import launch
from tests.support import models

QUICK = ["--scenario", "offline", "--duration", "0.2", "--warmup", "0", "--samples", "32", "--gateways", "0"]


def command(*arguments):
    return [sys.executable, "-m", "freshrank", "sweep", *map(str, arguments), *QUICK]


@pytest.mark.full
def test_the_best_is_confirmed_and_a_missing_gpu_is_recorded(folder, tmp_path):
    (tmp_path / "grid.yaml").write_text("gpus: [0, 64]\nsessions: [7, 8]\ncandidates: 5\n")
    flags = ["--file", tmp_path / "grid.yaml", "--sessions", 1, "--best", "--studies", 1, "--out", tmp_path / "out"]
    done = subprocess.run(command(folder, *flags, "--json"), capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    on_cpu, on_gpus = found["records"]
    assert (on_cpu["state"], on_gpus["state"]) == ("valid", "failed")
    assert "GPU" in on_gpus["error"]
    assert on_cpu["result"]["samples"]["mean_candidates"] == 5
    assert found["best"]["point"] == {"gpus": 0, "sessions": 1, "candidates": "5"}
    assert found["best"]["chosen"]["state"] == found["best"]["defaults"]["state"] == "valid"
    assert len(list((tmp_path / "out" / "points").iterdir())) == 4

    (tmp_path / "out" / "config.yaml").replace(folder / "config.yaml")
    with launch(folder, "--gateways=0", "--drain-delay-s=0") as server:
        assert len(server.status()[0].sessions) == 1


@pytest.mark.full
def test_a_stopped_sweep_keeps_its_points_and_leaves_no_process(folder, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    arguments = command(folder, "--gpus", 0, "--backend", "cuda,cpu", "--out", tmp_path / "out")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        assert b"cannot run on 0 GPUs" in process.stderr.readline()
        while len(children := psutil.Process(process.pid).children(recursive=True)) < 2:
            assert process.poll() is None
            psutil.wait_procs(children, 0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs(children, 60)[1])
    assert not list(scratch.glob("freshrank-scratch-*"))
    found = json.loads((tmp_path / "out" / "sweep.json").read_bytes())
    assert [record["state"] for record in found["records"]] == ["failed"]
    assert "interrupted" in found["notes"][0]


def test_the_reference_reads_the_default_row_for_unknown_keys(tmp_path):
    with Publisher(tmp_path / "echo") as publisher:
        publisher.publish(models.save(models.echo(), tmp_path / "echo.onnx"), keys={"id": {500: 1, 700: 2}})
    request, fallback = {"id": np.array([700, 3, 600, 900, 500])}, ["unknown_ids=default", "default_row=5"]
    with open_original(str(tmp_path / "echo"), None, [], tmp_path) as strict:
        assert strict.answer(request) is None
    with open_original(str(tmp_path / "echo"), None, fallback, tmp_path) as original:
        assert original.answer(request)["rows"][:, 0].tolist() == [8, 20, 20, 20, 4]
    with open_original(str(tmp_path / "echo"), None, [*fallback, "padding_key=3"], tmp_path) as padded:
        assert padded.answer(request)["rows"][:, 0].tolist() == [8, 0, 20, 20, 4]
