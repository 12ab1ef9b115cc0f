"""A vocabulary as its writer keeps it: each row's key, when it last changed, and which rows may be given out."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat

import numpy as np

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
        self._rows: dict[int, int] = {}  # by key code
        self._keys: Array = np.zeros(size, object if self.kind == "string" else np.int64)
        self._used: Array = np.zeros(size, np.bool_)
        self._updated: Array = np.zeros(size, np.float64)
        self._free = dict.fromkeys(ledger.free.tolist())  # ordered, so that the row freed longest ago is reused first
        first = Keys(vocabulary.keys, vocabulary.rows, vocabulary.keys[:0])
        self.check(first, size)
        self.apply(first, size)
        self._updated[vocabulary.rows] = ledger.updated

    def find(self, keys: Array) -> Array:
        """Each key's row, or -1."""
        rows = np.fromiter(map(self._rows.get, key_codes(keys).tolist(), repeat(-1)), np.int64, len(keys))
        if self.kind == "string":
            known = np.flatnonzero(rows >= 0)
            for position in known[self._keys[rows[known]] != keys[known]][:1]:
                raise collision(self.name, keys[position], self._keys[rows[position]])
        return rows

    def free_rows(self) -> Iterable[int]:
        return iter(self._free)

    def keyed_rows(self) -> Array:
        return np.flatnonzero(self._used)

    def keys_of(self, rows: Array) -> Array:
        keys: Array = self._keys[rows]
        return keys

    def rows_older_than(self, time: float) -> Array:
        return np.flatnonzero(self._used & (self._updated < time))

    def check(self, change: Keys, size: int) -> None:
        what = f"vocabulary {quote(self.name)}"
        if any(keys.size and keys.dtype != self._keys.dtype for keys in (change.added, change.removed)):
            raise DeltaError(f"{what} holds {self.kind} keys, and is given another kind")
        check_keys(self.name, change, size)
        held = change.rows[change.rows < len(self._used)]
        leaving = np.concatenate([self.find(change.removed), self.find(change.added)])
        if len(np.unique(change.rows)) < len(change.rows) or not np.isin(held[self._used[held]], leaving).all():
            raise DeltaError(f"{what}: two keys would share a row")

    def apply(self, change: Keys, size: int) -> None:
        """Takes a change that has passed `check`."""
        self._reserve(size)
        codes = key_codes(change.added).tolist()
        for code in (*key_codes(change.removed).tolist(), *codes):
            if (row := self._rows.pop(code, None)) is not None:
                self._used[row], self._keys[row], self._free[row] = False, 0, None
        rows = change.rows.tolist()
        self._rows.update(zip(codes, rows, strict=True))
        if rows:
            self._keys[change.rows], self._used[change.rows] = change.added, True
        for row in rows if self._free else ():
            self._free.pop(row, None)

    def touch(self, rows: Array, time: float) -> None:
        self._updated[rows[rows < len(self._updated)]] = time

    def ledger(self) -> Ledger:
        rows = self.keyed_rows()
        vocabulary = Vocabulary(self.inputs, self.kind, self._keys[rows], rows)
        return Ledger(vocabulary, self._updated[rows], np.fromiter(self._free, np.int64, len(self._free)))

    def _reserve(self, size: int) -> None:
        if (missing := size - len(self._used)) > 0:
            extra = max(missing, len(self._used) // 2)
            self._keys, self._used, self._updated = (
                np.concatenate([array, np.zeros(extra, array.dtype)])
                for array in (self._keys, self._used, self._updated)
            )


def distinct(name: str, *vectors: Array) -> tuple[Array, list[Array]]:
    """The keys of several vectors, each once, and where each vector's are among them. No vector may repeat a key."""
    keys = np.concatenate(vectors)
    _, first, inverse = np.unique(key_codes(keys), return_index=True, return_inverse=True)
    for position in np.flatnonzero(keys[first][inverse] != keys)[:1]:
        raise collision(name, keys[position], keys[first[inverse[position]]])
    places = np.split(inverse, np.cumsum([len(vector) for vector in vectors[:-1]], dtype=np.int64))
    for place in places:
        for key in keys[first[np.bincount(place, minlength=len(first)) > 1]][:1].tolist():
            raise DeltaError(f"vocabulary {quote(name)}: key {key!r:.200} is given more than once")
    return keys[first], places


def collision(name: str, key: str, other: str) -> DeltaError:
    return DeltaError(
        f"vocabulary {quote(name)}: keys {quote(key)} and {quote(other)} have the same 64-bit hash; rename one"
    )
