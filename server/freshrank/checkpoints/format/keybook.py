"""A vocabulary as its writer keeps it: each row's key, when it last changed, and which rows may be given out."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from freshrank.checkpoints.format.key_index import KeyIndex
from session_group.delta import Keys, Vocabulary, check_keys, key_codes
from session_group.errors import DeltaError
from session_group.tensors import Array, quote


@dataclass(frozen=True)
class Ledger:
    """What a snapshot holds of a vocabulary. A row that is neither keyed nor free is never given to a key."""

    vocabulary: Vocabulary
    updated: Array  # float64: for each key, when its row was last published
    free: Array  # int64 rows


class Keybook:
    def __init__(self, name: str, ledger: Ledger, tables: tuple[str, ...], size: int) -> None:
        vocabulary = ledger.vocabulary
        self.name, self.tables, self.inputs, self.kind = name, tables, vocabulary.inputs, vocabulary.kind
        self._index = KeyIndex(size)
        self._keys: Array = np.zeros(size, object if self.kind == "string" else np.int64)
        self._updated: Array = np.zeros(size, np.float64)
        self._free = dict.fromkeys(ledger.free.tolist())  # ordered, so that the row freed longest ago is reused first
        first = Keys(vocabulary.keys, vocabulary.rows, vocabulary.keys[:0])
        self.check(first, size)
        self.apply(first, size)
        self._updated[vocabulary.rows] = ledger.updated

    def find(self, keys: Array) -> Array:
        """Each key's row, or -1."""
        rows = self._index.find(key_codes(keys)) if self._index else np.full(len(keys), -1)
        if self.kind == "string":
            known = np.flatnonzero(rows >= 0)
            for position in known[self._keys[rows[known]] != keys[known]][:1]:
                raise collision(self.name, keys[position], self._keys[rows[position]])
        return rows

    def holds(self, keys: Array, rows: Array) -> Array:
        """Whether each key is at that row."""
        held: Array = rows < len(self._keys)
        inside = rows[held]
        held[held] = self._index.used[inside] & (self._keys[inside] == keys[held])
        return held

    def free_rows(self) -> Iterable[int]:
        return iter(self._free)

    def keyed_rows(self) -> Array:
        return np.flatnonzero(self._index.used)

    def keys_of(self, rows: Array) -> Array:
        keys: Array = self._keys[rows]
        return keys

    def rows_older_than(self, time: float) -> Array:
        return np.flatnonzero(self._index.used & (self._updated < time))

    def check(self, change: Keys, size: int) -> None:
        what = f"vocabulary {quote(self.name)}"
        if any(keys.size and keys.dtype != self._keys.dtype for keys in (change.added, change.removed)):
            raise DeltaError(f"{what} holds {self.kind} keys, and is given another kind")
        check_keys(self.name, change, size)
        held = change.rows[change.rows < len(self._keys)]
        leaving = np.concatenate([self.find(change.removed), self.find(change.added)])
        if len(unique(change.rows)) < len(change.rows) or len(without(held[self._index.used[held]], leaving)):
            raise DeltaError(f"{what}: two keys would share a row")

    def apply(self, change: Keys, size: int) -> None:
        """Takes a change that has passed `check`."""
        self._reserve(size)
        codes = key_codes(change.added)
        leaving = self._index.find(np.concatenate([key_codes(change.removed), codes]))
        leaving = leaving[leaving >= 0]
        self._index.remove(leaving)
        self._keys[leaving] = 0
        self._free.update(dict.fromkeys(leaving.tolist()))
        if len(codes):
            self._index.add(codes, change.rows)
            self._keys[change.rows] = change.added
        for row in change.rows.tolist() if self._free else ():
            self._free.pop(row, None)

    def touch(self, rows: Array, time: float) -> None:
        self._updated[rows[rows < len(self._updated)]] = time

    def ledger(self) -> Ledger:
        rows = self.keyed_rows()
        vocabulary = Vocabulary(self.inputs, self.kind, self._keys[rows], rows)
        return Ledger(vocabulary, self._updated[rows], np.fromiter(self._free, np.int64, len(self._free)))

    def _reserve(self, size: int) -> None:
        if (missing := size - len(self._keys)) > 0:
            extra = max(missing, len(self._keys) // 2)
            self._keys, self._updated = (
                np.concatenate([array, np.zeros(extra, array.dtype)]) for array in (self._keys, self._updated)
            )
            self._index.grow(extra)


def distinct(name: str, *vectors: Array) -> tuple[Array, list[Array]]:
    """The keys of several vectors, each once, and where each vector's are among them. No vector may repeat a key."""
    keys = np.concatenate(vectors)
    codes = key_codes(keys)
    order = np.argsort(codes)
    codes = codes[order]
    first = np.concatenate([[True], codes[1:] != codes[:-1]])[: len(codes)]
    repeats = np.flatnonzero(~first)
    for position in repeats[keys[order[repeats]] != keys[order[repeats - 1]]][:1]:
        earlier, later = sorted(order[position - 1 : position + 1])
        raise collision(name, keys[later], keys[earlier])
    once, inverse = keys[order[first]], np.empty(len(keys), np.int64)
    inverse[order] = np.cumsum(first) - 1
    places = np.split(inverse, np.cumsum([len(vector) for vector in vectors[:-1]], dtype=np.int64))
    for place in places if len(repeats) else ():
        for key in once[np.bincount(place, minlength=len(once)) > 1][:1].tolist():
            raise DeltaError(f"vocabulary {quote(name)}: key {key!r:.200} is given more than once")
    return once, places


def without(rows: Array, others: Array) -> Array:
    """The rows that are not among `others`, in their own order."""
    if not len(others):
        return rows
    others = np.sort(others)
    kept: Array = rows[others.take(np.searchsorted(others, rows), mode="clip") != rows]
    return kept


def unique(rows: Array) -> Array:
    """As `np.unique`, whose hash table is many times slower than a sort once it outgrows the cache."""
    rows = np.sort(rows)
    once: Array = rows[np.concatenate([[True], rows[1:] != rows[:-1]])[: len(rows)]]
    return once


def collision(name: str, key: str, other: str) -> DeltaError:
    return DeltaError(
        f"vocabulary {quote(name)}: keys {quote(key)} and {quote(other)} have the same 64-bit hash; rename one"
    )
