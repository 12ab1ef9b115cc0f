"""Finds the item's side of a graph, and cuts the graph in two there.

The item's side is the work that reads only weights and an item's own inputs. Its last values are *kept* for each
item, and the rest of the graph takes them as inputs. The graph must be proven independent.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from session_group.graph.editor import Editor
from session_group.graph.facts import Facts
from session_group.graph.graph import Graph, attribute, operator, reads, value_info
from session_group.plan import OWNER
from session_group.tensors import Shape


def item_values(graph: Graph, facts: Facts, inputs: Collection[str]) -> set[str]:
    """The values with rows in which each row is computed from that row of `inputs` and from nothing else that varies.

    The number of rows may be read from any value, since the proof lets it only size a tensor.
    """
    own, counted = set(inputs), set[str]()
    for node in graph.nodes:
        varying = [name for name in reads(node) if name in graph.sources]
        if _counts_rows(node, facts) or (varying and counted.issuperset(varying)):
            counted.update(node.output)
        elif varying and all(name in own or name in counted for name in varying):
            own.update(node.output)
    return {name for name in own if name in facts and facts[name].own_rows}


@dataclass(frozen=True)
class ItemCut:
    """It applies to the graph that it was found in, and to any that has the same values in another precision."""

    kept: Mapping[str, Shape]  # the shape of one row of each
    inputs: tuple[str, ...]  # of the graph, that they are computed from
    facts: Facts

    @classmethod
    def find(cls, graph: Graph, facts: Facts, inputs: Collection[str]) -> "ItemCut | None":
        """Only floats with one size for every item are kept. The rest of the graph computes any others itself."""
        keepable = {
            name
            for name in item_values(graph, facts, inputs) - graph.outputs.keys()
            if facts[name].static and facts[name].dtype == np.float32 and all(facts[name].shape)
        }
        # A node that the rest must run for one of its outputs would define the others a second time.
        keepable -= {name for node in graph.nodes if not keepable.issuperset(node.output) for name in node.output}
        needed = _needed(graph, facts, graph.outputs, keepable)
        kept = {name: facts[name].shape[1:] for name in (*graph.inputs, *graph.producers) if name in needed & keepable}
        if kept.keys() <= graph.inputs.keys():
            return None
        read = _needed(graph, facts, kept, ())
        return cls(kept, tuple(name for name in graph.inputs if name in read), facts)

    def item_graph(self, graph: Graph) -> Graph:
        outputs = {name: value_info(name, np.dtype(np.float32), None) for name in self.kept}
        return replace(self._counting(graph, self.inputs[0]), outputs=outputs).with_used_inputs()

    def rest_graph(self, graph: Graph) -> Graph:
        kept = {name: value_info(name, np.dtype(np.float32), ["rows", *shape]) for name, shape in self.kept.items()}
        nodes = tuple(node for node in graph.nodes if kept.keys().isdisjoint(node.output))
        rest = replace(graph, nodes=nodes, inputs=graph.inputs | kept)
        return self._counting(rest, next(iter(kept))).with_used_inputs()

    def one_user_graph(self, graph: Graph) -> Graph:
        """The rest, for a batch of one user: each dot product of the user's vector with the items' is one product."""
        rest = self.rest_graph(graph)
        editor = Editor(rest, "dot")

        def flat(name: str) -> str:
            return name if len(self.facts[name].shape) == 2 else editor.add("Flatten", name, axis=1)

        for node in rest.nodes:
            if pair := self.dot_product(rest, node):
                row = editor.add("Gemm", *map(flat, pair), transB=1)
                shape = editor.constant([-1, *self.facts[node.output[0]].shape[1:]])
                editor.add("Reshape", row, shape, output=node.output[0])
            else:
                editor.keep(node)
        return editor.finish().with_used_inputs()

    def dot_product(self, rest: Graph, node: NodeProto) -> tuple[str, str] | None:
        """A user's value and a kept one, if the node gives the sum of their product as each row's only number."""
        result, kind = self.facts.get(node.output[0]), operator(node)
        if not (result and result.static and result.own_rows and math.prod(result.shape[1:]) == 1):
            return None
        if kind == "ReduceSum" and (product := rest.producers.get(node.input[0])) and operator(product) == "Mul":
            operands = list(product.input)
        elif kind == "MatMul" or (kind == "Einsum" and _pairs_axes(attribute(node, "equation").decode())):
            operands = list(node.input)
        else:
            return None
        for user, item in (operands, operands[::-1]):
            spread, fact = rest.producers.get(user), self.facts.get(user)
            if not (item in self.kept and spread and spread.input[1:] == [OWNER] and fact and fact.static):
                continue
            own, other = self.kept[item], fact.shape[1:]
            if len(own) == len(other) == 2 if kind == "MatMul" else own == other:
                return spread.input[0], item
        return None

    def _counting(self, graph: Graph, source: str) -> Graph:
        """The graph, reading the number of rows from one value that it is sure to have."""
        nodes = list(graph.nodes)
        for place, node in enumerate(nodes):
            if _counts_rows(node, self.facts):
                nodes[place] = NodeProto.FromString(node.SerializeToString())
                nodes[place].input[0] = source
        return replace(graph, nodes=tuple(nodes))


def _needed(graph: Graph, facts: Facts, wanted: Collection[str], given: Collection[str]) -> set[str]:
    """The values that `wanted` are computed from, as far back as any that are `given`."""
    needed = set(wanted)
    for node in reversed(graph.nodes):
        if any(name in needed and name not in given for name in node.output) and not _counts_rows(node, facts):
            needed.update(reads(node))
    return needed


def _counts_rows(node: NodeProto, facts: Facts) -> bool:
    if operator(node) != "Shape" or (attribute(node, "start", 0), attribute(node, "end")) != (0, 1):
        return False
    return node.input[0] in facts and facts[node.input[0]].side == "rows"


def _pairs_axes(equation: str) -> bool:
    """Whether an Einsum multiplies two operands entry by entry."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    axes = terms[0].replace("...", ".")
    return len(terms) == 2 and terms[0] == terms[1] and len(set(axes)) == len(axes)
