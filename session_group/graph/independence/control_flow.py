"""If, Loop and Scan. A body is walked like the main graph, and sees the values outside it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from onnx import GraphProto

from session_group.graph.independence.sizes import ROWS, USERS, Size, counts_rows, may_be_negative, parts_of
from session_group.graph.independence.values import READS_COUNT, Call, UnprovenError, Value, replaced

WalkBody: TypeAlias = Callable[[GraphProto, Sequence[Value]], list[Value]]  # from a body's inputs to its outputs

_MOST_PASSES = 8


def _if(call: Call, walk: WalkBody) -> list[Value]:
    branches = call.attribute("then_branch"), call.attribute("else_branch")
    if (content := call[0].content) is not None and isinstance(condition := content.item(), int):
        return walk(branches[not condition], ())
    _require_common(call[0], "chooses its branch")
    return [_either(call, *pair) for pair in zip(*(walk(branch, ()) for branch in branches), strict=True)]


def _loop(call: Call, walk: WalkBody) -> list[Value]:
    body, going, states = call.attribute("body"), call.optional(1) or Value.holding(1), call.given(2)
    if call.optional(0) and (turns := call.entry(0)) in (ROWS, USERS) and not states:
        return _loop_over_rows(call, walk, turns, going)
    for value in filter(None, call.inputs[:2]):
        _require_common(value, "decides when to stop")
    (going, *states), stacked = _settle(call, lambda given: walk(body, [Value(()), *given]), [going, *states])
    _require_common(going, "decides when to stop")
    counted = call.optional(0) and _is_true(going) and not may_be_negative(call.entry(0))
    count = call.entry(0) if counted else call.unknown()
    return [*states, *(_stacked(value, 0, count) for value in stacked)]


def _loop_over_rows(call: Call, walk: WalkBody, turns: Size, going: Value) -> list[Value]:
    """Turn i may read row i and no other, and hands nothing on. What it reads is then one value, with no row axis."""
    still_going, *results = walk(call.attribute("body"), [Value((), positions=turns), going])
    if not (_is_true(going) and _is_true(still_going)):
        raise UnprovenError("may stop before the last candidate")
    if not all(isinstance(size, int) or parts_of(size, "input") for value in results for size in value.sizes):
        raise UnprovenError("gives each candidate a result whose shape may depend on the others or on its values")
    call.cleared.add(0)
    return [_stacked(value, 0, turns) for value in results]


def _scan(call: Call, walk: WalkBody) -> list[Value]:
    count, body = call.attribute("num_scan_inputs"), call.attribute("body")
    if call.opset < 9:
        raise UnprovenError("has a form that is not followed")
    states, scanned, steps = call.given()[:-count], call.given()[-count:], list[Value]()
    for value, given in zip(scanned, call.attribute("scan_input_axes", [0] * count), strict=True):
        (axis,) = value.axes([given])
        length = value.sizes[axis]
        steps.append(Value(replaced(value.sizes, axis), value.outer))
    states, stacked = _settle(call, lambda given: walk(body, [*given, *steps]), states)
    axes = call.attribute("scan_output_axes", [0] * len(stacked))
    return [*states, *(_stacked(value, axis, length) for value, axis in zip(stacked, axes, strict=True))]


def _settle(
    call: Call, turn: Callable[[list[Value]], list[Value]], states: list[Value]
) -> tuple[list[Value], list[Value]]:
    """What holds for a loop's states after any number of turns, and for the other results of each turn."""
    varying = set[Size]()  # the sizes that stand for whatever an axis has in some turn
    for _ in range(_MOST_PASSES):
        results = turn(states)
        wider = [_either(call, *pair, varying) for pair in zip(states, results, strict=False)]
        if all(map(_alike, states, wider)):
            return states, results[len(states) :]
        states = wider
    raise UnprovenError("has a state whose shape keeps changing")


def _either(call: Call, one: Value, other: Value, varying: set[Size] | None = None) -> Value:
    """What is true of a value that is one of these two, whichever it is for the whole batch."""
    if _alike(one, other):
        return one
    if fault := one.fault or other.fault:
        return Value(None, fault=fault)
    if any(value.holds_count or value.positions for value in (one, other)):
        raise UnprovenError(READS_COUNT)
    if one.is_common and other.is_common and (None in (one.shape, other.shape) or len(one.sizes) != len(other.sizes)):
        return Value(None)
    if len(one.sizes) != len(other.sizes) or one.outer != other.outer:
        raise UnprovenError("may give results of different shapes")
    shape, varying = [], set() if varying is None else varying
    for size, second in zip(one.sizes, other.sizes, strict=True):
        if size != second and (counts_rows(size) or counts_rows(second)):
            raise UnprovenError("may put the candidates on different axes")
        if size != second and size not in varying:
            varying.add(size := call.unknown())
        shape.append(size)
    return Value(tuple(shape), one.outer)


def _alike(one: Value, other: Value) -> bool:
    members = ("shape", "outer", "positions", "only_first", "fault")
    contents = np.array(one.content, object), np.array(other.content, object)
    return all(getattr(one, name) == getattr(other, name) for name in members) and np.array_equal(*contents)


def _stacked(value: Value, axis: int, count: Size) -> Value:
    if value.holds_count or value.positions:
        raise UnprovenError(READS_COUNT)
    if value.shape is None:
        return value
    axis %= len(value.shape) + 1
    return replace(value, shape=(*value.shape[:axis], count, *value.shape[axis:]), content=None)


def _is_true(value: Value) -> bool:
    return value.content is not None and value.content.item() == 1


def _require_common(value: Value, action: str) -> None:
    if value.fault:
        raise UnprovenError(f"{action} by a value for which {value.fault}")
    if not value.is_common:
        raise UnprovenError(f"{action} by the candidates or their number")


CONTROL_FLOW: dict[str, Callable[[Call, WalkBody], list[Value]]] = {"If": _if, "Loop": _loop, "Scan": _scan}
