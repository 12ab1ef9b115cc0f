"""Makes errors of two things that ONNX Runtime's CPU kernels do with an empty value.

A recurrent layer ends the process. A Concat lets the value have any shape, and leaves its part of the result holding
what the memory held before, which may be another request's values.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import TypeAlias

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from session_group.graph.graph import Graph, all_nodes, operator, subgraphs
from session_group.plan import CHECKED_PREFIX, Emptying

# Of [length, batch, features].
_REFUSED_AXES = {"GRU": (0, 1), "LSTM": (1,), "com.microsoft.DynamicQuantizeLSTM": (1,)}

_EMPTY_BY_VALUES = frozenset({"NonZero", "Compress", "Unique"})
_EMPTY_BY_SHAPES = frozenset({"Slice", "Split", "Pad", "Range", "TopK", "Loop", "If", "Conv", "MaxPool", "AveragePool"})

_Guard: TypeAlias = Callable[[NodeProto, Iterator[int]], Iterator[NodeProto]]  # gives the nodes that replace one


def with_guarded_recurrence(graph: Graph) -> Graph:
    return _with_guard(graph, _guard_recurrence)


def concat_check(graph: Graph) -> Graph:
    """The part of a graph that leads to its Concat nodes. It fails if one leaves some of its result unwritten."""
    joining = {"Concat", *(f"{function.domain}.{function.name}" for function in graph.shell.functions)}
    nodes = (node for node in graph.nodes if any(operator(inner) in joining for inner in all_nodes([node])))
    outputs = {name: ValueInfoProto(name=name) for node in nodes for name in node.output if name in graph.sources}
    return _with_guard(replace(graph, outputs=outputs).with_used_inputs(), _guard_concat)


def what_empties(graph: Graph, *, has_proof: bool) -> Emptying:
    """What in a request can leave one of a graph's values with no entries. Under a proof, shapes follow from shapes."""
    nodes = (*graph.nodes, *(node for function in graph.shell.functions for node in function.node))
    kinds = set(map(operator, all_nodes(nodes)))
    if kinds & _EMPTY_BY_VALUES and not has_proof:
        return "values"
    return "shapes" if kinds & (_EMPTY_BY_SHAPES | _EMPTY_BY_VALUES) else "empty inputs"


def _with_guard(graph: Graph, guard: _Guard) -> Graph:
    shell, numbers = ModelProto.FromString(graph.shell.SerializeToString()), count()
    for function in shell.functions:
        _guard_body(function, guard, numbers)
    return replace(graph, shell=shell, nodes=tuple(_guarded(graph.nodes, guard, numbers)))


def _guard_body(body: GraphProto | FunctionProto, guard: _Guard, numbers: Iterator[int]) -> None:
    nodes = list(_guarded(body.node, guard, numbers))
    del body.node[:]
    body.node.extend(nodes)


def _guarded(nodes: Iterable[NodeProto], guard: _Guard, numbers: Iterator[int]) -> Iterator[NodeProto]:
    for original in nodes:
        node = NodeProto.FromString(original.SerializeToString())
        for body in subgraphs(node):
            _guard_body(body, guard, numbers)
        yield from guard(node, numbers)


def _guard_concat(node: NodeProto, numbers: Iterator[int]) -> Iterator[NodeProto]:
    """The entries of the result less those of the inputs are an index into a list of one, so any left over fail."""
    if operator(node) != "Concat":
        yield node
        return
    name, result = f"{CHECKED_PREFIX}Concat cannot join an empty value to a longer one/{next(numbers)}", node.output[0]
    node.output[0] = name
    yield node
    yield helper.make_node("Size", [name], [left := f"{name}/size"])
    for position, part in enumerate(node.input):
        yield helper.make_node("Size", [part], [size := f"{name}/size/{position}"])
        yield helper.make_node("Sub", [left, size], [left := f"{name}/left/{position}"])
    yield helper.make_node("Constant", [], [f"{name}/zeros"], value=numpy_helper.from_array(np.zeros(1, np.int64)))
    yield helper.make_node("Gather", [f"{name}/zeros", left], [f"{name}/zero"], name=name)
    yield helper.make_node("Shape", [name], [f"{name}/shape"])
    yield helper.make_node("Add", [f"{name}/shape", f"{name}/zero"], [f"{name}/same"])
    yield helper.make_node("Reshape", [name, f"{name}/same"], [result])


def _guard_recurrence(node: NodeProto, numbers: Iterator[int]) -> Iterator[NodeProto]:
    if axes := _REFUSED_AXES.get(operator(node)):
        name = f"{CHECKED_PREFIX}{node.op_type} needs an input that is not empty/{next(numbers)}"
        yield from _require_entries(node, axes, name)
    yield node


def _require_entries(node: NodeProto, axes: tuple[int, ...], name: str) -> Iterator[NodeProto]:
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
