"""Finds what changed in the keys that a trainer passes with every version, without converting or hashing them all.

A trainer may edit its keys in place, so they are compared with a copy. That is one native pass over them; all other
work is in proportion to the change.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from freshrank.checkpoints.format.key_index import unique, without
from freshrank.checkpoints.format.keybook import Keybook, distinct
from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.publishing.arrays import as_array, as_ids, as_keys
from freshrank.checkpoints.publishing.vocabularies import is_pair
from session_group.delta import Keys
from session_group.errors import DeltaError
from session_group.tensors import Array

_Column: TypeAlias = list[Any] | tuple[Any, ...] | range | Array
_Form: TypeAlias = dict[Any, Any] | list[_Column]  # key to row; or the keys, and their rows unless they are in order
_Entries: TypeAlias = list[tuple[Any, Any]]  # (key, row)
_CHUNK = 1024


class KeyChanges:
    """A copy of the `keys` and `spare_rows` of the last version that was published."""

    def __init__(self, keys: Mapping[str, Any], spare_rows: Mapping[str, Any]) -> None:
        self._keys = {name: _copy(_form(given)) for name, given in keys.items()}
        self._spare = {name: _copy([_column(given)]) for name, given in spare_rows.items()}
        self._changed: list[tuple[dict[str, _Form], str, _Form]] = []

    def find(
        self, schema: Schema, keys: Mapping[str, Any] | None, spare_rows: Mapping[str, Any]
    ) -> dict[str, Keys] | None:
        """By vocabulary. None for all that is not a plain change, which comparing whole versions then explains."""
        if (keys or {}).keys() != self._keys.keys() or spare_rows.keys() != self._spare.keys():
            return None
        self._changed, changes = [], {}
        try:
            forms = {name: _form(given) for name, given in (keys or {}).items()}
            for name, book in schema.books.items():
                if change := self._change(book, forms, spare_rows):
                    book.check(change, schema.size(book))
                    changes[name] = change
        except (DeltaError, TypeError, ValueError):
            return None
        return changes

    def advance(self) -> None:
        """Call it once what `find` returned has been published."""
        for copies, name, form in self._changed:
            copies[name] = _copy(form)
        self._changed = []

    def _change(self, book: Keybook, forms: Mapping[str, _Form], spare_rows: Mapping[str, Any]) -> Keys | None:
        names = [name for name in book.inputs if name in forms]
        (gone, come), *others = (_difference(self._keys[name], forms[name]) for name in names)
        spare: dict[str, _Form] = {name: [_column(spare_rows[name])] for name in book.inputs if name in spare_rows}
        respared = [name for name, form in spare.items() if not _same(self._spare[name], form)]
        if any(other != (gone, come) for other in others):
            raise DeltaError("inputs that share a table have different keys")
        if not (gone or come or respared):
            return None
        (removed, vacated), (added, rows) = _arrays(book, gone), _arrays(book, come)
        distinct(book.name, added)
        found = book.find(added)
        if len(without(found[found >= 0], vacated)):
            raise DeltaError("a key is given more than once")
        free = unique(without(np.concatenate([book.free.all(), vacated]), rows))
        wanted = unique(np.concatenate([rows[:0], *(as_ids(name, spare_rows[name]) for name in spare)]))
        if not np.array_equal(free, wanted):
            raise DeltaError("a delta cannot choose the spare rows")
        self._changed += [(self._keys, name, forms[name]) for name in names if gone or come]
        self._changed += [(self._spare, name, spare[name]) for name in respared]
        return Keys(added, rows, removed) if gone or come else None


def _form(given: Any) -> _Form:
    if isinstance(given, Mapping):
        return given if isinstance(given, dict) else dict(given)
    if is_pair("keys", given):
        return [_column(part) for part in given]
    return [_column(given)]


def _column(given: Any) -> _Column:
    if isinstance(given, list | tuple | range):
        return given
    return list(given) if hasattr(given, "isdisjoint") else as_array("keys", given)


def _copy(form: _Form) -> _Form:
    if isinstance(form, dict):
        return dict(form)
    return [column if isinstance(column, tuple | range) else column.copy() for column in form]


def _same(old: _Form, new: _Form) -> bool:
    return all(
        type(one) is type(other) and (np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)
        for one, other in zip(old, new, strict=True)
    )


def _difference(old: _Form, new: _Form) -> tuple[_Entries, _Entries]:
    """The entries that only `old` has, and those that only `new` has."""
    if isinstance(old, dict) and isinstance(new, dict):
        entries = [] if old == new else sorted(old.items() ^ new.items(), key=lambda entry: int(entry[1]))
        if any(key is None for key, _ in entries):
            raise DeltaError("None is not a key")
        return [each for each in entries if each in old.items()], [each for each in entries if each in new.items()]
    if isinstance(old, dict) or isinstance(new, dict) or len(old) != len(new) or len(new[0]) != len(new[-1]):
        raise DeltaError("the keys have another form")
    positions = sorted({position for pair in zip(old, new, strict=True) for position in _differing(*pair)})
    return _entries(old, positions), _entries(new, positions)


def _differing(old: _Column, new: _Column) -> list[int]:
    common, longest = sorted((len(old), len(new)))
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.ndim == new.ndim == 1:
        return [*np.flatnonzero(old[:common] != new[:common]).tolist(), *range(common, longest)]
    if isinstance(old, np.ndarray) or type(old) is not type(new):
        raise DeltaError("the keys have another form")
    if old is new or old == new:
        return []
    chunks = (range(start, min(common, start + _CHUNK)) for start in range(0, common, _CHUNK))
    changed = (chunk for chunk in chunks if old[chunk.start : chunk.stop] != new[chunk.start : chunk.stop])
    return [*(place for chunk in changed for place in chunk if old[place] != new[place]), *range(common, longest)]


def _entries(columns: list[_Column], positions: list[int]) -> _Entries:
    keys, *rows = columns
    inside = [position for position in positions if position < len(keys)]
    if rows:
        return [(keys[position], rows[0][position]) for position in inside]
    return [(keys[position], position) for position in inside if keys[position] is not None]


def _arrays(book: Keybook, entries: _Entries) -> tuple[Array, Array]:
    return as_keys(book.name, [key for key, _ in entries]), as_ids(book.name, [row for _, row in entries])
