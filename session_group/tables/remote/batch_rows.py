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
from session_group.native import BYTES, INT, MATRIX, READ_BYTES, READ_VECTOR, VECTOR, kernel
from session_group.tables.keys import NO_ROW
from session_group.tables.remote import hot_rows
from session_group.tables.remote.entries import (
    ADDRESS,
    ID,
    SPACE,
    STAMP,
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
_PLACE = STAMP  # where a fetched entry says which of the batch's it is for
_MALFORMED = 2**63 - 1  # in place of a fetched value's
_BOOKKEEPING_BYTES = 64  # for each id
_AT_ONCE = 4096  # entries, which bounds how long the GIL is held and how large a round is
_ROUND_BYTES = 2**22
_BORROWED_BYTES = 2**22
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
        self._borrowed, self._used, self._own = list[Array](), 0, list[Array]()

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
            self._grow(2 * (before + count))  # a later pass then finds room for the same ids
        self._count = _enter(wanted, source.described, self._entries, before, self._index, self._allocate(size))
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
        started, problem = time.monotonic(), ""
        ends, step = (
            started + (deadline - started) * _USABLE_TIME,
            min(_AT_ONCE, _ROUND_BYTES // self.source.widest + 1),
        )
        try:
            wanted = np.empty((3, self.missing), np.int64)
            _list_missing(self._entries, wanted)
            for start in range(0, self.missing, step):
                self._round(wanted[:, start : start + step], ends)
        except RemoteError as error:
            problem = str(error)
            raise
        finally:
            self.source.count_fetch(time.monotonic() - started, problem)
        self.missing = 0

    def __del__(self) -> None:
        self.source.spare_memory.extend(self._borrowed)

    def _round(self, wanted: Array, deadline: float) -> None:
        source, version, (places, spaces, numbers) = self.source, self.version, wanted
        if source.vocabularies:
            buckets = source.described[spaces, BUCKETS]
            numbers = np.where(buckets, bucket_of(numbers, np.maximum(buckets, 1)), numbers)
        order, values = source.base.get(spaces, numbers, version.floor, deadline)
        data, lengths = np.frombuffer(b"".join(values), np.uint8), np.fromiter(map(len, values), np.int64, len(values))
        fetched = np.empty((len(order), 4), np.int64)
        newest = _parse(self._entries, places, order, source.described, data, lengths, _ABSENT, fetched)
        if newest == _MALFORMED:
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
        _keep(self._entries, fetched, source.described, version.floor, source.state)

    def _grow(self, capacity: int) -> None:
        entries = self._allocate(capacity * 32).view(np.int64).reshape(-1, 4)
        self._index = self._allocate(8 << (capacity + capacity // 4).bit_length()).view(np.int64)
        self._index.fill(0)
        if self._count:
            entries[: self._count] = self._entries[: self._count]
            index_distinct(entries[: self._count], -1, self._index)
        self._entries = entries

    def _allocate(self, size: int) -> Array:
        if size > _BORROWED_BYTES:
            self._own.append(np.empty(size, np.uint8))
            return self._own[-1]
        if not self._borrowed or self._used + size > _BORROWED_BYTES:
            try:
                self._borrowed.append(self.source.spare_memory.pop())
            except IndexError:
                self._borrowed.append(np.empty(_BORROWED_BYTES, np.uint8))
            self._used = 0
        start, self._used = self._used, self._used + (size + 63 & -64)
        return self._borrowed[-1][start : start + size]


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


@kernel(MATRIX, MATRIX, MATRIX, INT, VECTOR, release_gil=False)
def _fill(entries: Array, spaces: Array, layers: Array, floor: int, state: Array) -> int:
    """Copies the values that are in memory, and returns how many are not. Three stages overlap their cache misses.

    It takes no row of a matrix as an array, since counting the references would cost more than the work.
    """
    cached, missing = state[READ_FLOOR] == floor, 0
    for ahead in range(len(entries) + 2 * _AHEAD):
        if ahead < len(entries):
            hashed = hash_of(entries[ahead, SPACE], entries[ahead, ID])
            for n in range(len(layers)):
                native.prefetch(layers[n, 0] + (hashed & layers[n, 1]) * 8)
            if spaces[entries[ahead, SPACE], CACHE]:
                hot_rows.prefetch_set(spaces[entries[ahead, SPACE], CACHE], hashed)
        i = ahead - _AHEAD
        if 0 <= i < len(entries):
            space, given, value = entries[i, SPACE], entries[i, ID], 0
            hashed = hash_of(space, given)
            for n in range(len(layers)):
                cell = native.load64(find_cell(layers[n, 0], layers[n, 1], layers[n, 2], space, given, hashed))
                if cell:
                    value = native.load64(entry_at(layers[n, 2], cell) + ADDRESS * 8)
                    break
            if cached and not value and spaces[space, CACHE]:
                value = hot_rows.use(spaces[space, CACHE], space, given, hashed)
            entries[i, STAMP] = value
            for line in range(value & -64, value + min(spaces[space, WIDTH], 256) if value else 0, 64):
                native.prefetch(line)
        i -= _AHEAD
        if i >= 0 and entries[i, STAMP]:
            native.copy(entries[i, ADDRESS], entries[i, STAMP], spaces[entries[i, SPACE], WIDTH])
            entries[i, STAMP] = _FOUND
        elif i >= 0:
            native.clear(entries[i, ADDRESS], spaces[entries[i, SPACE], WIDTH])
            entries[i, STAMP], missing = _MISSING, missing + 1
    state[HITS] += len(entries) - missing
    state[MISSES] += missing
    return missing


@kernel(MATRIX, MATRIX, release_gil=False)
def _list_missing(entries: Array, wanted: Array) -> None:
    """Gives the rows of `wanted` their places, spaces and ids."""
    place = 0
    for i in range(wanted.shape[1]):
        while entries[place, STAMP] != _MISSING:
            place += 1
        wanted[0, i], wanted[1, i], wanted[2, i] = place, entries[place, SPACE], entries[place, ID]
        place += 1


@kernel(MATRIX, READ_VECTOR, READ_VECTOR, MATRIX, READ_BYTES, READ_VECTOR, READ_VECTOR, MATRIX, release_gil=False)
def _parse(
    entries: Array, places: Array, order: Array, spaces: Array, data: Array, lengths: Array, absent: Array, out: Array
) -> int:
    """Makes an entry for each value in `data`, and returns the newest stamp among them."""
    at, newest = native.address(data), -1
    for i in range(len(out)):
        place = places[order[i]]
        out[i, SPACE], out[i, ID], out[i, _PLACE] = entries[place, SPACE], entries[place, ID], place
        space, size = spaces[out[i, SPACE]], lengths[i] - STAMP_BYTES
        if size < 0 or (size % 24 != 0 if space[BUCKETS] else size != space[STORED_WIDTH]):
            return _MALFORMED
        stamp, value = native.load64(at), native.address(absent) if space[BUCKETS] else at + STAMP_BYTES
        for key in range(at + STAMP_BYTES, at + lengths[i] if space[BUCKETS] else 0, 24):
            if native.load64(key + BUCKET_CODE * 8) == out[i, ID]:
                stamp, value = native.load64(key + BUCKET_STAMP * 8), key + BUCKET_ROW * 8
        out[i, ADDRESS], newest, at = value, max(newest, stamp), at + lengths[i]
    return newest


@kernel(MATRIX, MATRIX, MATRIX, INT, VECTOR, release_gil=False)
def _keep(entries: Array, fetched: Array, spaces: Array, floor: int, state: Array) -> None:
    """Values that were fetched before the floor rose may be out of date, so the cache is not offered them."""
    for i in range(-_AHEAD, len(fetched)):
        if i + _AHEAD < len(fetched) and spaces[fetched[i + _AHEAD, SPACE], CACHE]:
            ahead = fetched[i + _AHEAD]
            hot_rows.prefetch_offer(spaces[ahead[SPACE], CACHE], hash_of(ahead[SPACE], ahead[ID]))
        if i >= 0:
            space, given, entry = fetched[i, SPACE], fetched[i, ID], entries[fetched[i, _PLACE]]
            native.copy(entry[ADDRESS], fetched[i, ADDRESS], spaces[space, WIDTH])
            entry[STAMP] = _FOUND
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
