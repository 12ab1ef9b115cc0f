"""Fuses the Dice activation, `p*x + (1 - p)*alpha*x` with `p = sigmoid(normalised x)`, into fewer passes."""

from collections.abc import Callable, Iterator

import numpy as np
from onnx import NodeProto

from session_group.graph.editor import Editor, setting
from session_group.graph.facts import Facts
from session_group.graph.graph import VIEWS, Graph, operator

Scalar = Callable[[str], float | None]  # an initializer's one value; whatever is asked for is then relied on


def fuse_dice(graph: Graph, facts: Facts, scalar: Scalar) -> tuple[Graph, int]:
    editor, matcher, count = Editor(graph, "dice"), _Matcher(graph, facts, scalar), 0
    for node in graph.nodes:
        found = matcher.mix(node)
        if found is None:
            editor.keep(node)
            continue
        x, p, one, alpha = found
        if normal := matcher.normalisation(graph.producers[p].input[0], x):
            epsilon, scale = normal
            scales = editor.constant(np.full(facts[x].shape[-1], scale), facts[x].dtype)
            p = editor.add("Sigmoid", editor.add("LayerNormalization", x, scales, axis=-1, epsilon=epsilon))
        slope = editor.add("Sub", editor.constant(1, facts[x].dtype), alpha)
        gate = editor.add("Add", editor.add("Mul", p, slope), editor.add("Mul", one, alpha))
        editor.add("Mul", x, gate, output=node.output[0])
        count += 1
    return editor.finish(), count


class _Matcher:
    def __init__(self, graph: Graph, facts: Facts, scalar: Scalar) -> None:
        self._graph, self._facts, self._scalar = graph, facts, scalar

    def mix(self, node: NodeProto) -> tuple[str, str, str, str] | None:
        """(x, p, the 1, alpha) if the node is the sum that ends a Dice."""
        for first, second in self._pairs(node.output[0], "Add"):
            for p, x in self._pairs(first, "Mul"):
                factors = self._factors(second, 2, x)
                if self._maker(p, "Sigmoid") is None or x not in self._facts or len(factors) != 3 or x not in factors:
                    continue
                factors.remove(x)
                for rest, alpha in (factors, factors[::-1]):
                    maker = self._maker(rest, "Sub")
                    if maker and maker.input[1] == p and self._graph.sources.keys().isdisjoint((alpha, maker.input[0])):
                        return x, p, maker.input[0], alpha
        return None

    def normalisation(self, name: str, x: str) -> tuple[float, float] | None:
        """(epsilon, scale) if the value is `x` centred and scaled over its last axis."""
        if not (division := self._maker(name, "Div")) or not (centring := self._maker(division.input[0], "Sub")):
            return None
        mean, root = self._behind_views(centring.input[1]), self._maker(self._behind_views(division.input[1]), "Sqrt")
        if centring.input[0] != x or self._reduced(mean, "ReduceMean") != x or root is None:
            return None
        *leading, width = self._facts[x].sizes
        spread = (self._facts.get(node.input[1]) for node in (centring, division))
        if not isinstance(width, int) or not all(fact and fact.sizes == (*leading, 1) for fact in spread):
            return None
        total, outer = self._less_constant(self._behind_views(root.input[0]))
        total = self._behind_views(total)
        summed = self._reduced(total, "ReduceSum")
        square, inner = self._less_constant(summed or self._reduced(total, "ReduceMean") or "")
        power = self._maker(square, "Pow")
        if not (
            (power and power.input[0] == division.input[0] and self._scalar(power.input[1]) == 2)
            or (division.input[0],) * 2 in self._pairs(square, "Mul")
        ):
            return None
        # A sum over `width` values is `width` times their mean.
        width = width if summed else 1
        return inner + outer / width, width**-0.5

    def _maker(self, name: str, kind: str) -> NodeProto | None:
        node = self._graph.producers.get(name)
        return node if node is not None and operator(node) == kind else None

    def _pairs(self, name: str, kind: str) -> Iterator[tuple[str, str]]:
        if node := self._maker(name, kind):
            yield from ((node.input[0], node.input[1]), (node.input[1], node.input[0]))

    def _factors(self, name: str, depth: int, whole: str) -> list[str]:
        node = self._maker(name, "Mul") if depth and name != whole else None
        return [factor for part in node.input for factor in self._factors(part, depth - 1, whole)] if node else [name]

    def _behind_views(self, name: str) -> str:
        while (node := self._graph.producers.get(name)) is not None and operator(node) in VIEWS:
            name = node.input[0]
        return name

    def _reduced(self, name: str, kind: str) -> str | None:
        node = self._maker(name, kind)
        if node and node.input[0] in self._facts and (axes := setting(self._graph, node, "axes", 1)) is not None:
            rank = len(self._facts[node.input[0]].shape)
            return node.input[0] if rank > 1 and axes.ravel().tolist() in ([-1], [rank - 1]) else None
        return None

    def _less_constant(self, name: str) -> tuple[str, float]:
        for value, constant in self._pairs(name, "Add"):
            if (amount := self._scalar(constant)) is not None:
                return value, amount
        return name, 0.0
