"""A versioned map from keys to rows: open addressing, where each entry is visible for a span of epochs.

Entries are never overwritten. When the array fills, the live ones move to a new array, and the versions that
began earlier keep the old one.
"""

from typing import Any, NamedTuple

import numpy as np

from session_group import native
from session_group.native import BYTES, INT, MATRIX, READ_VECTOR, VECTOR, inlined, kernel
from session_group.tables import gil
from session_group.tables.budget import Budget
from session_group.tensors import Array

NO_ROW = -1
NO_PADDING = np.zeros(0, np.int64)
_KEY, _ROW, _BORN, _DIED = range(4)
_ENTRY_BYTES = 32
_FOREVER = 2**62
_FIRST_LOAD, _MAX_LOAD = 0.4, 0.7
_AHEAD = 16
_SHORT_KEYS = 1024  # are mapped in about the time that it takes to hand the GIL over


class KeyRows(NamedTuple):
    """Key codes, each with its new row or `NO_ROW`. If one comes twice, the later counts."""

    keys: Array
    rows: Array


def key_map_bytes(keys: int) -> int:
    return max(16, int(keys / _FIRST_LOAD)) * _ENTRY_BYTES


class KeyMap:
    """Used by the one thread that writes. Readers pass the `entries` of their version to `map_keys`."""

    def __init__(self, name: str, budget: Budget, keys: int) -> None:
        """It starts empty, with room for that many keys."""
        self._what = f"the keys of {name}"
        self._budget = budget
        self._used = 0
        self.entries = self._allocate(keys)

    def assign(self, epoch: int, keys: Array, rows: Array) -> tuple[Array, Array]:
        """In order, gives keys new rows or removes those with `NO_ROW`. Returns what `revert` needs."""
        adding = int(np.count_nonzero(rows != NO_ROW))
        if self._used + adding > _MAX_LOAD * len(self.entries):
            self._rebuild(adding)
        born, died = np.empty((2, len(keys)), np.int64)
        _assign(self.entries, epoch, keys, rows, born, died)
        self._used += adding
        return born, died

    def revert(self, born: Array, died: Array) -> None:
        self.entries[died[died >= 0], _DIED] = _FOREVER
        self.entries[born[born >= 0], _DIED] = 0  # last, since a key that came twice ended its own first entry

    def _rebuild(self, adding: int) -> None:
        live = int(np.count_nonzero(self.entries[:, _DIED] == _FOREVER))
        entries = self._allocate(live + adding)
        _copy_live(self.entries, entries)
        self._budget.release(self.entries)
        self.entries, self._used = entries, live

    def _allocate(self, keys: int) -> Array:
        return self._budget.allocate(key_map_bytes(keys), self._what).view(np.int64).reshape(-1, 4)


def rows_of(entries: Array, epoch: int, keys: Array) -> Array:
    rows = np.array(keys, np.int64)
    map_keys(entries, epoch, rows, 8, NO_ROW, NO_PADDING, np.zeros(1, np.int64))
    return rows


def visible_rows(entries: Array, epoch: int, size: int) -> Array:
    """Those of a table's `size` rows that have a key at `epoch`, in order."""
    keyed = np.zeros(size, np.uint8)
    _mark_visible(entries, epoch, keyed)
    return np.flatnonzero(keyed.view(np.bool_))


@inlined
def _home(key: int, count: int) -> Any:
    """Keys keep their order in an array of any size, so moving them to a new one reads and writes in sequence."""
    mixed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64((mixed >> np.uint64(33)) * np.uint64(count) >> np.uint64(31))


@inlined
def _next(at: int, count: int) -> int:
    return 0 if at + 1 == count else at + 1


@inlined
def prefetch_key(base: int, count: int, key: int) -> None:
    """A search often goes on to the next entry, which may be on the next cache line."""
    home = base + _home(key, count) * _ENTRY_BYTES
    native.prefetch(home)
    native.prefetch(home + _ENTRY_BYTES)


@inlined
def find_row(base: int, count: int, epoch: int, key: int) -> Any:
    """A key's row at `epoch`, or `NO_ROW`, among the `count` entries at the address `base`."""
    at = _home(key, count)
    while True:
        entry = base + at * _ENTRY_BYTES
        born = native.load_acquire(entry + _BORN * 8)
        if not born:
            return NO_ROW
        if native.load64(entry + _KEY * 8) == key and born <= epoch < native.load64(entry + _DIED * 8):
            return native.load64(entry + _ROW * 8)
        at = _next(at, count)


@kernel(MATRIX, INT, VECTOR, INT, INT, VECTOR, VECTOR, release_gil=False)
def map_keys(
    entries: Array, epoch: int, array: Array, row_size: int, fallback: int, padding: Array, unknown: Array
) -> int:
    """Overwrites int64 keys with rows of `row_size` bytes. Returns how many were unknown; `unknown[0]` is one.

    `padding` is `NO_PADDING`, or a key and the row that it gets whatever the map says.
    """
    base, keys, count, missing = native.address(entries), native.address(array), len(array), 0
    thread = gil.release_if(count > _SHORT_KEYS)
    for i in range(-_AHEAD, count):
        if i + _AHEAD < count:
            prefetch_key(base, len(entries), native.load64(keys + (i + _AHEAD) * 8))
        if i < 0:
            continue
        key, row = native.load64(keys + i * 8), NO_ROW
        if len(padding) and key == padding[0]:
            row = padding[1]
        else:
            row = find_row(base, len(entries), epoch, key)
            if row == NO_ROW:
                if not missing:
                    unknown[0] = key
                missing, row = missing + 1, fallback
        if row_size == 8:
            native.store64(keys + i * 8, row)
        else:
            native.store32(keys + i * 4, row)
    gil.restore(thread)
    return missing


@kernel(MATRIX, INT, READ_VECTOR, READ_VECTOR, VECTOR, VECTOR)
def _assign(entries: Array, epoch: int, keys: Array, rows: Array, born: Array, died: Array) -> None:
    """`born` and `died` get the entry that each key began and ended, or -1."""
    for i in range(len(keys)):
        if i + _AHEAD < len(keys):
            prefetch_key(native.address(entries), len(entries), keys[i + _AHEAD])
        at, born[i], died[i] = _home(keys[i], len(entries)), -1, -1
        while entries[at, _BORN]:
            if entries[at, _KEY] == keys[i] and entries[at, _DIED] == _FOREVER:
                entries[at, _DIED], died[i] = epoch, at
            at = _next(at, len(entries))
        if rows[i] != NO_ROW:
            entries[at, _KEY], entries[at, _ROW], entries[at, _DIED], born[i] = keys[i], rows[i], _FOREVER, at
            native.store_release(native.address(entries) + at * _ENTRY_BYTES + _BORN * 8, epoch)


@kernel(MATRIX, MATRIX)
def _copy_live(source: Array, target: Array) -> None:
    for i in range(len(source)):
        if source[i, _DIED] == _FOREVER:
            at = _home(source[i, _KEY], len(target))
            while target[at, _BORN]:
                at = _next(at, len(target))
            for column in range(4):
                target[at, column] = source[i, column]


@kernel(MATRIX, INT, BYTES)
def _mark_visible(entries: Array, epoch: int, keyed: Array) -> None:
    for at in range(len(entries)):
        if (
            0
            < native.load_acquire(native.address(entries) + at * _ENTRY_BYTES + _BORN * 8)
            <= epoch
            < entries[at, _DIED]
        ):
            keyed[entries[at, _ROW]] = 1
