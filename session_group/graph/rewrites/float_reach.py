"""Finds the columns of an input whose magnitudes can reach some layers. A packed input also has columns of ids."""

from collections.abc import Collection, Mapping

import numpy as np

from session_group.graph.editor import sliced_columns
from session_group.graph.graph import Graph, attribute, operator
from session_group.plan import OWNER
from session_group.tensors import Array

_BOUNDED = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"})


def reaching_columns(graph: Graph, name: str, layers: Collection[str], sample: Mapping[str, Array]) -> Array:
    """A mask, for an input with a fixed number of columns. `sample` has every value of one run."""
    needed, reaching = graph.upstream(layers), np.zeros(sample[name].shape[1], bool)
    pending = [(name, np.arange(len(reaching)))]  # a value, and the input's column behind each of its own, or -1
    while pending:
        value, columns = pending.pop()
        for node in graph.consumers.get(value, ()):
            kind, result = operator(node), node.output[0]
            if kind in _BOUNDED or needed.isdisjoint(node.output):
                continue
            if kind in ("Identity", "Cast") or (kind == "Gather" and node.input[:] == [value, OWNER]):
                pending.append((result, columns))
            elif kind == "Slice" and (span := sliced_columns(graph, node, len(columns))):
                pending.append((result, columns[slice(*span)]))
            elif kind == "Concat" and attribute(node, "axis") in (1, -1) and set(node.input) <= sample.keys():
                parts = [columns if part == value else np.full(sample[part].shape[1], -1) for part in node.input]
                pending.append((result, np.concatenate(parts)))
            else:
                reaching[columns[columns >= 0]] = True
    return reaching
