"""What a serving process loads and keeps."""

import os
import re

import psutil
import pytest

from freshrank.api.grpc.choice import choose_transport
from freshrank.runtime.launch import launch
from tests.api import calls, models

UNUSED = (
    *("scipy", "cffi", "numba.np.arraymath", "torch", "pandas", "pyarrow", "charset_normalizer", "json5", "rich"),
    "numba.np.arrayobj",
    *("obstore", "cupy", "session_group.backends.cuda.backend", "session_group.planning.planner"),
    *("mlperf_loadgen", "freshrank.loadgen.driver", "freshrank.demo", "freshrank.checkpoints.publishing"),
)


@pytest.fixture(scope="module")
def second_start(tmp_path_factory):
    """A server that found its plan and kernels cached and has answered on every port. Python logs each import."""
    folder = models.write_repository(tmp_path_factory.mktemp("models"), ranker=models.ranker())
    flags = "--device=cpu", "--gateways=0", "--drain-delay-s=0", f"--cache-dir={tmp_path_factory.mktemp('plans')}"
    with launch(folder, *flags):
        pass
    with launch(folder, *flags, env={"PYTHONVERBOSE": "1"}) as server:
        for transport in calls.TRANSPORTS:
            assert calls.infer(server, transport, "ranker", {"item_id": [1]}).outputs
        assert calls.get(server.admin, "/metrics").status == 200
        yield server


def test_a_serving_process_has_not_imported_what_serving_does_not_use(second_start):
    imported = set(re.findall(r"^import '([\w.]+)' #", second_start.log(), re.MULTILINE))
    assert {"onnxruntime", "uvicorn"} <= imported
    is_native = choose_transport(os.environ.get("FRESHRANK_GRPC_TRANSPORT", "auto")) == "native"
    assert imported & {*UNUSED, *(["grpc"] if is_native else [])} == set()


def test_the_compiler_does_not_stay_in_memory(second_start):
    [compiler] = [one for one in psutil.Process(second_start.pid).memory_maps() if "libllvmlite" in one.path]
    assert compiler.rss < 16 * 2**20
