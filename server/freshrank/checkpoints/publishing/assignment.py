"""Turns an update in a trainer's terms, with raw keys, into a delta in rows."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from freshrank.checkpoints.format.key_index import unique, without
from freshrank.checkpoints.format.keybook import Keybook, distinct
from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.publishing.arrays import as_ids, as_keys, as_values
from freshrank.checkpoints.publishing.ties import Tie
from session_group.delta import Delta, Keys, Rows, TensorType, check_delta, key_codes, nearest
from session_group.errors import DeltaError
from session_group.tensors import Array, quote

MAX_WAITING_KEYS = 2**20


class Admission:
    """Counts the sightings of keys that have no row yet. Beyond its bound it forgets those seen longest ago."""

    def __init__(self, needed: int) -> None:
        self.needed = needed
        self._seen: dict[str, OrderedDict[int, int]] = {}

    def totals(self, vocabulary: str, codes: Array, counts: Array) -> Array:
        seen = self._seen.get(vocabulary, OrderedDict())
        return counts + np.fromiter((seen.get(code, 0) for code in codes.tolist()), np.int64, len(codes))

    def record(self, vocabulary: str, codes: Array, totals: Array) -> None:
        seen = self._seen.setdefault(vocabulary, OrderedDict())
        for code, total in zip(codes.tolist(), totals.tolist(), strict=True):
            seen.pop(code, None)
            if total < self.needed:
                seen[code] = total
                if len(seen) > MAX_WAITING_KEYS:
                    seen.popitem(last=False)


@dataclass
class Draft:
    """A delta in the making. Nothing else changes until it has been written."""

    schema: Schema
    ties: list[Tie]
    admission: Admission
    rows: dict[str, Rows] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    keys: dict[str, Keys] = field(default_factory=dict)
    sightings: list[tuple[str, Array, Array]] = field(default_factory=list)  # for `Admission.record`

    def build(
        self, rows: Mapping[str, Any], removed: Mapping[str, Any], weights: Mapping[str, Any], counts: Mapping[str, Any]
    ) -> Delta:
        books = self.schema.books.values()
        keyed = {table for book in books for table in book.tables}
        for name, values in weights.items():
            if name in keyed:
                raise DeltaError(f"table {quote(name)} is keyed, so it is updated by rows=, not whole")
            self.weights[name] = as_values(f"weight {quote(name)}", values, *self._type(name))
        for name in counts:
            if name not in keyed or name not in rows:
                raise DeltaError(f"counts names {quote(name)}, which is not a keyed table in rows=")
        given = {name: self._pair(name, pair, name in keyed) for name, pair in rows.items()}
        for name, (ids, values) in given.items():
            if name not in keyed:
                size = max((*self.schema.types[name].shape, 0)[0], int(ids.max(initial=-1)) + 1)
                self.rows[name] = Rows(ids, values, size)
        leaving: dict[str, list[Array]] = {book.name: [] for book in books}
        for name, keys in removed.items():
            book = self.schema.book_of(name)
            leaving[book.name].append(book.find(_of_kind(book, as_keys(f"the removed keys of {quote(name)}", keys))))
        for book in books:
            mine = {table: given[table] for table in book.tables if table in given}
            if mine or leaving[book.name]:
                vacated = unique(np.concatenate([np.empty(0, np.int64), *leaving[book.name]]))
                self._assign(book, mine, counts, vacated[vacated >= 0])
        return Delta(self.rows, self.weights, self.keys)

    def _type(self, name: str) -> TensorType:
        if name not in self.schema.types:
            hint = nearest(str(name), self.schema.types)
            raise DeltaError(f"the model has no table or weight {quote(str(name))}; {hint}")
        return self.schema.types[name]

    def _pair(self, name: str, pair: Any, keyed: bool) -> tuple[Array, Array]:
        dtype, shape = self._type(name)
        what = f"table {quote(name)}"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DeltaError(f"{what}: rows are given as a pair (ids, values), not as {type(pair).__name__}")
        ids = (as_keys if keyed else as_ids)(what, pair[0])
        values = as_values(what, pair[1], dtype, (len(ids), *shape[1:]))
        if keyed:  # checked now, since the rows of keys that are held back are dropped
            trial = Rows(np.arange(len(ids), dtype=np.int64), values, len(ids))
            check_delta(Delta({name: trial}), {name: TensorType(dtype, (len(ids), *shape[1:]))}, {})
        return ids, values

    def _assign(
        self, book: Keybook, given: dict[str, tuple[Array, Array]], counts: Mapping[str, Any], vacated: Array
    ) -> None:
        types = self.schema.types
        keys = {table: _of_kind(book, pair[0]) for table, pair in given.items()}
        everyone, places = distinct(book.name, book.keys_of(vacated[:0]), *keys.values())
        rows = book.find(everyone)
        rows[np.isin(rows, vacated)] = -1  # removal comes first, so a key that is also given starts afresh
        new = np.flatnonzero(rows < 0)
        if self.admission.needed > 1:
            seen = np.zeros(len(everyone), np.int64)
            for table, place in zip(keys, places[1:], strict=True):
                seen[place] = np.maximum(seen[place], _counts(table, counts.get(table), len(place)))
            codes = key_codes(everyone[new])
            totals = self.admission.totals(book.name, codes, seen[new])
            self.sightings.append((book.name, codes, totals))
            new = new[totals >= self.admission.needed]
        reused = np.concatenate([book.free.oldest(len(new)), vacated])[: len(new)]
        end = max(types[table].shape[0] for table in book.tables)
        grown = np.arange(end, end + len(new) - len(reused), dtype=np.int64)
        rows[new] = fresh = np.concatenate([reused, grown])
        if len(new) or len(vacated):
            self.keys[book.name] = Keys(everyone[new], fresh, book.keys_of(vacated))
        followers = {name for tie in self.ties if not given.keys().isdisjoint(tie.equal) for name in tie.equal}
        own = dict(zip(keys, places[1:], strict=True))
        for table in book.tables:
            if table not in given and (table in followers or not len(new)):
                continue
            dtype, (size, *rest) = types[table]
            ids, values = fresh[:0], np.empty((0, *rest), dtype)
            if table in given:
                admitted = rows[own[table]] >= 0
                ids, values = rows[own[table]][admitted], given[table][1][admitted]
            if len(blank := without(fresh, ids)):  # or it would show its last key's values
                ids, values = (
                    np.concatenate([ids, blank]),
                    np.concatenate([values, np.zeros((len(blank), *rest), dtype)]),
                )
            if len(ids):
                self.rows[table] = Rows(ids, values, end + len(grown) if len(grown) else size)


def _of_kind(book: Keybook, keys: Array) -> Array:
    dtype = np.dtype(object if book.kind == "string" else np.int64)
    if len(keys) and keys.dtype != dtype:
        raise DeltaError(f"vocabulary {quote(book.name)} holds {book.kind} keys, and is given {keys[:1].tolist()[0]!r}")
    return keys.astype(dtype, copy=False)


def _counts(table: str, given: Any, length: int) -> Array:
    what = f"the counts of table {quote(table)}"
    counts = np.ones(length, np.int64) if given is None else as_values(what, given, np.dtype(np.int64), (length,))
    if counts.shape != (length,) or (counts < 0).any():
        raise DeltaError(f"{what} must be {length} numbers of at least 0, one for each key")
    return np.minimum(counts, 2**40)
