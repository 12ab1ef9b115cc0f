"""Makes one change that has the effect of several updates in their order."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.publishing import feature_values
from freshrank.checkpoints.publishing.arrays import as_ids, as_keys, as_values
from freshrank.ingest.messages import Features, Update, unpack
from session_group.delta import Delta, Rows, TensorType, check_delta, nearest
from session_group.errors import DeltaError
from session_group.tensors import Array, quote


class ModelChange(NamedTuple):
    """The arguments of `Publisher.update`."""

    rows: dict[str, tuple[Array, Array]]
    removed: dict[str, Array]
    weights: dict[str, Array]


class FeatureChange(NamedTuple):
    cells: dict[str, dict[Any, Any]]  # by column and key
    keys: list[Any]
    removed: list[Any]


class _Piece(NamedTuple):
    turn: int  # which update it is from
    ids: Array
    values: Array


def merge_model(updates: Iterable[Update], schema: Schema) -> ModelChange:
    books = {table: book for book in schema.books.values() for table in book.tables}
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    removals: dict[str, dict[Any, int]] = defaultdict(dict)  # by vocabulary: the last update that removes each key
    weights = {}
    for turn, update in enumerate(updates):
        for name, keys in update.removed.items():
            gone = as_keys(f"the removed keys of {quote(name)}", unpack(keys)).tolist()
            removals[schema.book_of(name).name] |= dict.fromkeys(gone, turn)
        for name, given in update.weights.items():
            weights[name] = as_values(f"weight {quote(name)}", unpack(given), *_type(schema, name))
            check_delta(Delta(weights={name: weights[name]}), schema.types, {})
            pieces.pop(name, None)
        for name, rows in update.rows.items():
            what, (dtype, shape) = f"table {quote(name)}", _type(schema, name)
            ids = (as_keys if name in books else as_ids)(what, unpack(rows.ids))
            values = as_values(what, unpack(rows.values), dtype, (len(ids), *shape[1:]))
            # Checked now, since a later update may overwrite them.
            trial = Rows(np.arange(len(ids), dtype=np.int64), values, len(ids))
            check_delta(Delta({name: trial}), {name: TensorType(dtype, (len(ids), *shape[1:]))}, {})
            if len(ids):
                pieces[name].append(_Piece(turn, ids, values))
    merged = {
        name: _last_rows(name, found, removals.get(books[name].name, {}) if name in books else {})
        for name, found in pieces.items()
    }
    for name in merged.keys() & weights.keys():
        ids, values = merged[name]
        if name not in books and weights[name].ndim and ids.min() >= 0 and ids.max() < len(weights[name]):
            weights[name][ids] = values
            del merged[name]
    removed = {name: as_keys(f"the removed keys of {quote(name)}", list(keys)) for name, keys in removals.items()}
    return ModelChange(merged, removed, weights)


def merge_features(changes: Iterable[Features]) -> FeatureChange:
    cells: dict[str, dict[Any, Any]] = defaultdict(dict)
    present: dict[Any, None] = {}
    removed: dict[Any, None] = {}
    given_cells: dict[str, list[Any]] = defaultdict(list)
    for change in changes:
        for key in as_keys("removed", unpack(change.removed)).tolist():
            removed[key] = None
            for held in (present, *cells.values()):
                held.pop(key, None)
        keys = as_keys("keys", unpack(change.keys)).tolist()
        present |= dict.fromkeys(keys)
        for name, given in change.columns.items():
            values = given if isinstance(given, list) else np.atleast_1d(unpack(given)).tolist()
            if len(values) != len(keys):
                raise DeltaError(f"column {quote(name)} has {len(values)} values for {len(keys)} keys")
            cells[name].update(zip(keys, values, strict=True))
            given_cells[name] += values
    for name, values in given_cells.items():
        if len(values) > len(cells[name]):  # those that were overwritten must be sound, and of the same type
            feature_values.as_values(name, values)
    return FeatureChange(cells, list(present), list(removed))


def _type(schema: Schema, name: str) -> TensorType:
    if name not in schema.types:
        raise DeltaError(f"the model has no table or weight {quote(name)}; {nearest(name, schema.types)}")
    return schema.types[name]


def _last_rows(name: str, pieces: list[_Piece], removals: dict[Any, int]) -> tuple[Array, Array]:
    """Each id's last row, unless a later update removes its key."""
    if len({piece.ids.dtype for piece in pieces}) > 1:
        raise DeltaError(f"table {quote(name)}: ids must be all integers or all strings")
    ids = np.concatenate([piece.ids for piece in pieces])
    last = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
    if removals:
        turns = np.repeat([piece.turn for piece in pieces], [len(piece.ids) for piece in pieces])
        last = last[turns[last] >= np.array([removals.get(key, 0) for key in ids[last].tolist()])]
    return ids[last], np.concatenate([piece.values for piece in pieces])[last]
