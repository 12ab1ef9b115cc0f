"""Entries: where the value of a row or a key is, and a hash index over them.

A *space* is one table or one vocabulary, by number. In a table an id is a row number, and in a vocabulary it is a key's
code and its value is the key's row. An entry's *stamp* is the number of the version that wrote it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from session_group import native
from session_group.native import BYTES, INT, MATRIX, READ_VECTOR, VECTOR, inlined, kernel
from session_group.tables.budget import Budget
from session_group.tensors import Array

SPACE, ID, STAMP, ADDRESS = range(4)
_ENTRY_BYTES = 32
_LOW = 2**32 - 1
_AHEAD = 12


def entries_for(space: int, ids: Array, stamps: Array | int, values: Array) -> Array:
    """They point into `values`, which has one contiguous row for each id."""
    entries = np.empty((len(ids), 4), np.int64)
    entries[:, SPACE], entries[:, ID], entries[:, STAMP] = space, ids, stamps
    entries[:, ADDRESS] = values.ctypes.data + np.arange(len(ids)) * values[:1].nbytes
    return entries


def values_of(entries: Array, width: int) -> Array:
    """A copy of the values of entries that are all `width` bytes wide."""
    values = np.empty((len(entries), width), np.uint8)
    _collect(np.ascontiguousarray(entries[:, ADDRESS]), width, values.reshape(-1))
    return values


def empty_index(entries: int) -> Array:
    return np.zeros(1 << (2 * entries).bit_length(), np.int64)


class Layer:
    """The changes of some consecutive versions, with its own copy of their values. It never changes.

    Of two entries for one id the first counts. Those that are stamped `floor` or earlier are left out.
    """

    def __init__(self, newest_first: Sequence[Array], widths: Array, floor: int = -1) -> None:
        entries = np.concatenate(newest_first)
        self.index = empty_index(len(entries))
        self.entries = entries[: index_distinct(entries, floor, self.index)].copy()
        self.last_stamp = int(self.entries[:, STAMP].max(initial=-1))
        self._values = Budget().allocate(int(widths[self.entries[:, SPACE]].sum()), "the changed rows", touch=False)
        _move_values(self.entries, widths, self._values)
        self.nbytes = self.index.nbytes + self.entries.nbytes + self._values.nbytes
        self.described = self.index.ctypes.data, len(self.index) - 1, self.entries.ctypes.data


@inlined
def hash_of(space: int, given: int) -> Any:
    """63 well-mixed bits."""
    mixed = (np.uint64(given) + np.uint64(space) * np.uint64(0xD6E8FEB86659FD93)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.int64((mixed ^ (mixed >> np.uint64(29))) >> np.uint64(1))


@inlined
def find_cell(index: int, mask: int, entries: int, space: int, given: int, hashed: int) -> Any:
    """The address of the index's cell for an id, which is 0 if the id has no entry.

    A cell holds the high half of the hash and the entry's number plus one.
    """
    at = hashed & mask
    while native.load64(index + at * 8):
        cell = native.load64(index + at * 8)
        if cell >> 32 == hashed >> 32:
            entry = entry_at(entries, cell)
            if native.load64(entry + ID * 8) == given and native.load64(entry + SPACE * 8) == space:
                break
        at = (at + 1) & mask
    return index + at * 8


@inlined
def entry_at(entries: int, cell: int) -> int:
    return entries + ((cell & _LOW) - 1) * _ENTRY_BYTES


@inlined
def fill_cell(cell: int, hashed: int, number: int) -> None:
    native.store64(cell, (hashed & ~_LOW) | (number + 1))


@kernel(MATRIX, INT, VECTOR)
def index_distinct(entries: Array, floor: int, index: Array) -> int:
    """Moves the first entry of each id to the front and indexes it, unless it is old. Returns how many there are."""
    count, cells, mask = 0, native.address(index), len(index) - 1
    for i in range(len(entries)):
        if i + _AHEAD < len(entries):
            native.prefetch(cells + (hash_of(entries[i + _AHEAD, SPACE], entries[i + _AHEAD, ID]) & mask) * 8)
        hashed = hash_of(entries[i, SPACE], entries[i, ID])
        cell = find_cell(cells, mask, native.address(entries), entries[i, SPACE], entries[i, ID], hashed)
        if entries[i, STAMP] > floor and not native.load64(cell):
            for column in range(4):
                entries[count, column] = entries[i, column]
            fill_cell(cell, hashed, count)
            count += 1
    return count


@kernel(MATRIX, READ_VECTOR, BYTES)
def _move_values(entries: Array, widths: Array, values: Array) -> None:
    at = native.address(values)
    for i in range(len(entries)):
        native.copy(at, entries[i, ADDRESS], widths[entries[i, SPACE]])
        entries[i, ADDRESS], at = at, at + widths[entries[i, SPACE]]


@kernel(READ_VECTOR, INT, BYTES, release_gil=False)
def _collect(addresses: Array, width: int, values: Array) -> None:
    for i in range(len(addresses)):
        native.copy(native.address(values) + i * width, addresses[i], width)
