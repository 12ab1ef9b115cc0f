"""The requests that wait for some sessions, by priority, and the choice of the next batch. No threads, no clock."""

import math
from collections import deque
from typing import NamedTuple

from session_group.request import Request
from session_group.scheduling.cost import REQUEST_ROWS

USUAL_PRIORITY, LOWEST_PRIORITY = 100, 255
MAX_WAIT_S = 30  # for a request with no deadline that others keep overtaking
_LOOK_AHEAD = 64  # requests that may be passed over in search of ones that fit the batch


class Batch(NamedTuple):
    requests: list[Request]
    rows: int
    dropped: list[Request]  # expired or abandoned, and never run


class _Level:
    def __init__(self) -> None:
        self.waiting: deque[Request] = deque()
        self.work = 0


def work_of(request: Request) -> int:
    return request.binding.rows + REQUEST_ROWS  # type: ignore[no-any-return]


class Lane:
    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}  # only those with requests, the most urgent first
        self.count = self.work = 0

    def work_ahead_of(self, request: Request) -> int:
        if not self.count:
            return 0
        own = _level_of(request)
        return sum([level.work for priority, level in self._levels.items() if priority <= own])

    def add(self, request: Request) -> None:
        priority, work = _level_of(request), work_of(request)
        if (level := self._levels.get(priority)) is None:
            level = self._levels[priority] = _Level()
            if len(self._levels) > 1:
                self._levels = dict(sorted(self._levels.items()))
        level.waiting.append(request)
        level.work, self.work, self.count = level.work + work, self.work + work, self.count + 1

    def form_batch(self, max_rows: int, now: float, seconds_per_row: float) -> Batch:
        """The most urgent request, and those of its priority that can run with it and make none of them late."""
        batch, dropped, rows = list[Request](), list[Request](), 0
        for priority, level in list(self._levels.items()):
            before = len(dropped)
            # With others waiting, one that can no longer finish in time gives way to them.
            while level.waiting and _is_dead(
                first := level.waiting[0], now, work_of(first) * seconds_per_row * (len(level.waiting) > 1)
            ):
                dropped.append(level.waiting.popleft())
            taken = dropped[before:]
            if level.waiting and not batch:
                before = len(dropped)
                rows = _fill(batch, dropped, level.waiting, max_rows, now, seconds_per_row)
                taken += batch + dropped[before:]
            work = sum(map(work_of, taken))
            level.work, self.work, self.count = level.work - work, self.work - work, self.count - len(taken)
            if not level.waiting:
                del self._levels[priority]
        return Batch(batch, rows, dropped)


def _level_of(request: Request) -> int:
    return min(request.priority, LOWEST_PRIORITY) if request.priority > 0 else USUAL_PRIORITY


def _is_dead(request: Request, now: float, cost_s: float = 0) -> bool:
    limit = request.deadline - cost_s if request.deadline < math.inf else request.submitted + MAX_WAIT_S
    return request.abandoned or now >= limit


def _fill(
    batch: list[Request],
    dropped: list[Request],
    waiting: deque[Request],
    max_rows: int,
    now: float,
    seconds_per_row: float,
) -> int:
    first = waiting.popleft()
    batch.append(first)
    rows, deadline, passed = first.binding.rows, first.deadline, list[Request]()
    while waiting and 0 < rows < max_rows and len(passed) < _LOOK_AHEAD:
        request = waiting.popleft()
        binding = request.binding
        alike = binding is first.binding or (binding.rows and binding.row_shapes == first.binding.row_shapes)
        if _is_dead(request, now):
            dropped.append(request)
        elif not alike or request.version != first.version:
            passed.append(request)
        else:
            # Half the slack, since the estimate is rough and the answers have still to travel.
            deadline = min(deadline, request.deadline)
            cost = (rows + binding.rows + REQUEST_ROWS * (len(batch) + 1)) * seconds_per_row
            if rows + binding.rows > max_rows or now + 2 * cost > deadline:
                passed.append(request)
                break
            batch.append(request)
            rows += binding.rows
    waiting.extendleft(reversed(passed))
    return rows  # type: ignore[no-any-return]
