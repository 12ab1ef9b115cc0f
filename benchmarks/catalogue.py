"""The best of a whole catalogue in a two-tower model, over NumPy's product and `argpartition` on the same vectors.

The two take turns, round by round, each on one thread. The server's time is that of a call over gRPC, with default
settings. Every answer is checked against NumPy's.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before NumPy loads

import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import harness
from freshrank import FeaturePublisher
from freshrank.runtime.launch import launch
from freshrank_client import Client
from session_group.tensors import Array

USERS, WIDTH = 1000, 64


def write_two_towers(folder: Path, users: Array, items: Array, matrix: Array) -> None:
    """The item's tower has a layer, so that its vectors are computed and not just looked up."""
    nodes = [
        helper.make_node("Gather", ["users", "user_id"], ["user"]),
        helper.make_node("Gather", ["items", "item_id"], ["embedding"]),
        helper.make_node("MatMul", ["embedding", "matrix"], ["item"]),
        helper.make_node("Mul", ["user", "item"], ["terms"]),
        helper.make_node("ReduceSum", ["terms", "axes"], ["score"], keepdims=0),
    ]
    weights = {"users": users, "items": items, "matrix": matrix, "axes": np.array([1])}
    graph = helper.make_graph(
        nodes,
        "towers",
        [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch"]) for name in ("user_id", "item_id")],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["batch"])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    (folder / "1").mkdir(parents=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "1" / "model.onnx")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--top-k", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    random, k, keys = np.random.default_rng(0), arguments.top_k, np.arange(arguments.items)
    users, items, matrix = (random.standard_normal((n, WIDTH), np.float32) for n in (USERS, len(keys), WIDTH))
    vectors, in_stock, seen = items @ matrix, random.integers(2, size=len(keys)), random.choice(keys, 1000)
    with harness.scratch() as root:
        write_two_towers(root / "towers", users, items, matrix)
        del items
        FeaturePublisher(root / "towers", key="item_id").update(keys, {"in_stock": in_stock})
        with launch(root / "towers", "--device=cpu") as server, Client(server.grpc, timeout_s=120) as client:
            harness.await_loader_exit(server.pid)
            started = time.perf_counter()
            client.recommend("towers", {"user_id": 0}, "item_id", k)
            first_s, times = time.perf_counter() - started, []
            for user in range(arguments.rounds):
                clock = [time.perf_counter()]
                scores = vectors @ users[user]
                best = np.argpartition(scores, -k)[-k:]
                clock.append(time.perf_counter())
                found = client.recommend("towers", {"user_id": user}, "item_id", k)
                clock.append(time.perf_counter())
                few = client.recommend("towers", {"user_id": user}, "item_id", k, exclude=seen, where={"in_stock": 1})
                times.append(np.diff([*clock, time.perf_counter()]))
                np.testing.assert_allclose(scores[found.item_keys], np.sort(scores[best])[::-1], rtol=1e-4)
                scores[seen], scores[in_stock == 0] = -np.inf, -np.inf
                np.testing.assert_allclose(scores[few.item_keys], np.sort(scores)[::-1][:k], rtol=1e-4)
    numpy_s, *served = np.array(times).T
    rows = [
        {
            "request": name,
            "numpy_ms": 1000 * harness.median(numpy_s),
            "server_ms": 1000 * harness.median(seconds),
            "ratio": harness.median(seconds / numpy_s),
            "range": harness.spread(seconds / numpy_s),
        }
        for name, seconds in zip(("every item", "in stock and unseen"), served, strict=True)
    ]
    harness.report(
        [*rows, {"request": "the first, which fills the store", "server_ms": 1000 * first_s}], arguments.json
    )


if __name__ == "__main__":
    main()
