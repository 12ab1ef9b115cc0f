"""A versioned map from keys to rows: open addressing, where each entry is visible for a span of epochs.

Entries are never overwritten. When the array fills, the live ones move to a new array, and the versions that
began earlier keep the old one.
"""

from typing import Any

import numpy as np

from session_group import native
from session_group.native import INT, MATRIX, READ_VECTOR, VECTOR, inlined, kernel
from session_group.tables.budget import Budget
from session_group.tensors import Array

NO_ROW = -1
_KEY, _ROW, _BORN, _DIED = range(4)
_ENTRY_BYTES = 32
_FOREVER = 2**62
_MAX_LOAD = 0.7


class KeyMap:
    """Used by the one thread that writes. Readers pass the `entries` of their version to `map_keys`."""

    def __init__(self, name: str, budget: Budget) -> None:
        self._what = f"the keys of {name}"
        self._budget = budget
        self._used = 0
        self.entries = self._allocate(16)

    def assign(self, epoch: int, keys: Array, rows: Array) -> tuple[Array, Array]:
        """Gives distinct keys new rows, or removes those with `NO_ROW`. Returns what `revert` needs."""
        adding = int((rows != NO_ROW).sum())
        if self._used + adding > _MAX_LOAD * len(self.entries):
            self._rebuild(adding)
        born, died = np.empty((2, len(keys)), np.int64)
        _assign(self.entries, epoch, keys, rows, born, died)
        self._used += adding
        return born[born >= 0], died[died >= 0]

    def revert(self, born: Array, died: Array) -> None:
        self.entries[born, _DIED] = 0
        self.entries[died, _DIED] = _FOREVER

    def _rebuild(self, adding: int) -> None:
        live = int((self.entries[:, _DIED] == _FOREVER).sum())
        entries = self._allocate(max(16, 1 << (2 * (live + adding)).bit_length()))
        _copy_live(self.entries, entries)
        self._budget.release(self.entries)
        self.entries, self._used = entries, live

    def _allocate(self, count: int) -> Array:
        return self._budget.allocate(count * _ENTRY_BYTES, self._what).view(np.int64).reshape(count, 4)


def rows_of(entries: Array, epoch: int, keys: Array) -> Array:
    rows = np.array(keys, np.int64)
    map_keys(entries, epoch, rows, 8, NO_ROW, np.zeros(1, np.int64))
    return rows


@inlined
def _home(key: int, count: int) -> Any:
    mixed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(mixed ^ (mixed >> np.uint64(32))) & (count - 1)


@kernel(MATRIX, INT, VECTOR, INT, INT, VECTOR)
def map_keys(entries: Array, epoch: int, array: Array, row_size: int, fallback: int, unknown: Array) -> int:
    """Overwrites int64 keys with rows of `row_size` bytes. Returns how many were unknown; `unknown[0]` is one."""
    base, keys, count, missing = native.address(entries), native.address(array), len(array), 0
    for i in range(count):
        if i + 8 < count:
            native.prefetch(base + _home(native.load64(keys + (i + 8) * 8), len(entries)) * _ENTRY_BYTES)
        key = native.load64(keys + i * 8)
        at, row = _home(key, len(entries)), NO_ROW
        while True:
            born = native.load_acquire(base + at * _ENTRY_BYTES + _BORN * 8)
            if not born:
                break
            if entries[at, _KEY] == key and born <= epoch < entries[at, _DIED]:
                row = entries[at, _ROW]
                break
            at = (at + 1) & (len(entries) - 1)
        if row == NO_ROW:
            if not missing:
                unknown[0] = key
            missing, row = missing + 1, fallback
        if row_size == 8:
            native.store64(keys + i * 8, row)
        else:
            native.store32(keys + i * 4, row)
    return missing


@kernel(MATRIX, INT, READ_VECTOR, READ_VECTOR, VECTOR, VECTOR)
def _assign(entries: Array, epoch: int, keys: Array, rows: Array, born: Array, died: Array) -> None:
    for i in range(len(keys)):
        at, born[i], died[i] = _home(keys[i], len(entries)), -1, -1
        while entries[at, _BORN]:
            if entries[at, _KEY] == keys[i] and entries[at, _DIED] == _FOREVER:
                entries[at, _DIED], died[i] = epoch, at
            at = (at + 1) & (len(entries) - 1)
        if rows[i] != NO_ROW:
            entries[at, _KEY], entries[at, _ROW], entries[at, _DIED], born[i] = keys[i], rows[i], _FOREVER, at
            native.store_release(native.address(entries) + at * _ENTRY_BYTES + _BORN * 8, epoch)


@kernel(MATRIX, MATRIX)
def _copy_live(source: Array, target: Array) -> None:
    for i in range(len(source)):
        if source[i, _DIED] == _FOREVER:
            at = _home(source[i, _KEY], len(target))
            while target[at, _BORN]:
                at = (at + 1) & (len(target) - 1)
            for column in range(4):
                target[at, column] = source[i, column]
