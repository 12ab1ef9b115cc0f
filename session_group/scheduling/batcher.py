"""Admits requests and hands them to sessions.

A batch is whatever is waiting when a session comes free; nothing waits for company. A request that could not be
answered in time is refused at the door, where that costs least.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable

from session_group.errors import UnavailableError
from session_group.options import GroupOptions
from session_group.request import Request
from session_group.scheduling.cost import REQUEST_ROWS, Pace
from session_group.scheduling.queue import Batch, Lane, work_of

_USABLE_SLACK = 0.65  # of the time to a deadline; the rest is for error in the estimate and for the way back
_SMALLEST_SHARE_ROWS = 128  # less than this is not worth spreading over sessions
_SHORT_BATCH_S = 0.002


class ClosedError(UnavailableError):
    """The group no longer takes requests."""


class _Desk:
    """A lane and the sessions that draw from it."""

    def __init__(self, sessions: range) -> None:
        self.lane, self.sessions = Lane(), sessions
        self.free = len(sessions)
        self.asleep: list[threading.Lock] = []  # each held, with a session blocked on it


class Batcher:
    """Under `least_busy` all sessions draw from one lane, so work goes to whichever is free. Else each has its own."""

    def __init__(
        self, sessions: int, max_rows: int, options: GroupOptions, clock: Callable[[], float] = time.monotonic
    ) -> None:
        shared = options.selection == "least_busy"
        self._desks = [_Desk(range(sessions))] if shared else [_Desk(range(n, n + 1)) for n in range(sessions)]
        self._turns = itertools.count() if options.selection == "round_robin" else None
        self._max_rows, self._options, self._clock = max_rows, options, clock
        self._target_s = options.latency_target_ms / 1000 if options.latency_target_ms else math.inf
        self._bells = [threading.Lock() for _ in range(sessions)]
        for bell in self._bells:
            bell.acquire()
        self._running: list[tuple[float, int] | None] = [None] * sessions  # each batch's start and work
        self._lock = threading.Lock()
        self._closed = False
        self.pace = Pace()
        self.queued = 0

    def put(self, request: Request) -> None:
        desk = self._desks[(next(self._turns) if self._turns else request.connection) % len(self._desks)]
        now = request.submitted = self._clock()
        request.deadline = min(request.deadline, now + self._target_s)
        with self._lock:
            if self._closed:
                raise ClosedError("the model is shutting down")
            self._admit(desk, request, now)
            desk.lane.add(request)
            self.queued += 1
            if desk.asleep:
                desk.asleep.pop().release()  # the session that ran last has the warmest caches

    def take(self, session: int) -> Batch | None:
        """Ends the session's last batch and blocks until there is another. After `close`, None once nothing waits."""
        desk, bell = self._desks[session % len(self._desks)], self._bells[session]
        while True:
            with self._lock:
                now, lane = self._clock(), desk.lane
                if running := self._running[session]:
                    self.pace.record(running[1], now - running[0], now)
                    self._running[session], desk.free = None, desk.free + 1
                if lane.count:
                    batch = lane.form_batch(self._share(desk), now, self.pace.seconds_per_row)
                    self.queued -= len(batch.requests) + len(batch.dropped)
                    if batch.requests:
                        self._running[session] = now, batch.rows + REQUEST_ROWS * len(batch.requests)
                        desk.free -= 1
                    return batch
                if self._closed:
                    return None
                desk.asleep.append(bell)
            bell.acquire()

    def longest_running_s(self) -> float:
        now = self._clock()
        return max((now - running[0] for running in self._running if running), default=0)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for desk in self._desks:
                while desk.asleep:
                    desk.asleep.pop().release()

    def _share(self, desk: _Desk) -> int:
        """A short batch takes a free session's part of the lane. A long one also leaves the busy sessions theirs.

        They will come free before it ends, and would idle while its first request waited for its last.
        """
        work, pace = desk.lane.work, self.pace.seconds_per_row
        share = work // desk.free
        if share * pace > _SHORT_BATCH_S:
            share = max(work // len(desk.sessions), int(_SHORT_BATCH_S / pace))
        return min(self._max_rows, max(_SMALLEST_SHARE_ROWS, share))

    def _admit(self, desk: _Desk, request: Request, now: float) -> None:
        if self.queued >= self._options.max_queued_requests:
            raise UnavailableError(f"the queue is full: max_queued_requests is {self._options.max_queued_requests}")
        pace, wait_s = self.pace.seconds_per_row, 0.0
        if desk.lane.count >= desk.free:
            wait_s = desk.lane.work_ahead_of(request) * pace / len(desk.sessions)
            if wait_s > self._options.max_queue_s:
                raise UnavailableError(
                    f"the model is overloaded: {wait_s * 1000:.0f} ms of work is waiting, and max_queue_s is "
                    f"{self._options.max_queue_s:g}"
                )
        if request.deadline == math.inf:
            return
        if not desk.free:
            batches = (self._running[session] for session in desk.sessions)
            wait_s += max(0, min(start + work * pace for start, work in filter(None, batches)) - now)
        # An idle group goes only by a fresh figure, or one slow batch could make it refuse for ever.
        cost_s = work_of(request) * pace if wait_s or self.pace.is_fresh(now) else 0
        slack_s = request.deadline - now
        if wait_s + cost_s >= slack_s * (_USABLE_SLACK if wait_s else 1):
            raise UnavailableError(
                f"the request cannot meet its deadline: it would take about {(wait_s + cost_s) * 1000:.1f} ms, "
                f"and {max(0, slack_s) * 1000:.1f} ms are left"
            )
