"""Drives the lookup kernel for one thread: its descriptions, its buffer, and what disks and remote stores need."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from session_group.errors import InvalidRequestError, TooLargeError, UnknownIdError
from session_group.plan import Lookup
from session_group.tables import gather as kernel
from session_group.tables.disk import ReadAhead
from session_group.tables.rows import SIZE
from session_group.tables.store import Table, View
from session_group.tensors import Array, quote

if TYPE_CHECKING:
    from session_group.tables.remote.batch_rows import BatchRows

_SHORT_BYTES = 2**16  # of rows, which are looked up in about the time that it takes to hand the GIL over
_KEPT_BYTES = 2**26


class Read(NamedTuple):
    lookup: Lookup
    source: int
    fallback: int


class Strip(NamedTuple):
    """Lookups that are written side by side, as values or as the addresses of their rows."""

    reads: Sequence[Read]
    addresses: bool


class Buffer:
    """Bytes that start on a cache line and grow on demand. What one huge request needed is not kept."""

    def __init__(self) -> None:
        self._allocate(0)

    def ensure(self, size: int, most: int = 2**62) -> None:
        if len(self.bytes) < size:
            self._allocate(min(size + size // 4, most))

    def trim(self) -> None:
        if len(self.bytes) > _KEPT_BYTES:
            self._allocate(0)

    def _allocate(self, size: int) -> None:
        raw = np.empty(size + 64, np.uint8)
        self.bytes: Array = raw[-raw.ctypes.data % 64 :][:size]
        self.words: Array = self.bytes[: size & -8].view(np.int64)  # the same memory
        self.address: int = self.bytes.ctypes.data


class Reader:
    def __init__(
        self, strips: Sequence[Strip], tables: Mapping[str, Table], place: int, max_bytes: int, is_finder: bool = False
    ) -> None:
        """A finder only tells another reader where its rows are."""
        self._tables, self._place, self._max_bytes = tables, place, max_bytes
        self._lookups = [read.lookup for strip in strips for read in strip.reads]
        rows, blocks = [], []
        for number, strip in enumerate(strips):
            offset = 0
            for lookup, source, fallback in strip.reads:
                table, row = tables[lookup.table], tables[lookup.table].format
                form = kernel.ADDRESSES if strip.addresses else row.code
                size = 8 if strip.addresses else row.width * row.row.dtype.itemsize
                where = table.number, source, lookup.id_bytes, lookup.per_row, number, offset
                rows.append((*where, fallback, form, size, 0, 0, 0))
                offset += lookup.per_row * size
            blocks.append((offset, 0, 0))
        self._rows, self._blocks = np.array(rows, np.int64).reshape(-1, 12), np.array(blocks, np.int64).reshape(-1, 3)
        self._tiles, self._detail = np.zeros((len(rows), kernel.TILE), np.int64), np.zeros(2, np.int64)
        self.buffer, self._copies_values = Buffer(), not all(strip.addresses for strip in strips)

        homes = {read: tables[read.lookup.table].home for strip in strips for read in strip.reads}
        self._on_disk = [read for read, home in homes.items() if home.on_disk and not (place and home.on_gpu)]
        self._short_bytes = 0 if any(home.on_disk for home in homes.values()) else _SHORT_BYTES
        self._ahead = None
        if self._on_disk and not is_finder:
            addresses = [Strip([read], True) for read in self._on_disk]
            self._ahead = ReadAhead(), Reader(addresses, tables, 0, max_bytes, True)
        reads = [read for strip in strips for read in strip.reads]
        self._remote = np.flatnonzero([homes[read].remote for read in reads])
        self._finder, self._wanted = None, np.empty((0, 3), np.int64)
        if len(self._remote) and not is_finder:
            self._finder = Reader([Strip([reads[n]], True) for n in self._remote], tables, 0, max_bytes, True)

    def read(self, view: View, sources: Array, unknown: dict[str, int]) -> list[list[int]]:
        """Returns each strip's bytes a row, start in `buffer` and rows. `unknown` gets the unknown ids by input.

        Remote rows must all be there for values. For addresses the caller sees to that, before it uses them.
        """
        if self._finder and view.remote:
            self._find_remote(self._finder, view.remote, view, sources, unknown)
            if self._copies_values:
                view.remote.require()
        if self._ahead and self._ahead[0].is_wanted():
            ahead, finder = self._ahead
            for read, (size, start, rows) in zip(self._on_disk, finder.read(view, sources, unknown), strict=True):
                addresses = np.ndarray(rows * size // 8, np.int64, finder.buffer.bytes, start)
                ahead.ask(addresses, self._tables[read.lookup.table].format.row_bytes)
        self._gather(view, sources, unknown)
        blocks: list[list[int]] = self._blocks.tolist()
        return blocks

    def _find_remote(
        self, finder: "Reader", rows: "BatchRows", view: View, sources: Array, unknown: dict[str, int]
    ) -> None:
        if not len(self._wanted):
            self._wanted = np.array([(rows.source.tables[one.table], 0, 0) for one in finder._lookups], np.int64)
        finder.buffer.trim()
        finder._gather(view, sources, unknown)
        places = finder._blocks[:, kernel.START] + finder.buffer.address
        self._rows[self._remote, kernel.SUPPLIED] = self._wanted[:, 1] = places
        self._wanted[:, 2] = finder._rows[:, kernel.COUNT]
        rows.find(self._wanted)

    def _gather(self, view: View, sources: Array, unknown: dict[str, int]) -> None:
        described = view.tables[self._place], view.epoch, self._rows, sources, self._blocks
        while outcome := kernel.gather(*described, self.buffer.bytes, self._tiles, self._short_bytes, self._detail):
            if outcome != kernel.NEEDS_ROOM:
                self._refuse(outcome, view, unknown)
            if (needed := self._detail.item(0)) > self._max_bytes:
                raise TooLargeError(
                    f"the request looks up {needed} bytes of rows; max_batch_bytes is {self._max_bytes}"
                )
            self.buffer.ensure(needed, most=self._max_bytes)
        if self._detail.item(0):
            for lookup, count in zip(self._lookups, self._rows[:, kernel.UNKNOWN].tolist(), strict=True):
                for name in lookup.inputs if count else ():  # an id counts once, however many tables it misses
                    unknown[name] = max(unknown.get(name, 0), count)

    def _refuse(self, outcome: int, view: View, unknown: dict[str, int]) -> NoReturn:
        number, given = self._detail.tolist()
        lookup = self._lookups[number]
        where, table = f"input {' with '.join(map(quote, lookup.inputs))}", quote(lookup.table)
        if outcome == kernel.WRONG_SHAPE:
            raise InvalidRequestError(f"{where} gives table {table} another number of ids than its neighbours")
        unknown.update(dict.fromkeys(lookup.inputs, 1))
        size = view.tables[0, self._tables[lookup.table].number, SIZE]
        raise UnknownIdError(
            f"{where}: id {given} is outside table {table} (0-{size - 1}); "
            "publish the row, or set unknown_ids to default or zeros"
        )
