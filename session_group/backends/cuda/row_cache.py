"""One session's cache, on its GPU, of the most used rows of the tables that are in RAM or on disk.

The host keeps the index, so it knows each row's device address before the batch runs. A row that is missing is copied
in with the batch, and may then take a slot. Only the session's own stream touches the slots, so none is overwritten
while a batch reads it. A row is cached under its entry in the store, which names one value for good, so a delta
evicts nothing and no version can see another's rows.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from session_group import native
from session_group.backends.cuda.buffers import GrowingBuffers
from session_group.backends.device import Device, Stream
from session_group.native import BYTES, INT, MATRIX, READ_VECTOR, VECTOR, kernel
from session_group.plan import Block
from session_group.tables.remote.entries import hash_of
from session_group.tables.remote.hot_rows import INDEX_BYTES, HotRows, offer, slot_of, use
from session_group.tables.rows import DIRECTORY, HEAD, PREVIOUS, ROW_BYTES, SHIFT, SIZE, entry_address, find_entry
from session_group.tables.store import Table, View
from session_group.tensors import Array

_LEAST_SLOTS = 1024  # that small tables get if there is room, so that they can grow


class RowCaches:
    """For each batch: `find`, then the device's gather, then `admit`, and a wait for the stream."""

    def __init__(self, tables: Mapping[str, Table], max_bytes: int, device: Device, stream: Stream) -> None:
        self._tables, self._max_bytes, self._device, self._stream = tables, max_bytes, device, stream
        self._caches: dict[int, _Cache] = {}
        self._pieces: dict[tuple[str, int], Array] = {}

    def add(self, blocks: Iterable[Block]) -> None:
        """Notes, for each block and size of row, the table behind each of its addresses, or -1 for other tables."""
        for block in blocks:
            tables = [self._tables[lookup.table] for lookup in block.lookups for _ in range(lookup.per_row)]
            tables = [table for table in tables if table.home.read_on_gpu]
            for size in {table.format.row_bytes for table in tables if table.home.cached}:
                numbers = [t.number if t.home.cached and t.format.row_bytes == size else -1 for t in tables]
                self._pieces[block.name, size] = np.array(numbers, np.int64)

    def find(self, view: View, feeds: Mapping[str, Array]) -> None:
        """Replaces the cached tables' row numbers by device addresses, and queues the copy of the missing rows."""
        if not self._caches:
            self._allocate(view)
        for size, cache in self._caches.items():
            own = [(feeds[name], of) for (name, each), of in self._pieces.items() if each == size and name in feeds]
            cache.find(view, own)

    def admit(self) -> None:
        for cache in self._caches.values():
            cache.admit()

    def _allocate(self, view: View) -> None:
        """Each size of row gets an equal share, and what a small one cannot use goes to the larger ones."""
        needs: dict[int, int] = {}  # slots, by size of row
        for table in self._tables.values():
            if table.home.cached:
                size = table.format.row_bytes
                needs[size] = needs.get(size, _LEAST_SLOTS) + 2 * view.tables.item(0, table.number, SIZE)
        costs = {size: max(size, INDEX_BYTES) for size in needs}  # so that the index, in RAM, is within the limit too
        room, caches = self._max_bytes, {}
        for left, size in zip(range(len(needs), 0, -1), sorted(needs, key=lambda s: needs[s] * costs[s]), strict=True):
            slots = min(needs[size], room // left // costs[size])
            caches[size], room = _Cache(size, slots, self._device, self._stream), room - slots * costs[size]
        self._caches = caches


class _Cache:
    """For rows of one size. With too few slots for an index, every row is missing."""

    def __init__(self, row_bytes: int, slots: int, device: Device, stream: Stream) -> None:
        self._row_bytes, self._stream = row_bytes, stream
        self._index = HotRows.without_values(slots)
        self._address = self._index.address(0)
        self._slots = device.allocate(slots * row_bytes)
        self._missing = GrowingBuffers(device)  # the slot that each is to take, and then the rows
        self._keys = np.empty((0, 2), np.int64)
        self._missed = 0

    def find(self, view: View, blocks: Sequence[tuple[Array, Array]]) -> None:
        self._missed, most = 0, sum(cells.size // len(of) * np.count_nonzero(of >= 0) for cells, of in blocks)
        if not most:
            return
        if most > len(self._keys):
            room = 1 << int(most - 1).bit_length()
            self._buffers = self._missing.at_least(size := room * (8 + self._row_bytes), size)
            self._keys = np.empty((room, 2), np.int64)
        start = 8 * len(self._keys)
        rows, target = self._buffers.host[start:], self._buffers.device.ptr + start
        for cells, of in blocks:
            described = view.tables[0], view.epoch, of, cells.reshape(-1, len(of)), self._address, self._slots.ptr
            self._missed = _find(*described, rows, target, self._keys, self._missed)
        if self._missed:
            self._stream.upload(target, rows[: self._missed * self._row_bytes])

    def admit(self) -> None:
        if not (self._missed and self._address):
            return
        targets, base = self._buffers.host[: 8 * self._missed].view(np.int64), self._buffers.device.ptr
        if _admit(self._address, self._slots.ptr, self._row_bytes, self._keys, targets):
            self._stream.upload(base, targets)
            self._stream.scatter(base, base + 8 * len(self._keys), self._missed, self._row_bytes)


@kernel(MATRIX, INT, READ_VECTOR, MATRIX, INT, INT, BYTES, INT, MATRIX, INT)
def _find(
    tables: Array,
    epoch: int,
    pieces: Array,
    cells: Array,
    index: int,
    slots: int,
    rows: Array,
    device_rows: int,
    keys: Array,
    missed: int,
) -> int:
    """A cell has a row's number, or -1 for zeros. Returns how many of `rows` and `keys` are now used."""
    for piece in range(len(pieces)):
        number = pieces[piece]
        if number < 0:
            continue
        table, size = tables[number], tables[number, ROW_BYTES]
        for i in range(len(cells)):
            if cells[i, piece] < 0:
                cells[i, piece] = 0
                continue
            entry = find_entry(table[HEAD] + cells[i, piece] * 8, table[PREVIOUS], table[SHIFT], epoch)
            hashed = hash_of(number, entry)
            if index and use(index, number, entry, hashed):
                cells[i, piece] = slots + slot_of(index, number, entry, hashed) * size
            else:
                row = entry_address(entry, table[DIRECTORY], table[SHIFT], size)
                native.copy(native.address(rows) + missed * size, row, size)
                keys[missed, 0], keys[missed, 1] = number, entry
                cells[i, piece], missed = device_rows + missed * size, missed + 1
    return missed


@kernel(INT, INT, INT, MATRIX, VECTOR)
def _admit(index: int, slots: int, row_bytes: int, keys: Array, targets: Array) -> int:
    """Gives each missing row the address of its slot, or 0. One may displace another, so all are offered first."""
    admitted = 0
    for i in range(len(targets)):
        offer(index, keys[i, 0], keys[i, 1], hash_of(keys[i, 0], keys[i, 1]), index)  # no bytes are read there
    for i in range(len(targets)):
        slot = slot_of(index, keys[i, 0], keys[i, 1], hash_of(keys[i, 0], keys[i, 1]))
        targets[i] = slots + slot * row_bytes if slot >= 0 else 0
        admitted += slot >= 0
    return admitted
