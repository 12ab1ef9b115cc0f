"""Splits a matrix product over the Concat in front of it: `[u, x]·W = u·Wu + x·Wx`.

Stock rankers concatenate first, so without this almost nothing depends on the user alone.
"""

import math
from collections.abc import Set
from dataclasses import replace

from onnx import NodeProto, helper

from session_group.delta import TensorType
from session_group.graph.facts import Facts, flat_parts
from session_group.graph.graph import Graph, attribute, operator
from session_group.plan import Derived


def split_products(graph: Graph, facts: Facts, user_values: Set[str]) -> tuple[Graph, dict[str, Derived]]:
    """The same function of the same inputs, and how each new weight follows from an original one."""
    nodes: list[NodeProto] = []
    weights = dict(graph.weights)
    derived: dict[str, Derived] = {}
    joined: dict[tuple[str, ...], str] = {}

    def join(parts: tuple[str, ...]) -> str:
        if parts not in joined:
            name = joined[parts] = f"freshrank/joined/{len(joined)}"
            members = [part if len(facts[part].shape) == 2 else f"{name}/{n}" for n, part in enumerate(parts)]
            for part, member in zip(parts, members, strict=True):
                if part != member:
                    nodes.append(helper.make_node("Flatten", [part], [member], axis=1))
            nodes.append(helper.make_node("Concat", members, [name], axis=1))
        return joined[parts]

    def cut(source: str, axis: int, spans: list[tuple[int, int]]) -> str:
        name, (dtype, shape) = f"freshrank/weight/{len(derived)}", graph.weights[source]
        derived[name] = Derived(source, axis, tuple(spans))
        size = sum(stop - start for start, stop in spans)
        weights[name] = TensorType(dtype, (shape[0], size) if axis else (size, shape[1]))
        return name

    for node in graph.nodes:
        parts = flat_parts(graph, facts, node.input[0]) if _is_linear_layer(graph, facts, node) else []
        if len({part in user_values for part in parts}) < 2:
            nodes.append(node)
            continue
        members: dict[bool, list[str]] = {True: [], False: []}
        spans: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        start = 0
        for part in parts:
            stop = start + math.prod(facts[part].shape[1:])
            members[part in user_values].append(part)
            spans[part in user_values].append((start, stop))
            start = stop
        source, axis = graph.origin(node.input[1]), attribute(node, "transB", 0)
        user, rest = ([join(tuple(members[side])), cut(source, axis, spans[side])] for side in (True, False))
        user_part = f"{node.output[0]}/user_part"
        nodes.append(helper.make_node(node.op_type, [*user, *node.input[2:]], [user_part]))
        nodes[-1].attribute.extend(node.attribute)
        alpha = attribute(node, "alpha", 1.0)
        nodes.append(helper.make_node("Gemm", [*rest, user_part], node.output, transB=axis, alpha=alpha))
    return replace(graph, nodes=tuple(nodes), weights=weights).pruned(), derived


def _is_linear_layer(graph: Graph, facts: Facts, node: NodeProto) -> bool:
    if operator(node) not in ("Gemm", "MatMul") or attribute(node, "transA", 0):
        return False
    data, weight = facts.get(node.input[0]), graph.weights.get(graph.origin(node.input[1]))
    return bool(
        data
        and weight
        and data.static
        and len(data.shape) == len(weight.shape) == 2
        and weight.dtype.kind == "f"
        and not any(bias in graph.sources for bias in node.input[2:])
    )
