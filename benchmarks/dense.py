"""The dense part of a workload alone: ONNX Runtime in FP32 and INT8, and the dense kernel for each instruction set.

    python -m benchmarks.dense [--workloads rank dcn] [--requests 1 8]

All forms get the same looked-up rows, with the user's part split off. They take turns, and each figure is the least
CPU time of one thread for one request.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from freshrank.loadgen.workloads import WORKLOADS, write_model
from session_group.backends.cpu.fused import FusedModel
from session_group.backends.cpu.instruction_sets import usable_instruction_sets
from session_group.backends.interface import Feeds
from session_group.backends.runtime import CpuGraph
from session_group.graph.export import read_export
from session_group.options import GroupOptions
from session_group.plan import OWNER, Brief, Plan, Precision
from session_group.planning.planner import make_plan
from session_group.tables.version import Version
from session_group.tensors import Array

BASELINE = "ONNX Runtime, FP32"


def planned(path: Path, precision: Precision) -> tuple[Plan, dict[str, Array]]:
    # A loose gate, so that every layer is timed in INT8.
    plan, export = (
        make_plan(path, Brief(shared_inputs=("user_*",), precision=precision, max_score_error=1)),
        read_export(path),
    )
    return plan, {
        name: plan.weights[name].compute(export.array(plan.weights[name].source)) for name in plan.dense.weights
    }


def forms(path: Path) -> tuple[Plan, dict[str, Callable[[Feeds], object]]]:
    runs: dict[str, Callable[[Feeds], object]] = {}
    precisions: dict[str, Precision] = {BASELINE: "fp32", "ONNX Runtime, INT8": "int8"}
    for name, precision in precisions.items():
        plan, weights = planned(path, precision)
        runs[name] = partial(lambda graph, feeds: graph.run(feeds.arrays), CpuGraph(plan.dense_supplied, weights))
    assert plan.lowering
    assert plan.lowering.fusion
    for instructions in usable_instruction_sets():
        model = FusedModel(plan.lowering.fusion, instructions, lambda *_: [], GroupOptions.max_batch_bytes)
        version = Version(1, None, {}, weights, [model.pack(weights)(max_bytes=model.max_bytes)])  # type: ignore[arg-type]
        runs[f"kernel, {instructions.name}"] = partial(model.open(0, 1).run, version)
    return plan, runs


def random_feeds(plan: Plan, users: int, candidates: int) -> Feeds:
    random = np.random.default_rng(0)
    arrays: dict[str, Array] = {OWNER: np.repeat(np.arange(users), candidates)}
    for value in onnx.ModelProto.FromString(plan.dense_supplied).graph.input:
        first, *rest = value.type.tensor_type.shape.dim
        shape = (users if first.dim_param == "users" else users * candidates, *(axis.dim_value for axis in rest))
        arrays.setdefault(value.name, random.standard_normal(shape, np.float32))
    return Feeds(arrays, users * candidates, users)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", default=["rank", "dcn"], choices=WORKLOADS)
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 8], help="in a batch")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            plan, runs = forms(write_model(name, Path(folder, "model.onnx"), rows=1000))
        for requests in arguments.requests:
            feeds, least = random_feeds(plan, requests, WORKLOADS[name].candidates.most), dict.fromkeys(runs, np.inf)
            for form, run in [*runs.items()] * arguments.rounds:
                for _ in range(3):  # the first brings its weights back into the cache
                    started = time.thread_time()
                    run(feeds)
                    least[form] = min(least[form], (time.thread_time() - started) / requests)
            print(f"{name}, requests in a batch: {requests}")
            for form, seconds in least.items():
                print(f"  {form:24}{seconds * 1e6:8.0f} µs{seconds / least[BASELINE]:7.2f}")


if __name__ == "__main__":
    main()
