"""NVIDIA's perf_analyzer, with the flags that it would need for Triton."""

import csv
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.api import models
from tests.api.calls import get

pytestmark = pytest.mark.full

VERSION = "2.60.0"
CONFIG = """
max_batch_size: 8
input { name: "item_id" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }
output { name: "score" data_type: TYPE_FP32 dims: [1] }
dynamic_batching { }
"""


@pytest.fixture(scope="module")
def perf_analyzer():
    """Its wheel needs a newer C library than many systems have, so it runs on conda-forge's."""
    if platform.machine() != "x86_64" or not shutil.which("micromamba"):
        pytest.skip("it needs x86-64 and micromamba")
    home = Path(__file__).parents[2] / f".tools/perf-analyzer-{VERSION}"
    system, program = home / "system", home / "perf_analyzer/bin/perf_analyzer"
    if not program.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", system, "--channel", "conda-forge"]
        subprocess.run([*create, "sysroot_linux-64=2.39", "libstdcxx", "libgcc", "zlib"], check=True)
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", home]
        subprocess.run([*download, "--platform", "manylinux_2_38_x86_64", f"perf-analyzer=={VERSION}"], check=True)
        with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
            wheel.extract(program.relative_to(home).as_posix(), home)
    libraries = system / "x86_64-conda-linux-gnu/sysroot/lib64"
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{system / 'lib'}", program]


@pytest.fixture(scope="module", params=[0, 1], ids=["direct", "gateway"])
def served(request, start, tmp_path_factory):
    root = models.write_repository(tmp_path_factory.mktemp("perf"), configured=models.ranker(), bare=models.ranker())
    (root / "configured/config.pbtxt").write_text(CONFIG)
    # Only a model with no config.pbtxt needs the flag.
    flags = ["--triton-compatible"] * request.param
    with start(root, f"--gateways={request.param}", *flags) as server:
        yield server, ["configured", "bare"][request.param]


@pytest.mark.parametrize("flags", ["-i http", "-i grpc", "-i grpc --streaming"])
def test_it_measures_batches_and_reads_the_statistics(perf_analyzer, served, flags, tmp_path):
    server, model = served
    address = server.http if "http" in flags else server.grpc
    # Random ids would be outside the table, in Triton too.
    command = [*perf_analyzer, "-m", model, "-b", "4", "-u", address, *flags.split(), "--input-data", "zero"]
    command += ["--request-count", "500", "-f", tmp_path / "report.csv"]

    def rows():
        return get(server.http, f"/v2/models/{model}/stats").json()["model_stats"][0]["inference_count"]

    before = rows()
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert rows() - before == 4 * 500
    # It first reads the statistics after it has begun to send, so its own counts miss the first few requests.
    counts = {name: int(count) for name, count in re.findall(r"(\w[\w ]*) count: (\d+)", done.stdout)}
    assert counts["Inference"] == 4 * counts["Successful request"] > 0, done.stdout
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Server Compute Infer"]) > 0
