"""Turns the keys that come with an export into its vocabularies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from freshrank.checkpoints.format.key_index import unique, without
from freshrank.checkpoints.format.keybook import Keybook, Ledger, distinct
from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.publishing.arrays import as_array, as_ids, as_keys
from freshrank.checkpoints.publishing.ties import Tie
from session_group.delta import Vocabulary, nearest
from session_group.errors import DeltaError
from session_group.tensors import Array, quote


def build_ledgers(
    schema: Schema, ties: list[Tie], keys: Mapping[str, Any], spare_rows: Mapping[str, Any], time: float
) -> dict[str, Ledger]:
    """Each vocabulary is named after the first of its inputs in `keys`, and is also added to the schema."""
    ledgers: dict[str, Ledger] = {}
    for name in keys:
        if any(name in ledger.vocabulary.inputs for ledger in ledgers.values()):
            continue
        what = f"the keys of input {quote(name)}"
        inputs, tables = _sharing(schema, ties, name)
        size = min(schema.types[table].shape[0] for table in tables)
        found, rows = _keys_and_rows(what, keys[name])
        for other in inputs[1:]:
            if other in keys and not all(map(np.array_equal, (found, rows), _keys_and_rows(what, keys[other]))):
                raise DeltaError(f"inputs {quote(name)} and {quote(other)} share a table, but are given different keys")
        spare = [as_ids(f"the spare rows of {quote(each)}", spare_rows[each]) for each in inputs if each in spare_rows]
        free = unique(np.concatenate([rows[:0], *spare]))
        for kind, numbers in (("a key", rows), ("a spare row", free)):
            for row in numbers[(numbers < 0) | (numbers >= size)][:1]:
                raise DeltaError(f"{what}: {kind} is at row {row}, outside table {quote(tables[0])} (0-{size - 1})")
        for row in without(free, without(free, rows))[:1]:
            raise DeltaError(f"{what}: row {row} has a key, so it cannot be spare")
        vocabulary = Vocabulary(inputs, "string" if found.dtype == object else "int64", found, rows)
        ledgers[name] = Ledger(vocabulary, np.full(len(rows), time), free)
        try:
            schema.books[name] = Keybook(name, ledgers[name], tables, size)  # makes the checks that every reader will
        except DeltaError:
            distinct(name, found)  # tells two strings with one hash from a repeated key
            raise
    keyed = [name for ledger in ledgers.values() for name in ledger.vocabulary.inputs]
    for name in spare_rows:
        if name not in keyed:
            raise DeltaError(f"spare_rows names {quote(name)}, which is not a keyed input; {nearest(name, keyed)}")
    return ledgers


def is_pair(what: str, given: Any) -> bool:
    """Whether an input's keys are given as (keys, rows), and are not just two keys."""
    if not isinstance(given, tuple) or len(given) != 2:
        return False
    return all(isinstance(part, list | tuple | range) or as_array(what, part).ndim for part in given)


def _sharing(schema: Schema, ties: list[Tie], name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs and tables that are linked to an input by lookups. Raises if one of them cannot be keyed."""
    inputs, tables = [name], list[str]()
    copies = {table: tie.equal for tie in ties for table in tie.equal}
    for each in inputs:  # grows as it is walked
        for table in schema.lookups.keyed_tables(each):
            if table not in tables:
                tables.append(table)
                readers = (schema.lookups.direct_inputs(copy) for copy in copies.get(table, [table]))
                inputs.extend(sorted(set().union(*readers).difference(inputs)))
    return tuple(inputs), tuple(tables)


def _keys_and_rows(what: str, given: Any) -> tuple[Array, Array]:
    """In row order, from a mapping of key to row, a pair of vectors, or a sequence in which None skips a row."""
    if isinstance(given, Mapping):
        given = list(given), list(given.values())
    if is_pair(what, given):
        keys, rows = as_keys(what, given[0]), as_ids(what, given[1])
        if len(keys) != len(rows):
            raise DeltaError(f"{what}: {len(keys)} keys come with {len(rows)} row numbers")
    else:
        array = as_array(what, given, object if isinstance(given, list | tuple) else None)
        if array.ndim != 1:
            raise DeltaError(f"{what} must be a sequence in row order, a mapping of key to row, or (keys, rows)")
        rows = np.arange(len(array), dtype=np.int64)
        if array.dtype == object:
            rows = rows[np.fromiter((key is not None for key in array), np.bool_, len(array))]
        given = array
        keys = as_keys(what, array[rows])
    if not len(keys):  # only its type can say what kind of keys are to come
        source = given[0] if isinstance(given, tuple) else given
        keys = keys.astype(object if as_array(what, source).dtype.kind in "UST" else np.int64)
    order = np.argsort(rows, kind="stable")
    return keys[order], rows[order]
