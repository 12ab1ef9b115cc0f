"""Operators that read shapes, make tensors of a given shape, or move entries without looking at them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from session_group.graph.independence.sizes import (
    ROWS,
    USERS,
    Sizes,
    add,
    counts_rows,
    divide,
    divide_exactly,
    may_be_negative,
    multiply,
    opaque,
    per_row,
)
from session_group.graph.independence.values import (
    ALONG_ROWS,
    MAX_CONTENT,
    Call,
    Rule,
    UnprovenError,
    Value,
    replaced,
)

_REGROUPS = "may put entries of several candidates in one row"


def _constant(call: Call) -> Value:
    value = helper.get_attribute_value(call.node.attribute[0])
    if not isinstance(value, TensorProto):
        return Value.of(np.array(value)) if isinstance(value, int | float | bytes | list) else Value(None)
    return Value.of(numpy_helper.to_array(value))


def _shape(call: Call) -> Value:
    return Value.holding(call[0].sizes[call.attribute("start", 0) : call.attribute("end")])


def _target(call: Call, position: int, name: str = "") -> Sizes:
    """A shape that is given as an input. Here alone may the number of rows be read."""
    call.cleared.add(position)
    return tuple(call.entries(position, name) or ())


def _small(shape: Sizes) -> tuple[int, ...] | None:
    numbers = tuple(size for size in shape if isinstance(size, int) and size >= 0)
    return numbers if len(numbers) == len(shape) and np.prod(numbers, dtype=object) <= MAX_CONTENT else None


def _constant_of_shape(call: Call) -> Value:
    shape, fill = _target(call, 0), call.attribute("value")
    if fill is None or (small := _small(shape)) is None:
        return Value(shape)
    return Value.of(np.full(small, numpy_helper.to_array(fill).reshape(())))


def _range(call: Call) -> Value:
    start, limit, step = map(call.entry, range(3))
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int) and step:
        count = len(steps := range(start, limit, step))
        return Value.holding(list(steps)) if count <= MAX_CONTENT else Value((count,))
    if (start, step) == (0, 1) and limit in (ROWS, USERS):
        call.cleared.add(1)
        return Value((limit,), positions=limit)
    whole = (start, step) == (0, 1) and not may_be_negative(limit)
    return Value((limit if whole else opaque("range", start, limit, step),))


def reshaped(call: Call, shape: Sizes, position: int = 0) -> Value:
    """An input's entries in the same order. Each row's must still lie at places of its own along one axis."""
    value = call[position]
    if value.content is not None and (small := _small(shape)) is not None:
        return Value.holding(value.content, small)
    result = Value(shape)
    if value.axis is not None:
        if result.axis is None or (share := per_row(shape[result.axis])) is None:
            raise UnprovenError(_REGROUPS)
        before = multiply([*value.sizes[: value.axis], value.outer or 1])
        outer = divide_exactly(before, multiply(shape[: result.axis]))
        if outer is None or divide_exactly(share, outer) is None:
            raise UnprovenError(_REGROUPS)
        result = Value(shape, outer)
    elif result.axis is not None:
        raise UnprovenError(_REGROUPS)
    return _with_positions(call, result, position)


def _with_positions(call: Call, result: Value, position: int = 0) -> Value:
    if call[position].positions is None or call[position].only_first:
        return result
    call.cleared.add(position)
    return replace(result, positions=call[position].positions)


def _reshape(call: Call) -> Value:
    given, copies = call[0].sizes, not call.attribute("allowzero", 0)
    shape = tuple(given[n] if size == 0 and copies else size for n, size in enumerate(_target(call, 1, "shape")))
    if -1 in shape:
        rest = multiply(size for size in shape if size != -1)
        for count in (ROWS, USERS):  # so that an uneven division does not seem to depend on the number of rows
            if (whole := divide_exactly(multiply(given), count)) and (part := divide_exactly(rest, count)):
                return reshaped(call, replaced(shape, shape.index(-1), divide(whole, part)))
        return reshaped(call, replaced(shape, shape.index(-1), divide(multiply(given), rest)))
    call.findings.equal.append((multiply(given), multiply(shape)))
    return reshaped(call, shape)


def _flatten(call: Call) -> Value:
    shape, axis = call[0].sizes, call.attribute("axis", 1)
    return reshaped(call, (multiply(shape[:axis]), multiply(shape[axis:])))


def _squeeze(call: Call) -> Value:
    shape = call[0].sizes
    if axes := call.numbers(1, "axes"):
        dropped = call[0].axes(axes)
        return reshaped(_with_ones(call, dropped), tuple(size for n, size in enumerate(shape) if n not in dropped))
    if any(not isinstance(size, int) and size not in (ROWS, USERS) and abs(size.factor) == 1 for size in shape):
        raise UnprovenError("has no axes, so it drops a length that happens to be 1")
    if ROWS in shape or USERS in shape:
        call.findings.min_rows = 2
    return reshaped(call, tuple(size for size in shape if size != 1))


def _with_ones(call: Call, axes: Sequence[int]) -> Call:
    """A call whose first input is known to have one place along these axes, since the node refuses any other."""
    shape = tuple(call.same(size, 1) if axis in axes else size for axis, size in enumerate(call[0].sizes))
    return replace(call, inputs=[replace(call[0], shape=shape)])


def _unsqueeze(call: Call) -> Value:
    shape, axes = list(call[0].sizes), call.numbers(1, "axes") or []
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshaped(call, tuple(shape))


def _transpose(call: Call) -> Value:
    value = call[0]
    order = call.attribute("perm") or range(len(value.sizes))[::-1]
    if value.content is not None:
        return Value.holding(value.content.transpose(order))
    return _with_positions(call, Value(tuple(value.sizes[axis] for axis in order)))


def _expand(call: Call) -> Value:
    shape = call.broadcast(call[0].sizes, _target(call, 1))
    if (content := call[0].content) is not None and (small := _small(shape)) is not None:
        return Value.holding(np.broadcast_to(content, small))
    return _with_positions(call, Value(shape))


def _tile(call: Call) -> Value:
    value, repeats = call[0], _target(call, 1)
    shape = tuple(map(multiply, zip(value.sizes, repeats, strict=True)))
    return Value(shape, None if value.axis is None else multiply([repeats[value.axis], value.outer or 1]))


def _concat(call: Call) -> Value:
    values = call.given()
    contents = [value.content for value in values if value.content is not None]
    if len(contents) == len(values) and sum(content.size for content in contents) <= MAX_CONTENT:
        return Value.holding(np.concatenate(contents, call.attribute("axis")))
    if len(values) == 1:
        return _with_positions(call, Value(values[0].shape))
    # An input that adds nothing may have any other sizes.
    values = [value for value in values if value.sizes[call.attribute("axis")] != 0] or values
    (axis,) = {axis for value in values for axis in value.axes([call.attribute("axis")])}
    others = replaced(values[0].sizes, axis)
    for value in values[1:]:
        others = tuple(call.same(*pair) for pair in zip(others, replaced(value.sizes, axis), strict=True))
    result = Value((*others[:axis], add(value.sizes[axis] for value in values), *others[axis:]))
    first = call[0]
    if first.positions and axis == len(others) and (first.only_first or first.sizes[axis] == 1):
        call.cleared.add(0)  # indices for GatherND or ScatterND, as in `x[arange(rows), last]`
        return replace(result, positions=first.positions, only_first=True)
    return result


def _split(call: Call) -> list[Value]:
    value, count = call[0], len(call.node.output)
    (axis,) = value.axes([call.attribute("axis", 0)])
    total, parts = value.sizes[axis], call.entries(1, "split")
    if parts:
        call.same(total, add(parts))
    elif isinstance(total, int):
        most = -(-total // count)
        parts = [min(most, total - most * n) for n in range(count)]
    else:
        parts = [divide_exactly(total, count) or call.unknown() for _ in range(count)]
    if value.content is not None and (small := _small(tuple(parts))) is not None:
        return [Value.holding(part) for part in np.split(value.content, np.cumsum(small)[:-1], axis)]
    return [Value(replaced(value.sizes, axis, part)) for part in parts]


def _pad(call: Call) -> Value:
    shape, pads = list(call[0].sizes), call.entries(1, "pads") or []
    call.require_common(1)
    axes = call.numbers(3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (before, after) != (0, 0):
            if counts_rows(shape[axis]):
                raise UnprovenError(ALONG_ROWS)
            shape[axis] = add([shape[axis], before, after])
    return Value(tuple(shape))


RULES: dict[str, Rule] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": _shape,
    "Size": lambda call: Value.holding(multiply(call[0].sizes)),
    "Range": _range,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Concat": _concat,
    "Split": _split,
    "Pad": _pad,
}
