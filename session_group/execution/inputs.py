"""Turns a batch of requests into the dense graph's inputs: assemble, map keys, pool bags, compute ids, look up."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from session_group.backends.interface import HOST_PART, Feeds
from session_group.delta import key_codes
from session_group.errors import TooLargeError, UnknownIdError
from session_group.execution.assemble import assemble, room_bytes
from session_group.execution.id_steps import IdComputer, names_in
from session_group.execution.ids import NO_SUCH_ROW, KeyedInput, KeyMode
from session_group.execution.program import Program
from session_group.plan import OWNER, USER_PREFIX, Bag, Block, Lookup
from session_group.request import Request
from session_group.tables import pooling
from session_group.tables.gather import ADDRESS, LENGTH, REFUSE, ZEROS
from session_group.tables.keys import NO_ROW, map_keys
from session_group.tables.reader import Buffer, Read, Reader, Strip
from session_group.tables.rows import SIZE
from session_group.tables.store import View
from session_group.tensors import DTYPES, Array, Layout, Shape, quote, unpack

MAX_BAG_IDS = 2**24  # for each bag input, in one batch


class _Input(NamedTuple):
    feed: str
    source: int
    dtype: np.dtype[Any]
    shared: bool


class _Target(NamedTuple):
    """The arrays that one strip becomes: each one's name, type and axes after the leading ones."""

    block: Block
    arrays: list[tuple[str, np.dtype[Any], Shape]]


class Lookups:
    """Some of a plan's blocks, looked up in one call."""

    def __init__(self, reader: Reader, targets: list[_Target], unknown_ids: dict[str, int]) -> None:
        self.reader, self._targets, self._unknown_ids = reader, targets, unknown_ids

    def read(self, view: View, sources: Array, values: Mapping[str, Array], arrays: dict[str, Array]) -> None:
        """Adds the blocks' arrays to `arrays`. `values` has the ids of those that are not fused."""
        if self._targets:
            places = self.reader.read(view, sources, self._unknown_ids)
            looked_up = self.reader.buffer.bytes
            for (block, parts), (_, start, count) in zip(self._targets, places, strict=True):
                lead = (count,) if block.fused else values[block.lookups[0].ids].shape
                for name, dtype, shape in parts:
                    arrays[name] = np.ndarray(lead + shape, dtype, looked_up, start)
        if view.remote:
            view.remote.require()


class Feeder:
    """Owns buffers, so it belongs to one thread. `place` is the copy of the tables that its executor reads."""

    def __init__(self, program: Program, place: int) -> None:
        plan, self._rules, self._index, self._place = program.plan, program.rules, program.index, place
        self._tables, self._whole, self._max_bytes = program.tables, plan.unbatched is not None, program.max_batch_bytes
        inputs = [
            _Input(USER_PREFIX * (p.name in plan.shared) + p.name, n, DTYPES[p.datatype], p.name in plan.shared)
            for n, p in enumerate(plan.row_inputs)
        ]
        self._shared = np.array([entry.shared for entry in inputs], np.int64)
        by_name = {port.name: entry for port, entry in zip(plan.row_inputs, inputs, strict=True)}
        self._keyed = [(keyed, by_name[name].source) for name, keyed in self._rules.keyed.items() if name in by_name]
        self._bags = [(bag, by_name[bag.name], self._bag_reader(bag)) for bag in plan.bags]
        inputs.append(_Input(OWNER, len(inputs), DTYPES["INT64"], False))
        self._index_inputs, self._dense_inputs = plan.index_inputs if self._index else (), plan.dense_inputs
        computed = names_in(plan.id_steps) if plan.id_steps else plan.index_outputs
        sources = (*(entry.feed for entry in inputs), *computed)
        self.source_numbers = {name: n for n, name in enumerate(sources)}
        self.sources = np.zeros((len(sources), 2), np.int64)
        self._ids = plan.id_steps and IdComputer(plan.id_steps, self.source_numbers, self.sources)
        self.unknown_ids: dict[str, int] = {}  # in the last batch, by input
        self._staged = Buffer()
        self._buffers = [self._staged, *(reader.buffer for _, _, reader in self._bags)]
        self._buffers += [self._ids.buffer] if self._ids else []
        self._blocks, self._lookups = plan.blocks, self.lookups(plan.blocks)
        spread = [b for b in plan.blocks if plan.spreads_lists and b.side == "users" and not b.fused]
        self._spread = [(block.lookups[0], block.widths[0] * DTYPES[block.datatype].itemsize) for block in spread]
        # Most ids reach the lookup kernel by address, and are never needed as arrays.
        ids = [lookup.ids for lookup, _ in self._spread] + [b.lookups[0].ids for b in plan.blocks if not b.fused]
        needed = {*self._index_inputs, *plan.dense_inputs, *ids, *(entry.feed for _, entry, _ in self._bags)}
        self._needed = [entry for entry in inputs if entry.feed in needed]
        self._computed_sources = self.sources[len(inputs) :]
        self._unknown_key = np.zeros(1, np.int64)

    def lookups(self, blocks: Sequence[Block]) -> Lookups:
        strips = [pair for block in blocks for pair in self._strips(block)]
        reader = Reader([strip for strip, _ in strips], self._tables, self._place, self._max_bytes)
        self._buffers.append(reader.buffer)
        return Lookups(reader, [target for _, target in strips], self.unknown_ids)

    def feed(self, batch: Sequence[Request], rows: int, view: View, keys: KeyMode = "strict") -> Feeds:
        """The requests are bound, have equal row shapes, and have `rows` rows between them, none without any."""
        values, users = self.stage(batch, rows, view, keys)
        arrays = {name: values[name] for name in self._dense_inputs}
        self._lookups.read(view, self.sources, values, arrays)
        return Feeds(arrays, rows, users)

    def stage(self, batch: Sequence[Request], rows: int, view: View, keys: KeyMode) -> tuple[dict[str, Array], int]:
        """All that comes before the lookups. Returns the values that are needed as arrays, and the number of users.

        `sources` then has the place of every input and of all computed ids.
        """
        users, staged = self._assemble(batch, rows), self._staged
        self.unknown_ids.clear()
        for keyed, source in self._keyed:
            address, length = self.sources[source].tolist()
            self._map_keys(
                keyed, np.ndarray(length // 8, np.int64, staged.bytes, address - staged.address), view, keys, batch
            )
            self.sources[source, LENGTH] = length // 8 * keyed.row_bytes

        values = self._staged_arrays(batch, rows, users)
        for bag, entry, reader in self._bags:
            values[entry.feed] = self._pool(bag, values[entry.feed], reader, view, keys, batch)
        if self._ids:
            self._ids.compute(rows)
        elif self._index:
            results = self._index.run({name: values[name] for name in self._index_inputs})
            values.update(zip(self._index.outputs, results, strict=True))
            self._computed_sources[:] = [(address_of(ids), ids.nbytes) for ids in results]
        for lookup, row_bytes in self._spread:  # cheap to look up, but the dense graph would hold every copy
            if (size := values[lookup.ids].size // users * rows * row_bytes) > self._max_bytes:
                raise TooLargeError(
                    f"input {' with '.join(map(quote, lookup.inputs))} looks up {size} bytes of rows once broadcast; "
                    f"max_batch_bytes is {self._max_bytes}"
                )
        return values, users

    def refused_rows(self, request: Request, view: View, inputs: Collection[str]) -> Array:
        """For each row of a request, whether one of `inputs` has a key or gives an id that would be refused."""
        rows = request.binding.rows
        refused = np.zeros(rows, bool)

        def ids_in(source: int, size: int) -> Array:
            return np.frombuffer(ctypes.string_at(*self.sources[source].tolist()), f"i{size}").reshape(rows, -1)

        self._assemble([request], rows)
        for keyed, source in self._keyed:
            if keyed.fallback == REFUSE and keyed.name in inputs and not self._shared[source]:
                codes = ids_in(source, 8)
                found = codes.copy()
                self._to_rows(keyed._replace(row_bytes=8), found.reshape(-1), view, NO_ROW)
                refused |= ((found == NO_ROW) & ~np.isin(codes, keyed.padding[:1])).any(axis=1)
        values, _ = self.stage([request], rows, view, "lenient")  # they own the computed ids
        for lookup in (lookup for block in self._blocks if block.side == "rows" for lookup in block.lookups):
            if self._rules.fallback(lookup.inputs) == REFUSE and any(name in inputs for name in lookup.inputs):
                ids = ids_in(self.source_numbers[lookup.ids], lookup.id_bytes)
                size = view.tables.item(0, self._tables[lookup.table].number, SIZE)
                refused |= ((ids < -size) | (ids >= size)).any(axis=1)
        del values
        return refused

    def trim(self) -> None:
        """Call when the last `Feeds` are no longer needed."""
        for buffer in self._buffers:
            buffer.trim()

    def _assemble(self, batch: Sequence[Request], rows: int) -> int:
        first = batch[0].binding
        self._staged.ensure(room_bytes(rows, first.all_row_bytes, len(first.shapes)))
        data, places = [r.packed for r in batch], np.empty((len(batch), 2), np.int64)
        recipes = np.frombuffer(b"".join([r.binding.recipe for r in batch]), np.int64)
        return assemble(id(data), places, recipes, first.row_bytes, self._shared, self._staged.words, self.sources)  # type: ignore[no-any-return]

    def _staged_arrays(self, batch: Sequence[Request], rows: int, users: int) -> dict[str, Array]:
        row_shapes, arrays = batch[0].binding.row_shapes, {}
        staged, base, address = self._staged.bytes, self._staged.address, self.sources.item
        for feed, source, dtype, shared in self._needed:
            row: Shape = () if feed == OWNER else row_shapes[source]
            if not dtype.hasobject:
                shape = row if self._whole else (users if shared else rows, *row)
                arrays[feed] = np.ndarray(shape, dtype, staged, address(source, ADDRESS) - base)
            elif self._whole:
                arrays[feed] = batch[0].strings[feed]
            else:
                arrays[feed] = np.concatenate([np.broadcast_to(r.strings[feed], (r.binding.rows, *row)) for r in batch])
        return arrays

    def _map_keys(self, keyed: KeyedInput, keys: Array, view: View, mode: KeyMode, batch: Sequence[Request]) -> None:
        """Overwrites int64 keys with row numbers of the size that the graph takes."""
        if mode == "rows":
            keys.view(f"i{keyed.row_bytes}")[: len(keys)] = keys.copy()
            return
        fallback = NO_SUCH_ROW if keyed.fallback == ZEROS else max(keyed.fallback, 0)
        if missing := self._to_rows(keyed, keys, view, fallback):
            self.unknown_ids[keyed.name] = missing
            if keyed.fallback == REFUSE and mode == "strict":
                raise UnknownIdError(
                    f"input {quote(keyed.name)}: key {_shown_key(keyed.name, self._unknown_key.item(), batch)} is not "
                    "in the vocabulary; publish its row, set unknown_ids to default or zeros, or if it only "
                    "fills a list, name it in padding_key"
                )

    def _to_rows(self, keyed: KeyedInput, keys: Array, view: View, fallback: int) -> int:
        """Returns how many keys are unknown."""
        how = keys, keyed.row_bytes, fallback, keyed.padding, self._unknown_key
        if view.remote:
            return view.remote.map_keys(keyed.vocabulary, *how)
        return map_keys(view.keys[keyed.vocabulary], view.epoch, *how)  # type: ignore[no-any-return]

    def _pool(
        self, bag: Bag, bags: Array, reader: Reader, view: View, keys: KeyMode, batch: Sequence[Request]
    ) -> Array:
        if (count := int(bags[:, pooling.COUNT].sum())) > MAX_BAG_IDS:
            raise TooLargeError(f"input {quote(bag.ids)} has {count} ids once broadcast; the limit is {MAX_BAG_IDS}")
        ids = np.empty(count, np.int64)
        pooling.list_ids(bags, ids)
        if keyed := self._rules.keyed.get(bag.ids):
            self._map_keys(keyed._replace(row_bytes=8), ids, view, keys, batch)
        reader.read(view, np.array([[address_of(ids), ids.nbytes]]), self.unknown_ids)
        addresses, pooled = (
            np.ndarray(len(ids), np.int64, reader.buffer.bytes),
            np.empty((len(bags), bag.width), np.float32),
        )
        padding = np.array(bag.padding, np.int64)
        pooling.pool(bags, ids, addresses, pooling.MODES[bag.mode], padding, bag.empty, pooled)
        return pooled

    def _bag_reader(self, bag: Bag) -> Reader:
        read = Read(Lookup(bag.table, bag.ids, 8, 1, (bag.ids,)), 0, self._rules.fallback([bag.ids]))
        return Reader([Strip([read], addresses=True)], self._tables, 0, self._max_bytes)

    def _strips(self, block: Block) -> list[tuple[Strip, _Target]]:
        """On the host a block is its values. A device gets addresses in the tables it holds, and other values."""
        reads = [Read(one, self.source_numbers[one.ids], self._rules.fallback(one.inputs)) for one in block.lookups]
        dtype = DTYPES[block.datatype]
        if not self._place:
            return [
                (Strip(reads, False), _Target(block, [(name, dtype, shape) for name, shape in block.views.items()]))
            ]
        held = [read for read in reads if self._tables[read.lookup.table].home.read_on_gpu]
        rest = [read for read in reads if not self._tables[read.lookup.table].home.read_on_gpu]
        pieces = sum(read.lookup.per_row for read in held)
        width = sum(read.lookup.per_row * self._tables[read.lookup.table].format.width for read in rest)
        strips = [
            (Strip(held, True), _Target(block, [(block.name, DTYPES["INT64"], (pieces,))])),
            (Strip(rest, False), _Target(block, [(block.name + HOST_PART, dtype, (width,))])),
        ]
        return [pair for pair in strips if pair[0].reads]


def address_of(array: Array) -> int:
    """Of a writable array. `array.ctypes` takes three times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.size else 0


def _shown_key(name: str, code: int, batch: Sequence[Request]) -> str:
    """The key as it was sent."""
    for request in batch:
        whole = request.context if isinstance(request.context, Request) else request  # it may be a piece of another
        keys = unpack(Layout.from_key(whole.layout_key), bytes(whole.data))[name].ravel()
        if keys.dtype == object and (found := keys[key_codes(keys) == code]).size:
            return quote(found[0].decode())
    return str(code)
