"""A feature set whose base is in a remote store."""

import weakref
from collections.abc import Collection
from functools import partial

import numpy as np

from session_group.delta import Delta, key_codes
from session_group.features.records import RECORDS, changed_records
from session_group.features.schema import FeatureSchema
from session_group.features.sets import UNKNOWN_COUNT, FeatureVersion
from session_group.tables.changes import key_changes
from session_group.tables.remote.batch_rows import read_keys, read_values
from session_group.tables.remote.version import RemoteVersion, raise_floor
from session_group.tensors import Array


class RemoteFeatureVersion(FeatureVersion):
    """Its methods wait for the store. A join does not use them, and reads `remote` without waiting."""

    remote: RemoteVersion

    def __init__(
        self, number: int, schema: FeatureSchema, remote: RemoteVersion, size: int, count: int, unknown: Array
    ) -> None:
        self.number, self.schema, self.remote, self.size, self.count = number, schema, remote, size, count
        self.unknown, self.descriptor = unknown, np.zeros(UNKNOWN_COUNT + 1, np.int64)

    def find(self, codes: Array) -> Array:
        return read_keys(self.remote, self.schema.key, codes)

    def rows(self) -> Array:
        return self.rows_between(0, self.size)

    def rows_between(self, start: int, stop: int) -> Array:
        """A row whose key was removed still has its record."""
        rows = np.arange(start, min(stop, self.size))
        return rows.compress(self.find(key_codes(self.keys(rows))) == rows)

    def _read(self, rows: Array, span: slice, out: Array) -> None:
        out[:] = read_values(self.remote, 0, rows)[:, span].reshape(-1)


class RemoteFeatureSet:
    """As `FeatureSet`. `remote` has one table, of the records."""

    def __init__(
        self, schema: FeatureSchema, remote: RemoteVersion, size: int, count: int, unknown: Array, cache_bytes: int
    ) -> None:
        formats = {RECORDS: remote.source.spaces[0].format}
        remote = remote.for_serving(formats, {RECORDS: size}, {schema.key: count}, cache_bytes)
        self.newest = RemoteFeatureVersion(remote.path[-1], schema, remote, size, count, unknown)
        self._older: weakref.WeakSet[RemoteFeatureVersion] = weakref.WeakSet()  # that requests still hold

    @property
    def used_bytes(self) -> int:
        return self.newest.remote.changed_bytes + self.newest.remote.source.counts().cached_bytes

    @property
    def held(self) -> Collection[RemoteVersion]:
        return [version.remote for version in (*self._older, self.newest)]

    def apply(self, number: int, delta: Delta) -> None:
        parent = self.newest
        records = changed_records(parent.schema, delta, parent.size, partial(read_values, parent.remote, 0))
        remote = parent.remote.after(number, {RECORDS: records}, {n: key_changes(c) for n, c in delta.keys.items()})
        count = parent.count + sum(len(change.added) - len(change.removed) for change in delta.keys.values())
        self._older.add(parent)
        self.newest = RemoteFeatureVersion(number, parent.schema, remote, records.size, count, parent.unknown)

    def raise_floor(self, floor: int) -> None:
        versions = *self._older, self.newest
        for version, remote in zip(versions, raise_floor([one.remote for one in versions], floor), strict=True):
            version.remote = remote

    def reclaim(self) -> None:
        """A version's changes go with it."""
