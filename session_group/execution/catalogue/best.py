"""Keeps the best rows of a catalogue while its pieces are scored."""

from collections.abc import Callable, Mapping

import numpy as np

from session_group.tensors import Array


class Best:
    """Best first and NaN last. Ties go by key, since the order of rows differs between replicas."""

    def __init__(self, k: int, keys_of: Callable[[Array], Array]) -> None:
        self._k, self._keys_of = k, keys_of
        self._parts: list[list[Array]] = []  # each with keys, scores and then the outputs
        self._names: list[str] = []
        self._count = 0
        self._least: np.generic | None = None  # a score that `k` rows are known to reach

    def contenders(self, scores: Array) -> Array:
        """The positions of the scores that could be among the best."""
        return np.arange(len(scores)) if self._least is None else np.flatnonzero(scores >= self._least)

    def add(self, rows: Array, scores: Array, outputs: Mapping[str, Array], places: Array) -> None:
        """`rows` are the set's, for some `places` in the scores and outputs."""
        if not len(places):
            return
        if len(places) > self._k:
            order = _ascending(scores[places])
            close = ~(order > np.partition(order, self._k - 1)[self._k - 1])
            rows, places = rows[close], places[close]
        self._names = list(outputs)
        self._parts.append([self._keys_of(rows), *(array[places] for array in (scores, *outputs.values()))])
        self._count += len(places)
        if self._count >= self._k * (1 if self._least is None else 2):
            self._trim()

    def result(self) -> tuple[Array, Array, dict[str, Array]] | None:
        """The keys, scores and outputs, if there were any rows."""
        if not self._parts:
            return None
        keys, scores, *outputs = self._trim()
        return keys, scores, dict(zip(self._names, outputs, strict=True))

    def _trim(self) -> list[Array]:
        joined = [np.concatenate(arrays) for arrays in zip(*self._parts, strict=True)]
        best = np.lexsort((joined[0], _ascending(joined[1])))[: self._k]
        self._parts, self._count = [[array[best] for array in joined]], len(best)
        if len(best) == self._k and not np.isnan(least := joined[1][best[-1]]):
            self._least = least
        return self._parts[0]


def _ascending(scores: Array) -> Array:
    return -scores if scores.dtype.kind == "f" else ~scores  # reverses the order of integers without overflow
