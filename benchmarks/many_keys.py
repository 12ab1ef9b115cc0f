"""A publisher's CPU time on a keyed table, with the usual number of keys and with ten times as many."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import harness
from freshrank import Publisher
from session_group.tensors import Array

_WIDTH, _CHANGED = 8, 100


def random_keys(count: int, kind: str) -> Array:
    numbers = np.random.default_rng(0).integers(2**62, size=count)
    return numbers if kind == "int64" else np.array([f"sku-{number}" for number in numbers.tolist()], object)


def write_export(path: Path, rows: int) -> Path:
    table = np.random.default_rng(0).standard_normal((rows, _WIDTH), np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["item", "item_id"], ["rows"])],
        "keyed",
        [helper.make_tensor_value_info("item_id", TensorProto.INT64, ["batch"])],
        [helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["batch", _WIDTH])],
        [numpy_helper.from_array(table, "item")],
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def step_seconds(folder: Path, export: Path, keys: Array) -> dict[str, float]:
    publisher, change = Publisher(folder), {"item": (keys[:_CHANGED], np.ones((_CHANGED, _WIDTH)))}
    steps: dict[str, Callable[[], object]] = {
        "publish": lambda: publisher.publish(export, keys={"item_id": keys}),
        "publish again, as a delta": lambda: publisher.publish(export, keys={"item_id": keys}),
        "first update": lambda: publisher.update(change),
        "next update": lambda: publisher.update(change),
        "evict every key": lambda: publisher.evict(older_than_s=0),
    }
    seconds = {}
    for name, step in steps.items():
        started = time.process_time()
        step()
        seconds[name] = time.process_time() - started
    shutil.rmtree(folder)
    return seconds


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--keys", type=int, default=300_000, help="the usual number")
    parser.add_argument("--rounds", type=int, default=3, help="the best is reported")
    arguments = parser.parse_args()
    rows = []
    with harness.scratch() as root:
        for kind in ("int64", "string"):
            best = []
            for count in (arguments.keys, 10 * arguments.keys):
                export, keys = write_export(root / "model.onnx", count), random_keys(count, kind)
                rounds = [step_seconds(root / "model", export, keys) for _ in range(arguments.rounds)]
                best.append({name: min(each[name] for each in rounds) for name in rounds[0]})
            usual, large = best
            rows += [
                {"keys": kind, "step": name, "usual_ms": usual[name] * 1e3, "ten_times_ms": large[name] * 1e3}
                | {"ratio": large[name] / usual[name]}
                for name in usual
            ]
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
