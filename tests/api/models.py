"""Tiny real models for the wire tests, whose answers are plain to see."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from session_group.tensors import DTYPES

TABLE = np.arange(400, dtype=np.float32).reshape(100, 4) / 100
WIDTH = 1024


def _value(name, element_type, *shape):
    return helper.make_tensor_value_info(name, element_type, ["rows", *shape])


def _model(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def echo(**inputs):
    """Returns each input `x`, given as (element type, *shape of a row), as `x_out`."""
    return _model(
        [helper.make_node("Identity", [name], [f"{name}_out"]) for name in inputs],
        [_value(name, *kind) for name, kind in inputs.items()],
        [_value(f"{name}_out", *kind) for name, kind in inputs.items()],
    )


def every_type(*but):
    return echo(
        **{name: (helper.np_dtype_to_tensor_dtype(dtype), 2) for name, dtype in DTYPES.items() if name not in but}
    )


def every_type_inputs():
    """Two rows of each datatype, with its extremes."""
    inputs = {}
    for name, dtype in DTYPES.items():
        if dtype.kind in "iu":
            values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
        elif dtype.kind == "f":
            values = [np.finfo(dtype).min, np.finfo(dtype).max, 0.1, np.finfo(dtype).tiny]
        else:
            values = [True, False, False, True] if name == "BOOL" else [b"", b"plain", "größe".encode(), b'"],[\n']
        inputs[name] = np.array(values, dtype).reshape(2, 2)
    return inputs


def divide():
    return _model(
        [helper.make_node("Div", ["a", "b"], ["quotient"])],
        [_value("a", TensorProto.FLOAT), _value("b", TensorProto.FLOAT)],
        [_value("quotient", TensorProto.FLOAT)],
    )


def ranker():
    """`score` is the sum of the item's row of `TABLE`."""
    return _model(
        [
            helper.make_node("Gather", ["items", "item_id"], ["rows_of_items"]),
            helper.make_node("MatMul", ["rows_of_items", "weights"], ["score"]),
        ],
        [_value("item_id", TensorProto.INT64)],
        [_value("score", TensorProto.FLOAT, 1)],
        [numpy_helper.from_array(TABLE, "items"), numpy_helper.from_array(np.ones((4, 1), np.float32), "weights")],
    )


def with_history():
    """`seen` is the sum of the history's rows of `TABLE`, and `score` adds the item's."""
    return _model(
        [
            helper.make_node("Gather", ["items", "history"], ["history_rows"]),
            helper.make_node("ReduceSum", ["history_rows", "one"], ["pooled"], keepdims=0),
            helper.make_node("MatMul", ["pooled", "weights"], ["seen"]),
            helper.make_node("Gather", ["items", "item_id"], ["item_rows"]),
            helper.make_node("MatMul", ["item_rows", "weights"], ["own"]),
            helper.make_node("Add", ["seen", "own"], ["score"]),
        ],
        [_value("history", TensorProto.INT64, "length"), _value("item_id", TensorProto.INT64)],
        [_value("score", TensorProto.FLOAT, 1), _value("seen", TensorProto.FLOAT, 1)],
        [
            numpy_helper.from_array(TABLE, "items"),
            numpy_helper.from_array(np.ones((4, 1), np.float32), "weights"),
            numpy_helper.from_array(np.array([1]), "one"),
        ],
    )


def slow(layers=64, width=256):
    """Returns `x`, at a cost of eight million operations a row. An `x` of a million fails inside the graph."""
    weights = {"spread": np.eye(1, width), "mix": np.eye(width), "thousand": np.array(1000)}
    return _model(
        [
            helper.make_node("MatMul", ["x", "spread"], ["h0"]),
            *(helper.make_node("MatMul", [f"h{layer}", "mix"], [f"h{layer + 1}"]) for layer in range(layers)),
            helper.make_node("Div", ["x", "thousand"], ["thousands"]),
            helper.make_node("Cast", ["thousands"], ["column"], to=TensorProto.INT64),
            helper.make_node("GatherElements", [f"h{layers}", "column"], ["y"], axis=1),
        ],
        [_value("x", TensorProto.FLOAT, 1)],
        [_value("y", TensorProto.FLOAT, 1)],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )


def grow(size):
    """Returns `size` bytes for each row of one number."""
    return _model(
        [helper.make_node("MatMul", ["x", "ones"], ["y"])],
        [_value("x", TensorProto.FLOAT, 1)],
        [_value("y", TensorProto.FLOAT, size // 4)],
        [numpy_helper.from_array(np.ones((1, size // 4), np.float32), "ones")],
    )


def scores(ids):
    return TABLE[ids].sum(axis=1, keepdims=True)


def write_repository(folder, **models):
    for name, model in models.items():
        (folder / name / "1").mkdir(parents=True)
        onnx.save(model, folder / name / "1/model.onnx")
    return folder
