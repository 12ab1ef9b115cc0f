"""Makes an empty input to a recurrent layer an error. ONNX Runtime's CPU kernels end the process on one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from session_group.graph.graph import Graph, operator, subgraphs
from session_group.plan import CHECKED_PREFIX

# Of [length, batch, features].
_REFUSED_AXES = {"GRU": (0, 1), "LSTM": (1,), "com.microsoft.DynamicQuantizeLSTM": (1,)}


def with_guarded_recurrence(graph: Graph) -> Graph:
    shell, numbers = ModelProto.FromString(graph.shell.SerializeToString()), count()
    for function in shell.functions:
        _guard_body(function, numbers)
    return replace(graph, shell=shell, nodes=tuple(_guarded(graph.nodes, numbers)))


def _guard_body(body: GraphProto | FunctionProto, numbers: Iterator[int]) -> None:
    nodes = list(_guarded(body.node, numbers))
    del body.node[:]
    body.node.extend(nodes)


def _guarded(nodes: Iterable[NodeProto], numbers: Iterator[int]) -> Iterator[NodeProto]:
    for original in nodes:
        node = NodeProto.FromString(original.SerializeToString())
        for body in subgraphs(node):
            _guard_body(body, numbers)
        if axes := _REFUSED_AXES.get(operator(node)):
            name = f"{CHECKED_PREFIX}{node.op_type} needs an input that is not empty/{next(numbers)}"
            yield from _check(node, axes, name)
        yield node


def _check(node: NodeProto, axes: tuple[int, ...], name: str) -> Iterator[NodeProto]:
    """Reshapes the node's input to [0, 0, 0], which keeps its shape. Those zeros are looked up in a list of one, by
    whether each of `axes` is empty, so the lookup fails if one is. Every operator here is as old as the layers are.
    """
    least = np.array([axis in axes for axis in range(3)], np.float32)
    for label, value in (("least", least), ("zero", np.zeros(1, np.int64))):
        yield helper.make_node("Constant", [], [f"{name}/{label}"], value=numpy_helper.from_array(value))
    yield helper.make_node("Shape", node.input[:1], [f"{name}/shape"])
    yield helper.make_node("Cast", [f"{name}/shape"], [f"{name}/sizes"], to=TensorProto.FLOAT)
    yield helper.make_node("Less", [f"{name}/sizes", f"{name}/least"], [f"{name}/empty"])
    yield helper.make_node("Cast", [f"{name}/empty"], [f"{name}/places"], to=TensorProto.INT64)
    yield helper.make_node("Gather", [f"{name}/zero", f"{name}/places"], [f"{name}/zeros"], name=name)
    yield helper.make_node("Reshape", [node.input[0], f"{name}/zeros"], [name])
    node.input[0] = name
