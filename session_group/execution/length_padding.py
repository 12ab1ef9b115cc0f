"""Pads the inputs in `pad_inputs` to one of a few lengths, so that requests can share batches and CUDA graphs.

It works on a bound request and leaves `data` and `layout_key` as they were sent. `PaddingGuard` checks the scores.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from session_group.errors import InvalidRequestError, SettingsError
from session_group.execution.binding import MAX_BROADCAST_BYTES, Binding, convert
from session_group.execution.ids import IdRules, KeyMode
from session_group.options import GroupOptions, check_patterns, choice_for
from session_group.plan import Axis, Plan, Port
from session_group.request import Request
from session_group.tensors import Array, quote

# Requests whose scores may move even if the model masks its padding: those with a list of length 0, or with lists of
# unequal lengths, which the model may broadcast or refuse.
Oddity: TypeAlias = Literal["empty", "unequal"]


class PaddedInput(NamedTuple):
    position: int  # among the row inputs
    axis: int
    tied_to: Axis  # equal for inputs that must be sent with one length
    value: Array  # one element, as it is packed
    row_value: Array  # the same, where row numbers stand in for keys


class _Step(NamedTuple):
    """One input's bytes are `lists` runs of `sent` elements, each of which gains `added` more."""

    offset: int
    lists: int
    sent: int
    added: int
    element: bytes
    row_element: bytes

    def split(self, data: bytes) -> list[bytes]:
        if not self.sent:
            return [b""] * self.lists
        return np.frombuffer(data, f"V{self.sent * len(self.element)}", self.lists, self.offset).tolist()  # type: ignore[no-any-return]


class _Recipe(NamedTuple):
    binding: Binding
    steps: list[_Step]
    oddities: frozenset[Oddity]


class LengthPadder:
    """Any thread may pad. All inputs get one length, so there are no more forms of request than `lengths`."""

    def __init__(self, plan: Plan, rules: IdRules, options: GroupOptions) -> None:
        self.inputs, self.lengths = _padded_inputs(plan, rules, options), sorted(options.pad_lengths)
        # Such requests run as they are. The guard adds to it before any request can ask for the version at fault.
        self.skipped: frozenset[Oddity] = frozenset()
        self._max_rows = options.max_batch_rows
        self._recipes: WeakKeyDictionary[Binding, _Recipe | None] = WeakKeyDictionary()  # bounded as bindings are

    def pad(self, request: Request, keys: KeyMode = "strict") -> None:
        """Adds the padded inputs after the packed bytes, and binds the request to those."""
        recipe = self._recipe(request.binding)
        if recipe is None or recipe.oddities & self.skipped:
            return
        parts = [request.packed[: request.binding.size]]
        for step in recipe.steps if request.binding.rows <= self._max_rows else ():  # otherwise its pieces are padded
            element, lists = step.row_element if keys == "rows" else step.element, step.split(request.packed)
            parts.append((element * step.added).join([*lists, b""]))
        request.binding, request.packed = recipe.binding, b"".join(parts)

    def oddities(self, request: Request) -> frozenset[Oddity]:
        """Of a request that is not yet padded."""
        return recipe.oddities if (recipe := self._recipe(request.binding)) else frozenset()

    def longest(self, binding: Binding) -> int:
        return max(binding.shapes[one.position][one.axis] for one in self.inputs.values())

    def resized(self, arrays: Mapping[str, Array], length: int, tied_to: Axis | None = None) -> dict[str, Array]:
        """A sample whose lists are cut or repeated to a length: all of them, or those with one tie."""
        chosen = {name: one.axis for name, one in self.inputs.items() if tied_to in (None, one.tied_to)}
        return {**arrays, **{n: arrays[n].take(np.arange(length), axis, mode="wrap") for n, axis in chosen.items()}}

    def _recipe(self, binding: Binding) -> _Recipe | None:
        try:
            return self._recipes[binding]
        except KeyError:
            return self._recipes.setdefault(binding, self._work_out(binding))

    def _work_out(self, binding: Binding) -> _Recipe | None:
        """None if the request runs as it is."""
        sent = {binding.shapes[one.position][one.axis] for one in self.inputs.values()}
        length = next((length for length in self.lengths if length >= max(sent)), None)
        if length is None or sent == {length} or not binding.rows:
            return None
        places, row_bytes = np.frombuffer(binding.recipe, np.int64).copy(), binding.row_bytes.copy()
        row_shapes, steps, size = list(binding.row_shapes), [], binding.size
        for position, axis, _, value, row_value in self.inputs.values():
            shape, offset = binding.shapes[position], 2 + 2 * position
            lists, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            counts = lists, shape[axis] * inner, (length - shape[axis]) * inner
            steps.append(_Step(places.item(offset), *counts, value.tobytes(), row_value.tobytes()))
            row_shapes[position] = (*shape[1:axis], length, *shape[axis + 1 :])
            row_bytes[position] = math.prod(row_shapes[position]) * value.itemsize
            places[offset], size = size, size + shape[0] * row_bytes.item(position)
        places[0], all_row_bytes = size, int(row_bytes.sum())
        if min(binding.rows, self._max_rows) * all_row_bytes > MAX_BROADCAST_BYTES:
            return None
        padded = replace(binding, padded=True)
        if binding.rows <= self._max_rows:
            padded = replace(padded, row_shapes=tuple(row_shapes), row_bytes=row_bytes, all_row_bytes=all_row_bytes)
            padded = replace(padded, recipe=places.tobytes(), size=size)
        found: dict[Oddity, bool] = {"empty": 0 in sent, "unequal": len(sent) > 1}
        return _Recipe(padded, steps, frozenset(oddity for oddity in found if found[oddity]))


def _padded_inputs(plan: Plan, rules: IdRules, options: GroupOptions) -> dict[str, PaddedInput]:
    if plan.unbatched:
        raise SettingsError(
            f"setting pad_inputs: the model is neither batched nor captured, since {plan.unbatched}; remove the setting"
        )
    ties, given, unread = {one.axis: one.equals for one in plan.lengths}, set(plan.inputs), plan.unread_inputs()
    free = {port.name: axes[0] for port in plan.row_inputs if port in given and len(axes := _free(port, ties)) == 1}
    check_patterns("pad_inputs", options.pad_inputs, "input with one free length after its first axis", list(free))
    inputs = {}
    for position, port in enumerate(plan.row_inputs):
        value = choice_for(options.pad_inputs, port.name, None)
        if value is not None and port.name in free and port.name not in unread:
            axis = free[port.name]
            tied_to = other if isinstance(other := ties.get(axis), Axis) else axis
            inputs[port.name] = PaddedInput(position, axis.number, tied_to, *_values(port, value, rules, options))
    if not inputs:
        raise SettingsError("setting pad_inputs: it names no input that the model reads with a free length; remove it")
    padded = {free[name] for name in inputs}
    for axis, other in ties.items():
        if isinstance(other, Axis) and (axis in padded) != (other in padded):
            named, left = (axis, other) if axis in padded else (other, axis)
            raise SettingsError(
                f"setting pad_inputs: input {quote(left.input)} must be as long as {quote(named.input)}; name it too"
            )
    return inputs


def _free(port: Port, ties: Mapping[Axis, Axis | int]) -> list[Axis]:
    declared = (Axis(port.name, number) for number, size in enumerate(port.shape or ()) if number and size < 0)
    return [axis for axis in declared if not isinstance(ties.get(axis), int)]


def _values(port: Port, value: float | str, rules: IdRules, options: GroupOptions) -> tuple[Array, Array]:
    if keyed := rules.keyed.get(port.name):
        if not len(keyed.padding) or value != choice_for(options.padding_key, port.name, None):
            raise SettingsError(
                f"setting pad_inputs: input {quote(port.name)} is keyed, so it is padded with its padding_key; "
                "give both settings the same key"
            )
        return keyed.padding[:1], keyed.padding[1:]
    if port.datatype == "BYTES" or isinstance(value, str):
        raise SettingsError(
            f"setting pad_inputs: input {quote(port.name)} is {port.datatype} and its padding is {value!r:.200}; "
            "an input that is not keyed must hold numbers, and be padded with one"
        )
    try:
        element = convert(port, np.array([value]))
    except InvalidRequestError as error:
        raise SettingsError(f"setting pad_inputs: {error}") from None
    return element, element
