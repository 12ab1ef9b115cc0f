import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_the_benchmark_runs_batches_and_sees_the_kernels_release_the_gil():
    options = "--json", "--rows=100", "--rounds=1", "--seconds=1"
    command, root = [sys.executable, "-m", "benchmarks.processor", *options], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["results"]
    assert row["requests_a_batch"] > 1
    assert 0 < row["parallel_us"] < row["total_us"]
    assert 0 < row["loop_us"] < row["serial_us"]
