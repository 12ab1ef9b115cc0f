"""Fills the inputs that a request leaves out from feature sets. The result is as if the caller had sent them.

What to do is worked out once for each layout. A request then costs one call of a kernel.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from session_group.delta import key_codes
from session_group.errors import InvalidRequestError, MissingRowsError, TooLargeError, UnknownIdError
from session_group.execution import join_kernel as kernel
from session_group.execution.binding import convert
from session_group.execution.ids import NO_SUCH_ROW
from session_group.features.fills import KEY_TYPES, FillFinder, filled_shape, find_fills
from session_group.features.schema import Column, FeatureSchema
from session_group.features.sets import FeatureSets
from session_group.options import Fill, GroupOptions, choice_for
from session_group.plan import USER_PREFIX, Plan, Port
from session_group.request import Request
from session_group.tensors import DTYPES, Array, Entry, Layout, decode, encode, pack, quote, unpack

MAX_FILLED_BYTES = 2**28
_CACHED_BYTES = 2**23
_NO_SUCH_KEY: dict[bool, int | str] = {False: -(2**63), True: "\0"}  # by whether keys are strings
_CONVERSIONS = {
    ("BYTES", "BYTES"): kernel.TEXT,
    ("FP64", "FP32"): kernel.FP64_TO_32,
    ("INT32", "INT64"): kernel.INT32_TO_64,
    ("INT64", "INT32"): kernel.INT64_TO_32,
}


class _Recipe(NamedTuple):
    """How requests of one layout are joined."""

    layout_key: bytes  # of the result
    entries: Sequence[Entry]  # as the kernel numbers them
    filled: Mapping[str, Fill]
    keys: tuple[str, ...]  # of the sets that are read
    rows: Mapping[str, slice]  # for each input that holds keys, where their rows are in the kernel's `work`
    recast: Sequence[str]  # inputs whose keys must first be made INT64
    arguments: tuple[Array, ...]
    filled_bytes: int  # at most
    work_size: int


class Joined:
    """What was filled in one request. `numbers` has the key and the version of each set that was read."""

    __slots__ = ("_recipe", "_work", "filled", "numbers", "sets")

    def __init__(self, recipe: _Recipe, sets: FeatureSets, work: Array) -> None:
        self.filled, self.sets, self._recipe, self._work = recipe.filled, sets, recipe, work
        self.numbers = tuple([(key, sets.by_key[key].number) for key in recipe.keys])

    @property
    def reply_parameters(self) -> tuple[tuple[str, int], ...]:
        return tuple([(f"feature_version.{key}", number) for key, number in self.numbers])

    def rows(self, name: str) -> Array | None:
        """The row in its set of each key of an input, or -1. None if nothing was filled by that input."""
        return None if (span := self._recipe.rows.get(name)) is None else self._work[span]


class Joiner:
    """For one model and the columns of its sets. Any thread may use it.

    Args:
        ports: The model's inputs, as callers send them.
        check_layout: Raises if the model would refuse a whole request.
        optional: Inputs that the model has its own values for.
    """

    def __init__(
        self,
        schemas: tuple[FeatureSchema, ...],
        ports: Sequence[Port],
        plan: Plan,
        options: GroupOptions,
        check_layout: Callable[[bytes], None],
        optional: Collection[str] = (),
    ) -> None:
        self.schemas, self._options, self._keyed, self._check_layout = schemas, options, plan.keyed_tables, check_layout
        self._ports = {port.name: port for port in ports}
        self._needed = [name for name in self._ports if name not in optional]
        self._sets = {schema.key: number for number, schema in enumerate(schemas)}
        self._finder = FillFinder(ports, schemas, options.feature_inputs)
        self.fills = find_fills(ports, schemas, options.feature_inputs)
        # Inputs that hold keys and that the model itself does not take. They are dropped after the join.
        self.extra_inputs = {
            fill.by: Port(fill.by, schemas[self._sets[fill.key]].columns[0].datatype, (-1,))
            for fill in self.fills.values()
            if fill.by not in self._ports
        }
        looked_up = {name for block in plan.blocks for lookup in block.lookups for name in lookup.inputs}
        computed_on = {name.removeprefix(USER_PREFIX) for name in plan.dense_inputs} | {c.source for c in plan.columns}
        self._ids = looked_up - computed_on
        self._recipes: dict[bytes, _Recipe | None] = {}
        self._cached_bytes = 0

    def join(self, request: Request, sets: FeatureSets, *, wait: bool = True) -> None:
        """Replaces the request's layout and data, and sets its `features`, unless it leaves nothing out.

        Without `wait`, a request that needs a remote store raises MissingRowsError. It can be joined again with those
        rows, once fetched, as its `fetched`.
        """
        try:
            recipe = self._recipes[request.layout_key]
        except KeyError:
            recipe = self._remember(request.layout_key)
        if recipe is None:
            return
        if recipe.recast:
            _recast(request, recipe.recast)
            self.join(request, sets, wait=wait)
            return
        data = np.frombuffer(request.data, np.uint8)
        out, work = np.empty(len(data) + recipe.filled_bytes + 1, np.uint8), np.empty(recipe.work_size, np.int64)
        if sets.any_remote:
            size = _join_remote(request, sets, wait, data, recipe.arguments, out, work)
        else:
            size = kernel.join(data, *recipe.arguments, sets.descriptors, out, work)
        if size < 0:
            self._refuse(size, recipe, sets, work, data, out)
        request.layout_key, request.features = recipe.layout_key, Joined(recipe, sets, work) if recipe.keys else None
        request.data = out[:size].tobytes()

    def check_layout(self, layout_key: bytes) -> None:
        """Raises if these names, types and shapes would be refused, whatever their values."""
        if self._work_out(Layout.from_key(layout_key)) is None:
            self._check_layout(layout_key)

    def _remember(self, layout_key: bytes) -> _Recipe | None:
        recipe = self._work_out(Layout.from_key(layout_key))
        self._cached_bytes += 8 * len(layout_key) + (sum(part.nbytes for part in recipe.arguments) if recipe else 0)
        if self._cached_bytes > _CACHED_BYTES:
            self._recipes, self._cached_bytes = {}, 0
        self._recipes[layout_key] = recipe
        return recipe

    def _work_out(self, layout: Layout) -> _Recipe | None:
        sent = {entry.name for entry in layout.entries}
        filled = self._choose(sent)
        if not filled and sent.isdisjoint(self.extra_inputs):
            return None
        entries, steps, copies, fillers = list(layout.entries), [], list[tuple[int, ...]](), bytearray()
        lookups: dict[tuple[str, str], list[str]] = {}
        for name, fill in filled.items():
            lookups.setdefault((fill.key, fill.by), []).append(name)
        rows, recast, filled_bytes, end = {}, [], 0, kernel.DETAILS + len(entries) + len(filled)
        for (key, by), names in lookups.items():
            schema = self.schemas[self._sets[key]]
            source, keys = next((number, entry) for number, entry in enumerate(entries) if entry.name == by)
            if (keys.datatype == "BYTES") != schema.columns[0].is_text or not (
                by in sent or keys.datatype in KEY_TYPES
            ):
                raise InvalidRequestError(
                    f"input {quote(by)} is {keys.datatype}, but the features of {quote(key)} have "
                    f"{schema.columns[0].datatype} keys"
                )
            recast += [by] * (keys.datatype not in KEY_TYPES)
            count, refuses = math.prod(keys.shape), choice_for(self._options.unknown_ids, by, "error") == "error"
            for name in names:
                column, port = schema.by_name[filled[name].column], self._ports[name]
                form = _CONVERSIONS.get((column.datatype, port.datatype), kernel.AS_STORED)
                entry = Entry(name, port.datatype if form else column.datatype, filled_shape(keys.shape, column, port))
                bounds, items = [len(fillers)], math.prod(column.shape)
                for value in (self._for_unknown(entry), self._for_padding(entry, column)):
                    fillers += encode(np.full(items, value, DTYPES[entry.datatype]))
                    bounds.append(len(fillers))
                widest = (4 + column.text_bytes if column.is_text else DTYPES[entry.datatype].itemsize) * items
                filled_bytes += count * max(widest, bounds[1] - bounds[0], bounds[2] - bounds[1])
                copies.append((schema.spans()[column.name].start, items, column.dtype.itemsize, form, *bounds))
                entries.append(entry)
            key_bytes = 0 if keys.datatype == "BYTES" else DTYPES[keys.datatype].itemsize
            steps.append(
                (self._sets[key], source, key_bytes, count, refuses, *self._padding(keys, key), len(copies), 0)
            )
            rows[by], end = slice(end, end + count), end + count
        if filled_bytes > MAX_FILLED_BYTES:
            raise TooLargeError(
                f"the keys in {quote(max(rows, key=lambda by: rows[by].stop - rows[by].start))} have up to "
                f"{filled_bytes} bytes of features; the limit is {MAX_FILLED_BYTES}, so send fewer at a time"
            )
        result = Layout(entry for entry in entries if entry.name not in self.extra_inputs)
        self._check_layout(result.key)
        described = [
            (max(size, 0), math.prod(entry.shape) * (size < 0), entry.name not in self.extra_inputs)
            for entry, size in zip(layout.entries, layout.sizes, strict=True)
        ]
        matrices = (np.array(part, np.int64).reshape(-1, n) for part, n in ((described, 3), (steps, 9), (copies, 7)))
        arguments: tuple[Array, ...] = (*matrices, np.frombuffer(bytes(fillers), np.uint8))
        sets, longest = tuple(sorted({key for key, _ in lookups})), max((s[kernel.COUNT] for s in steps), default=0)
        return _Recipe(result.key, entries, filled, sets, rows, recast, arguments, filled_bytes, end + longest)

    def _choose(self, sent: set[str]) -> dict[str, Fill]:
        """The inputs to fill. Raises if one that is left out cannot be."""
        filled: dict[str, Fill] = {}
        for name, fill in self.fills.items():
            if name not in sent and (fill.by in sent or fill.by in filled):
                filled[name] = fill
        missing = [name for name in self._needed if name not in sent and name not in filled]
        for name in sent.difference(self._ports, self.extra_inputs).difference(self._sets):
            self._check_layout(Layout([Entry(name, "INT64", ())]).key)  # which names the nearest input
        if missing:
            name = next((name for name in missing if name not in self.fills), missing[0])
            others = f" (and {len(missing) - 1} more)" * (len(missing) > 1)
            if name in self.fills:
                fix = f"; send it, or the keys in {quote(self.fills[name].by)}"
            else:
                reason = None if name in self._sets else self._finder.why_not(name)
                fix = f"; send it, since it cannot be filled: {reason}" if reason else ""
            raise InvalidRequestError(f"the request lacks input {quote(name)}{others}{fix}")
        return filled

    def _padding(self, keys: Entry, key: str) -> tuple[int, int]:
        """Which keys of an input only fill a list."""
        is_text = keys.datatype == "BYTES"
        named = choice_for(self._options.padding_key, keys.name, None)
        is_list = len(keys.shape) > 1 and (keys.name != key or math.prod(keys.shape[1:]) > 1)
        if named is not None and isinstance(named, str) == is_text and (is_list or keys.name in self._keyed):
            return kernel.NAMED_PADDING, key_codes(np.array([named], object if is_text else np.int64)).item()
        usual = key_codes(np.array([""], object)).item() if is_text else 0
        return kernel.USUAL_PADDING if is_list else kernel.NO_PADDING, usual

    def _for_padding(self, entry: Entry, column: Column) -> int | str:
        named = self._options.padding_key if entry.name in self._keyed else {}
        padding: int | str = choice_for(named, entry.name, column.padding or 0)
        return _if_held(padding, entry)

    def _for_unknown(self, entry: Entry) -> int | str:
        """What an input gets for a key that is not stored: zero, or an id that its own `unknown_ids` will replace."""
        rule = choice_for(self._options.unknown_ids, entry.name, "error")
        if rule != "error" and entry.name in self._keyed:
            return _if_held(_NO_SUCH_KEY[entry.datatype == "BYTES"], entry)
        if rule != "error" and entry.name in self._ids:
            row = NO_SUCH_ROW if rule == "zeros" else choice_for(self._options.default_row, entry.name, 0)
            return _if_held(row, entry)
        return _if_held(0, entry)

    def _refuse(
        self, failure: int, recipe: _Recipe, sets: FeatureSets, work: Array, data: Array, out: Array
    ) -> NoReturn:
        sent, steps = recipe.arguments[:2]
        if failure == kernel.TOO_SHORT:
            raise InvalidRequestError("the inputs' data is too short for their shapes")
        if failure == kernel.OUT_OF_RANGE:
            name = recipe.entries[len(sent) + work[0]].name
            raise InvalidRequestError(f"input {quote(name)}: its stored value {work[1]} is not exactly a INT32")
        step = steps[work[0]]
        keys, holder = recipe.entries[step[kernel.SOURCE]], data if step[kernel.SOURCE] < len(sent) else out
        start = work.item(kernel.DETAILS + step[kernel.SOURCE]) - holder.ctypes.data
        key = decode(keys, holder.tobytes(), start)[0].item(work.item(1))
        version = sets.by_key[self.schemas[step[kernel.SET]].key]
        raise UnknownIdError(
            f"input {quote(keys.name)}: key {quote(key.decode(errors='replace')) if isinstance(key, bytes) else key} "
            f"is not in version {version.number} of the features of {quote(version.schema.key)}; publish its "
            "features, send them, or set unknown_ids to default or zeros"
        )


def _join_remote(
    request: Request, sets: FeatureSets, wait: bool, data: Array, arguments: Sequence[Array], out: Array, work: Array
) -> int:
    from session_group.execution.remote_join import JoinRows  # other models do not load its kernels

    rows, request.fetched = request.fetched or JoinRows(sets), None
    while True:
        try:
            return rows.join(data, arguments, out, work)
        except MissingRowsError:
            if not wait:
                raise
            rows.fetch()


def _if_held(value: int | str, entry: Entry) -> int | str:
    """The value if the input's type can hold it, and otherwise that type's blank."""
    if entry.datatype == "BYTES":
        return value if isinstance(value, str) else ""
    if isinstance(value, str) or DTYPES[entry.datatype].kind not in "iu":
        return 0
    limits = np.iinfo(DTYPES[entry.datatype])
    return value if limits.min <= value <= limits.max else 0


def _recast(request: Request, names: Sequence[str]) -> None:
    arrays = unpack(Layout.from_key(request.layout_key), request.data)
    arrays.update({name: convert(Port(name, "INT64", None), arrays[name]) for name in names})
    layout, request.data = pack(arrays)
    request.layout_key = layout.key
