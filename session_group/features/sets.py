"""A feature set in memory: one record for each key, in the same versioned store as a model's tables."""

import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from session_group import native
from session_group.delta import Delta, TensorType, Vocabulary, key_codes
from session_group.features.records import RECORDS, ReadRows, changed_records, read_records
from session_group.features.schema import FeatureSchema
from session_group.native import BYTES, INT, READ_VECTOR, kernel
from session_group.tables.budget import Budget
from session_group.tables.formats import PLAIN, RowFormat
from session_group.tables.keys import NO_ROW, KeyRows, rows_of, visible_rows
from session_group.tables.rows import DIRECTORY, HEAD, PREVIOUS, ROW_BYTES, SHIFT, SIZE, resolve
from session_group.tables.store import Memory, Store, Table, View
from session_group.tables.tiers import Home
from session_group.tensors import DTYPES, Array

if TYPE_CHECKING:
    from session_group.tables.remote.version import RemoteVersion

# A version's descriptor is its table's, as in `tables.rows`, followed by these.
EPOCH, KEYS, KEY_SLOTS, UNKNOWN_COUNT = range(6, 10)


class FeatureVersion:
    """Any thread can read it, for as long as it holds this object. Its old rows are reused only once nobody does."""

    remote: "RemoteVersion | None" = None  # set if its base is in a remote store

    def __init__(
        self, number: int, schema: FeatureSchema, view: View, count: int, live: list[Array], unknown: Array
    ) -> None:
        self.number, self.schema, self.count = number, schema, count
        self.size = int(view.tables[0, 0, SIZE])  # rows, counting those whose keys were removed
        self._view, self._live, self.unknown = view, live, unknown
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

    def rows_between(self, start: int, stop: int) -> Array:
        live = self.rows()
        return live[np.searchsorted(live, start) : np.searchsorted(live, stop)]

    def column(self, name: str, rows: Array | None = None) -> Array:
        """A column's values in some rows, by default all that have a key. Strings are UTF-8 in a NumPy `S` array."""
        rows = self.rows() if rows is None else np.ascontiguousarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.size:
            raise IndexError(f"a row is outside the feature set (0-{self.size - 1})")
        column = self.schema.by_name[name]
        values = np.empty((len(rows), *column.shape), column.dtype)
        self._read(rows, self.schema.spans()[name], values.reshape(-1).view(np.uint8))
        return values

    def keys(self, rows: Array | None = None) -> Array:
        return self.column(self.schema.key, rows)

    def _read(self, rows: Array, span: slice, out: Array) -> None:
        _read_column(self.descriptor, rows, span.start, span.stop - span.start, out)


class FeatureSets:
    """One version of each of a model's feature sets. It never changes: an update makes another."""

    def __init__(self, versions: Iterable[FeatureVersion], before: "FeatureSets | None" = None) -> None:
        self.by_key = {version.schema.key: version for version in sorted(versions, key=lambda one: one.schema.key)}
        schemas = tuple(version.schema for version in self.by_key.values())
        # The same object while the columns are the same, so that a request can compare by identity.
        self.schemas: tuple[FeatureSchema, ...] = before.schemas if before and before.schemas == schemas else schemas
        self.descriptors = np.array([version.descriptor for version in self.by_key.values()], np.int64)
        self.any_remote = any(version.remote for version in self.by_key.values())


class FeatureSet:
    """Used by the one thread that applies updates. `unknown` is one int64, in which joins count keys not found."""

    def __init__(
        self, number: int, schema: FeatureSchema, size: int, read: ReadRows, keys: Vocabulary, unknown: Array
    ) -> None:
        self._schema, self._unknown = schema, unknown
        record = RowFormat(PLAIN, TensorType(DTYPES["UINT8"], (schema.record_bytes,)))
        self._store = Store(
            {RECORDS: Table(0, record, Home())},
            {RECORDS: cast(Array, _Records(schema, size, read))},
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
        records = changed_records(self._schema, delta, parent.size, partial(self._store.read, view, RECORDS))
        keys, count, live = {}, parent.count, parent._live
        if change := delta.keys.get(self._schema.key):
            added, removed = key_codes(change.added), key_codes(change.removed)
            codes = np.concatenate([removed, added])
            keys[self._schema.key] = KeyRows(codes, np.concatenate([np.full(len(removed), NO_ROW), change.rows]))
            left = parent.find(codes)
            count, live = count + len(added) - len(np.unique(left[left != NO_ROW])), []
        try:
            view = self._store.write(view, {RECORDS: records}, keys)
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


class _Records:
    """Looks to the store like an array of all records, and makes only the piece that it asks for."""

    def __init__(self, schema: FeatureSchema, size: int, read: ReadRows) -> None:
        self._schema, self._read = schema, read
        self.shape, self.nbytes = (size, schema.record_bytes), size * schema.record_bytes

    def __getitem__(self, rows: slice) -> Array:
        return read_records(self._schema, self._read, rows.start, rows.stop)


@native.inlined
def record_address(version: Array, row: int) -> Any:
    head = version[HEAD] + row * 8
    return resolve(head, version[DIRECTORY], version[PREVIOUS], version[SHIFT], version[ROW_BYTES], version[EPOCH])


@kernel(READ_VECTOR, READ_VECTOR, INT, INT, BYTES)
def _read_column(version: Array, rows: Array, start: int, size: int, out: Array) -> None:
    for i in range(len(rows)):
        native.copy(native.address(out) + i * size, record_address(version, rows[i]) + start, size)
