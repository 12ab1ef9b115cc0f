"""Pairs the initializers of two exports by their place in the graph.

Both graphs are walked back from their outputs in step. Inner names and the order of nodes play no part, so whenever the
walk succeeds, the old graph with the paired values computes what the new one does.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from session_group.graph.graph import operator


class _DifferentError(Exception):
    pass


class _Scope:
    def __init__(self, graph: GraphProto, outer: "_Scope | None" = None) -> None:
        self.outer = outer
        self.inputs = {value.name: position for position, value in enumerate(graph.input)}
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        self.makers = {name: (node, place) for node in graph.node for place, name in enumerate(node.output) if name}
        self.partner: _Scope | None = None

    def find(self, name: str) -> "_Value":
        """Where a name is defined, behind any Identity nodes."""
        scope = self
        while True:
            if name in scope.makers and operator(node := scope.makers[name][0]) == "Identity":
                name = node.input[0]
            elif scope.outer is None or name in scope.makers or name in scope.inputs or name in scope.tensors:
                return _Value(scope, name)
            else:
                scope = scope.outer


class _Value(NamedTuple):
    scope: _Scope
    name: str


def match(old: onnx.ModelProto, new: onnx.ModelProto) -> list[tuple[str, str]] | None:
    """Pairs of old and new names, or None if the graphs differ. Both are `Export.model`s with no cycle.

    A name is in several pairs where only one of the exports merged equal initializers.
    """
    if _outline(old) != _outline(new):
        return None
    tops = _Scope(old.graph), _Scope(new.graph)
    tops[0].partner = tops[1]
    pending = [(tops[0].find(value.name), tops[1].find(value.name)) for value in old.graph.output]
    seen: set[tuple[_Value, _Value]] = set()
    walked: set[tuple[int, int]] = set()
    pairs = []
    try:
        while pending:
            if (pair := pending.pop()) in seen:
                continue
            seen.add(pair)
            (here, name), (there, other) = pair
            _require(here.partner is there)
            if name in here.makers and other in there.makers:
                (node, place), (twin, twin_place) = here.makers[name], there.makers[other]
                _require(place == twin_place)
                if (id(node), id(twin)) not in walked:
                    walked.add((id(node), id(twin)))
                    pending.extend(_operands(node, here, twin, there))
            elif name in here.inputs and other in there.inputs:
                _require(here.inputs[name] == there.inputs[other] if here.outer else name == other)
            elif name in here.tensors and other in there.tensors:
                _require(_nameless(here.tensors[name]) == _nameless(there.tensors[other]))
            else:
                _require(not any(each.name in names for each in pair for names in _definitions(each.scope)))
                pairs.append((name, other))
    except _DifferentError:
        return None
    return pairs


def _definitions(scope: _Scope) -> tuple[Iterable[str], ...]:
    return scope.makers, scope.inputs, scope.tensors


def _operands(node: NodeProto, here: _Scope, twin: NodeProto, there: _Scope) -> Iterator[tuple[_Value, _Value]]:
    _require((operator(node), node.overload, len(node.output)) == (operator(twin), twin.overload, len(twin.output)))
    _require(list(map(bool, node.input)) == list(map(bool, twin.input)))
    yield from ((here.find(a), there.find(b)) for a, b in zip(node.input, twin.input, strict=True) if a)
    others = {entry.name: entry for entry in twin.attribute}
    _require(others.keys() == {entry.name for entry in node.attribute})
    for entry in node.attribute:
        other = others[entry.name]
        _require(entry.type == other.type)
        if entry.type == AttributeProto.GRAPH:
            _require((len(entry.g.input), len(entry.g.output)) == (len(other.g.input), len(other.g.output)))
            _require(entry.g.sparse_initializer == other.g.sparse_initializer)
            inner, twin_inner = _Scope(entry.g, here), _Scope(other.g, there)
            inner.partner = twin_inner
            for a, b in zip(entry.g.output, other.g.output, strict=True):
                yield inner.find(a.name), twin_inner.find(b.name)
        elif entry.type == AttributeProto.TENSOR:
            _require(_nameless(entry.t) == _nameless(other.t))
        else:
            _require(entry.SerializeToString() == other.SerializeToString())


def _outline(model: onnx.ModelProto) -> tuple[object, ...]:
    """What callers see of a model, and what the walk does not reach."""
    return (
        {value.name: _declared(value) for value in model.graph.input},
        [(value.name, _declared(value)) for value in model.graph.output],
        {entry.domain: entry.version for entry in model.opset_import},
        list(model.functions),
        list(model.graph.sparse_initializer),
    )


def _declared(value: ValueInfoProto) -> object:
    if not value.type.HasField("tensor_type"):
        return value.type
    tensor = value.type.tensor_type
    return tensor.elem_type, tensor.HasField("shape"), [dim.dim_value or None for dim in tensor.shape.dim]


def _nameless(tensor: TensorProto) -> bytes:
    copy = TensorProto()
    copy.CopyFrom(tensor)
    for field in ("name", "doc_string", "metadata_props"):
        copy.ClearField(field)
    return copy.SerializeToString(deterministic=True)


def _require(same: bool) -> None:
    if not same:
        raise _DifferentError
