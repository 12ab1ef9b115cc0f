"""Makes an empty input to a recurrent layer an error. ONNX Runtime's CPU kernels end the process on one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from session_group.graph.graph import Graph, all_nodes, operator, subgraphs

_REFUSED_AXES = {"GRU": (0, 1), "LSTM": (1,)}  # of [length, batch, features]
_FIRST_OPSET = 9  # with Where


def with_guarded_recurrence(graph: Graph) -> Graph:
    if graph.opset < _FIRST_OPSET or not any(operator(node) in _REFUSED_AXES for node in all_nodes(graph.nodes)):
        return graph
    return replace(graph, nodes=tuple(_guarded(graph.nodes, count())))


def _guarded(nodes: Iterable[NodeProto], numbers: Iterator[int]) -> Iterator[NodeProto]:
    for original in nodes:
        node = NodeProto.FromString(original.SerializeToString())
        for body in subgraphs(node):
            inner = list(_guarded(body.node, numbers))
            del body.node[:]
            body.node.extend(inner)
        if axes := _REFUSED_AXES.get(operator(node)):
            yield from _check(node, axes, f"freshrank/{node.op_type} needs an input that is not empty/{next(numbers)}")
        yield node


def _check(node: NodeProto, axes: tuple[int, ...], name: str) -> Iterator[NodeProto]:
    """Reshapes the node's input to its own shape, in which an empty axis among `axes` has an impossible size."""
    least = np.array([axis in axes for axis in range(3)], np.int64)
    for label, value in (("least", least), ("impossible", np.full(3, -2, np.int64))):
        yield helper.make_node("Constant", [], [f"{name}/{label}"], value=numpy_helper.from_array(value))
    yield helper.make_node("Shape", node.input[:1], [f"{name}/shape"])
    yield helper.make_node("Less", [f"{name}/shape", f"{name}/least"], [f"{name}/empty"])
    yield helper.make_node("Where", [f"{name}/empty", f"{name}/impossible", f"{name}/shape"], [f"{name}/checked"])
    yield helper.make_node("Reshape", [node.input[0], f"{name}/checked"], [name], name=name)
    node.input[0] = name
