"""Runs the work that depends only on shared inputs once for each user.

That work is copied to a user side with one row for each user. Where the rest of the graph needs one of its values,
it gathers by `owner[rows]`, so a batch can hold many users.

The graph must be proven independent: only then may the number of users stand in for the number of rows in its shapes.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from session_group.graph.facts import Facts
from session_group.graph.graph import Graph, attribute, operator, subgraphs, value_info
from session_group.graph.ports import with_first_axis
from session_group.plan import OWNER, USER_PREFIX


def user_values(graph: Graph, facts: Facts, shared: Collection[str]) -> set[str]:
    """The values whose rows can be computed once for each user."""
    return {name for name in _copyable(graph, facts, shared) if name in facts and facts[name].steady}


def share(graph: Graph, facts: Facts, shared: Collection[str]) -> Graph:
    copyable, gathered = _copyable(graph, facts, shared), user_values(graph, facts, shared)

    def spread(name: str) -> NodeProto:
        return helper.make_node("Gather", [USER_PREFIX + name, OWNER], [name], axis=0)

    nodes = [spread(name) for name in graph.inputs if name in shared]
    for node in graph.nodes:
        outputs = [name for name in node.output if name]
        if outputs[0] in copyable:
            twin = NodeProto.FromString(node.SerializeToString())
            twin.name = node.name and USER_PREFIX + node.name  # errors name the node
            for names in (twin.input, twin.output):
                names[:] = [USER_PREFIX + name if name in copyable else name for name in names]
            if node.input[0] not in copyable and _counts_rows(graph, node):
                twin.input[0] = USER_PREFIX + min(graph.consumers.keys() & shared)
            nodes.append(twin)
        nodes.extend(map(spread, outputs) if gathered.issuperset(outputs) else [node])

    inputs = [
        with_first_axis(value, USER_PREFIX + name, "users") if name in shared else with_first_axis(value, name, "rows")
        for name, value in graph.inputs.items()
    ]
    inputs.append(value_info(OWNER, np.dtype(np.int64), ["rows"]))
    return replace(graph, nodes=tuple(nodes), inputs={value.name: value for value in inputs}).pruned()


def spreads_lists(graph: Graph, facts: Facts) -> bool:
    """Whether a shared graph copies a user's list of vectors, whose length is free, to each candidate."""
    spread = (facts.get(node.output[0]) for node in graph.consumers.get(OWNER, ()))
    return any(fact and len(fact.shape) > 2 and not fact.static for fact in spread)


def multiplies(graph: Graph, facts: Facts, *, user_side: bool) -> int:
    """The multiplications in one side's matrix products, in the first sample."""
    total = 0
    for node in graph.nodes:
        if operator(node) in ("Gemm", "MatMul") and node.output[0].startswith(USER_PREFIX) == user_side:
            left = facts.get(node.input[0]) or graph.weights.get(graph.origin(node.input[0]))
            if left and (result := facts.get(node.output[0])):
                total += math.prod(result.shape) * left.shape[0 if attribute(node, "transA", 0) else -1]
    return total


def _copyable(graph: Graph, facts: Facts, shared: Collection[str]) -> set[str]:
    names, any_read = set(shared), not graph.consumers.keys().isdisjoint(shared)
    for node in graph.nodes:
        varying = [name for name in node.input if name in graph.sources]
        own = varying and names.issuperset(varying) and not _drops_lone_user(facts, node) and not any(subgraphs(node))
        if own or (any_read and _counts_rows(graph, node)):
            names.update(filter(None, node.output))
    return names


def _counts_rows(graph: Graph, node: NodeProto) -> bool:
    """PyTorch's newer exporter reads the batch size once, from whichever input, for all of a graph's reshapes."""
    span = attribute(node, "start", 0), attribute(node, "end")
    return operator(node) == "Shape" and node.input[0] in graph.inputs and span == (0, 1)


def _drops_lone_user(facts: Facts, node: NodeProto) -> bool:
    """A Squeeze with no axes does, unless it only makes a size into a scalar."""
    bare = operator(node) == "Squeeze" and not any(node.input[1:]) and attribute(node, "axes") is None
    return bare and not (node.input[0] in facts and facts[node.input[0]].sizes == (1,))
