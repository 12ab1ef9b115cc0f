"""Builds a rewritten graph, node by node, from an existing one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from session_group.delta import TensorType
from session_group.derived_weights import Step
from session_group.graph.graph import Graph, attribute
from session_group.tensors import Array, Shape

TO_THE_END = 2**31 - 1  # a Slice that ends here or later takes the rest of any axis


class Editor:
    def __init__(self, graph: Graph, label: str) -> None:
        """`label` keeps the names that this rewrite makes apart from all others."""
        self._graph, self._label, self._count = graph, label, 0
        self._nodes: list[NodeProto] = []
        self._weights, self._constants, self._derived = dict(graph.weights), dict(graph.constants), dict(graph.derived)

    def keep(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def add(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self._name()
        self._nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def copy(self, node: NodeProto, renamed: Mapping[str, str]) -> str:
        """Adds a twin of a node with one output, which reads other values."""
        twin = NodeProto.FromString(node.SerializeToString())
        twin.input[:], twin.output[:] = [renamed.get(name, name) for name in node.input], [self._name()]
        self._nodes.append(twin)
        return twin.output[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        self._constants[name := self._name()] = np.array(value, dtype)
        return name

    def derive(self, weight: str, dtype: Any, shape: Shape, *steps: Step) -> str:
        self._weights[name := self._name()] = TensorType(np.dtype(dtype), shape)
        self._derived[name] = self._graph.recipe(weight).then(*steps)
        return name

    def reduce(self, op_type: str, value: str, axis: int, *, keep: bool, output: str | None = None) -> str:
        if self._graph.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.add(op_type, value, self.constant([axis]), keepdims=keep, output=output)
        return self.add(op_type, value, axes=[axis], keepdims=keep, output=output)

    def join(self, parts: Sequence[str], axis: int, output: str | None = None) -> str:
        return self.add("Concat", *parts, axis=axis, output=output)

    def finish(self, **changes: Any) -> Graph:
        graph = replace(self._graph, weights=self._weights, constants=self._constants, derived=self._derived)
        return replace(graph, nodes=tuple(self._nodes), **changes).pruned()

    def _name(self) -> str:
        self._count += 1
        return f"freshrank/{self._label}/{self._count}"


def slice_spans(graph: Graph, node: NodeProto) -> list[tuple[int, int, int]] | None:
    """(axis, start, end) for each axis that a Slice shortens, if these are constants and its steps are 1."""
    values = [setting(graph, node, name, n) for n, name in enumerate(("starts", "ends", "axes", "steps"), 1)]
    starts, ends, axes, steps = values
    if starts is None or ends is None or any(v is None and n for v, n in zip(values, node.input[1:], strict=False)):
        return None
    if steps is not None and (steps != 1).any():
        return None
    spans = zip(range(len(starts)) if axes is None else axes.tolist(), starts.tolist(), ends.tolist(), strict=True)
    return [(axis, start, end) for axis, start, end in spans if start or end < TO_THE_END]


def sliced_columns(graph: Graph, node: NodeProto, total: int) -> tuple[int, int] | None:
    """The columns that a Slice takes from a value of rank 2, if it takes every row."""
    spans = slice_spans(graph, node)
    if spans is None or any(axis % 2 == 0 for axis, _, _ in spans):
        return None
    start, stop, _ = slice(*spans[0][1:]).indices(total) if spans else (0, total, 1)
    return (start, stop) if start < stop else None


def setting(graph: Graph, node: NodeProto, name: str, position: int) -> Array | None:
    """A constant that newer operator sets give as an input and older ones as an attribute."""
    if position < len(node.input) and node.input[position]:
        return graph.constant(node.input[position])
    value = attribute(node, name)
    return None if value is None else np.array(value)
