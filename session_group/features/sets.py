"""A feature set in memory: one record for each key, in the same versioned store as a model's tables."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np

from session_group import native
from session_group.delta import Delta, Rows, TensorType, Vocabulary, check_delta, check_keys, key_codes
from session_group.errors import DeltaError
from session_group.features.schema import FeatureSchema
from session_group.native import BYTES, INT, READ_VECTOR, kernel
from session_group.tables.budget import Budget
from session_group.tables.formats import PLAIN, RowFormat
from session_group.tables.keys import NO_ROW, rows_of, visible_rows
from session_group.tables.rows import DIRECTORY, HEAD, PREVIOUS, ROW_BYTES, SHIFT, SIZE, resolve
from session_group.tables.store import KeyRows, Memory, Store, Table, View
from session_group.tables.tiers import Home
from session_group.tensors import DTYPES, Array, quote

# A version's descriptor is its table's, as in `tables.rows`, followed by these.
EPOCH, KEYS, KEY_SLOTS, UNKNOWN_COUNT = range(6, 10)
_RECORDS = "records"

ReadRows = Callable[[str, int, int], Array]  # a column's table, and a range of its rows


class FeatureVersion:
    """Any thread can read it, for as long as it holds this object. Its old rows are reused only once nobody does."""

    def __init__(
        self, number: int, schema: FeatureSchema, view: View, count: int, live: list[Array], unknown: Array
    ) -> None:
        self.number, self.schema, self.count = number, schema, count
        self.size = int(view.tables[0, 0, SIZE])  # rows, counting those whose keys were removed
        self._view, self._live, self._unknown = view, live, unknown
        self._keys = keys = view.keys[schema.key]
        self.descriptor = np.append(view.tables[0, 0], [view.epoch, keys.ctypes.data, len(keys), unknown.ctypes.data])

    def find(self, codes: Array) -> Array:
        """The row of each key, given as `key_codes` gives it, or -1."""
        return rows_of(self._keys, self._view.epoch, codes)

    def rows(self) -> Array:
        """The rows that have a key, in order. Versions with the same keys give the same array."""
        if not self._live:
            self._live.append(visible_rows(self._keys, self._view.epoch, self.size))
        return self._live[0]

    def column(self, name: str, rows: Array | None = None) -> Array:
        """A column's values in some rows, by default all that have a key. Strings are UTF-8 in a NumPy `S` array."""
        rows = self.rows() if rows is None else np.ascontiguousarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.size:
            raise IndexError(f"a row is outside the feature set (0-{self.size - 1})")
        column, start = self.schema.by_name[name], self.schema.spans()[name].start
        values = np.empty((len(rows), *column.shape), column.dtype)
        _read_column(self.descriptor, rows, start, column.nbytes, values.reshape(-1).view(np.uint8))
        return values

    def keys(self, rows: Array | None = None) -> Array:
        return self.column(self.schema.key, rows)


class FeatureSets:
    """One version of each of a model's feature sets. It never changes: an update makes another."""

    def __init__(self, versions: Iterable[FeatureVersion], before: "FeatureSets | None" = None) -> None:
        self.by_key = {version.schema.key: version for version in sorted(versions, key=lambda one: one.schema.key)}
        schemas = tuple(version.schema for version in self.by_key.values())
        # The same object while the columns are the same, so that a request can compare by identity.
        self.schemas: tuple[FeatureSchema, ...] = before.schemas if before and before.schemas == schemas else schemas
        self.descriptors = np.array([version.descriptor for version in self.by_key.values()], np.int64)


class FeatureSet:
    """Used by the one thread that applies updates. `unknown` is one int64, in which joins count keys not found."""

    def __init__(
        self, number: int, schema: FeatureSchema, size: int, read: ReadRows, keys: Vocabulary, unknown: Array
    ) -> None:
        self._schema, self._unknown = schema, unknown
        record = RowFormat(PLAIN, TensorType(DTYPES["UINT8"], (schema.record_bytes,)))
        self._store = Store(
            {_RECORDS: Table(0, record, Home())},
            {_RECORDS: cast(Array, _Records(schema, size, read))},
            {schema.key: KeyRows(key_codes(keys.keys), np.array(keys.rows, np.int64))},
            Memory(Budget()),
        )
        self._held: deque[tuple[weakref.ref[FeatureVersion], View]] = deque()
        self.newest = self._hold(number, self._store.first, len(keys.rows), [])

    @property
    def used_bytes(self) -> int:
        return self._store.memory.ram.used_bytes

    def apply(self, number: int, delta: Delta) -> None:
        """Makes the next version, whole. If it raises, no request sees any of the delta."""
        self.reclaim()
        parent, view = self.newest, self._held[-1][1]
        records = self._changed_records(delta, parent.size, view)
        keys, count, live = {}, parent.count, parent._live
        if change := delta.keys.get(self._schema.key):
            added, removed = key_codes(change.added), key_codes(change.removed)
            codes = np.concatenate([removed, added])
            keys[self._schema.key] = KeyRows(codes, np.concatenate([np.full(len(removed), NO_ROW), change.rows]))
            left = parent.find(codes)
            count, live = count + len(added) - len(np.unique(left[left != NO_ROW])), []
        try:
            view = self._store.write(view, {_RECORDS: records}, keys)
        except BaseException:
            self._store.abort()
            raise
        self._store.commit()
        self.newest = self._hold(number, view, count, live)

    def reclaim(self) -> None:
        """Frees what only those versions could reach that nobody holds any longer."""
        while len(self._held) > 1 and self._held[0][0]() is None:
            self._held.popleft()
        self._store.reclaim(self._held[0][1])

    def _hold(self, number: int, view: View, count: int, live: list[Array]) -> FeatureVersion:
        version = FeatureVersion(number, self._schema, view, count, live, self._unknown)
        self._held.append((weakref.ref(version), view))
        return version

    def _changed_records(self, delta: Delta, before: int, view: View) -> Rows:
        """The whole record of each row that has a changed column."""
        schema, spans = self._schema, self._schema.spans()
        check_delta(delta, {column.table: column.table_type(before) for column in schema.columns}, {})
        if delta.weights or delta.keys.keys() - {schema.key}:
            raise DeltaError(f"a change to the features of {quote(schema.key)} may hold only their rows and keys")
        changes = list(delta.rows.values())
        size = max((change.size for change in changes), default=before)
        if keys := delta.keys.get(schema.key):
            check_keys(schema.key, keys, size)
        ids = changes[0].ids if changes else np.empty(0, np.int64)
        if not all(np.array_equal(change.ids, ids) for change in changes):
            ids = np.unique(np.concatenate([change.ids for change in changes]))
        if np.count_nonzero(ids >= before) != size - before:
            raise DeltaError(f"the features of {quote(schema.key)} gain rows that have no values")
        records = np.zeros((len(ids), schema.record_bytes), np.uint8)
        records[ids < before] = self._store.read(view, _RECORDS, ids[ids < before])
        for column in schema.columns:
            if change := delta.rows.get(column.table):
                places = slice(None) if np.array_equal(change.ids, ids) else np.searchsorted(ids, change.ids)
                records[places, spans[column.name]] = _as_bytes(change.values, column.nbytes)
        return Rows(ids, records, size)


class _Records:
    """Looks to the store like an array of all records, and makes only the piece that it asks for."""

    def __init__(self, schema: FeatureSchema, size: int, read: ReadRows) -> None:
        self._schema, self._read = schema, read
        self.shape, self.nbytes = (size, schema.record_bytes), size * schema.record_bytes

    def __getitem__(self, rows: slice) -> Array:
        parts = [_as_bytes(self._read(one.table, rows.start, rows.stop), one.nbytes) for one in self._schema.columns]
        return np.concatenate(parts, axis=1)


def _as_bytes(values: Array, row_bytes: int) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, row_bytes)


@native.inlined
def record_address(version: Array, row: int) -> Any:
    head = version[HEAD] + row * 8
    return resolve(head, version[DIRECTORY], version[PREVIOUS], version[SHIFT], version[ROW_BYTES], version[EPOCH])


@kernel(READ_VECTOR, READ_VECTOR, INT, INT, BYTES)
def _read_column(version: Array, rows: Array, start: int, size: int, out: Array) -> None:
    for i in range(len(rows)):
        native.copy(native.address(out) + i * size, record_address(version, rows[i]) + start, size)
