"""Cuts a packed input into several, so that the user's columns can be shared like any other input.

The packed input becomes a Concat of its pieces, which is then pushed down through whatever treats columns apart:
slicing, arithmetic with constants and lookups.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from onnx import NodeProto, helper

from session_group.graph.editor import Editor, setting, sliced_columns
from session_group.graph.graph import Graph, attribute, operator
from session_group.graph.ports import axis_names
from session_group.plan import Columns

_UNARY = frozenset({"Identity", "Cast", "Abs", "Floor", "Round"})
_BINARY = frozenset({"Add", "Sub", "Mul", "Div", "Mod"})
_Pieces = list[tuple[str, int]]  # names and widths, along axis 1


def cut_inputs(graph: Graph, columns: Sequence[Columns]) -> Graph:
    return _Cutter(graph, columns).rewrite()


class _Cutter:
    def __init__(self, graph: Graph, columns: Sequence[Columns]) -> None:
        self._graph, self._columns, self._editor = graph, columns, Editor(graph, "columns")
        self._pieces: dict[str, _Pieces] = {}  # values of rank 2 that are a Concat of these

    def rewrite(self) -> Graph:
        inputs = {}
        for name, value in self._graph.inputs.items():
            own = [piece for piece in self._columns if piece.source == name]
            for piece in own:
                shape = [axis_names(value)[0], piece.stop - piece.start]
                inputs[piece.name] = helper.make_tensor_value_info(piece.name, value.type.tensor_type.elem_type, shape)
            if own:
                self._define(name, [(piece.name, piece.stop - piece.start) for piece in own])
            else:
                inputs[name] = value
        for node in self._graph.nodes:
            if not any(name in self._pieces for name in node.input) or not self._push(node):
                self._editor.keep(node)
        return self._editor.finish(inputs=inputs)

    def _push(self, node: NodeProto) -> bool:
        kind, graph, editor = operator(node), self._graph, self._editor
        pieces = self._pieces.get(node.input[0])
        given = {entry.name: attribute(node, entry.name) for entry in node.attribute}
        if kind == "Gather" and graph.origin(node.input[0]) in graph.weights and not given.get("axis"):
            looked_up = [editor.add("Gather", node.input[0], name) for name, _ in self._pieces[node.input[1]]]
            editor.join(looked_up, 1, node.output[0])
        elif pieces and kind in _UNARY:
            self._define(node.output[0], [(editor.add(kind, name, **given), width) for name, width in pieces])
        elif kind in _BINARY:
            return self._arithmetic(node, given)
        elif pieces and kind == "Slice" and (span := sliced_columns(graph, node, sum(width for _, width in pieces))):
            self._define(node.output[0], self._span(pieces, *span))
        elif pieces and kind == "Split" and given.get("axis") in (1, -1):
            if (sizes := setting(graph, node, "split", 1)) is None:
                return False
            for output, span in zip(node.output, pairwise(accumulate(sizes.tolist(), initial=0)), strict=True):
                self._define(output, self._span(pieces, *span))
        elif pieces and kind == "Gather" and given.get("axis") in (1, -1):
            if (index := graph.constant(node.input[1])) is None or index.ndim > 1 or not index.size:
                return False
            total = sum(width for _, width in pieces)
            picked = [self._span(pieces, at % total, at % total + 1)[0] for at in index.ravel().tolist()]
            if index.ndim:
                self._define(node.output[0], picked)
            else:
                editor.add("Reshape", picked[0][0], editor.constant([-1]), output=node.output[0])
        else:
            return False
        return True

    def _arithmetic(self, node: NodeProto, given: dict[str, object]) -> bool:
        side = int(node.input[1] in self._pieces)
        pieces, constant = self._pieces[node.input[side]], self._graph.constant(node.input[1 - side])
        if constant is None or constant.ndim > 2 or constant.size != (*constant.shape[-1:], 1)[0]:
            return False
        results, start = [], 0
        for name, width in pieces:
            part = self._editor.constant(constant[..., start : start + width] if constant.size > 1 else constant, None)
            results.append((self._editor.add(node.op_type, *((part, name) if side else (name, part)), **given), width))  # type: ignore[arg-type]
            start += width
        self._define(node.output[0], results)
        return True

    def _span(self, pieces: _Pieces, start: int, stop: int) -> _Pieces:
        taken, editor = [], self._editor
        for name, width in pieces:
            first, last = max(start, 0), min(stop, width)
            if (first, last) == (0, width):
                taken.append((name, width))
            elif first < last:
                taken.append(
                    (editor.add("Slice", name, *(editor.constant([n]) for n in (first, last, 1))), last - first)
                )
            start, stop = start - width, stop - width
        return taken

    def _define(self, name: str, pieces: _Pieces) -> None:
        if len(pieces) == 1:
            self._editor.add("Identity", pieces[0][0], output=name)
        else:
            self._pieces[name] = pieces
            self._editor.join([piece for piece, _ in pieces], 1, name)
