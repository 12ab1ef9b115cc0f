"""Splits a matrix product over the Concat in front of it: `[u, x]·W = u·Wu + x·Wx`.

Stock rankers concatenate first, so without this almost nothing depends on the user alone, or on the item alone.
"""

import math
from collections.abc import Set

from onnx import NodeProto

from session_group.derived_weights import Cut
from session_group.graph.editor import Editor
from session_group.graph.facts import Facts, flat_parts
from session_group.graph.graph import Graph, attribute, operator


def split_products(graph: Graph, facts: Facts, apart: Set[str], *, again: bool = False) -> tuple[Graph, int]:
    """The same function of the same inputs, with the values in `apart` multiplied first, and how many were split.

    With `again`, a product is also split from a value that it adds, such as the user's part from an earlier split.
    """
    editor, count = Editor(graph, "split again" if again else "split"), 0
    joined: dict[tuple[str, ...], str] = {}

    def half(node: NodeProto, parts: list[tuple[str, int, int]]) -> tuple[str, str]:
        """Some parts joined, and their share of the node's weight."""
        names, spans = tuple(name for name, _, _ in parts), tuple((start, stop) for _, start, stop in parts)
        if names not in joined:
            flat = [name if len(facts[name].shape) == 2 else editor.add("Flatten", name, axis=1) for name in names]
            joined[names] = editor.join(flat, 1)
        weight, axis = graph.origin(node.input[1]), attribute(node, "transB", 0)
        (dtype, shape), size = graph.weights[weight], sum(stop - start for start, stop in spans)
        if size == shape[axis]:
            return node.input[0], node.input[1]
        return joined[names], editor.derive(
            weight, dtype, (shape[0], size) if axis else (size, shape[1]), Cut(axis, spans)
        )

    for node in graph.nodes:
        data = facts.get(node.input[0]) if is_linear_layer(graph, node) else None
        parts = flat_parts(graph, facts, node.input[0]) if data and data.static and len(data.shape) == 2 else []
        added = [bias for bias in node.input[2:] if bias in graph.sources]
        mixed = len({part in apart for part in (*parts, *added)}) == 2 and not apart.isdisjoint(parts)
        if not mixed or (added and not (again and is_plain(node))):
            editor.keep(node)
            continue
        sides: dict[bool, list[tuple[str, int, int]]] = {True: [], False: []}
        start = 0
        for part in parts:
            stop = start + math.prod(facts[part].shape[1:])
            sides[part in apart].append((part, start, stop))
            start = stop
        given = {entry.name: attribute(node, entry.name) for entry in node.attribute}
        bias = node.input[2:]
        if added:  # before operator set 11, a Gemm must have a third input
            bias = [editor.constant(0, facts[node.output[0]].dtype)] * (graph.opset < 11)
        first = editor.add(node.op_type, *half(node, sides[True]), *bias, **given)
        if added:
            first = editor.add("Add", first, *added, output=None if sides[False] else node.output[0])
        if sides[False]:
            editor.add("Gemm", *half(node, sides[False]), first, output=node.output[0], **given | {"beta": 1.0})
        count += 1
    return editor.finish(), count


def is_linear_layer(graph: Graph, node: NodeProto) -> bool:
    """Whether a node multiplies something from the request by a matrix of weights."""
    if operator(node) not in ("Gemm", "MatMul") or attribute(node, "transA", 0) or node.input[0] not in graph.sources:
        return False
    weight = graph.weights.get(graph.origin(node.input[1]))
    return bool(weight and len(weight.shape) == 2 and weight.dtype.kind == "f")


def is_plain(node: NodeProto) -> bool:
    return bool(attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1)
