"""Reads clients/vectors.json, and builds the models that it describes."""

import json

import numpy as np
from onnx import TensorProto, helper

from freshrank import Publisher
from tests.clients.text_tensors import DTYPES
from tests.clients.toolchains import CLIENTS
from tests.support.models import Net, save


def _tensor_or_same(value):
    if "data" not in value and "fill" not in value:
        return value
    dtype = DTYPES[value["datatype"]]
    if "fill" in value:
        return np.full(value["shape"], value["fill"], dtype)
    convert = {"O": str.encode, "f": float}.get(dtype.kind, int)
    return np.array([convert(item) for item in value["data"]], dtype).reshape(value["shape"])


VECTORS = json.loads((CLIENTS / "vectors.json").read_text("utf-8"), object_hook=_tensor_or_same)
RANKER = VECTORS["models"]["ranker"]


def ranker():
    net = Net()
    user = net.Gather(net.constant(RANKER["users"], np.float32, "users"), net.input("user_id", np.int64, "rows"))
    item = net.Gather(net.constant(RANKER["items"], np.float32, "items"), net.input("item_id", np.int64, "rows"))
    parts = net.Mul(user, item)
    model = net.model(score=net.ReduceSum(parts, net.constant([1]), keepdims=0), parts=parts)
    for output, shape in zip(model.graph.output, (["rows"], ["rows", 2]), strict=True):
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, shape))
    return model


def echo(datatypes, *row_shape):
    def values(suffix):
        return [
            helper.make_tensor_value_info(
                name + suffix, helper.np_dtype_to_tensor_dtype(DTYPES[datatype]), ["rows", *row_shape]
            )
            for name, datatype in datatypes.items()
        ]

    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in datatypes]
    graph = helper.make_graph(nodes, "echo", values(""), values("_out"))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def write_repository(folder):
    """Each model's first version."""
    save(echo({name: name for name in DTYPES}, 2), folder / "types/1/model.onnx")
    save(echo({"id": "INT64", "text": "BYTES", "x": "FP32"}), folder / "echo/1/model.onnx")
    save(ranker(), folder / "ranker/1/model.onnx")
    return folder


def publish_delta(folder):
    delta = RANKER["delta"]
    with Publisher(folder / "ranker") as publisher:
        return publisher.update(rows={delta["table"]: (delta["ids"], np.array(delta["rows"], np.float32))})
