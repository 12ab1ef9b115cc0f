"""The hot-row cache, in front of a base that is an array."""

import numpy as np

from session_group.delta import Rows, TensorType
from session_group.tables.formats import PLAIN, RowFormat
from session_group.tables.remote.batch_rows import BatchRows, read_values
from session_group.tables.remote.source import RemoteSource
from session_group.tables.remote.spaces import Space
from session_group.tables.remote.version import RemoteVersion, raise_floor

ROWS, CACHED, ENTRY_BYTES = 100_000, 4000, 8 + 24


class Base:
    """Row n holds n, since version 1."""

    def __init__(self):
        self.stored = np.stack([np.ones(ROWS, np.int64), np.arange(ROWS)], axis=1)

    def get(self, spaces, numbers, floor, deadline):
        return np.arange(len(numbers)), [row.tobytes() for row in self.stored[numbers]]


def cached():
    spaces = [Space("table", RowFormat(PLAIN, TensorType(np.dtype(np.int64), ())))]
    return RemoteVersion(RemoteSource(Base(), spaces, 1, CACHED * ENTRY_BYTES, [ROWS]), (1,), 1)


def read(version, ids):
    return read_values(version, 0, np.array(ids)).view(np.int64).ravel().tolist()


def hit_rate(version, ids):
    before = version.source.counts()
    for batch in np.array_split(ids, len(ids) // 250):
        assert read(version, batch) == batch.tolist()
    after = version.source.counts()
    assert after.cached_bytes <= after.limit_bytes == CACHED * ENTRY_BYTES
    return (after.hits - before.hits) / (after.hits + after.misses - before.hits - before.misses)


def test_a_scan_leaves_the_hot_rows_and_new_favourites_replace_them():
    version, hot = cached(), np.arange(CACHED // 2)
    hit_rate(version, np.tile(hot, 6))
    hit_rate(version, np.arange(CACHED, ROWS))
    assert hit_rate(version, hot) > 0.95
    others = np.arange(CACHED) + ROWS // 2
    hit_rate(version, np.tile(others, 40))
    assert hit_rate(version, others) > 0.8  # some sets get more than their eight


def test_it_comes_close_to_holding_the_most_used_rows():
    chances = 1 / np.arange(1, ROWS + 1)
    version, ids = cached(), np.random.default_rng(0).choice(ROWS, 200_000, p=chances / chances.sum())
    hit_rate(version, ids[:150_000])
    batches = [np.unique(batch) for batch in np.array_split(ids[150_000:], 200)]
    assert hit_rate(version, ids[150_000:]) > 0.9 * np.mean(np.concatenate(batches) < CACHED)


def test_a_rising_floor_evicts_what_changed_and_voids_a_fetch_in_flight():
    first = cached()
    assert read(first, [5]) == [5]
    late = BatchRows(first)
    late.read(0, np.array([6]))
    second = first.after(2, {"table": Rows(np.array([5, 6]), np.array([[50], [60]]).view(np.uint8), ROWS)}, {})
    [moved] = raise_floor([second], 2)
    late.fetch(np.inf)  # the answer was on its way before the store took version 2
    first.source.base.stored[[5, 6]] = [2, 50], [2, 60]
    assert (moved.changed_bytes, read(moved, [5, 6])) == (0, [50, 60])
