"""Turns a batch of requests into the dense graph's inputs: assemble, map keys, compute ids, look up."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from session_group.assemble import assemble, room_bytes
from session_group.backends.interface import Feeds
from session_group.backends.runtime import CpuGraph
from session_group.delta import key_codes
from session_group.errors import InvalidRequestError, TooLargeError, UnknownIdError
from session_group.ids import NO_SUCH_ROW, IdRules, KeyedInput
from session_group.plan import OWNER, USER_PREFIX, Block, Plan
from session_group.request import Request
from session_group.tables import gather as lookups
from session_group.tables.keys import map_keys
from session_group.tables.rows import SIZE
from session_group.tables.store import View
from session_group.tensors import DTYPES, Array, Shape, quote

MAX_LOOKUP_BYTES = 2**31
_KEPT_BYTES = 2**26  # a buffer that one huge request grew beyond this is not kept

# "strict" follows the settings. "lenient" reads row 0 for an unknown key that would be an error, so that a sample
# outlives its keys. "rows" takes row numbers in place of keys.
KeyMode = Literal["strict", "lenient", "rows"]


class _Input(NamedTuple):
    feed: str
    source: int
    dtype: np.dtype[Any]
    shared: bool


class Feeder:
    """Owns buffers, so it belongs to one thread."""

    def __init__(self, plan: Plan, rules: IdRules, index: CpuGraph | None, place: int) -> None:
        self._plan, self._rules, self._index, self._place = plan, rules, index, place
        self._whole = plan.unbatched is not None
        inputs = [
            _Input(USER_PREFIX * (p.name in plan.shared) + p.name, n, DTYPES[p.datatype], p.name in plan.shared)
            for n, p in enumerate(plan.inputs)
        ]
        self._shared = np.array([entry.shared for entry in inputs], np.int64)
        inputs.append(_Input(OWNER, len(inputs), DTYPES["INT64"], False))
        self._inputs = {entry.feed: entry for entry in inputs}
        self._index_inputs = [self._inputs[name] for name in plan.index_inputs]
        self._dense_inputs = [self._inputs[name] for name in plan.dense_inputs]
        self._source_numbers = {name: n for n, name in enumerate((*self._inputs, *plan.index_outputs))}
        self._sources = np.zeros((len(self._source_numbers), 2), np.int64)
        self._lookups = [lookup for block in plan.blocks for lookup in block.lookups]
        self._lookup_rows, self._block_rows = self._describe_blocks()
        self._unknown = np.zeros(len(self._lookups), np.int64)
        self._detail = np.zeros(2, np.int64)
        self._staged, self._looked_up = _buffer(0), _buffer(0)
        self._staged_at = 0
        self.unknown_ids: Counter[str] = Counter()  # in the last batch, by input

    def feed(self, batch: Sequence[Request], rows: int, view: View, keys: KeyMode = "strict") -> Feeds:
        """The requests are bound, have equal row shapes, and have `rows` rows between them, none without any."""
        first = batch[0].binding
        if len(self._staged) < (needed := room_bytes(rows, first.all_row_bytes, len(first.shapes))):
            self._staged = _buffer(needed)
            self._staged_at = self._staged.ctypes.data
        if len(batch) == 1:
            data, recipes = batch[0].packed, first.recipe
        else:
            data, recipes = b"".join([r.packed for r in batch]), b"".join([r.binding.recipe for r in batch])
        users = assemble(
            np.frombuffer(data, np.uint8),
            np.frombuffer(recipes, np.int64),
            first.row_bytes,
            self._shared,
            self._staged,
            self._sources,
        )
        self.unknown_ids.clear()
        for keyed in self._rules.keyed:
            self._map_keys(keyed, view, keys, batch)

        arrays = {entry.feed: self._array(entry, batch, rows, users) for entry in self._dense_inputs}
        computed = {}  # holds the ids until they are looked up
        if self._index:
            results = self._index.run(
                {entry.feed: self._array(entry, batch, rows, users) for entry in self._index_inputs}
            )
            computed = dict(zip(self._index.outputs, results, strict=True))
            for name, ids in computed.items():
                self._sources[self._source_numbers[name]] = ids.ctypes.data, ids.nbytes
        if self._lookups:
            self._gather(view)
            for block, (_, start, count) in zip(self._plan.blocks, self._block_rows.tolist(), strict=True):
                lead: Shape = (count,)
                if not block.fused:
                    ids = block.lookups[0].ids
                    lead = (
                        computed[ids].shape if ids in computed else self._shape(self._inputs[ids], batch, rows, users)
                    )
                self._add_block(arrays, block, start, lead)
        return Feeds(arrays, rows, users)

    def _shape(self, entry: _Input, batch: Sequence[Request], rows: int, users: int) -> Shape:
        if entry.feed == OWNER:
            return (rows,)
        shape: Shape = batch[0].binding.row_shapes[entry.source]
        return shape if self._whole else (users if entry.shared else rows, *shape)

    def _array(self, entry: _Input, batch: Sequence[Request], rows: int, users: int) -> Array:
        shape = self._shape(entry, batch, rows, users)
        if entry.dtype.kind != "O":
            return np.ndarray(shape, entry.dtype, self._staged, self._sources.item(entry.source, 0) - self._staged_at)
        if self._whole:
            return batch[0].strings[entry.feed]  # type: ignore[no-any-return]
        return np.concatenate([np.broadcast_to(r.strings[entry.feed], (r.binding.rows, *shape[1:])) for r in batch])

    def _add_block(self, arrays: dict[str, Array], block: Block, start: int, lead: Shape) -> None:
        if self._place:
            pieces = sum(lookup.per_row for lookup in block.lookups)
            arrays[block.name] = np.ndarray((*lead, pieces), np.int64, self._looked_up, start)
        else:
            for name, shape in block.views.items():
                arrays[name] = np.ndarray(lead + shape, DTYPES[block.datatype], self._looked_up, start)

    def _map_keys(self, keyed: KeyedInput, view: View, mode: KeyMode, batch: Sequence[Request]) -> None:
        address, count = self._sources.item(keyed.position, 0), self._sources.item(keyed.position, 1) // 8
        self._sources[keyed.position, lookups.LENGTH] = count * keyed.row_bytes
        if mode == "rows":
            ids = np.ndarray(count, np.int64, self._staged, address - self._staged_at)
            np.ndarray(count, f"i{keyed.row_bytes}", self._staged, address - self._staged_at)[:] = ids.copy()
            return
        fallback = NO_SUCH_ROW if keyed.fallback == lookups.ZEROS else max(keyed.fallback, 0)
        entries = view.keys[keyed.vocabulary]
        if missing := map_keys(entries, view.epoch, address, count, keyed.row_bytes, fallback, self._detail):
            self.unknown_ids[keyed.name] += missing
            if keyed.fallback == lookups.REFUSE and mode == "strict":
                raise UnknownIdError(
                    f"input {quote(keyed.name)}: key {_shown_key(keyed.name, self._detail.item(0), batch)} is not in "
                    "the vocabulary; publish its row, or set unknown_ids to default or zeros"
                )

    def _gather(self, view: View) -> None:
        for _ in range(2):
            outcome = lookups.gather(
                view.tables[self._place],
                view.epoch,
                self._lookup_rows,
                self._sources,
                self._block_rows,
                self._looked_up,
                self._place,
                self._unknown,
                self._detail,
            )
            if outcome != lookups.NEEDS_ROOM:
                break
            if (needed := self._detail.item(0)) > MAX_LOOKUP_BYTES:
                raise TooLargeError(f"the request looks up {needed} bytes of rows; the limit is {MAX_LOOKUP_BYTES}")
            self._looked_up = _buffer(needed)
        if outcome != lookups.DONE:
            self._refuse(outcome, view)
        if self._detail.item(0):
            # An id counts once, however many tables it misses. Unknown keys were counted when they were mapped.
            for lookup, count in zip(self._lookups, self._unknown.tolist(), strict=True):
                for name in lookup.inputs if count else ():
                    if name not in self._rules.kinds:
                        self.unknown_ids[name] = max(self.unknown_ids[name], count)

    def trim(self) -> None:
        """Call when the last `Feeds` are no longer needed."""
        if len(self._looked_up) > _KEPT_BYTES:
            self._looked_up = _buffer(0)
        if len(self._staged) > _KEPT_BYTES:
            self._staged = _buffer(0)

    def _refuse(self, outcome: int, view: View) -> NoReturn:
        number, given = self._detail.tolist()
        lookup = self._lookups[number]
        where = f"input {' with '.join(map(quote, lookup.inputs))}"
        if outcome == lookups.WRONG_SHAPE:
            raise InvalidRequestError(
                f"{where} gives table {quote(lookup.table)} another number of ids than its neighbours"
            )
        size = view.tables[0, self._plan.tables.index(lookup.table), SIZE]
        self.unknown_ids.update(lookup.inputs)
        raise UnknownIdError(
            f"{where}: id {given} is outside table {quote(lookup.table)} (0-{size - 1}); "
            "publish the row, or set unknown_ids to default or zeros"
        )

    def _describe_blocks(self) -> tuple[Array, Array]:
        tables = {name: number for number, name in enumerate(self._plan.tables)}
        rows, blocks = [], []
        for number, block in enumerate(self._plan.blocks):
            offset = 0
            for lookup, width in zip(block.lookups, block.widths, strict=True):
                source, fallback = self._source_numbers[lookup.ids], self._rules.fallback(lookup.inputs)
                rows.append((tables[lookup.table], source, lookup.id_bytes, lookup.per_row, number, offset, fallback))
                offset += lookup.per_row * (8 if self._place else width * DTYPES[block.datatype].itemsize)
            blocks.append((offset, 0, 0))
        return np.array(rows, np.int64).reshape(-1, 7), np.array(blocks, np.int64).reshape(-1, 3)


def _buffer(size: int) -> Array:
    raw = np.empty(size + size // 4 + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :]


def _shown_key(name: str, code: int, batch: Sequence[Request]) -> str:
    for request in batch:
        if request.strings and name in request.strings:
            keys = request.strings[name].ravel()
            if (found := keys[key_codes(keys) == code]).size:
                return quote(found[0])
    return str(code)
