"""The hot-row cache: the most used values of a slower tier, within a number of bytes.

An id may lie in any of the eight ways of one set, where it counts its hits. Ids that are not cached count their misses
in a sketch, and one is let in only if it is wanted more often than the least used of its set. So ids that come once,
as in a scan, displace nothing that is in use. Both counts are halved as traffic passes, so the cache follows a change.

The kernels that use these functions keep the GIL, which makes each call atomic among threads.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from session_group import native
from session_group.native import inlined
from session_group.tables.budget import Budget
from session_group.tensors import Array

# A cache is a vector of these.
_SETS, _SET_COUNT, _SKETCH, _VALUES, _WIDTH, _SLOTS_USED, _CACHED, _USES, _MISSES = range(9)
_WAYS = 8
_WAY_BYTES = 16  # the id, and a word of its slot plus one (32 bits), its space plus one (24) and its count (8)
_SKETCH_BYTES = 8  # for each way
INDEX_BYTES = _WAY_BYTES + _SKETCH_BYTES  # for each value
_MOST_HITS, _MOST_MISSES = 15, 31
_USES_A_HALVING = 16 * _WAYS  # of one set
_REPEATED = 4  # misses, which a scan does not reach by collisions in the sketch
_ROOM_TO_GROW = 2**16  # values


class HotRows:
    """One cache for each width of value. `counts` says how many values of each width there are in all.

    Memory for values is touched only as they come in.
    """

    def __init__(self, max_bytes: int, counts: Mapping[int, int]) -> None:
        Budget().check(max_bytes, "hot_rows_bytes")
        self.max_bytes, self._caches, self._memory = max_bytes, dict[int, Array](), list[Array]()
        needs = {width: 2 * max(count, _ROOM_TO_GROW) * _entry_bytes(width) for width, count in counts.items()}
        # Each gets an equal share, and what a small one cannot use goes to the larger ones.
        for left, width in zip(range(len(needs), 0, -1), sorted(needs, key=needs.__getitem__), strict=True):
            share = max_bytes if left == 1 else min(needs[width], max_bytes // left)
            max_bytes -= share
            if sets := min(share // _entry_bytes(width), 2**32 - 1) // _WAYS:
                self._caches[width] = self._allocate(sets, width)

    @classmethod
    def without_values(cls, slots: int) -> "HotRows":
        """An index alone, of width 0, for values that are kept elsewhere by `slot_of`."""
        return cls(slots * INDEX_BYTES, {0: slots})

    def address(self, width: int) -> int:
        """What the functions below take, or 0 if there is no room for such values."""
        return self._caches[width].ctypes.data if width in self._caches else 0

    def held(self) -> tuple[int, int]:
        """How many values are cached, and the bytes that they take."""
        counts = {width: cache.item(_CACHED) for width, cache in self._caches.items()}
        return sum(counts.values()), sum(count * _entry_bytes(width) for width, count in counts.items())

    def _allocate(self, sets: int, width: int) -> Array:
        ways = sets * _WAYS
        self._memory.append(memory := np.zeros(ways * _entry_bytes(width) + 64, np.uint8))
        first = (memory.ctypes.data + 63) & -64
        sketch = first + ways * _WAY_BYTES
        return np.array([first, sets, sketch, sketch + ways * _SKETCH_BYTES, width, 0, 0, 0, 0], np.int64)


def _entry_bytes(width: int) -> int:
    return width + INDEX_BYTES


@inlined
def _get(cache: int, field: int) -> Any:
    return native.load64(cache + field * 8)


@inlined
def _add(cache: int, field: int, amount: int) -> Any:
    native.store64(cache + field * 8, _get(cache, field) + amount)
    return _get(cache, field)


@inlined
def _set_number(cache: int, hashed: int) -> Any:
    return ((hashed >> 32) * _get(cache, _SET_COUNT)) >> 31


@inlined
def _set_of(cache: int, hashed: int) -> Any:
    return _get(cache, _SETS) + _set_number(cache, hashed) * _WAYS * _WAY_BYTES


@inlined
def _sketch_of(cache: int, hashed: int) -> Any:
    """A set's 64 counters, which fill one cache line."""
    return _get(cache, _SKETCH) + _set_number(cache, hashed) * _WAYS * _SKETCH_BYTES


@inlined
def _find_way(cache: int, space: int, given: int, hashed: int) -> Any:
    """It looks at every way, since a branch for each would be mispredicted."""
    first, found = _set_of(cache, hashed), 0
    for number in range(_WAYS):
        way = first + number * _WAY_BYTES
        differs = (native.load64(way) ^ given) | (((native.load64(way + 8) >> 8) & 0xFFFFFF) ^ (space + 1))
        found += way * (differs == 0)
    return found


@inlined
def _value_of(cache: int, word: int) -> Any:
    return _get(cache, _VALUES) + (((word >> 32) & 0xFFFFFFFF) - 1) * _get(cache, _WIDTH)


@inlined
def _count_use(cache: int) -> None:
    uses = _add(cache, _USES, 1)
    if uses % _USES_A_HALVING == 0:
        first = _get(cache, _SETS) + uses // _USES_A_HALVING % _get(cache, _SET_COUNT) * _WAYS * _WAY_BYTES
        for way in range(first, first + _WAYS * _WAY_BYTES, _WAY_BYTES):
            native.store8(way + 8, (native.load_byte(way + 8) + 1) >> 1 if native.load_byte(way + 8) > 1 else 0)


@inlined
def _count_miss(cache: int, hashed: int) -> Any:
    """Returns about how often the id has missed lately, and never less. Each half of a line has one counter for it."""
    misses = _add(cache, _MISSES, 1)
    if misses % 4 == 0:  # so the whole sketch is halved after four misses for each way
        at = _get(cache, _SKETCH) + misses // 4 % (_get(cache, _SET_COUNT) * _WAYS) * _SKETCH_BYTES
        native.store64(at, (native.load64(at) >> 1) & 0x7F7F7F7F7F7F7F7F)
    line = _sketch_of(cache, hashed)
    one, other = line + (hashed & 31), line + 32 + ((hashed >> 5) & 31)
    count = min(_MOST_MISSES, min(native.load_byte(one), native.load_byte(other)) + 1)
    native.store8(one, max(count, native.load_byte(one)))
    native.store8(other, max(count, native.load_byte(other)))
    return count


@inlined
def prefetch_set(cache: int, hashed: int) -> None:
    native.prefetch(_set_of(cache, hashed))
    native.prefetch(_set_of(cache, hashed) + 64)


@inlined
def prefetch_offer(cache: int, hashed: int) -> None:
    prefetch_set(cache, hashed)
    native.prefetch(_sketch_of(cache, hashed))


@inlined
def use(cache: int, space: int, given: int, hashed: int) -> Any:
    """The address of an id's value, or 0."""
    way = _find_way(cache, space, given, hashed)
    if not way:
        return 0
    native.store8(way + 8, min(_MOST_HITS, native.load_byte(way + 8) + 1))
    _count_use(cache)
    return _value_of(cache, native.load64(way + 8))


@inlined
def slot_of(cache: int, space: int, given: int, hashed: int) -> Any:
    """The number of an id's slot, or -1. It does not count as a use."""
    way = _find_way(cache, space, given, hashed)
    return ((native.load64(way + 8) >> 32) & 0xFFFFFFFF) - 1 if way else -1


@inlined
def offer(cache: int, space: int, given: int, hashed: int, value: int) -> None:
    """Copies the value of an id that has missed, if it is wanted enough."""
    if _find_way(cache, space, given, hashed):
        return
    count, first, least, fewest = _count_miss(cache, hashed), _set_of(cache, hashed), 0, 256
    if count >= _REPEATED:
        _count_use(cache)  # new favourites age the old ones, though they get no hits yet
    for way in range(first, first + _WAYS * _WAY_BYTES, _WAY_BYTES):
        hits = native.load_byte(way + 8) if native.load64(way + 8) & 0xFFFFFF00 else -1
        if hits < fewest:
            least, fewest = way, hits
    if count - 1 > fewest:
        slot = (native.load64(least + 8) >> 32) & 0xFFFFFFFF
        if not slot:
            slot = _add(cache, _SLOTS_USED, 1)
        word = slot << 32 | (space + 1) << 8 | min(count - 1, _MOST_HITS)
        native.store64(least, given)
        native.store64(least + 8, word)
        native.copy(_value_of(cache, word), value, _get(cache, _WIDTH))
        _add(cache, _CACHED, 1 if fewest < 0 else 0)


@inlined
def evict(cache: int, space: int, given: int, hashed: int) -> None:
    way = _find_way(cache, space, given, hashed)
    if way:
        native.store32(way + 8, 0)  # the way keeps its slot
        _add(cache, _CACHED, -1)
