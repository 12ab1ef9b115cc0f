"""Admits requests and hands them to sessions.

A free session starts at once with the requests that are waiting; it never waits to fill a batch. A request that would
have to wait, and could then not be answered in time, is refused on arrival, where that costs least.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from session_group.errors import UnavailableError
from session_group.options import GroupOptions
from session_group.request import Request
from session_group.scheduling.cost import Cost
from session_group.scheduling.queue import Batch, RequestQueue

_USABLE_SLACK = 0.65  # of the time to a deadline; the rest is for error in the estimate and for the way back
_SMALLEST_SHARE_ROWS = 128  # less than this is not worth spreading over sessions
_SHORT_BATCH_S = 0.002


class _Running(NamedTuple):
    started: float
    requests: int
    rows: int


class _Station:
    """A queue and the sessions that take from it."""

    def __init__(self, sessions: range) -> None:
        self.queue, self.sessions = RequestQueue(), sessions
        self.free = len(sessions)
        self.asleep: list[threading.Lock] = []  # each held, with a session blocked on it


class Batcher:
    """Under `least_busy` all sessions share one queue, so work goes to whichever is free. Else each has its own."""

    def __init__(
        self, sessions: int, max_rows: int, options: GroupOptions, clock: Callable[[], float] = time.monotonic
    ) -> None:
        shares = [range(sessions)] if options.selection == "least_busy" else [range(n, n + 1) for n in range(sessions)]
        self._stations = list(map(_Station, shares))
        self._turns = itertools.count() if options.selection == "round_robin" else None
        self._max_rows, self._options, self._clock = max_rows, options, clock
        self._target_s = options.latency_target_ms / 1000 if options.latency_target_ms else math.inf
        self._wakeups = [threading.Lock() for _ in range(sessions)]
        for wakeup in self._wakeups:
            wakeup.acquire()
        self._running: list[_Running | None] = [None] * sessions
        self._lock = threading.Lock()
        self._closed = False
        self.cost = Cost()
        self.queued = 0

    def put(self, request: Request) -> None:
        station = self._stations[(next(self._turns) if self._turns else request.connection) % len(self._stations)]
        now = request.submitted = self._clock()
        request.deadline = min(request.deadline, now + self._target_s)
        with self._lock:
            if self._closed:
                raise UnavailableError("the model is shutting down")
            self._admit(station, request, now)
            station.queue.add(request)
            self.queued += 1
            if station.asleep:
                station.asleep.pop().release()  # the session that ran last has the warmest caches

    def take(self, session: int) -> Batch | None:
        """Ends the session's last batch and blocks until there is another. After `close`, None once nothing waits."""
        station, wakeup = self._stations[session % len(self._stations)], self._wakeups[session]
        while True:
            with self._lock:
                now = self._clock()
                if running := self._running[session]:
                    self.cost.record(running.requests, running.rows, now - running.started, now)
                    self._running[session], station.free = None, station.free + 1
                if station.queue.count:
                    batch = station.queue.form_batch(self._share(station), now, self.cost)
                    self.queued -= len(batch.requests) + len(batch.dropped)
                    if batch.requests:
                        self._running[session] = _Running(now, len(batch.requests), batch.rows)
                        station.free -= 1
                    return batch
                if self._closed:
                    return None
                station.asleep.append(wakeup)
            wakeup.acquire()

    def longest_running_s(self) -> float:
        now = self._clock()
        return max((now - running.started for running in self._running if running), default=0)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for station in self._stations:
                while station.asleep:
                    station.asleep.pop().release()

    def _share(self, station: _Station) -> int:
        """A short batch takes a free session's part of the queue. A long one also leaves the busy sessions theirs.

        They will come free before it ends, and would idle while its first request waited for its last.
        """
        rows, seconds = station.queue.rows, self.cost.of(station.queue.count, station.queue.rows)
        share = rows // station.free
        if seconds > _SHORT_BATCH_S * station.free:
            share = max(rows // len(station.sessions), int(rows * _SHORT_BATCH_S / seconds))
        return min(self._max_rows, max(_SMALLEST_SHARE_ROWS, share))

    def _admit(self, station: _Station, request: Request, now: float) -> None:
        options, cost, slack_s = self._options, self.cost, request.deadline - now
        if self.queued >= options.max_queued_requests:
            raise UnavailableError(
                f"the queue is full: max_queued_requests is {options.max_queued_requests}", cost.of(1, self._max_rows)
            )
        if station.queue.count < station.free and slack_s > 0:
            return  # a free session always accepts: nobody else loses by it, and the estimate may be wrong
        wait_s = station.queue.seconds_ahead_of(request, cost) / len(station.sessions)
        if wait_s > options.max_queue_s:
            raise UnavailableError(
                f"the model is overloaded: {wait_s * 1000:.0f} ms of work is waiting, and max_queue_s is "
                f"{options.max_queue_s:g}",
                wait_s - options.max_queue_s,
            )
        if slack_s == math.inf:
            return
        if not station.free:
            batches = filter(None, (self._running[session] for session in station.sessions))
            wait_s += max(0, min(started + cost.of(requests, rows) for started, requests, rows in batches) - now)
        needed_s = wait_s + cost.of(1, request.binding.rows)
        if (excess_s := needed_s - slack_s * _USABLE_SLACK) >= 0:
            raise UnavailableError(
                f"the request cannot meet its deadline: it would take about {needed_s * 1000:.1f} ms, "
                f"and {max(0, slack_s) * 1000:.1f} ms are left",
                min(wait_s, excess_s),
            )
