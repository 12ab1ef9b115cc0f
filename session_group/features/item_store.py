"""The item store: what the item's side computed, for as many items as fit its bound.

An item's entry is in the slot of its row in the feature set, modulo the number of slots. The entry's *tag* is a 64-bit
hash of all that its values are a function of: the ids and numbers that the item's side was given, after the join and
after keys were mapped, and the version's `item_stamp`, which stands for the rows and weights. Nothing is ever
invalidated: after any change the tag that is asked for differs, and the item is computed again.

The kernels keep the GIL, which makes each of them atomic among a group's sessions.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from session_group import native
from session_group.features.item_rows import item_rows
from session_group.features.sets import FeatureSets
from session_group.native import BYTES, INT, MATRIX, READ_VECTOR, VECTOR, inlined, kernel
from session_group.plan import ItemSide
from session_group.request import Request
from session_group.tables.gather import ADDRESS, LENGTH
from session_group.tensors import Array

ABSENT, PRESENT, SKIPPED = range(3)  # a row of a verified block: it has no key, its entry is right, or its ids fail
_EMPTY = 0  # the tag of a slot that was never written
_STORED, _ROW_BYTES = range(2)  # the columns that describe a kept value
_VERIFIED, _READERS = range(2)  # and a block
_HITS, _MISSES, _ENTRIES = range(3)


class ItemCounts(NamedTuple):
    hits: int = 0
    misses: int = 0
    entries: int = 0
    size_bytes: int = 0


class ItemStore:
    """Slots are grouped in blocks. A block that was *verified* to hold a stretch of one catalogue can be read in place.

    Memory is touched only as slots are written.
    """

    def __init__(self, side: ItemSide, max_bytes: int, block_rows: int) -> None:
        self._side, self.entry_bytes, self.block_rows = side, side.entry_bytes, block_rows
        self.slots = max_bytes // self.entry_bytes
        self.values = {name: np.empty((self.slots, *shape), np.float32) for name, shape in side.kept.items()}
        self.states = np.zeros(self.slots, np.uint8)
        self._tags = np.zeros(self.slots, np.int64)
        self._kept = np.array([(array.ctypes.data, array[0].nbytes) for array in self.values.values()], np.int64)
        self._blocks = np.zeros((-(-self.slots // block_rows), 2), np.int64)
        self._counts = np.zeros(3, np.int64)
        self._lock = threading.Lock()  # for the counts of readers

    def rows_for(self, request: Request, sets: FeatureSets) -> Array | None:
        return item_rows(request, self._side, sets)

    def counts(self) -> ItemCounts:
        hits, misses, entries = self._counts.tolist()
        return ItemCounts(hits, misses, entries, entries * self.entry_bytes)

    def fetch(self, rows: Array, seed: int, sources: Array, read: Array, tags: Array, missed: Array, out: Array) -> int:
        """Copies the entries that are right to the addresses in `out`, one for each kept value.

        `rows` are the items' in the feature set, or -1 to bypass the store, and `read` numbers the `sources` that the
        item's side reads. `tags` gets each item's tag, and `missed` the positions of those that must be computed.
        Returns how many those are.
        """
        return _fetch(self._tags, self._kept, self._counts, rows, seed, sources, read, tags, missed, out)  # type: ignore[no-any-return]

    def keep(self, rows: Array, tags: Array, missed: Array, computed: Array, out: Array) -> None:
        """Writes the values at the addresses in `computed` to the store and, unless it is empty, to `out`."""
        _keep(self._tags, self._kept, self._counts, self._blocks, self.block_rows, rows, tags, missed, computed, out)

    def verify(self, token: int, rows: Array, tags: Array, skipped: Array) -> None:
        """Marks a block with `token` if the entries of `rows`, which with `skipped` are all its items, have `tags`."""
        _verify(self._tags, self.states, self._blocks, self.block_rows, token, rows, tags, skipped)

    @contextmanager
    def reading(self, token: int, start: int, stop: int) -> Iterator[int]:
        """Gives the end of the blocks from `start` that have `token`. They do not change until the context ends."""
        blocks = self._blocks[start // self.block_rows : -(-stop // self.block_rows)]
        with self._lock:
            blocks[:, _READERS] += 1
        try:
            others = np.flatnonzero(blocks[:, _VERIFIED] != token)
            yield min(stop, start + int(others[0] if len(others) else len(blocks)) * self.block_rows)
        finally:
            with self._lock:
                blocks[:, _READERS] -= 1

    def count_hits(self, hits: int) -> None:
        _add(self._counts, _HITS, hits)


@inlined
def _mixed(state: int, word: int) -> Any:
    """SplitMix64's finaliser. It is one to one, so rows that differ in one word never collide."""
    mixed = np.uint64(state) ^ np.uint64(word)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(mixed ^ (mixed >> np.uint64(31)))


@inlined
def _hash_rows(seed: int, sources: Array, read: Array, tags: Array, count: int) -> None:
    """Word by word across all rows, so that the multiplications of different rows overlap."""
    first = _mixed(seed, 0x9E3779B97F4A7C1)
    for i in range(count):
        tags[i] = first
    for source in read:
        base, size = sources[source, ADDRESS], sources[source, LENGTH] // count
        for offset in range(0, size - 7, 8):
            for i in range(count):
                tags[i] = _mixed(tags[i], native.load64(base + i * size + offset))
        for i in range(count):
            last = size  # which keeps lists of different lengths apart
            for offset in range(size & -8, size):
                last = last << 8 | native.load_byte(base + i * size + offset)
            tags[i] = _mixed(tags[i], last)


@kernel(VECTOR, MATRIX, VECTOR, READ_VECTOR, INT, MATRIX, VECTOR, VECTOR, VECTOR, VECTOR, release_gil=False)
def _fetch(
    stored_tags: Array,
    kept: Array,
    counts: Array,
    rows: Array,
    seed: int,
    sources: Array,
    read: Array,
    tags: Array,
    missed: Array,
    out: Array,
) -> int:
    count, slots, misses = len(rows), len(stored_tags), 0
    for row in rows:
        if row >= 0:
            native.prefetch(native.address(stored_tags) + row % slots * 8)
            native.prefetch(kept[0, _STORED] + row % slots * kept[0, _ROW_BYTES])
    _hash_rows(seed, sources, read, tags, count)
    for i in range(count):
        if i + 1 < count and rows[i + 1] >= 0:  # the processor cannot foresee where the next entry is
            ahead = kept[0, _STORED] + rows[i + 1] % slots * kept[0, _ROW_BYTES]
            for line in range(ahead, ahead + min(kept[0, _ROW_BYTES], 2048), 64):
                native.prefetch(line)
        if rows[i] >= 0 and tags[i] != _EMPTY and stored_tags[rows[i] % slots] == tags[i]:
            counts[_HITS] += 1
            for k in range(len(kept)):
                size = kept[k, _ROW_BYTES]
                native.copy(out[k] + i * size, kept[k, _STORED] + rows[i] % slots * size, size)
        else:
            counts[_MISSES] += rows[i] >= 0
            missed[misses] = i
            misses += 1
    return misses


@kernel(VECTOR, MATRIX, VECTOR, MATRIX, INT, READ_VECTOR, VECTOR, VECTOR, VECTOR, VECTOR, release_gil=False)
def _keep(
    stored_tags: Array,
    kept: Array,
    counts: Array,
    blocks: Array,
    block_rows: int,
    rows: Array,
    tags: Array,
    missed: Array,
    computed: Array,
    out: Array,
) -> None:
    for n in range(len(missed)):
        i = missed[n]
        for k in range(len(out)):
            native.copy(out[k] + i * kept[k, _ROW_BYTES], computed[k] + n * kept[k, _ROW_BYTES], kept[k, _ROW_BYTES])
        slot = rows[i] % len(stored_tags)
        if rows[i] < 0 or tags[i] == _EMPTY or stored_tags[slot] == tags[i] or blocks[slot // block_rows, _READERS]:
            continue
        counts[_ENTRIES] += stored_tags[slot] == _EMPTY
        stored_tags[slot], blocks[slot // block_rows, _VERIFIED] = tags[i], 0
        for k in range(len(kept)):
            size = kept[k, _ROW_BYTES]
            native.copy(kept[k, _STORED] + slot * size, computed[k] + n * size, size)


@kernel(VECTOR, BYTES, MATRIX, INT, INT, READ_VECTOR, VECTOR, READ_VECTOR, release_gil=False)
def _verify(
    stored_tags: Array,
    states: Array,
    blocks: Array,
    block_rows: int,
    token: int,
    rows: Array,
    tags: Array,
    skipped: Array,
) -> None:
    block = rows[0] // block_rows
    if blocks[block, _READERS]:
        return
    for i in range(len(rows)):
        if tags[i] == _EMPTY or stored_tags[rows[i]] != tags[i]:
            return
    for slot in range(block * block_rows, min(len(states), (block + 1) * block_rows)):
        states[slot] = ABSENT
    for row in rows:
        states[row] = PRESENT
    for row in skipped:
        states[row] = SKIPPED
    blocks[block, _VERIFIED] = token


@kernel(VECTOR, INT, INT, release_gil=False)
def _add(counts: Array, which: int, amount: int) -> None:
    counts[which] += amount


@kernel(MATRIX, VECTOR, INT, VECTOR, INT, BYTES, MATRIX, release_gil=False)
def take_rows(sources: Array, read: Array, rows: int, wanted: Array, count: int, out: Array, taken: Array) -> int:
    """Copies the `wanted` rows of some sources to `out`, with the last repeated to make `count`.

    `taken` gets their places. Returns the bytes that are needed, and copies nothing if `out` has fewer.
    """
    needed = 0
    for source in read:
        needed += native.aligned(sources[source, LENGTH] // rows * count)
    if needed > len(out):
        return needed
    target = native.address(out)
    for source in read:
        size = sources[source, LENGTH] // rows
        for n in range(count):
            native.copy(target + n * size, sources[source, ADDRESS] + wanted[min(n, len(wanted) - 1)] * size, size)
        taken[source, ADDRESS], taken[source, LENGTH] = target, size * count
        target += native.aligned(size * count)
    return needed
