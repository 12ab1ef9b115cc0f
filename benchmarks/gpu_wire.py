"""The `wire` part of gpu.py: `rank` over gRPC, against plain ONNX Runtime in its best number of processes.

Freshrank's rate is its peak within the bound on p99. The plain server's is its rate when saturated, at any latency.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_plain_server import plain_server
from freshrank.loadgen import workloads
from freshrank.loadgen.benchmark import run_benchmark
from freshrank.loadgen.report.result import Result
from freshrank.loadgen.spec import Spec
from freshrank.runtime.launch import launch
from session_group.backends import runtime
from session_group.backends.device import CUDA
from session_group.machine import usable_cores

TARGET_SPEED_UP = 20
_REQUESTS = 2048
_CHECKED = 16
_IN_FLIGHT = 8  # for each plain process


class Wire:
    def __init__(self, model: Path, table_rows: int, device: str, seconds: float, tolerance: float) -> None:
        self._model, self._table_rows, self._device = model, table_rows, device
        self._seconds, self._tolerance = seconds, tolerance
        # The same for both sides, and enough connections to reach every process behind a port.
        self._senders = max(1, min(usable_cores() // 2, 64))

    def compare(self, process_counts: Sequence[int], bound_ms: float) -> dict[str, Any]:
        """`passed` needs the right answers, and some rate within the bound. Whether it is enough is `meets_target`."""
        flags = f"--device={self._device}", "--drain-delay-s=0", f"--cache-dir={self._model.parent / 'cache'}"
        with launch(self._model, *flags, overrides=["shared_inputs=user_*"]) as server:
            self._check(server.grpc, tiled=False)
            ours = self._run(server.grpc, tiled=False, latency_ms=bound_ms)
            device = server.status()[0].sessions[0].device
        plain = {count: self._plain(count) for count in process_counts}
        peak, best = ours.target_qps if ours.valid else None, max(one.qps for one in plain.values())
        return {
            "passed": bool(peak),
            "device": device,
            "cores": usable_cores(),
            "freshrank": _figures(ours) | {"peak_qps": peak},
            "plain_by_processes": {count: _figures(one) for count, one in plain.items()},
            "speed_up": peak and round(peak / best, 2),
            "meets_target": (peak or 0) >= TARGET_SPEED_UP * best,
        }

    def _plain(self, processes: int) -> Result:
        with plain_server(self._model, CUDA if self._device == "cuda" else runtime.CPU[0], processes) as address:
            self._check(address, tiled=True)
            result = self._run(address, tiled=True, scenario="offline", concurrency=_IN_FLIGHT * processes)
        if result.requests.answered < result.requests.issued:  # its rate would flatter Freshrank
            raise RuntimeError(f"the plain server in {processes} processes: {result.reasons[0]}")
        return result

    def _check(self, address: str, *, tiled: bool) -> None:
        fields = {"accuracy": True, "reference": str(self._model), "tolerance": self._tolerance}
        if not (result := self._run(address, tiled=tiled, samples=_CHECKED, **fields)).valid:
            raise RuntimeError(f"{'the plain server' if tiled else 'Freshrank'}: {result.reasons[0]}")

    def _run(self, address: str, *, tiled: bool, samples: int = _REQUESTS, **fields: Any) -> Result:
        """The plain graph needs the user's row repeated for each candidate."""
        random = np.random.default_rng(0)
        requests = [workloads.make_request("rank", random, self._table_rows, tiled=tiled) for _ in range(samples)]
        fields |= {"duration_s": self._seconds, "processes": self._senders, "logs": str(self._model.parent / "logs")}
        return run_benchmark(Spec(target=f"grpc://{address}/{self._model.stem}", **fields), requests=requests)


def _figures(result: Result) -> dict[str, Any]:
    return {"qps": result.qps, "p99_ms": result.latency_ms.p99, "generator_limited": result.generator.limited}
