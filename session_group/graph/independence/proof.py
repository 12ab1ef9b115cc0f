"""The questions asked of a graph: are its rows independent and, if not, how do the axes of its inputs relate?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from session_group.graph.graph import Graph, operator
from session_group.graph.independence.sizes import ROWS, USERS, Size, cancel, input_axis, parts_of
from session_group.graph.independence.values import Value
from session_group.graph.independence.walk import Walk
from session_group.graph.lookups import Lookups
from session_group.graph.ports import axis_names, port
from session_group.plan import OWNER, USER_PREFIX, Axis, Length
from session_group.tensors import quote


@dataclass(frozen=True)
class Proof:
    obstacle: str | None  # why the rows are not shown to be independent
    values: Mapping[str, Value]
    min_rows: int  # it holds from this many rows on
    lengths: tuple[Length, ...]  # it holds for requests that have these, and the graph runs no other


def prove(graph: Graph, lengths: tuple[Length, ...] | None = None) -> Proof:
    """Takes the first axis of every input to count the rows, or the users if the input is on their side.

    A rewritten graph is given the `lengths` of its original, since the node that demanded them may be gone.
    """
    known = {length.axis: length.equals for length in lengths or ()}
    while True:
        walk = Walk(graph, {name: _input(graph, name, known) for name in graph.inputs})
        if lengths is not None or not _learn(known, walk.findings.equal):
            break
    obstacle = next(_obstacles(graph, walk.values), None)
    return Proof(obstacle, walk.values, walk.findings.min_rows, _as_lengths(known))


def required_lengths(graph: Graph) -> tuple[Length, ...]:
    """As in a proof, for a graph that has none and whose inputs may have unequal numbers of rows.

    They are worth checking: ONNX Runtime lets an empty input to Concat have any shape, and leaves that part of the
    result holding whatever the memory held before.
    """
    known: dict[Axis, Axis | int] = {}
    _learn(known, _walk_apart(graph).findings.equal)
    lengths = _as_lengths(known)
    return tuple(one for one in lengths if one.axis.number and (isinstance(one.equals, int) or one.equals.number))


def aligned_inputs(graph: Graph) -> tuple[tuple[str, ...], ...]:
    """Groups of inputs whose first axes are one and the same, so that one row among them can stand for many.

    This needs no independence. The axes are one if they meet in some node or, where shapes cannot be followed
    through the whole graph, if they are declared under one name.
    """
    shapes = {name: port(value, "input").shape for name, value in graph.inputs.items()}
    free = [name for name, shape in shapes.items() if (shape or ())[:1] == (-1,) and name in graph.consumers]
    walk = _walk_apart(graph)
    ties = [_members(cancel(*pair)) for pair in (*walk.findings.equal, *walk.findings.aligned)]
    if any(value.shape is None for name, value in walk.values.items() if name in graph.sources):
        declared = {name: axis_names(graph.inputs[name])[0] for name in free}
        ties += [{input_axis(n, 0) for n in free if declared[n] == axis} for axis in declared.values() if axis]
    joined: list[set[Size]] = []
    for tie in ties:
        joined = [sizes for sizes in joined if not sizes & tie] + [tie.union(*(s for s in joined if s & tie))]
    groups = [[name for name in free if input_axis(name, 0) in sizes] for sizes in joined]

    # Beside a flat list, other integers may be its offsets or lengths, and repeating those would change the list.
    if free not in groups or any(operator(node) == "Loop" for node in graph.nodes):
        ids = {name for site in Lookups(graph).sites if len(site.inputs) == 1 for name in site.inputs}
        bounds = {n for n in free if shapes[n] == (-1,) and "INT" in port(graph.inputs[n], "input").datatype} - ids
        groups = [[name for name in group if name not in bounds] for group in groups]
    return tuple(sorted(tuple(group) for group in groups if len(group) > 1))


def _walk_apart(graph: Graph) -> Walk:
    """With each input's first axis as a length of its own, so that the rules only follow shapes."""
    return Walk(graph, {name: _input(graph, name, {}, input_axis(name, 0)) for name in graph.inputs})


def _input(graph: Graph, name: str, known: Mapping[Axis, Axis | int], first: Size | None = None) -> Value:
    if (declared := port(graph.inputs[name], "input").shape) is None:
        return Value(None, fault=f"input {quote(name)} has no declared shape")
    given, shape = name.removeprefix(USER_PREFIX), list[Size]()
    for axis, size in enumerate(declared):
        if size < 0 and axis == 0:
            shape.append(first or (ROWS if name == given else USERS))
        else:
            length = size if size >= 0 else _resolved(known, Axis(given, axis))
            shape.append(length if isinstance(length, int) else input_axis(*length))
    return Value(tuple(shape), outer=1, positions=USERS if name == OWNER else None)


def _resolved(known: Mapping[Axis, Axis | int], length: Axis | int) -> Axis | int:
    while isinstance(length, Axis) and length in known:
        length = known[length]
    return length


def _as_lengths(known: Mapping[Axis, Axis | int]) -> tuple[Length, ...]:
    return tuple(Length(axis, _resolved(known, axis)) for axis in known)


def _learn(known: dict[Axis, Axis | int], equal: list[tuple[Size, Size]]) -> bool:
    """Adds what these equations say about the inputs' lengths. Returns whether anything was new."""
    before = len(known)
    for pair in equal:
        sides = [size if isinstance(size, int) else parts_of(size, "input") for size in cancel(*pair)]
        if () not in sides:
            one, other = (_resolved(known, side if isinstance(side, int) else Axis(*side)) for side in sides)
            if one != other and isinstance(other, Axis):
                known[other] = one
            elif one != other and isinstance(one, Axis):
                known[one] = other
    return len(known) > before


def _obstacles(graph: Graph, values: Mapping[str, Value]) -> Iterator[str]:
    for name in graph.outputs:
        value = values.get(name, Value(None))
        if value.fault:
            yield value.fault
        elif value.positions:
            yield f"output {quote(name)} holds the candidates' places in the list"
        elif (value.shape or ())[:1] != (ROWS,):
            yield f"output {quote(name)} does not have a row for each row of the inputs"


def _members(pair: tuple[Size, Size]) -> set[Size]:
    """The sizes that meet, with those that were broadcast to make them."""
    return {one for size in pair for one in parts_of(size, "broadcast") or (size,) if one != 1}
