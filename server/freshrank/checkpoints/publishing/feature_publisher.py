"""The feature job's side: keys and their columns in, versions of a feature set out."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from freshrank.checkpoints.errors import CheckpointError, ConflictError, MissingError
from freshrank.checkpoints.format.features import feature_export
from freshrank.checkpoints.format.key_index import unique, without
from freshrank.checkpoints.format.keybook import Keybook, Ledger, distinct
from freshrank.checkpoints.publishing import hold
from freshrank.checkpoints.publishing.arrays import as_keys
from freshrank.checkpoints.publishing.compaction import KEEP_VERSIONS
from freshrank.checkpoints.publishing.feature_values import CellError, Values, as_values, count_of, fitted, new_column
from freshrank.checkpoints.publishing.writer import MAX_DELTA_BYTES, Head, Writer
from freshrank.checkpoints.reading.features import read_inputs, set_store
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.repository import find_models
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.store import Store
from session_group.delta import Delta, Keys, Rows, Vocabulary, key_codes, nearest
from session_group.errors import DeltaError, SettingsError
from session_group.features.fills import affixed
from session_group.features.schema import MAX_COLUMNS, MAX_RECORD_BYTES, Column, FeatureSchema
from session_group.plan import Port
from session_group.tensors import Array, quote

_ATTEMPTS = 16  # at a version number, when other jobs write to the same set


class NewColumnError(DeltaError):
    """A column that the set lacks is given for only some of its keys."""

    column = ""


class Change(NamedTuple):
    keys: Array
    values: dict[str, Values]
    removed: Array
    places: Mapping[str, Array] = {}  # for a column that only some of the keys have a value in, which those are


class FeaturePublisher:
    """Writes one feature set of a model, in a folder or an `s3://` URL. Calls from several threads take turns.

    Several jobs may write to one set: each update is laid over whatever version is the newest.

    Args:
        model_folder: The model's own folder. The set is kept in `features/<key>` inside it.
        key: The input whose values the features are stored under.
        padding: For a column of lists, what fills the shorter ones, if not 0 or "". It is fixed with the column.
        keep_versions: How many versions automatic compaction keeps restorable. None turns it off.
    """

    def __init__(
        self,
        model_folder: str | Path,
        key: str,
        *,
        padding: Mapping[str, int | str] | None = None,
        keep_versions: int | None = KEEP_VERSIONS,
    ) -> None:
        self.key, self._lock, model = key, threading.RLock(), open_store(model_folder)
        self._writer = open_set(model, key, keep_versions)
        self._set = SetWriter(model, key, self._writer, dict(padding or {}))

    @property
    def version(self) -> int | None:
        """The version that this publisher last wrote or saw."""
        return self._writer.parent

    def update(self, keys: Any, columns: Mapping[str, Any] | None = None, removed: Any = ()) -> int:
        """Publishes a change, whole or not at all, and returns the new version.

        A new key needs a value in every column, and a new column needs one for every key.

        Args:
            keys: Integers or strings, each once.
            columns: For each column that changes, one number, string, vector or list for each key.
            removed: Keys to remove. Unknown ones are passed over.
        """
        return self._publish(self._set.change(keys, columns, removed), whole=False)

    def replace(self, keys: Any, columns: Mapping[str, Any] | None = None) -> int:
        """Publishes these keys and columns as the whole set, which drops all others, and returns the new version."""
        return self._publish(self._set.change(keys, columns, ()), whole=True)

    def close(self) -> None:
        """Waits for a compaction in progress. The interpreter does the same before it exits."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _publish(self, change: Change, whole: bool) -> int:
        with self._lock:
            for _ in range(_ATTEMPTS):
                try:
                    return self._set.write(change, whole)
                except ConflictError:
                    hold.require_no_hold(self._writer.folder.store, self._writer.folder.list())
                    self._writer.resume(None)
            raise ConflictError(f"other versions kept arriving in {self._writer.folder.store}; nothing was published")


class SetWriter:
    """Turns changes to one feature set into versions. It raises ConflictError if somebody else has written one."""

    def __init__(self, model: Store, key: str, writer: Writer, padding: Mapping[str, int | str]) -> None:
        self.key, self._model, self._writer, self._padding = key, model, writer, padding

    def change(self, keys: Any, columns: Mapping[str, Any] | None, removed: Any) -> Change:
        keys = as_keys("keys", keys)
        _refuse_repeats(self.key, keys)
        values = {name: as_values(name, given) for name, given in ({} if columns is None else columns).items()}
        for name, column in values.items():
            if not isinstance(name, str) or not name:
                raise DeltaError(f"a column's name must be text, not {name!r}")
            if count_of(column) != len(keys):
                raise DeltaError(f"column {quote(name)} has {count_of(column)} values for {len(keys)} keys")
        own = as_values(self.key, keys)
        if self.key in values and not np.array_equal(values[self.key], own):
            raise DeltaError(f"column {quote(self.key)} has the name of the key and other values; leave it out")
        values.pop(self.key, None)
        return Change(keys, {self.key: own} | values if len(keys) else {}, as_keys("removed", removed))

    def change_of_cells(self, cells: Mapping[str, Mapping[Any, Any]], keys: list[Any], removed: list[Any]) -> Change:
        """`cells` has, for each column, the values of some of `keys`."""
        whole = {name: [column[key] for key in keys] for name, column in cells.items() if len(column) == len(keys)}
        change, places = self.change(keys, whole, removed), {key: place for place, key in enumerate(keys)}
        some = {name: column for name, column in cells.items() if name not in whole and column}
        if self.key in some:
            raise DeltaError(f"column {quote(self.key)} has the name of the key; leave it out")
        return change._replace(
            values=change.values | {name: as_values(name, list(column.values())) for name, column in some.items()},
            places={name: np.array([places[key] for key in column]) for name, column in some.items()},
        )

    def write(self, change: Change, whole: bool = False) -> int:
        if whole or self._writer.parent is None:
            return self._start_afresh(change)
        return self._lay_over(*self._writer.head(), change)

    def _start_afresh(self, change: Change) -> int:
        if not len(change.keys):
            raise DeltaError(f"the features of {quote(self.key)} must start with at least one key")
        _require_full_columns(change)
        with suppress(MissingError):
            if (models := find_models(self._model)) and self._model not in models.values():
                raise SettingsError(
                    f"{self._model} is a repository; name one model's folder, such as {next(iter(models.values()))}"
                )
        return self._write_whole(change.keys, self._fit({}, change))

    def _lay_over(self, listing: Listing, head: Head, change: Change) -> int:
        schema, book = head.schema.features, head.schema.books.get(self.key)
        if schema is None or book is None:
            raise CheckpointError(f"{self._writer.folder.store} does not hold the features of {quote(self.key)}")
        for keys in (change.keys, change.removed):
            if len(keys) and (keys.dtype == object) != (book.kind == "string"):
                raise DeltaError(
                    f"the features of {quote(self.key)} have {book.kind} keys, not {keys[:1].tolist()[0]!r}"
                )
        given = self._fit(schema.by_name, change)
        vacated = unique(book.find(change.removed))
        vacated, rows = vacated[vacated >= 0], book.find(change.keys)
        rows[np.isin(rows, vacated)] = -1  # removal comes first, so a key that is also given starts afresh
        new = np.flatnonzero(rows < 0)
        for name in (name for name in schema.by_name if name not in change.values or name in change.places):
            for place in np.setdiff1d(new, change.places.get(name, new[:0]))[:1]:
                key = change.keys[place : place + 1].tolist()[0]
                raise CellError(name, place, f"key {key!r:.200} is new, so it needs a value in every column")
        size = sum(array.nbytes + 8 * len(rows) for array in given.values())
        if given.keys() - set(schema.columns) or size > MAX_DELTA_BYTES // 2:
            others = without(book.keyed_rows(), np.concatenate([vacated, rows[rows >= 0]]))
            return self._rewrite(head, schema, book, change, given, others, rows)
        end = head.schema.size(book)
        fresh = np.concatenate([book.free.oldest(len(new)), vacated, np.arange(end, end + len(new))])[: len(new)]
        rows[new], end = fresh, max(end, int(fresh.max(initial=-1)) + 1)
        tables = {
            column.table: Rows(rows[change.places.get(column.name, slice(None))], _as_table(column, array), end)
            for column, array in given.items()
            if len(new) or column.name != self.key
        }
        key_change = Keys(change.keys[new].astype(book.keys_of(vacated).dtype), fresh, book.keys_of(vacated))
        delta = Delta(tables, keys={self.key: key_change} if len(new) or len(vacated) else {})
        head.schema.check(delta)
        return self._writer.append(listing, head, delta)

    def _fit(self, known: Mapping[str, Column], change: Change) -> dict[Column, Array]:
        ports = column_ports(self._model, self.key) or {} if change.values.keys() - known.keys() else {}
        return dict(
            fitted(known.get(name) or new_column(name, values, ports.get(name), self._padding.get(name)), values)
            for name, values in change.values.items()
        )

    def _rewrite(
        self,
        head: Head,
        schema: FeatureSchema,
        book: Keybook,
        change: Change,
        given: dict[Column, Array],
        others: Array,
        rows: Array,
    ) -> int:
        """A full version, for a column that is new or wider. It has the `others` rows, and then the given keys."""
        _require_full_columns(change)
        changed = {column.name: (column, array) for column, array in given.items()}
        for name in (name for name in changed if len(others) and name not in schema.by_name):
            key = book.keys_of(others[:1]).tolist()[0]
            error = NewColumnError(
                f"column {quote(name)} is new, so every key needs a value, and key {key!r:.200} has none; "
                f"{nearest(name, list(schema.by_name)[1:])}"
            )
            error.column = name
            raise error

        def read(listing: Listing) -> dict[Column, Array]:
            merged = {}
            with self._writer.folder.replay(listing, head.version) as replay:
                for column in schema.columns:
                    table = replay.rows(column.table, 0, head.schema.size(book))
                    old = table.view(column.dtype).reshape(len(table), *column.shape)
                    wider, array = changed.get(column.name) or (column, old[rows])
                    merged[wider] = np.concatenate([old[others], array])
            return merged

        columns = self._writer.folder.read(read)
        columns |= {column: array for column, array in given.items() if column not in columns}
        return self._write_whole(np.concatenate([book.keys_of(others), change.keys]), columns)

    def _write_whole(self, keys: Array, columns: Mapping[Column, Array]) -> int:
        schema = FeatureSchema(tuple(columns))
        if len(columns) > MAX_COLUMNS or schema.record_bytes > MAX_RECORD_BYTES:
            raise DeltaError(
                f"each key would have {len(columns)} columns of {schema.record_bytes} bytes in all; "
                f"the limits are {MAX_COLUMNS} and {MAX_RECORD_BYTES}"
            )
        rows = np.arange(len(keys), dtype=np.int64)
        vocabulary = Vocabulary((self.key,), "string" if keys.dtype == object else "int64", keys, rows)
        export = feature_export(schema, {column.table: _as_table(column, array) for column, array in columns.items()})
        return self._writer.replace(export, {self.key: Ledger(vocabulary, np.full(len(keys), time.time()), rows[:0])})


def open_set(model: Store, key: str, keep_versions: int | None) -> Writer:
    return Writer(str(set_store(model, key)), keep_versions, True, False)


def _require_full_columns(change: Change) -> None:
    for name in change.places:
        raise DeltaError(f"a full version is needed, so column {quote(name)} needs a value for each key that is given")


def column_ports(model: Store, key: str) -> dict[str, Port] | None:
    """For each column that the model would read, the input that shows its type. None if there is no model yet."""
    if (ports := read_inputs(model)) is None:
        return None
    found = {}
    for _, prefix, suffix in affixed(key, ports):
        for name, port in ports.items():
            if name.startswith(prefix) and name.endswith(suffix):
                found[name.removeprefix(prefix).removesuffix(suffix)] = Port(name, port.datatype, None)
    found |= ports
    if key in found:  # whatever type of number the model takes, keys are stored as INT64
        found[key] = Port(key, "BYTES" if found[key].datatype == "BYTES" else "INT64", None)
    return found


def _as_table(column: Column, array: Array) -> Array:
    dtype, shape = column.table_type(len(array))
    return np.ascontiguousarray(array).reshape(-1).view(dtype).reshape(shape)


def _refuse_repeats(name: str, keys: Array) -> None:
    codes = key_codes(keys)
    if len(unique(codes)) < len(codes):
        order = np.argsort(codes, kind="stable")
        position = int(order[1:][codes[order[1:]] == codes[order[:-1]]].min())
        if keys[position] != keys[np.argmax(codes == codes[position])]:
            distinct(name, keys)  # raises for two strings with one hash
        raise CellError(name, position, f"key {keys[position : position + 1].tolist()[0]!r:.200} is given twice")
