"""Fills an export's tables with the rows of embedding variables, and publishes the result."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from freshrank.checkpoints.deeprec.saved import Variables
from freshrank.checkpoints.format.key_index import unique, without
from freshrank.checkpoints.format.keybook import Keybook
from freshrank.checkpoints.format.schema import Schema, graph_of
from freshrank.checkpoints.format.snapshot import write_model
from freshrank.checkpoints.publishing.publisher import Publisher
from freshrank.checkpoints.publishing.vocabularies import build_ledgers
from freshrank.checkpoints.reading.replay import read_rows, spans
from freshrank.checkpoints.storage.scratch import scratch_folder
from session_group.delta import TensorType, nearest
from session_group.errors import SettingsError
from session_group.graph.export import Export
from session_group.graph.lookups import Lookups
from session_group.tensors import Array, quote


def find_tables(export: Export, variables: Mapping[str, str]) -> dict[str, str]:
    """Each table's variable. `variables` may also name a table by its input, since a converter makes up its names."""
    lookups = Lookups(graph_of(export))
    inputs = {name for site in lookups.sites for name in site.inputs}
    tables: dict[str, str] = {}
    for name, variable in variables.items():
        if name not in lookups.tables and name not in inputs:
            hint = nearest(name, [*sorted(inputs), *lookups.tables])
            raise SettingsError(f"the export has no table or input of ids {quote(name)}; {hint}")
        table, *others = [name] if name in lookups.tables else lookups.keyed_tables(name)
        if others:
            listed = ", ".join(map(quote, [table, *others]))
            raise SettingsError(f"input {quote(name)} reads several tables, so give each by its own name: {listed}")
        if tables.setdefault(table, variable) != variable:
            raise SettingsError(f"table {quote(table)} is given both {quote(tables[table])} and {quote(variable)}")
    return tables


def publish_whole(
    publisher: Publisher,
    export: Export,
    tables: Mapping[str, str],
    layers: Sequence[Variables],
    published: Mapping[str, Keybook],
) -> int:
    """`tables` maps tables to variables, and a later layer goes over an earlier one.

    A key keeps the row that it has in `published`, so that the version can be a delta.
    """
    types, keyed, spare_rows = export.types(), {}, {}
    places: dict[str, tuple[Array, Array]] = {}
    for book in _vocabularies(export, tables):
        keys = unique(np.concatenate([layer.keys(tables[table]) for table in book.tables for layer in layers]))
        own_rows = max(types[table].shape[0] for table in book.tables)
        rows, spare = _number_rows(keys, own_rows, published.get(book.name))
        keyed[book.name], spare_rows[book.name] = (keys, rows), spare
        size = int(max(own_rows - 1, rows.max(initial=0), spare.max(initial=0))) + 1
        for table in book.tables:
            types[table] = TensorType(types[table].dtype, (size, *types[table].shape[1:]))
            places[table] = keys, rows

    def blocks(name: str) -> Iterator[Array]:
        if name not in tables:
            yield from (read_rows(export.tensors[name], *span) for span in spans(types[name]))
            return
        table, (keys, rows) = read_rows(export.tensors[name], 0, types[name].shape[0]), places[name]
        for layer in layers:
            for part_keys, values in layer.rows(tables[name], table.shape[1:]):
                table[rows[np.searchsorted(keys, part_keys)]] = values
        yield table

    with scratch_folder() as folder:
        return publisher.publish(write_model(folder, export.model, types, blocks), keys=keyed, spare_rows=spare_rows)


def _vocabularies(export: Export, tables: Mapping[str, str]) -> list[Keybook]:
    """The groups of tables that share their inputs, and so their keys."""
    schema = Schema(export, {})
    inputs = sorted(set().union(*map(schema.lookups.direct_inputs, tables)))
    build_ledgers(schema, [], {name: [] for name in inputs}, {}, 0)
    keyed = {table: book.name for book in schema.books.values() for table in book.tables}
    for table in sorted(tables.keys() ^ keyed.keys()):
        if table in tables:
            raise SettingsError(f"table {quote(table)} cannot be keyed: its ids do not come straight from an input")
        raise SettingsError(f"input {quote(keyed[table])} also reads table {quote(table)}; give that a --table too")
    for site in schema.lookups.sites:
        if site.table not in tables and site.stays is None and schema.types[site.table].shape[0] == 1:
            raise SettingsError(
                f"input {quote(min(site.inputs))} reads table {quote(site.table)}, which has only one row; "
                "give its embedding variable with --table"
            )
    return list(schema.books.values())


def _number_rows(keys: Array, first: int, published: Keybook | None) -> tuple[Array, Array]:
    """Each key's row, none below `first`, and the rows that are left over."""
    rows, usable = np.full(len(keys), -1, np.int64), np.empty(0, np.int64)
    if published is not None and published.kind == "int64":
        usable = np.concatenate([published.keyed_rows(), published.free.all()])
        rows, usable = published.find(keys).astype(np.int64), usable[usable >= first]
    new, end = rows < first, int(usable.max(initial=first - 1)) + 1
    spare, count = without(usable, rows[~new]), int(new.sum())
    rows[new] = np.concatenate([spare, np.arange(end, end + count - len(spare))])[:count]
    return rows, spare[count:]
