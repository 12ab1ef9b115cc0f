"""A delta's changes to tables and keys, in the form in which they are stored."""

from collections.abc import Mapping

import numpy as np

from session_group.delta import Delta, Keys, Rows, key_codes
from session_group.errors import ReplanError
from session_group.tables.formats import HALF, LARGEST_HALF, RowFormat
from session_group.tables.keys import NO_ROW, KeyRows
from session_group.tensors import quote


def row_changes(delta: Delta, formats: Mapping[str, RowFormat], sizes: Mapping[str, int]) -> dict[str, Rows]:
    """For the tables in `formats`, which have `sizes` rows before. New rows that were not given are zeros."""
    given = {name: Rows(np.arange(len(v)), v, len(v)) for name, v in delta.weights.items() if name in formats}
    given.update((name, change) for name, change in delta.rows.items() if name in formats)
    changes = {}
    for name, change in given.items():
        row, before = formats[name], sizes[name]
        if row.code == HALF and np.abs(change.values).max(initial=0) > LARGEST_HALF:
            raise ReplanError(f"table {quote(name)} gets a value that FP16 cannot hold")
        changes[name] = Rows(change.ids, row.encode(change.values), change.size)
        if change.size > before and change.size - before > (change.ids >= before).sum():
            gaps = np.setdiff1d(np.arange(before, change.size), change.ids, assume_unique=True)
            zeros = Rows(gaps, np.zeros((len(gaps), row.row_bytes), np.uint8), change.size)
            changes[name] = merge_rows(zeros, changes[name])
    return changes


def key_changes(change: Keys) -> KeyRows:
    removed = key_codes(change.removed)
    return merge_keys(KeyRows(removed, np.full(len(removed), NO_ROW)), KeyRows(key_codes(change.added), change.rows))


def merge_rows(under: Rows, over: Rows) -> Rows:
    kept = ~np.isin(under.ids, over.ids)
    return Rows(
        np.concatenate([under.ids[kept], over.ids]), np.concatenate([under.values[kept], over.values]), over.size
    )


def merge_keys(under: KeyRows, over: KeyRows) -> KeyRows:
    return KeyRows(np.concatenate([under.keys, over.keys]), np.concatenate([under.rows, over.rows]))
