"""What rewrites may rely on about a graph's values: what the graph proves, and no sample contradicts."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, helper

from session_group.graph.graph import VIEWS, Graph, attribute, operator
from session_group.graph.independence.sizes import Size, Sizes
from session_group.plan import Side
from session_group.tensors import Shape


@dataclass(frozen=True)
class Fact:
    dtype: np.dtype[Any]
    shape: Shape  # in the first sample; a rewrite may use a size from it only where `static` or `sizes` vouches for it
    sizes: Sizes  # in every request
    side: Side
    static: bool  # it has a side, and its other axes never change
    steady: bool  # it has rows, and those of one user were equal in the samples
    own_rows: bool = False  # it has rows, and none depends on its place in the batch
    outer: Size = 1  # in a row axis merged from [a, rows, b], the size a


Facts: TypeAlias = Mapping[str, Fact]


def flat_parts(graph: Graph, facts: Facts, name: str) -> list[str]:
    """The values whose rows, flattened and joined, are the flattened rows of a static value."""
    node, fact = graph.producers.get(name), facts[name]
    if node is None:
        return [name]
    kind, members = operator(node), node.input[:1]
    if kind == "Concat" and (axis := attribute(node, "axis") % len(fact.shape)):
        members = node.input[:] if all(size == 1 for size in fact.shape[1:axis]) else []
    elif kind not in VIEWS and kind != "Cast":
        members = []
    known = [facts.get(member) for member in members]
    if members and all(part and part.static and (part.side, part.dtype) == (fact.side, fact.dtype) for part in known):
        return [part for member in members for part in flat_parts(graph, facts, member)]
    return [name]


def group_concats(graph: Graph, label: str, kind: Callable[[str], Hashable]) -> Graph:
    """Nests each run of a Concat's inputs that are of one `kind` (other than a false one) in a Concat of its own."""
    nodes: list[NodeProto] = []
    for node in graph.nodes:
        runs = [(key, list(run)) for key, run in groupby(node.input, kind)] if operator(node) == "Concat" else []
        if len(runs) < 2 or attribute(node, "axis") == 0:
            nodes.append(node)
            continue
        members, axis = list[str](), attribute(node, "axis")
        for key, run in runs:
            if key and len(run) > 1:
                members.append(f"{node.output[0]}/{label}{len(members)}")
                nodes.append(helper.make_node("Concat", run, members[-1:], axis=axis))
            else:
                members.extend(run)
        nodes.append(helper.make_node("Concat", members, node.output, axis=axis))
    return replace(graph, nodes=tuple(nodes))
