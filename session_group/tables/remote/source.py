"""What all versions of one group's remote tables share: the store, the cache, the threads that fetch, and counts."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from session_group.errors import RemoteError
from session_group.tables.formats import PLAIN, RowFormat
from session_group.tables.remote.hot_rows import HotRows
from session_group.tables.remote.spaces import RemoteBase, Space
from session_group.tensors import Array

WIDTH, STORED_WIDTH, BUCKETS, CACHE = range(4)  # the columns that describe a space to a kernel
# The cache serves versions whose floor is the first of these, and takes values from those whose floor is the second.
READ_FLOOR, WRITE_FLOOR, HITS, MISSES = range(4)
MAX_FETCHES = 32  # at once
_MAX_WAIT_S = 1  # for a thread
_SLOW_S = 0.05


class RemoteCounts(NamedTuple):
    hits: int  # rows and keys that were found in memory, each once for a batch
    misses: int
    cached: int
    cached_bytes: int
    limit_bytes: int
    fetches: int
    fetch_s: float
    failures: int
    problem: str  # of the last fetch


class RemoteSource:
    """`sizes` has about how many values each space holds. Any thread may use it."""

    def __init__(
        self, base: RemoteBase, spaces: Sequence[Space], floor: int, cache_bytes: int = 0, sizes: Sequence[int] = ()
    ) -> None:
        self.base, self.spaces = base, spaces
        self.tables = {space.name: number for number, space in enumerate(spaces) if not space.buckets}
        self.vocabularies = {space.name: number for number, space in enumerate(spaces) if space.buckets}
        counts: Counter[int] = Counter()
        for space, size in zip(spaces, sizes, strict=False):
            counts[space.format.row_bytes] += size
        self._cache = HotRows(cache_bytes, +counts)
        described = [
            (space.format.row_bytes, space.stored_bytes, space.buckets, self._cache.address(space.format.row_bytes))
            for space in spaces
        ]
        self.described = np.array(described, np.int64).reshape(-1, 4)
        self.widths = self.described[:, WIDTH].copy()
        self.widest = int(self.described[:, STORED_WIDTH].max(initial=1))
        self.lowered: dict[RowFormat, Array] = {  # for each format below FP32, whether each space has it
            space.format: np.array([other.format == space.format for other in spaces])
            for space in spaces
            if space.format.code != PLAIN
        }
        self.state = np.array([floor, floor, 0, 0], np.int64)
        self.spare_memory: deque[Array] = deque(maxlen=16)  # for batches, since new memory costs page faults
        self._threads = ThreadPoolExecutor(MAX_FETCHES, "fetch")
        self._lock = threading.Lock()
        self._waiting: dict[object, float] = {}  # when each fetch was asked for, oldest first
        self._fetches, self._fetch_s, self._last_s, self._failures, self._problem = 0, 0.0, 0.0, 0, ""

    @property
    def is_slow(self) -> bool:
        with self._lock:
            now = time.monotonic()
            return max(self._last_s, now - next(iter(self._waiting.values()), now)) > _SLOW_S

    def in_background(self, fetch: Callable[[], None], then: Callable[[Exception | None], None]) -> None:
        """Calls `fetch` on another thread, and then `then` with its error if it has one."""
        with self._lock:
            self._waiting[then] = time.monotonic()
        self._threads.submit(self._run, fetch, then)

    def count_fetch(self, seconds: float, problem: str) -> None:
        with self._lock:
            self._fetches, self._fetch_s, self._last_s = self._fetches + 1, self._fetch_s + seconds, seconds
            self._failures, self._problem = self._failures + bool(problem), problem

    def counts(self) -> RemoteCounts:
        found = self.state.item(HITS), self.state.item(MISSES), *self._cache.held(), self._cache.max_bytes
        return RemoteCounts(*found, self._fetches, self._fetch_s, self._failures, self._problem)

    def _run(self, fetch: Callable[[], None], then: Callable[[Exception | None], None]) -> None:
        failure = None
        try:
            if time.monotonic() - self._waiting[then] > _MAX_WAIT_S:
                raise RemoteError(f"the remote store is too slow: a fetch waited {_MAX_WAIT_S} s behind others")
            fetch()
        except Exception as error:
            failure = error
        with self._lock:
            del self._waiting[then]
        then(failure)
