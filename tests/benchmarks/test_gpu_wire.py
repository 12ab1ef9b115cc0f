"""The GPU script's comparison over gRPC, with the CPU in place of a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_plain_server import plain_server
from benchmarks.peers.wire import scores
from freshrank.loadgen import workloads
from freshrank_client._codec import encode_request
from session_group.backends.runtime import CPU
from tests.support.models import reference

ROOT = Path(__file__).parents[2]


def test_the_plain_server_gives_the_graphs_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    model = workloads.write_model("rank", tmp_path / "rank.onnx", 50)
    request = workloads.make_request("rank", np.random.default_rng(0), 50, tiled=True)
    with plain_server(model, CPU[0], 2) as address:
        (given,) = scores(address, [encode_request("rank", request)])
    np.testing.assert_allclose(given, reference(model, request)["score"], atol=1e-5)
    with pytest.raises(RuntimeError, match="exited with status 1"), plain_server(tmp_path / "none.onnx", CPU[0], 1):
        pass


def test_a_part_that_runs_out_of_time_says_so_and_fails_the_script(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--backend=cpu", "--only=speed", "--seconds=0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "raise --seconds" in done.stdout) == (1, True), done.stderr
    assert done.stdout.endswith("Parts that failed: speed\n")


@pytest.mark.full
@pytest.mark.timeout(700)
def test_the_speed_up_is_over_the_plain_servers_best(tmp_path):
    flags = ["--backend=cpu", "--only=wire", "--table-rows=50", "--wire-seconds=0.5", "--plain-processes", "1", "2"]
    flags.append("--wire-bound-ms=2000")  # which a busy machine can meet too
    subprocess.run([sys.executable, ROOT / "benchmarks/gpu.py", *flags], cwd=tmp_path, check=True)
    found = json.loads((tmp_path / "gpu.json").read_text())["parts"]["wire"]["rank"]
    plain, peak = found["plain_by_processes"], found["freshrank"]["peak_qps"]
    assert list(plain) == ["1", "2"]
    best = max(one["qps"] for one in plain.values())
    assert peak > 0
    assert found["speed_up"] == pytest.approx(peak / best, abs=0.01)
    assert found["meets_target"] == (peak >= 20 * best)
