"""Makes a dense graph count, for each candidate, the values that TensorRT's INT8 layers clip."""

from collections.abc import Mapping
from functools import cache, partial, reduce

import numpy as np
from onnx import TensorProto

from session_group.derived_weights import INT8_LIMIT
from session_group.graph.editor import Editor
from session_group.graph.facts import Fact, Facts
from session_group.graph.graph import Graph, value_info
from session_group.graph.independence.sizes import USERS, Size, divide_exactly, per_row
from session_group.plan import CLIPPED, OWNER


def with_clipped_counts(graph: Graph, facts: Facts, layer_inputs: Mapping[str, str]) -> Graph:
    """Adds the output `CLIPPED`, in which NaN counts too. `layer_inputs` has the value that each scale is for.

    A value that is not known to have rows counts for every row. If none has, the output is one count for the batch.
    """
    editor = Editor(graph, "clipping")
    for node in graph.nodes:
        editor.keep(node)

    @cache
    def batch_size(side: str) -> str:
        """Read from floats, since a node that reads ids is kept out of TensorRT."""
        known = (name for name in (*graph.inputs, *graph.producers) if name in facts)
        value = next(name for name in known if facts[name].side == side and facts[name].dtype.kind == "f")
        return editor.add("Gather", editor.add("Shape", value), editor.constant([0]))

    def by_row(flags: str, fact: Fact | None) -> str:
        if fact is None or not (layout := _layout(fact)):
            return editor.reduce("ReduceSum", editor.add("Reshape", flags, editor.constant([1, -1])), 1, keep=False)
        axis, side, merged = layout
        for other in reversed(range(len(fact.sizes))):
            flags = flags if other == axis else editor.reduce("ReduceSum", flags, other, keep=False)
        if merged != (1, 1):
            outer, inner = (editor.constant([size if isinstance(size, int) else -1]) for size in merged)
            flags = editor.add("Reshape", flags, editor.join([outer, batch_size(side), inner], 0))
            flags = editor.reduce("ReduceSum", editor.reduce("ReduceSum", flags, 2, keep=False), 0, keep=False)
        return editor.add("Gather", flags, OWNER) if side == "users" else flags

    counts = []
    for scale, value in layer_inputs.items():
        limit = editor.add("Mul", scale, editor.constant(INT8_LIMIT + 0.5, np.float32))  # less than this rounds to fit
        beyond = editor.add("Not", editor.add("Less", editor.add("Abs", value), limit))
        counts.append(by_row(editor.add("Cast", beyond, to=TensorProto.FLOAT), facts.get(value)))
    editor.add("Identity", reduce(partial(editor.add, "Add"), counts), output=CLIPPED)
    return editor.finish(outputs=graph.outputs | {CLIPPED: value_info(CLIPPED, np.dtype(np.float32), None)})


def _layout(fact: Fact) -> tuple[int, str, tuple[Size, Size]] | None:
    """The axis that counts rows or users, which of them, and a and b if it is merged from [a, rows, b]."""
    for axis, size in enumerate(fact.sizes):
        if (each := per_row(size)) and (inner := divide_exactly(each, fact.outer)):
            side = "users" if divide_exactly(size, USERS) else "rows"
            if isinstance(fact.outer, int) or isinstance(inner, int):  # a Reshape can work out only one size
                return axis, side, (fact.outer, inner)
    return None
