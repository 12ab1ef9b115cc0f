"""A vocabulary as its writer keeps it: each row's key, when it last changed, and which rows may be given out."""

from dataclasses import dataclass

import numpy as np

from freshrank.checkpoints.format.free_rows import FreeRows
from freshrank.checkpoints.format.key_index import KeyIndex, unique, without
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
        self.free = FreeRows(size)
        if ((ledger.free < 0) | (ledger.free >= size)).any() or len(unique(ledger.free)) < len(ledger.free):
            raise DeltaError(f"vocabulary {quote(name)}: a free row is repeated or outside its tables (0-{size - 1})")
        self.free.add(ledger.free.copy())
        self._pending: tuple[Keys, Array] | None = None  # a change, and the rows that it takes keys from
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

    def keyed_rows(self) -> Array:
        return np.flatnonzero(self._index.used)

    def keys_of(self, rows: Array) -> Array:
        keys: Array = self._keys[rows]
        return keys

    def rows_older_than(self, time: float) -> Array:
        return np.flatnonzero(self._index.used & (self._updated < time))

    def removal(self, rows: Array) -> Keys:
        """The change that takes these rows' keys away."""
        self._pending = Keys(self._keys[:0], rows[:0], self._keys[rows]), rows
        return self._pending[0]

    def check(self, change: Keys, size: int) -> None:
        what = f"vocabulary {quote(self.name)}"
        if any(keys.size and keys.dtype != self._keys.dtype for keys in (change.added, change.removed)):
            raise DeltaError(f"{what} holds {self.kind} keys, and is given another kind")
        check_keys(self.name, change, size)
        held = change.rows[change.rows < len(self._keys)]
        if len(unique(change.rows)) < len(change.rows) or len(
            without(held[self._index.used[held]], self._leaving(change))
        ):
            raise DeltaError(f"{what}: two keys would share a row")

    def apply(self, change: Keys, size: int) -> None:
        """Takes a change that has passed `check`."""
        self._reserve(size)
        leaving, self._pending = self._leaving(change), None
        self._index.remove(leaving)
        self._keys[leaving] = 0
        self.free.add(leaving)
        if len(change.rows):
            self._index.add(key_codes(change.added), change.rows)
            self._keys[change.rows] = change.added
            self.free.discard(change.rows)

    def touch(self, rows: Array, time: float) -> None:
        self._updated[rows[rows < len(self._updated)]] = time

    def ledger(self) -> Ledger:
        rows = self.keyed_rows()
        vocabulary = Vocabulary(self.inputs, self.kind, self._keys[rows], rows)
        return Ledger(vocabulary, self._updated[rows], self.free.all())

    def _leaving(self, change: Keys) -> Array:
        if self._pending is None or self._pending[0] is not change:
            rows = np.concatenate([self.find(change.removed), self.find(change.added)])
            rows = rows[rows >= 0]
            if len(unique(rows)) < len(rows):  # a key is both removed and added
                rows = rows[np.sort(np.unique(rows, return_index=True)[1])]
            self._pending = change, rows
        return self._pending[1]

    def _reserve(self, size: int) -> None:
        if (missing := size - len(self._keys)) > 0:
            extra = max(missing, len(self._keys) // 2)
            self._keys, self._updated = (
                np.concatenate([array, np.zeros(extra, array.dtype)]) for array in (self._keys, self._updated)
            )
            self._index.grow(extra)
            self.free.grow(extra)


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


def collision(name: str, key: str, other: str) -> DeltaError:
    return DeltaError(
        f"vocabulary {quote(name)}: keys {quote(key)} and {quote(other)} have the same 64-bit hash; rename one"
    )
