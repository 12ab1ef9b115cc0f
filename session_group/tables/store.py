"""One model's tables and keys. One thread writes, an epoch at a time; readers each hold a `View` and take no lock."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from session_group.delta import Rows
from session_group.errors import ReplanError
from session_group.stored import Fetched, Stored
from session_group.tables import rows as kernels
from session_group.tables.budget import Budget
from session_group.tables.disk import Disk
from session_group.tables.filling import FIRST_EPOCH, Filling, fill_pool
from session_group.tables.formats import RowFormat
from session_group.tables.keys import KeyMap, KeyRows, rows_of
from session_group.tables.pool import Mirror, Pool
from session_group.tables.tiers import Home
from session_group.tensors import Array

if TYPE_CHECKING:
    from session_group.tables.remote.batch_rows import BatchRows

_INDEX = "a table's index"
_FEW_ROWS = 2**19  # from here on, NumPy asks for huge pages for a table's own array of heads


@dataclass(frozen=True)
class View:
    """The tables and keys as of one epoch. It can be read until the store is told that its epoch has passed."""

    epoch: int
    tables: Array  # [place, table, column], as the kernels take them
    owned: tuple[Array | Pool, ...]  # all that `tables` points into
    keys: Mapping[str, Array]
    remote: "BatchRows | None" = None  # one batch's own copy of a view has it, if the model uses a remote store


class _Written(NamedTuple):
    table: int
    ids: Array
    slots: Array
    replaced: Array


class Table(NamedTuple):
    number: int
    format: RowFormat
    home: Home


class Memory(NamedTuple):
    """Where a store may put things."""

    ram: Budget
    disk: Disk | None = None
    mirrors: Sequence[Mirror] = ()
    load_threads: int = 1


class Store:
    """Rows go in and come out as bytes, in their tables' formats. Of a remote table it knows only the size."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        values: Mapping[str, Stored | Array],
        keys: Mapping[str, KeyRows],
        memory: Memory,
    ) -> None:
        self.tables, self.memory, budget = tables, memory, memory.ram
        remote = [values[name] for name, table in tables.items() if table.home.remote]
        self.bad_values = sum(one.bad_values for one in remote if isinstance(one, Fetched))  # in the tables as loaded
        self._places = 1 + len(memory.mirrors)
        kinds = [(table.format.row_bytes, table.home.on_gpu, table.home.on_disk) for table in tables.values()]
        pools = {
            (size, on_gpu, on_disk): Pool(size, self._allocator(on_disk), memory.mirrors if on_gpu else ())
            for size, on_gpu, on_disk in dict.fromkeys(kinds)
        }
        self._pools = [pools[kind] for kind in kinds]
        self._indexes = [self._allocator(table.home.index_on_disk) for table in tables.values()]
        self._remote = [table.home.remote for table in tables.values()]
        sizes = [values[name].shape[0] for name in tables]
        counts = [0 if remote else size for size, remote in zip(sizes, self._remote, strict=True)]
        self._joined = {n for n, count in enumerate(counts) if count < _FEW_ROWS and self._indexes[n] is budget}
        self._heads = self._first_heads(counts)
        for (_, on_gpu, on_disk), pool in pools.items():
            own = [
                Filling(values[name], table.format, self._heads[table.number])
                for name, table in tables.items()
                if self._pools[table.number] is pool and not table.home.remote
            ]
            # A device is written from one thread, and a disk gains nothing from more.
            self.bad_values += fill_pool(pool, own, on_disk, 1 if on_gpu or on_disk else memory.load_threads)
        self._keys = {name: KeyMap(name, budget, len(given.keys)) for name, given in keys.items()}
        for name, (codes, rows) in keys.items():
            self._keys[name].assign(FIRST_EPOCH, codes, rows)

        self._epoch = self._committed = FIRST_EPOCH
        self._written: list[_Written] = []
        self._assigned: list[tuple[KeyMap, Array, Array]] = []
        self._retired: deque[tuple[int, Pool, Array]] = deque()  # slots, with the first epoch that cannot reach them
        self.first = self._view(sizes)

    def size(self, view: View, table: str) -> int:
        return int(view.tables[0, self.tables[table].number, kernels.SIZE])

    def sizes(self, view: View) -> dict[str, tuple[int, int]]:
        """Each table's rows and bytes."""
        columns = view.tables[0][:, [kernels.SIZE, kernels.ROW_BYTES]].tolist()
        return {name: (rows, rows * row_bytes) for name, (rows, row_bytes) in zip(self.tables, columns, strict=True)}

    def read(self, view: View, table: str, ids: Array) -> Array:
        """Rows by ids that are known to be inside the table."""
        number = self.tables[table].number
        values = np.empty((len(ids), self._pools[number].row_bytes), np.uint8)
        kernels.read_rows(view.tables[0, number], view.epoch, ids, values.reshape(-1))
        return values

    def read_keys(self, view: View, vocabulary: str, keys: Array) -> KeyRows:
        return KeyRows(keys, rows_of(view.keys[vocabulary], view.epoch, keys))

    def write(self, parent: View, rows: Mapping[str, Rows], keys: Mapping[str, KeyRows]) -> View:
        """Writes a new epoch, which no other view sees. `commit` or `abort` must follow, even if this raises.

        A table that is not in `rows` has its size in `parent`. Every row that a table gains must be given.
        """
        if self._epoch == kernels.MAX_EPOCH:
            raise ReplanError("the tables have used all their epochs")
        self._epoch += 1
        sizes = parent.tables[0, :, kernels.SIZE].tolist()
        needed: Counter[Pool] = Counter()
        for name, change in rows.items():
            needed[self._pools[self.tables[name].number]] += len(change.ids)
            sizes[self.tables[name].number] = change.size
            self._make_room(self.tables[name].number, change.size)
        for pool, count in needed.items():
            pool.reserve(count)  # at once, since one large allocation gets huge pages and many small ones do not
        for name, (codes, targets) in keys.items():
            self._assigned.append((self._keys[name], *self._keys[name].assign(self._epoch, codes, targets)))
        view = self._view(sizes)
        for name, change in rows.items():
            if len(change.ids):
                self._write_rows(view, self.tables[name].number, change)
        return view

    def commit(self) -> None:
        self._committed = self._epoch
        for table, _, _, replaced in self._written:
            slots = replaced[replaced != kernels.EMPTY] & kernels.SLOT_MASK
            self._retired.append((self._epoch, self._pools[table], slots))
        self._written, self._assigned = [], []

    def abort(self) -> None:
        """Restores every head and key. A reader may still be passing through the new slots, so they are retired."""
        for table, ids, slots, replaced in self._written:
            kernels.restore_heads(self._heads[table], ids, replaced)
            self._retired.append((self._epoch, self._pools[table], slots))
        for key_map, born, died in self._assigned:
            key_map.revert(born, died)
        self._written, self._assigned = [], []

    def reclaim_aborted(self) -> None:
        """Call after an update has failed, at any stage, once every read that began before then has finished."""
        while self._retired and self._retired[-1][0] > self._committed:
            _, pool, slots = self._retired.pop()
            pool.give_back(slots)

    def reclaim(self, oldest: View) -> None:
        """Reuses the slots that only views before `oldest` could reach. Those views must never be read again."""
        while self._retired and self._retired[0][0] <= oldest.epoch:
            _, pool, slots = self._retired.popleft()
            pool.give_back(slots)

    def _write_rows(self, view: View, table: int, change: Rows) -> None:
        pool, count = self._pools[table], len(change.ids)
        ids = np.require(change.ids, np.int64, ["C", "A"])
        values = np.ascontiguousarray(change.values).reshape(-1)
        slots, replaced = pool.take(count), np.empty(count, np.int64)
        kernels.write_rows(view.tables[0, table], view.epoch, ids, slots, values, replaced)
        self._written.append(_Written(table, ids, slots, replaced))
        pool.mirror(slots, values.reshape(count, -1))

    def _allocator(self, on_disk: bool) -> Budget | Disk:
        return self.memory.disk if on_disk and self.memory.disk else self.memory.ram

    def _make_room(self, table: int, size: int) -> None:
        """Earlier views keep the old array of heads, which no longer changes."""
        old = self._heads[table]
        if size > len(old) and not self._remote[table]:
            self._heads[table] = self._new_head(table, max(size, len(old) * 3 // 2))
            self._heads[table][: len(old)] = old
            if table not in self._joined:
                self._indexes[table].release(old)
            self._joined.discard(table)

    def _first_heads(self, counts: Sequence[int]) -> list[Array]:
        """Those of the `_joined` tables are parts of one array, so that they get huge pages. It is never given back."""
        lengths = [count * (table in self._joined) for table, count in enumerate(counts)]
        parts = np.split(self.memory.ram.allocate(sum(lengths) * 8, _INDEX).view(np.int64), np.cumsum(lengths))
        return [parts[n] if n in self._joined else self._new_head(n, count) for n, count in enumerate(counts)]

    def _new_head(self, table: int, count: int) -> Array:
        head = self._indexes[table].allocate(count * 8, _INDEX).view(np.int64)
        head.fill(kernels.EMPTY)
        return head

    def _view(self, sizes: Sequence[int]) -> View:
        addresses = {
            pool: [array.ctypes.data for array in (pool.previous, *pool.directories)] for pool in {*self._pools}
        }
        tables = [
            (kernels.NUMBERED_HEADS, size, 0, 0, 0, pool.row_bytes)
            if table.home.remote or (place and table.home.cached)
            else (
                head.ctypes.data,
                size,
                addresses[pool][1 + place * (len(pool.directories) > 1)],
                addresses[pool][0],
                pool.shift,
                pool.row_bytes,
            )
            for place in range(self._places)
            for head, size, pool, table in zip(self._heads, sizes, self._pools, self.tables.values(), strict=True)
        ]
        return View(
            self._epoch,
            np.array(tables, np.int64).reshape(self._places, len(sizes), 6),
            (*self._heads, *addresses),
            {name: key_map.entries for name, key_map in self._keys.items()},
        )
