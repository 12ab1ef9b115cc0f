"""The requests that wait for a session, by priority, and the choice of the next batch. No threads, no clock."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from session_group.request import Request
from session_group.scheduling.cost import Cost

USUAL_PRIORITY, LOWEST_PRIORITY = 100, 255
MAX_WAIT_S = 30  # for a request with no deadline that others keep overtaking
_LOOK_AHEAD = 64  # requests that may be passed over in search of ones that fit the batch


class Batch(NamedTuple):
    requests: list[Request]  # all pinned to one version
    rows: int
    dropped: list[Request]  # expired or abandoned, and never run


class _Level:
    """The requests of one priority, in order of arrival."""

    def __init__(self) -> None:
        self.waiting: deque[Request] = deque()
        self.rows = 0


class RequestQueue:
    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}  # only those with requests, the most urgent first
        self.count = self.rows = 0

    def seconds_ahead_of(self, request: Request, cost: Cost) -> float:
        own, count, rows = _level_of(request), 0, 0
        for priority, level in self._levels.items():
            if priority <= own:
                count, rows = count + len(level.waiting), rows + level.rows
        return cost.of(count, rows)

    def count_beside(self, request: Request) -> int:
        """Of the requests with the same priority."""
        return len(level.waiting) if (level := self._levels.get(_level_of(request))) else 0

    def add(self, requests: Sequence[Request], rows: int) -> None:
        """They have the same priority, and `rows` between them."""
        priority = _level_of(requests[0])
        if (level := self._levels.get(priority)) is None:
            level = self._levels[priority] = _Level()
            if len(self._levels) > 1:
                self._levels = dict(sorted(self._levels.items()))
        level.waiting.extend(requests)
        level.rows, self.rows, self.count = level.rows + rows, self.rows + rows, self.count + len(requests)

    def form_batch(self, max_rows: int, now: float, cost: Cost) -> Batch:
        """The most urgent request, and those of its priority that can run with it and make none of them late."""
        batch: list[Request] = []
        dropped: list[Request] = []
        rows = 0
        for priority, level in list(self._levels.items()):
            waiting, count, already_dropped = level.waiting, len(level.waiting), len(dropped)
            # With others waiting, one that can no longer finish in time gives way to them.
            while waiting and _is_dead(waiting[0], now, cost.of(1, waiting[0].binding.rows) * (len(waiting) > 1)):
                dropped.append(waiting.popleft())
            left = 0
            if waiting and not batch:
                left = rows = _fill(batch, dropped, waiting, max_rows, now, cost)
            for request in dropped[already_dropped:]:
                left += request.binding.rows
            level.rows, self.rows, self.count = level.rows - left, self.rows - left, self.count - count + len(waiting)
            if not waiting:
                del self._levels[priority]
        return Batch(batch, rows, dropped)


def _level_of(request: Request) -> int:
    return min(request.priority, LOWEST_PRIORITY) if request.priority > 0 else USUAL_PRIORITY


def _is_dead(request: Request, now: float, cost_s: float = 0) -> bool:
    limit = request.deadline - cost_s if request.deadline < math.inf else request.submitted + MAX_WAIT_S
    return request.abandoned or now >= limit or now >= request.start_by


def _fill(
    batch: list[Request], dropped: list[Request], waiting: deque[Request], max_rows: int, now: float, cost: Cost
) -> int:
    first = waiting.popleft()
    batch.append(first)
    passed: list[Request] = []
    rows, deadline = first.binding.rows, first.deadline
    unhurried = now + 2 * cost.of(len(waiting) + 1, max_rows)  # no batch could endanger a later deadline
    while waiting and 0 < rows < max_rows and len(passed) < _LOOK_AHEAD:
        request = waiting.popleft()
        binding = request.binding
        alike = binding is first.binding or (binding.rows and binding.row_shapes == first.binding.row_shapes)
        if _is_dead(request, now):
            dropped.append(request)
        elif not alike or request.pinned is not first.pinned:
            passed.append(request)
        else:
            more = rows + binding.rows
            if request.deadline < deadline:
                deadline = request.deadline
            # Half the slack, since the estimate is rough and the answers have still to travel.
            if more > max_rows or (deadline < unhurried and now + 2 * cost.of(len(batch) + 1, more) > deadline):
                passed.append(request)
                break
            batch.append(request)
            rows = more
    waiting.extendleft(reversed(passed))
    return rows  # type: ignore[no-any-return]
