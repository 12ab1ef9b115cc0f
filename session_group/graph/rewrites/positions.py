"""Computes only the position of a sequence that is kept.

A transformer ranker reads one position of its last layer, as in `out[:, -1]`. Everything after that layer's
attention treats positions apart, so it can be given that position alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto

from session_group.graph.editor import TO_THE_END, Editor, setting, slice_spans
from session_group.graph.facts import Facts
from session_group.graph.graph import Graph, attribute, operator
from session_group.graph.independence.sizes import Size, Sizes
from session_group.graph.rewrites.split import is_linear_layer

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Erf"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Sigmoid", "HardSigmoid", "Softplus", "Tanh", "Clip"}
    | {"Identity", "Cast"}
)
_REDUCTIONS = frozenset({"ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"})


class _Pick(NamedTuple):
    node: NodeProto
    axis: int  # from the end, as broadcasting counts; never the last axis or the first
    position: int
    length: Size
    may_be_empty: bool  # a Slice takes nothing from an empty sequence, which a Gather refuses


def narrow_positions(graph: Graph, facts: Facts) -> tuple[Graph, int]:
    """The same function of the same inputs, and how many matrix products now see one position."""
    picks = {pick.node.output[0]: pick for pick in _picks(graph, facts)}
    editor, count = Editor(graph, "positions"), 0
    for node in graph.nodes:
        pick = picks.get(node.output[0])
        region = _region(graph, facts, pick) if pick else []
        if not pick or not (products := sum(operator(member) == "MatMul" for member in region)):
            editor.keep(node)
            continue
        narrow: dict[str, str] = {}
        for member in region:
            for name in filter(None, member.input):
                if name not in narrow and _has_positions(graph, facts, member, name, pick):
                    axis = len(_shape(graph, facts, name) or ()) + pick.axis
                    narrow[name] = _take(editor, name, axis, pick)
            narrow[member.output[0]] = editor.copy(member, narrow)
        source = narrow[node.input[0]]
        if len(facts[node.output[0]].shape) == (rank := len(facts[node.input[0]].shape)):
            editor.add("Identity", source, output=node.output[0])
        else:
            editor.add("Gather", source, editor.constant(0), axis=rank + pick.axis, output=node.output[0])
        count += products
    return editor.finish(), count


def _take(editor: Editor, name: str, axis: int, pick: _Pick) -> str:
    if pick.may_be_empty:
        end = pick.position + 1 or TO_THE_END
        return editor.add("Slice", name, *(editor.constant([n]) for n in (pick.position, end, axis)))
    return editor.add("Gather", name, editor.constant([pick.position]), axis=axis)


def _picks(graph: Graph, facts: Facts) -> Iterator[_Pick]:
    for node in graph.nodes:
        if operator(node) not in ("Gather", "Slice") or not (data := facts.get(node.input[0])):
            continue
        found, rank = _position(graph, node), len(data.shape)
        if found is None or node.output[0] not in facts or rank < 3:
            continue
        axis, position, length = found[0] % rank, found[1], data.sizes[found[0]]
        if 0 < axis < rank - 1 and length != 1:
            exists = isinstance(length, int) and -length <= position < length
            yield _Pick(node, axis - rank, position, length, operator(node) == "Slice" and not exists)


def _position(graph: Graph, node: NodeProto) -> tuple[int, int] | None:
    """The axis and the one position on it that a Gather or a Slice takes."""
    if operator(node) == "Gather":
        index = graph.constant(node.input[1])
        if index is None or index.shape not in ((), (1,)):
            return None
        return attribute(node, "axis", 0), int(index.item())
    if not (spans := slice_spans(graph, node)) or len(spans) > 1:
        return None
    axis, start, end = spans[0]
    return (axis, start) if (end >= TO_THE_END if start == -1 else end == start + 1) else None


def _region(graph: Graph, facts: Facts, pick: _Pick) -> list[NodeProto]:
    """The nodes, in order, that treat positions apart and whose results reach nothing but the pick."""
    inside, region = {pick.node.output[0]}, []
    for node in reversed(graph.nodes):
        name = node.output[0]
        readers, fact = graph.consumers.get(name, []), facts.get(name)
        if not readers or name in graph.outputs or any(reader.output[0] not in inside for reader in readers):
            continue
        # Where two lengths meet, one may be broadcast or refused, so that node still sees them whole.
        lengths = {_length(graph, facts, source, pick) for source in _per_position(node)}
        fits = fact and len(fact.sizes) > -pick.axis and lengths - {1} == {pick.length}
        wanted = all(r is pick.node or _has_positions(graph, facts, r, name, pick) for r in readers)
        if fits and wanted and not any(node.output[1:]) and _keeps_positions_apart(graph, facts, node):
            inside.add(name)
            region.append(node)
    return region[::-1]


def _keeps_positions_apart(graph: Graph, facts: Facts, node: NodeProto) -> bool:
    kind = operator(node)
    if kind == "MatMul":
        return is_linear_layer(graph, node) and node.input[0] in facts
    if kind in _ELEMENTWISE:
        return all(_shape(graph, facts, name) is not None for name in filter(None, node.input))
    if not node.input or node.input[0] not in facts:
        return False
    last = ([-1], [len(facts[node.input[0]].shape) - 1])
    if kind == "LayerNormalization":
        vectors = all(len(_shape(graph, facts, name) or ()) == 1 for name in filter(None, node.input[1:]))
        return vectors and [attribute(node, "axis", -1)] in last
    axes = setting(graph, node, "axes", 1) if kind in _REDUCTIONS else None
    return axes is not None and axes.ravel().tolist() in last and attribute(node, "keepdims", 1) == 1


def _has_positions(graph: Graph, facts: Facts, node: NodeProto, name: str, pick: _Pick) -> bool:
    """Whether an input of a node in the region runs along the sequence, and is not just broadcast over it."""
    return name in _per_position(node) and _length(graph, facts, name, pick) == pick.length


def _per_position(node: NodeProto) -> list[str]:
    return list(filter(None, node.input if operator(node) in _ELEMENTWISE else node.input[:1]))


def _length(graph: Graph, facts: Facts, name: str, pick: _Pick) -> Size:
    shape = _shape(graph, facts, name) or ()
    return shape[pick.axis] if len(shape) >= -pick.axis else 1


def _shape(graph: Graph, facts: Facts, name: str) -> Sizes | None:
    if name in facts:
        return facts[name].sizes
    if weight := graph.weights.get(origin := graph.origin(name)):
        return weight.shape
    return None if (constant := graph.constant(origin)) is None else constant.shape
