"""The tiny ranker that the doctor serves: two tables and three layers, with random weights."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from session_group.tensors import Array

TABLE_ROWS = 100
_SHAPES = {"users": (TABLE_ROWS, 16), "items": (TABLE_ROWS, 16), "first": (32, 64), "second": (64, 32), "head": (32, 1)}


def random_weights(seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.25, shape).astype(np.float32) for name, shape in _SHAPES.items()}


def random_request(seed: int, candidates: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    return {
        "user": np.full(candidates, random.integers(TABLE_ROWS)),
        "item": random.integers(0, TABLE_ROWS, candidates),
    }


def tiny_ranker(weights: Mapping[str, Array]) -> ModelProto:
    nodes = [
        helper.make_node("Gather", ["users", "user"], ["user_row"]),
        helper.make_node("Gather", ["items", "item"], ["item_row"]),
        helper.make_node("Concat", ["user_row", "item_row"], ["joined"], axis=1),
    ]
    for layer, activation in (("first", "Relu"), ("second", "Relu"), ("head", "Sigmoid")):
        nodes.append(helper.make_node("MatMul", [nodes[-1].output[0], layer], [f"{layer}_sum"]))
        nodes.append(helper.make_node(activation, [f"{layer}_sum"], ["score" if layer == "head" else f"{layer}_out"]))
    graph = helper.make_graph(
        nodes,
        "doctor",
        [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch"]) for name in ("user", "item")],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["batch", 1])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
