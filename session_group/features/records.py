"""Turns a feature set's columns, as commits and snapshots hold them, into one record of bytes for each key."""

from collections.abc import Callable

import numpy as np

from session_group.delta import Delta, Rows, check_delta, check_keys
from session_group.errors import DeltaError
from session_group.features.schema import FeatureSchema
from session_group.tensors import Array, quote

RECORDS = "records"  # the name of their table
ReadRows = Callable[[str, int, int], Array]  # a column's table, and a range of its rows


def read_records(schema: FeatureSchema, read: ReadRows, start: int, stop: int) -> Array:
    return np.concatenate([_as_bytes(read(one.table, start, stop), one.nbytes) for one in schema.columns], axis=1)


def changed_records(schema: FeatureSchema, delta: Delta, before: int, read: Callable[[Array], Array]) -> Rows:
    """The whole record of each row that has a changed column. The parent has `before` rows, which `read` gives."""
    spans = schema.spans()
    check_delta(delta, {column.table: column.table_type(before) for column in schema.columns}, {})
    if delta.weights or delta.keys.keys() - {schema.key}:
        raise DeltaError(f"a change to the features of {quote(schema.key)} may hold only their rows and keys")
    changes = list(delta.rows.values())
    size = max((change.size for change in changes), default=before)
    if keys := delta.keys.get(schema.key):
        check_keys(schema.key, keys, size)
    ids = changes[0].ids if changes else np.empty(0, np.int64)
    if not (alike := all(np.array_equal(change.ids, ids) for change in changes)):
        ids = np.unique(np.concatenate([change.ids for change in changes]))
    if np.count_nonzero(ids >= before) != size - before:
        raise DeltaError(f"the features of {quote(schema.key)} gain rows that have no values")
    records = np.zeros((len(ids), schema.record_bytes), np.uint8)
    if not alike or len(changes) < len(schema.columns):
        records[ids < before] = read(ids[ids < before])
    for column in schema.columns:
        if change := delta.rows.get(column.table):
            places = slice(None) if np.array_equal(change.ids, ids) else np.searchsorted(ids, change.ids)
            records[places, spans[column.name]] = _as_bytes(change.values, column.nbytes)
    return Rows(ids, records, size)


def _as_bytes(values: Array, row_bytes: int) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, row_bytes)
