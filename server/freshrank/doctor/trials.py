"""Serves the tiny ranker in a session group, and compares its scores with plain ONNX Runtime's on the CPU."""

import queue
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

import numpy as np

from freshrank.doctor.finding import Finding
from freshrank.doctor.ranker import TABLE_ROWS, random_request, random_weights, tiny_ranker
from session_group.backends.interface import Backend
from session_group.backends.runtime import CpuGraph
from session_group.delta import Delta, Rows
from session_group.graph.export import read_export
from session_group.group import SessionGroup, Source
from session_group.options import BackendName, GroupOptions
from session_group.plan import Brief, Packed, Plan
from session_group.planning.cases import CALIBRATION_REQUESTS
from session_group.planning.planner import make_plan
from session_group.request import Request
from session_group.scheduling.placement import Placement
from session_group.tensors import Array, pack

MakeBackend: TypeAlias = Callable[[Plan, GroupOptions, Sequence[Placement]], Backend]
_MAX_BATCH_ROWS, _CANDIDATES = 64, (1, 20, 64, 100)
_TOLERANCE, _INT8_TOLERANCE = 2e-3, 0.05
_CALIBRATED_ITEMS = 90  # the INT8 trial makes the others too large for its range


def run_trial(name: str, backend: BackendName, gpu: int, folder: Path, make_backend: MakeBackend) -> Finding:
    """Every trial scores requests; `capture`, `delta` and `INT8 engine` each ask for one thing more."""
    weights, int8, path = random_weights(0), name == "INT8 engine", folder / "model.onnx"
    examples = [random_request(seed, 8) for seed in range(CALIBRATION_REQUESTS if int8 else 1)]
    if int8:
        weights["items"][_CALIBRATED_ITEMS:] *= 10
        examples = [example | {"item": example["item"] % _CALIBRATED_ITEMS} for example in examples]
    path.write_bytes(tiny_ranker(weights).SerializeToString())
    brief = Brief(
        shared_inputs=("user",),
        examples=tuple(map(Packed.of, examples)),
        precision="int8" if int8 else "fp32",
        tensorrt_rows=_MAX_BATCH_ROWS if backend == "tensorrt" else None,
    )
    source = Source(1, make_plan(path, brief), read_export(path).tensors)
    options = GroupOptions(backend, sessions=1, gpus=() if backend == "cpu" else (gpu,), max_batch_rows=_MAX_BATCH_ROWS)
    with closing(SessionGroup(source, options, make_backend)) as group:
        group.start()
        if name == "delta":
            weights = random_weights(1)
            rows = {table: Rows(np.arange(TABLE_ROWS), weights[table], TABLE_ROWS) for table in source.plan.tables}
            group.apply(2, 1, Delta(rows, {dense: array for dense, array in weights.items() if dense not in rows}))
        error, device = _largest_error(group, weights), group.sessions[0].device
        all_in_fp32 = group.sessions[0].exact_rows >= sum(_CANDIDATES)
    if not error <= (_INT8_TOLERANCE if int8 else _TOLERANCE):
        fix = "do not serve on this device; report it with the output of `freshrank doctor --json`"
        return Finding(name, "problem", f"scores differ from the CPU's by {error:.2g}, on {device}", fix)
    if name not in ("ranker", "delta") and "uncaptured" in device:
        fix = "models will serve, but more slowly; report it with the output of `freshrank doctor --json`"
        return Finding(name, "problem", device, fix)
    if int8 and not ((lowering := source.plan.lowering) and "int8 calibrated" in lowering.layers.values()):
        return Finding(name, "problem", "; ".join(["no layer is in INT8", *source.plan.notes]), "use `precision: fp16`")
    if all_in_fp32 and not int8:
        fix = "serve on the CPU; report it with the output of `freshrank doctor --json`"
        return Finding(name, "problem", f"the requests ran on the CPU instead of {device}", fix)
    if all_in_fp32:
        return Finding(name, "problem", f"rows within INT8's range ran in FP32, on {device}", "use `precision: fp16`")
    return Finding(name, "ok", f"scores are within {error:.1g} of plain ONNX Runtime's, on {device}")


def _largest_error(group: SessionGroup, weights: Mapping[str, Array]) -> float:
    plain, answered = CpuGraph(tiny_ranker(weights).SerializeToString()), queue.SimpleQueue[list[Request]]()
    errors = []
    for count in _CANDIDATES:
        layout, data = pack(inputs := random_request(1000 + count, count))
        group.submit(request := Request(layout.key, data, answered.put))
        answered.get()
        if request.error:
            raise request.error
        errors.append(np.abs(request.results[0].array() - plain.run(inputs)[0]).max())
    return float(np.max(errors))
