"""The rows and keys that one batch reads from remote tables.

Reading never waits. What is not in memory reads as zeros and is noted as missing, so that one pass over a batch finds
all that it can ask for in one round. After `fetch` the pass is made again.
"""

import math
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from session_group import native
from session_group.errors import InvalidRequestError, MissingRowsError, RemoteError, TooLargeError
from session_group.native import BYTES, INT, MATRIX, READ_BYTES, READ_VECTOR, VECTOR, inlined, kernel
from session_group.tables.keys import NO_ROW
from session_group.tables.remote import hot_rows
from session_group.tables.remote.entries import (
    ADDRESS,
    ID,
    SPACE,
    STAMP,
    empty_index,
    entry_at,
    fill_cell,
    find_cell,
    hash_of,
    index_distinct,
    values_of,
)
from session_group.tables.remote.source import (
    BUCKETS,
    CACHE,
    HITS,
    MISSES,
    READ_FLOOR,
    STORED_WIDTH,
    WIDTH,
    WRITE_FLOOR,
)
from session_group.tables.remote.spaces import BUCKET_CODE, BUCKET_ROW, BUCKET_STAMP, STAMP_BYTES, bucket_of
from session_group.tables.remote.version import RemoteVersion
from session_group.tensors import Array

_T = TypeVar("_T")
_FOUND, _MISSING = range(2)  # in place of an entry's stamp
_MALFORMED = 2**63 - 1  # in place of a fetched value's
_BOOKKEEPING_BYTES = 64  # for each id
_AT_ONCE = 4096  # entries, which bounds how long the GIL is held and how large a round is
_ROUND_BYTES = 2**22
_USABLE_TIME = 0.8  # of what is left until a deadline, so that the caller hears why
_AHEAD = 12
_ABSENT = np.array([NO_ROW], np.int64)
_NO_ENTRIES = np.empty((0, 4), np.int64)


class BatchRows:
    """One thread at a time may use it. Addresses that it gives are valid for as long as it lives."""

    def __init__(self, version: RemoteVersion, max_bytes: int = 2**62) -> None:
        self.version, self.source, self._max_bytes = version, version.source, max_bytes
        self.missing = 0
        self.failure: Exception | None = None  # of a fetch that another thread made
        self._entries, self._index, self._count = _NO_ENTRIES, _ABSENT, 0
        self._values: list[Array] = []

    def find(self, wanted: Array) -> None:
        """Replaces ids by the addresses of their values. A negative row number stands for none, and becomes 0.

        Each row of `wanted` has a space, the address of some int64 ids, and how many they are.
        """
        source, before = self.source, self._count
        count, size = _measure(wanted, source.widths)
        if (needed := size + count * _BOOKKEEPING_BYTES) > self._max_bytes:
            raise TooLargeError(f"the request looks up {needed} bytes of rows; max_batch_bytes is {self._max_bytes}")
        if not count:
            return
        if before + count > len(self._entries):
            self._grow(2 * (before + count))
        values = np.empty(size, np.uint8)
        self._count = _enter(wanted, source.described, self._entries, before, self._index, values)
        self._values += [values] * (self._count > before)
        for start in range(before, self._count, _AT_ONCE):
            new, version = self._entries[start : min(start + _AT_ONCE, self._count)], self.version
            self.missing += _fill(new, source.described, version.described, version.floor, source.state)

    def read(self, space: int, ids: Array) -> Array:
        """A copy of some values, as bytes."""
        entries = np.empty((len(ids), 4), np.int64)
        entries[:, ADDRESS] = self.addresses(space, ids)
        return values_of(entries, self.source.widths.item(space))

    def addresses(self, space: int, ids: Array) -> Array:
        addresses = np.array(ids, np.int64)
        self.find(np.array([[space, addresses.ctypes.data, len(addresses)]], np.int64))
        return addresses

    def map_keys(
        self, vocabulary: str, keys: Array, row_size: int, fallback: int, padding: Array, unknown: Array
    ) -> int:
        """As `tables.keys.map_keys`."""
        addresses = self.addresses(self.source.vocabularies[vocabulary], keys)
        return _map_keys(keys, addresses, row_size, fallback, padding, unknown)  # type: ignore[no-any-return]

    def require(self) -> None:
        """Call it before anything is computed from what was read."""
        if self.missing:
            raise MissingRowsError(self)

    def attempt(self, read: Callable[[], _T]) -> _T:
        """Makes one pass. A complaint counts only if nothing was missing, since zeros may have caused it."""
        if self.failure:
            raise self.failure
        try:
            result = read()
        except InvalidRequestError:
            self.require()
            raise
        self.require()
        return result

    def complete(self, read: Callable[[], _T], deadline: float = math.inf) -> _T:
        """Makes passes and fetches on this thread, until nothing is missing."""
        while True:
            try:
                return self.attempt(read)
            except MissingRowsError:
                self.fetch(deadline)

    def fetch(self, deadline: float) -> None:
        """Gets all that is missing, or raises RemoteError."""
        started, entries, problem = time.monotonic(), self._entries[: self._count], ""
        places = np.flatnonzero(entries[:, STAMP])
        step = max(1, min(_AT_ONCE, _ROUND_BYTES // self.source.widths.max()))
        try:
            for start in range(0, len(places), step):
                self._round(entries[places[start : start + step]], started + (deadline - started) * _USABLE_TIME)
        except RemoteError as error:
            problem = str(error)
            raise
        finally:
            self.source.count_fetch(time.monotonic() - started, problem)
        entries[places, STAMP], self.missing = _FOUND, 0

    def _round(self, entries: Array, deadline: float) -> None:
        source, version, numbers = self.source, self.version, entries[:, ID]
        if source.vocabularies:
            buckets = source.described[entries[:, SPACE], BUCKETS]
            numbers = np.where(buckets, bucket_of(numbers, np.maximum(buckets, 1)), numbers)
        order, values = source.base.get(entries[:, SPACE], numbers, version.floor, deadline)
        entries = entries if order is None else entries[order]
        data, lengths = np.frombuffer(b"".join(values), np.uint8), np.fromiter(map(len, values), np.int64, len(values))
        fetched = entries.copy()
        if (newest := _parse(fetched, source.described, data, lengths, _ABSENT)) == _MALFORMED:
            raise RemoteError("the remote store holds a value that `freshrank sync` did not write")
        if newest > version.trusted:
            raise RemoteError(
                f"the remote store has moved on to version {newest}, and no longer has the rows of version "
                f"{version.path[-1]}; this replica is about to catch up"
            )
        encoded = []
        for row, has_format in source.lowered.items():
            if len(own := np.flatnonzero(has_format[fetched[:, SPACE]])):
                encoded.append(row.encode(values_of(fetched[own], 4 * row.width).view(np.float32)))
                fetched[own, ADDRESS] = encoded[-1].ctypes.data + np.arange(len(own)) * row.row_bytes
        _keep(entries, fetched, source.described, version.floor, source.state)

    def _grow(self, capacity: int) -> None:
        entries, self._index = np.empty((capacity, 4), np.int64), empty_index(capacity // 2 + capacity // 8)
        if self._count:
            entries[: self._count] = self._entries[: self._count]
            index_distinct(entries[: self._count], -1, self._index)
        self._entries = entries


def read_values(version: RemoteVersion, space: int, ids: Array) -> Array:
    """A copy of some values, as bytes. It waits for the store."""
    rows = BatchRows(version)
    return rows.complete(lambda: rows.read(space, ids))


def read_keys(version: RemoteVersion, vocabulary: str, codes: Array) -> Array:
    """The row of each key, or `NO_ROW`. It waits for the store."""
    return read_values(version, version.source.vocabularies[vocabulary], codes).view(np.int64).reshape(-1)


@kernel(MATRIX, READ_VECTOR, release_gil=False)
def _measure(wanted: Array, widths: Array) -> tuple[int, int]:
    count = size = 0
    for one in wanted:
        count, size = count + one[2], size + one[2] * widths[one[0]]
    return count, size


@kernel(MATRIX, MATRIX, MATRIX, INT, VECTOR, BYTES, release_gil=False)
def _enter(wanted: Array, spaces: Array, entries: Array, count: int, index: Array, values: Array) -> int:
    """Gives each new id an entry and a place in `values`. Returns how many entries there are then."""
    free, base = native.address(values), native.address(entries)
    for one in wanted:
        space = one[0]
        for at in range(one[1], one[1] + one[2] * 8, 8):
            given = native.load64(at)
            if given < 0 and not spaces[space, BUCKETS]:
                native.store64(at, 0)
                continue
            hashed = hash_of(space, given)
            cell = find_cell(native.address(index), len(index) - 1, base, space, given, hashed)
            if not native.load64(cell):
                entries[count, SPACE], entries[count, ID], entries[count, ADDRESS] = space, given, free
                fill_cell(cell, hashed, count)
                count, free = count + 1, free + spaces[space, WIDTH]
            native.store64(at, native.load64(entry_at(base, native.load64(cell)) + ADDRESS * 8))
    return count


@inlined
def _in_memory(entry: Array, cache: int, layers: Array) -> int:
    """The address of the changed value, else of the cached one, else 0."""
    hashed = hash_of(entry[SPACE], entry[ID])
    for layer in layers:
        cell = native.load64(find_cell(layer[0], layer[1], layer[2], entry[SPACE], entry[ID], hashed))
        if cell:
            return native.load64(entry_at(layer[2], cell) + ADDRESS * 8)  # type: ignore[no-any-return]
    return hot_rows.use(cache, entry[SPACE], entry[ID], hashed) if cache else 0


@kernel(MATRIX, MATRIX, MATRIX, INT, VECTOR, release_gil=False)
def _fill(entries: Array, spaces: Array, layers: Array, floor: int, state: Array) -> int:
    """Copies the values that are in memory, and returns how many are not. Three stages overlap their cache misses."""
    cached, missing = state[READ_FLOOR] == floor, 0
    for i in range(len(entries) + 2 * _AHEAD):
        if i < len(entries):
            hashed = hash_of(entries[i, SPACE], entries[i, ID])
            for layer in layers:
                native.prefetch(layer[0] + (hashed & layer[1]) * 8)
            if spaces[entries[i, SPACE], CACHE]:
                hot_rows.prefetch_set(spaces[entries[i, SPACE], CACHE], hashed)
        if 0 <= i - _AHEAD < len(entries):
            entry = entries[i - _AHEAD]
            entry[STAMP] = value = _in_memory(entry, spaces[entry[SPACE], CACHE] if cached else 0, layers)
            for line in range(value & -64, value + min(spaces[entry[SPACE], WIDTH], 256) if value else 0, 64):
                native.prefetch(line)
        if i >= 2 * _AHEAD:
            entry = entries[i - 2 * _AHEAD]
            if entry[STAMP]:
                native.copy(entry[ADDRESS], entry[STAMP], spaces[entry[SPACE], WIDTH])
                entry[STAMP] = _FOUND
            else:
                native.clear(entry[ADDRESS], spaces[entry[SPACE], WIDTH])
                entry[STAMP], missing = _MISSING, missing + 1
    state[HITS] += len(entries) - missing
    state[MISSES] += missing
    return missing


@kernel(MATRIX, MATRIX, READ_BYTES, READ_VECTOR, READ_VECTOR, release_gil=False)
def _parse(entries: Array, spaces: Array, data: Array, lengths: Array, absent: Array) -> int:
    """Points each entry at its value in `data`. Returns the newest stamp among them."""
    at, newest = native.address(data), -1
    for i in range(len(entries)):
        space, size = spaces[entries[i, SPACE]], lengths[i] - STAMP_BYTES
        if size < 0 or (size % 24 != 0 if space[BUCKETS] else size != space[STORED_WIDTH]):
            return _MALFORMED
        stamp, value = native.load64(at), native.address(absent) if space[BUCKETS] else at + STAMP_BYTES
        for key in range(at + STAMP_BYTES, at + lengths[i] if space[BUCKETS] else 0, 24):
            if native.load64(key + BUCKET_CODE * 8) == entries[i, ID]:
                stamp, value = native.load64(key + BUCKET_STAMP * 8), key + BUCKET_ROW * 8
        entries[i, ADDRESS], newest, at = value, max(newest, stamp), at + lengths[i]
    return newest


@kernel(MATRIX, MATRIX, MATRIX, INT, VECTOR, release_gil=False)
def _keep(entries: Array, fetched: Array, spaces: Array, floor: int, state: Array) -> None:
    """Values that were fetched before the floor rose may be out of date, so the cache is not offered them."""
    for i in range(-_AHEAD, len(entries)):
        if i + _AHEAD < len(entries) and spaces[entries[i + _AHEAD, SPACE], CACHE]:
            ahead = entries[i + _AHEAD]
            hot_rows.prefetch_offer(spaces[ahead[SPACE], CACHE], hash_of(ahead[SPACE], ahead[ID]))
        if i >= 0:
            space, given = entries[i, SPACE], entries[i, ID]
            native.copy(entries[i, ADDRESS], fetched[i, ADDRESS], spaces[space, WIDTH])
            if spaces[space, CACHE] and state[WRITE_FLOOR] == floor:
                hot_rows.offer(spaces[space, CACHE], space, given, hash_of(space, given), fetched[i, ADDRESS])


@kernel(VECTOR, READ_VECTOR, INT, INT, VECTOR, VECTOR, release_gil=False)
def _map_keys(keys: Array, addresses: Array, row_size: int, fallback: int, padding: Array, unknown: Array) -> int:
    missing, base = 0, native.address(keys)
    for i in range(len(keys)):
        key, row = native.load64(base + i * 8), native.load64(addresses[i])
        if len(padding) and key == padding[0]:
            row = padding[1]
        elif row == NO_ROW:
            if not missing:
                unknown[0] = key
            missing, row = missing + 1, fallback
        if row_size == 8:
            native.store64(base + i * 8, row)
        else:
            native.store32(base + i * 4, row)
    return missing
