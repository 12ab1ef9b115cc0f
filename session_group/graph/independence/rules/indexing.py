"""Operators that pick or overwrite entries by index."""

import numpy as np

from session_group.graph.independence.rules.layout import reshaped
from session_group.graph.independence.sizes import Size, add, counts_rows, may_be_negative, multiply, opaque, parts_of
from session_group.graph.independence.values import (
    MAX_CONTENT,
    READS_COUNT,
    Call,
    Rule,
    UnprovenError,
    Value,
    replaced,
)

_ENDLESS = 2**31 - 1  # no axis is longer
_OTHER_ROWS = "picks candidates by their place in the list"


def _slice(call: Call) -> Value:
    value, starts, ends = call[0], call.entries(1, "starts") or [], call.entries(2, "ends") or []
    axes, steps = call.numbers(3, "axes") or range(len(starts)), call.numbers(4) or [1] * len(starts)
    shape, content = list(value.sizes), value.content
    call.cleared.update((1, 2))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= _ENDLESS)):
            continue
        if any(map(counts_rows, (size, start, end))):
            raise UnprovenError(_OTHER_ROWS if counts_rows(size) else READS_COUNT)
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            taken = _taken(size, start, end, step)
            shape[axis], content = len(taken), None if content is None else content.take(np.array(taken, int), axis)
        else:
            shape[axis], content = _sliced_size(size, start, end, step), None
    return Value(tuple(shape)) if content is None else Value.holding(content)


def _taken(size: int, start: int, end: int, step: int) -> range:
    if step < 0:  # unlike Python, ONNX then moves a start that lies before the first place onto it
        start, end = max(start, -size), -size - 1 if end in (_ENDLESS, 2**63 - 1) else end
    return range(size)[start:end:step]


def _sliced_size(size: Size, start: Size, end: Size, step: int) -> Size:
    if (start, step) == (0, 1) and isinstance(size, int) and size > 1 and not may_be_negative(end):
        return opaque("at most", end, size)
    if step == 1 and isinstance(start, int) and isinstance(end, int):
        terms = parts_of(size, "sum")  # a history with the candidate joined to it is known to be that long at least
        least = 0 if may_be_negative(size) else sum(term for term in terms if isinstance(term, int))
        if abs(start) <= least and (abs(end) <= least or end >= _ENDLESS):
            length = add([size] * ((end < 0 or end >= _ENDLESS) - (start < 0)) + [end * (end < _ENDLESS) - start])
            if (start >= 0 or end < 0 or end >= _ENDLESS) and not may_be_negative(length):
                return length
    return opaque("slice", size, start, end, step)


def _own_rows(call: Call, size: Size) -> None:
    """Raises unless the second input indexes an axis of this size with the number of its own row."""
    if call[1].positions != size:
        raise UnprovenError(_OTHER_ROWS)
    call.cleared.add(1)


def _gather(call: Call) -> Value:
    data, indices = call[0], call[1]
    axis = call.attribute("axis", 0) % len(data.sizes)
    if data.content is not None and indices.content is not None and data.content.size * indices.content.size:
        known = all(isinstance(index, int) for index in indices.content.flat)
        if known and (taken := np.array(data.content.take(indices.content.astype(int), axis))).size <= MAX_CONTENT:
            return Value.holding(taken)
    if axis == data.axis:
        _own_rows(call, 0 if indices.only_first else data.sizes[axis])
    return Value(replaced(data.sizes, axis, *indices.sizes))


def _require_aligned(call: Call, axis: int) -> None:
    """Along every axis but one, GatherElements and ScatterElements pair equal places of their inputs."""
    call[0].axes([axis])
    for value in call.given(1):
        for other, pair in enumerate(zip(call[0].sizes, value.sizes, strict=True)):
            if other == axis % len(value.sizes):
                continue
            call.findings.aligned.append(pair)
            if any(map(counts_rows, pair)):
                call.same(*pair)


def _gather_elements(call: Call) -> Value:
    _require_aligned(call, call.attribute("axis", 0))
    return Value(call[1].shape)


def _scatter_elements(call: Call) -> Value:
    _require_aligned(call, call.attribute("axis", 0))
    return Value(call[0].shape)


def _index_depth(call: Call, batch_axes: int) -> int:
    """How many axes of the data the indices of a GatherND or ScatterND address."""
    data, indices = call[0], call[1]
    if not isinstance(depth := indices.sizes[-1], int):
        raise UnprovenError("has indices of unknown depth")
    if data.axis is not None and batch_axes <= data.axis < batch_axes + depth:
        first_alone = data.axis == batch_axes and (indices.only_first or depth == 1)
        _own_rows(call, data.sizes[data.axis] if first_alone else 0)
    return depth


def _gather_nd(call: Call) -> Value:
    data, indices, batch_axes = call[0].sizes, call[1].sizes, call.attribute("batch_dims", 0)
    for pair in zip(data[:batch_axes], indices, strict=False):
        call.findings.aligned.append(pair)
        if any(map(counts_rows, pair)):
            call.same(*pair)
    return Value((*indices[:-1], *data[batch_axes + _index_depth(call, batch_axes) :]))


def _scatter_nd(call: Call) -> Value:
    data, indices, updates = call[0], call[1].sizes, call[2].sizes
    wanted = (*indices[:-1], *data.sizes[_index_depth(call, 0) :])
    for pair in zip(wanted, updates, strict=True):
        call.same(*pair)
    return Value(data.shape)


def _one_hot(call: Call) -> Value:
    shape, depth = call[0].sizes, call.entry(1)
    call.require_common(1)
    axis = call.attribute("axis", -1) % (len(shape) + 1)
    places, marks = call[0].content, call[2].content
    if places is not None and marks is not None and isinstance(depth, int) and 0 < depth * places.size <= MAX_CONTENT:
        hits = np.array([[place in (n, n - depth) for n in range(depth)] for place in call.numbers(0) or ()], int)
        return Value.holding(np.moveaxis(marks[hits].reshape(*places.shape, depth), -1, axis))  # repeats for a Tile
    return Value((*shape[:axis], depth, *shape[axis:]))


def _feature_extractor(call: Call) -> Value:
    data, count = call[0].sizes, multiply(call[1].sizes)
    call[0].axes([-1])
    return Value((*(data[:-1] or (1,)), count), reshaped(call, (count,), 1).outer)


RULES: dict[str, Rule] = {
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "OneHot": _one_hot,
    "ai.onnx.ml.ArrayFeatureExtractor": _feature_extractor,
}
