"""Pairs the initializers of two exports by their place in the graph.

Both graphs are walked back from their outputs in step. Inner names, the order of nodes, and the order of an If's
results or a Loop's variables play no part. Whenever the walk succeeds, the old graph with the paired values computes
what the new one does.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from session_group.graph.graph import operator
from session_group.tensors import quote

_LOOP_CONTROLS = 2  # a Loop's count and condition come before its variables, in its inputs and in its body's


class NoDeltaError(Exception):
    """Only a full version can hold an export. The message says why."""


class _DifferentError(Exception):
    pass


class _Scope:
    def __init__(self, graph: GraphProto, outer: "_Scope | None" = None, owner: NodeProto | None = None) -> None:
        self.outer, self.owner = outer, owner
        self.outputs = [value.name for value in graph.output]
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


_Pair: TypeAlias = tuple[_Value, _Value]


def match(old: onnx.ModelProto, new: onnx.ModelProto) -> list[tuple[str, str]]:
    """Pairs of old and new names. Both are `Export.model`s with no cycle. Raises NoDeltaError if the graphs differ.

    A name is in several pairs where only one of the exports merged equal initializers.
    """
    for (part, before), after in zip(_outline(old).items(), _outline(new).values(), strict=True):
        if before != after:
            raise NoDeltaError(f"the model's {part} changed")
    tops = _Scope(old.graph), _Scope(new.graph)
    tops[0].partner = tops[1]
    walk, seen = _Walk(), set[_Pair]()
    pending = [(tops[0].find(value.name), tops[1].find(value.name)) for value in old.graph.output]
    while pending:
        if (pair := pending.pop()) not in seen:
            seen.add(pair)
            try:
                pending.extend(walk.behind(pair))
            except _DifferentError:
                scope, name = pair[1]
                maker = f" ({quote(scope.makers[name][0].op_type)})" if name in scope.makers else ""
                raise NoDeltaError(f"the graph changed, at value {quote(name)}{maker}") from None
    return walk.initializers


class _Walk:
    def __init__(self) -> None:
        self.initializers: list[tuple[str, str]] = []
        self._subgraphs: dict[tuple[int, int], list[tuple[_Scope, _Scope]]] = {}  # of each pair of nodes walked

    def behind(self, pair: _Pair) -> Iterator[_Pair]:
        """The values that must be equal for these two to be."""
        (here, name), (there, other) = pair
        _require(here.partner is there)
        if name in here.makers and other in there.makers:
            (node, place), (twin, twin_place) = here.makers[name], there.makers[other]
            if (id(node), id(twin)) not in self._subgraphs:
                yield from self._operands(node, here, twin, there)
            if operator(node) not in ("If", "Loop"):
                _require(place == twin_place)
                return
            for inner, twin_inner in self._subgraphs[id(node), id(twin)]:
                yield from _results(inner, place, twin_inner, twin_place)
        elif name in here.inputs and other in there.inputs:
            place, twin_place = here.inputs[name] - _LOOP_CONTROLS, there.inputs[other] - _LOOP_CONTROLS
            if here.owner and operator(here.owner) == "Loop" and min(place, twin_place) >= 0:
                yield from _results(here, place, there, twin_place)
            else:
                _require(place == twin_place if here.outer else name == other)
        elif name in here.tensors and other in there.tensors:
            _require(_nameless(here.tensors[name]) == _nameless(there.tensors[other]))
        else:
            _require(not any(each.name in names for each in pair for names in _definitions(each.scope)))
            self.initializers.append((name, other))

    def _operands(self, node: NodeProto, here: _Scope, twin: NodeProto, there: _Scope) -> Iterator[_Pair]:
        """What all of two nodes' outputs depend on."""
        kind = operator(node)
        _require((kind, node.overload, len(node.output)) == (operator(twin), twin.overload, len(twin.output)))
        _require(list(map(bool, node.input)) == list(map(bool, twin.input)))
        inputs = list(zip(node.input, twin.input, strict=True))[: _LOOP_CONTROLS if kind == "Loop" else None]
        yield from ((here.find(a), there.find(b)) for a, b in inputs if a)
        subgraphs = self._subgraphs[id(node), id(twin)] = []
        others = {entry.name: entry for entry in twin.attribute}
        _require(others.keys() == {entry.name for entry in node.attribute})
        for entry in node.attribute:
            other = others[entry.name]
            _require(entry.type == other.type)
            if entry.type == AttributeProto.GRAPH:
                _require((len(entry.g.input), len(entry.g.output)) == (len(other.g.input), len(other.g.output)))
                _require(entry.g.sparse_initializer == other.g.sparse_initializer)
                inner, twin_inner = _Scope(entry.g, here, node), _Scope(other.g, there, twin)
                inner.partner = twin_inner
                subgraphs.append((inner, twin_inner))
                in_order = {"If": 0, "Loop": 1}.get(kind)  # a Loop's body gives its condition first
                for a, b in list(zip(inner.outputs, twin_inner.outputs, strict=True))[:in_order]:
                    yield inner.find(a), twin_inner.find(b)
            elif entry.type == AttributeProto.TENSOR:
                _require(_nameless(entry.t) == _nameless(other.t))
            else:
                _require(entry.SerializeToString() == other.SerializeToString())


def _results(inner: _Scope, place: int, twin_inner: _Scope, twin_place: int) -> Iterator[_Pair]:
    """What makes one result of an If or a Loop. A Loop's variables are equal if they start and are updated alike."""
    sides = [_result(inner, place), _result(twin_inner, twin_place)]
    _require(len(sides[0]) == len(sides[1]))
    return zip(*sides, strict=True)


def _result(inner: _Scope, place: int) -> list[_Value]:
    assert inner.owner and inner.outer
    is_loop = operator(inner.owner) == "Loop"
    _require(place + is_loop < len(inner.outputs))
    starts = inner.owner.input[_LOOP_CONTROLS:][place : place + 1] if is_loop else []
    return [inner.find(inner.outputs[place + is_loop]), *map(inner.outer.find, starts)]


def _definitions(scope: _Scope) -> tuple[Iterable[str], ...]:
    return scope.makers, scope.inputs, scope.tensors


def _outline(model: onnx.ModelProto) -> dict[str, object]:
    """What callers see of a model, and what the walk does not reach."""
    return {
        "inputs": {value.name: _declared(value) for value in model.graph.input},
        "outputs": [(value.name, _declared(value)) for value in model.graph.output],
        "operator sets": {entry.domain: entry.version for entry in model.opset_import},
        "functions": list(model.functions),
        "sparse initializers": list(model.graph.sparse_initializer),
    }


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
