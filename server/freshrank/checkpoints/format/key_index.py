"""Finds a key's row from its 64-bit code. It uses arrays, since a dict of millions is slow to fill and to read."""

import numpy as np

from session_group.tensors import Array

_ROW_MASK = np.uint64(2**32 - 1)
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, so every bit of a code reaches the product's high half


class KeyIndex:
    """Sorted runs of entries, each run under half the length of the one before.

    An entry is a 32-bit hash of a code above its row number, so one plain sort orders a run. It counts only while its
    row still has that code: removal touches no run, and merging two runs drops their stale entries.
    """

    def __init__(self, size: int) -> None:
        self.used: Array = np.zeros(size, np.bool_)  # whether each row has a key
        self._codes: Array = np.zeros(size, np.int64)
        self._runs: list[Array] = []

    def __bool__(self) -> bool:
        """False until the first key is added."""
        return bool(self._runs)

    def find(self, codes: Array) -> Array:
        """Each code's row, or -1."""
        found = np.full(len(codes), -1, np.int64)
        wanted = np.sort(_entries(codes, np.arange(len(codes))))  # searches in order share their cache lines
        for run in self._runs:
            hashes, positions = wanted & ~_ROW_MASK, _rows(wanted)
            places = np.searchsorted(run, hashes)
            while len(places):  # once more for each further entry that has the same hash
                entries = run.take(places, mode="clip")
                alike = (places < len(run)) & (entries & ~_ROW_MASK == hashes)
                rows, hashes, positions, places = _rows(entries[alike]), hashes[alike], positions[alike], places[alike]
                hit = self.used[rows] & (self._codes[rows] == codes[positions])
                found[positions[hit]] = rows[hit]
                hashes, positions, places = hashes[~hit], positions[~hit], places[~hit] + 1
        return found

    def add(self, codes: Array, rows: Array) -> None:
        """For at least one code. The codes and the rows are distinct and not in use."""
        self.used[rows], self._codes[rows] = True, codes
        run = np.sort(_entries(codes, rows))
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            rows = unique(_rows(np.concatenate([self._runs.pop(), run])))
            rows = rows[self.used[rows]]
            run = np.sort(_entries(self._codes[rows], rows))
        self._runs.append(run)

    def remove(self, rows: Array) -> None:
        self.used[rows] = False

    def grow(self, extra: int) -> None:
        self.used, self._codes = np.pad(self.used, (0, extra)), np.pad(self._codes, (0, extra))


def unique(rows: Array) -> Array:
    """As `np.unique`, whose hash table is many times slower than a sort once it outgrows the cache."""
    rows = np.sort(rows)
    once: Array = rows[np.concatenate([[True], rows[1:] != rows[:-1]])[: len(rows)]]
    return once


def without(rows: Array, others: Array) -> Array:
    """The rows that are not among `others`, in their own order."""
    if not len(others):
        return rows
    others = np.sort(others)
    kept: Array = rows[others.take(np.searchsorted(others, rows), mode="clip") != rows]
    return kept


def _entries(codes: Array, rows: Array) -> Array:
    entries: Array = codes.view(np.uint64) * _MIXER
    entries &= ~_ROW_MASK
    entries |= rows.view(np.uint64)
    return entries


def _rows(entries: Array) -> Array:
    rows: Array = (entries & _ROW_MASK).view(np.int64)
    return rows
