"""Slots for rows of one size. Storage grows by chunks and never moves, so readers need no lock."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from session_group.errors import CapacityError
from session_group.tables.budget import Budget
from session_group.tables.disk import Disk
from session_group.tensors import Array

MAX_CHUNKS = 2**18
_CHUNK_BYTES = 2**22
_MAX_SHIFT = 16
_MAX_SLOTS = 2**32


class Allocation(Protocol):
    """Device memory, which is freed with this object."""

    @property
    def ptr(self) -> int: ...


class Mirror(Protocol):
    """A copy of the slots in a device's memory. Both writes have finished when they return."""

    def allocate(self, size: int) -> Allocation: ...

    def write(self, address: int, data: Array) -> None: ...

    def scatter(self, addresses: Array, rows: Array) -> None: ...


def pool_bytes(row_bytes: int, rows: int) -> int:
    """What a pool takes for its first rows: whole chunks of slots, each with its link."""
    shift = _shift(row_bytes)
    return (-(-rows >> shift) << shift) * (row_bytes + 8)


def _shift(row_bytes: int) -> int:
    """A chunk has 2 to this power slots."""
    return min(_MAX_SHIFT, max(1, _CHUNK_BYTES // row_bytes).bit_length() - 1)


class Pool:
    """Used by the one thread that writes. `directories[place][chunk]` is a chunk's address; place 0 is the host."""

    def __init__(self, row_bytes: int, budget: Budget | Disk, mirrors: Sequence[Mirror]) -> None:
        self.row_bytes = row_bytes
        self.shift = _shift(row_bytes)
        self.directories = [np.zeros(MAX_CHUNKS, np.int64) for _ in range(1 + len(mirrors))]
        self.previous = np.zeros(MAX_CHUNKS, np.int64)  # the directory of each slot's link to the entry it replaced
        self._budget = budget
        self._mirrors = mirrors
        self._memory: list[Array | Allocation] = []
        self._capacity = 0
        self._used = 0  # slots from here on have never been handed out
        self._free: list[Array] = []

    def first_rows(self, count: int) -> Array:
        """Slots 0 to `count` as one run of bytes, to be filled and then passed to `mirror_first_rows`."""
        rows = self._grow(count, touch=False)  # the caller touches the rows, and only updates need the rest
        self._used = count
        return rows[: count * self.row_bytes]

    def mirror_first_rows(self, slot: int, rows: Array) -> None:
        for mirror, directory in zip(self._mirrors, self.directories[1:], strict=True):
            mirror.write(int(directory[0]) + slot * self.row_bytes, rows)

    def reserve(self, count: int) -> None:
        if (lacking := count - sum(map(len, self._free)) - (self._capacity - self._used)) > 0:
            # Each file costs a descriptor and a mapping, so on disk they are few and large.
            self._grow(max(lacking, self._capacity // 16 if isinstance(self._budget, Disk) else 0))

    def take(self, count: int) -> Array:
        """Slots that `reserve` has made sure of."""
        parts = []
        while count and self._free:
            slots = self._free.pop()
            if len(slots) > count:
                self._free.append(slots[count:])
            parts.append(slots[:count])
            count -= len(parts[-1])
        parts.append(np.arange(self._used, self._used + count))
        self._used += count
        return np.concatenate(parts)

    def give_back(self, slots: Array) -> None:
        if len(slots):
            self._free.append(slots)

    def mirror(self, slots: Array, rows: Array) -> None:
        for mirror, directory in zip(self._mirrors, self.directories[1:], strict=True):
            mirror.scatter(directory[slots >> self.shift] + (slots & ((1 << self.shift) - 1)) * self.row_bytes, rows)

    def _grow(self, count: int, touch: bool = True) -> Array:
        first, chunks = self._capacity >> self.shift, -(-count >> self.shift)
        slots, what = chunks << self.shift, f"tables with rows of {self.row_bytes} bytes"
        if first + chunks > MAX_CHUNKS or self._capacity + slots > _MAX_SLOTS:
            raise CapacityError(f"{what}: the limit is {min(MAX_CHUNKS << self.shift, _MAX_SLOTS)} rows")
        self._budget.check(size := pool_bytes(self.row_bytes, count), what)
        copies = [mirror.allocate(slots * self.row_bytes) for mirror in self._mirrors]
        memory = self._budget.allocate(size, what, touch)
        self._memory += [memory, *copies]  # only now, so that a growth which fails keeps nothing
        bases = [copy.ptr for copy in copies]
        starts = np.arange(chunks) << self.shift
        for directory, base in zip(self.directories, (memory.ctypes.data, *bases), strict=True):
            directory[first : first + chunks] = base + starts * self.row_bytes
        self.previous[first : first + chunks] = memory.ctypes.data + slots * self.row_bytes + starts * 8
        self._capacity += slots
        return memory
