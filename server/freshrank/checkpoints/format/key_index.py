"""Finds a key's row from its 64-bit code. It uses arrays, since a dict of millions is slow to fill and to read."""

from typing import NamedTuple

import numpy as np

from session_group.tensors import Array


class _Run(NamedTuple):
    codes: Array  # ascending and distinct
    rows: Array


class KeyIndex:
    """Sorted runs, each under half the length of the one before, so adding keys costs about what sorting them does.

    An entry counts only while its row still has that code. So removal touches no run, and merging drops stale entries.
    """

    def __init__(self, size: int) -> None:
        self.used: Array = np.zeros(size, np.bool_)  # whether each row has a key
        self._codes: Array = np.zeros(size, np.int64)
        self._runs: list[_Run] = []

    def __bool__(self) -> bool:
        """False until the first key is added."""
        return bool(self._runs)

    def find(self, codes: Array) -> Array:
        """Each code's row, or -1."""
        found = np.full(len(codes), -1, np.int64)
        if self._runs and len(codes):
            order = np.argsort(codes)  # searches in ascending order share their cache lines
            codes = codes[order]
            for run in self._runs:
                rows = run.rows.take(np.searchsorted(run.codes, codes), mode="clip")
                hit = self._is_current(codes, rows)
                found[order[hit]] = rows[hit]
        return found

    def add(self, codes: Array, rows: Array) -> None:
        """For at least one code. The codes and the rows are distinct and not in use."""
        self.used[rows], self._codes[rows] = True, codes
        order = np.argsort(codes)
        run = _Run(codes[order], rows[order])
        while self._runs and len(self._runs[-1].codes) <= 2 * len(run.codes):
            run = self._merged(self._runs.pop(), run)
        self._runs.append(run)

    def remove(self, rows: Array) -> None:
        self.used[rows] = False

    def grow(self, extra: int) -> None:
        self.used, self._codes = np.pad(self.used, (0, extra)), np.pad(self._codes, (0, extra))

    def _is_current(self, codes: Array, rows: Array) -> Array:
        current: Array = self.used[rows] & (self._codes[rows] == codes)
        return current

    def _merged(self, older: _Run, newer: _Run) -> _Run:
        codes, rows = map(np.concatenate, zip(older, newer, strict=True))
        kept = np.flatnonzero(self._is_current(codes, rows))
        kept = kept[np.argsort(codes[kept], kind="stable")]  # which merges sorted stretches in one pass
        kept = kept[np.append(True, codes[kept[1:]] != codes[kept[:-1]])]  # a key may come back to its old row
        return _Run(codes[kept], rows[kept])
