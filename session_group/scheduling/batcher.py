"""Admits requests and hands them to sessions.

A free session starts at once with the requests that are waiting; it never waits to fill a batch. A request that would
have to wait, and could then not be answered in time, is refused on arrival, where that costs least.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from session_group.errors import UnavailableError
from session_group.options import GroupOptions
from session_group.request import Request
from session_group.scheduling.cost import Cost
from session_group.scheduling.queue import Batch, RequestQueue
from session_group.scheduling.rules import QueueRules

_USABLE_SLACK = 0.65  # of the time to a deadline; the rest is for error in the estimate and for the way back
_SMALLEST_SHARE_ROWS = 128  # less than this is not worth spreading over sessions
_SHORT_BATCH_S = 0.002


class _Running(NamedTuple):
    started: float
    ends: float  # by the estimate when it started
    requests: int
    rows: int
    typical: bool  # its time says what its rows cost, which that of a catalogue's turn does not


class _SessionPool:
    """A queue and the sessions that take from it."""

    def __init__(self, sessions: range) -> None:
        self.queue, self.sessions = RequestQueue(), sessions
        self.free = self.working = len(sessions)
        self.next_free = 0.0  # while none is free, when the first should be
        self.aside = 0  # batches that wait for a remote store
        self.resumed: deque[Batch] = deque()  # and those that no longer do, which go first
        self.asleep: list[threading.Lock] = []  # each held, with a session blocked on it


class Batcher:
    """Under `least_busy` all sessions share one queue, so work goes to whichever is free. Else each has its own."""

    def __init__(
        self, sessions: int, max_rows: int, options: GroupOptions, clock: Callable[[], float] = time.monotonic
    ) -> None:
        shares = [range(sessions)] if options.selection == "least_busy" else [range(n, n + 1) for n in range(sessions)]
        self._pools = self._open_pools = list(map(_SessionPool, shares))
        self._turns = itertools.count() if options.selection == "round_robin" else None
        self._max_rows, self._options, self._clock = max_rows, options, clock
        self._target_s = options.latency_target_ms / 1000 if options.latency_target_ms else math.inf
        self._wakeups = [threading.Lock() for _ in range(sessions)]
        for wakeup in self._wakeups:
            wakeup.acquire()
        self._running: list[_Running | None] = [None] * sessions
        self._lock = threading.Lock()
        self._closed = False
        self._crowded = False  # from a `put_all` that fails until the queue is empty
        self.cost = Cost()
        self.queued = 0
        self.rules: QueueRules | None = None  # set before the first request, if at all

    def put(self, request: Request) -> None:
        pools = self._open_pools
        pool = pools[(next(self._turns) if self._turns else request.connection) % len(pools)]
        now = request.submitted = self._clock()
        if now + self._target_s < request.deadline:
            request.deadline = now + self._target_s
        with self._lock:
            if self._closed:
                raise UnavailableError("the model is shutting down")
            if self.rules is not None:
                self._follow_rules(self.rules, pool, request, now)
            self._admit(pool, request, now)
            pool.queue.add((request,), request.binding.rows)
            self.queued += 1
            if pool.asleep:
                pool.asleep.pop().release()  # the session that ran last has the warmest caches

    @property
    def may_take_all(self) -> bool:
        return self.rules is None and len(self._pools) == 1 and not self._crowded

    def put_all(self, requests: Sequence[Request]) -> bool:
        """Queues all of them if `put` would plainly admit each, and otherwise none.

        They have the same priority. It may be called only if `may_take_all`.
        """
        pool, options, now = self._pools[0], self._options, self._clock()
        rows, latest, earliest = 0, now + self._target_s, math.inf
        for request in requests:
            request.submitted, rows = now, rows + request.binding.rows
            if request.deadline > latest:
                request.deadline = latest
            if request.deadline < earliest:
                earliest = request.deadline
        with self._lock:
            # No request waits longer than one session would take over all that is queued.
            work_s = self.cost.of(pool.queue.count + len(requests), pool.queue.rows + rows)
            in_time = work_s + max(0, pool.next_free - now) < (earliest - now) * _USABLE_SLACK
            has_room = work_s <= options.max_queue_s and self.queued + len(requests) <= options.max_queued_requests
            if self._closed or not (in_time and has_room):
                self._crowded = True
                return False
            pool.queue.add(requests, rows)
            self.queued += len(requests)
            if not pool.asleep:
                return True
        if defer := requests[0].defer:
            defer(self._wake)  # once the loop has taken in whatever else has arrived
        else:
            self._wake()
        return True

    def _wake(self) -> None:
        pool = self._pools[0]
        with self._lock:
            for _ in range(min(pool.queue.count, len(pool.asleep))):
                pool.asleep.pop().release()

    def put_back(self, request: Request, session: int) -> None:
        """For a request that has had a turn on a session and needs another. It was admitted, so it is never refused."""
        request.submitted, request.start_by = self._clock(), math.inf
        with self._lock:
            self._pools[session % len(self._pools)].queue.add((request,), request.binding.rows)
            self.queued += 1

    def set_aside(self, batch: Batch, session: int) -> None:
        """For a session's batch that must wait for something. It counts as queued, and `resume` must follow."""
        with self._lock:
            self._pools[session % len(self._pools)].aside += 1
            self.queued += len(batch.requests)
            if running := self._running[session]:
                self._running[session] = running._replace(typical=False)

    def resume(self, batch: Batch, session: int) -> None:
        pool = self._pools[session % len(self._pools)]
        with self._lock:
            pool.aside -= 1
            pool.resumed.append(batch)
            for _ in range(len(pool.asleep) if self._closed else min(1, len(pool.asleep))):
                pool.asleep.pop().release()

    def take(self, session: int) -> Batch | None:
        """Ends the session's last batch and blocks until there is another. After `close`, None once nothing waits."""
        pool, wakeup = self._pools[session % len(self._pools)], self._wakeups[session]
        while True:
            with self._lock:
                now = self._clock()
                if running := self._running[session]:
                    if running.typical:
                        self.cost.record(running.requests, running.rows, now - running.started, now)
                    self._running[session], pool.free = None, pool.free + 1
                if pool.resumed or pool.queue.count:
                    resumed = pool.resumed and pool.resumed.popleft()
                    batch = resumed or pool.queue.form_batch(self._share(pool), now, self.cost)
                    self.queued -= len(batch.requests) + len(batch.dropped)
                    self._crowded = self._crowded and self.queued > 0
                    if batch.requests:
                        self._begin(session, pool, batch, now)
                    return batch
                if self._closed and not pool.aside:
                    return None
                pool.asleep.append(wakeup)
            wakeup.acquire()

    def retire(self, session: int) -> bool:
        """Sends no more to a session that has failed, unless it is the last. If False, it must go on taking."""
        pool = self._pools[session % len(self._pools)]
        with self._lock:
            if pool.working == 1:
                self._open_pools = [one for one in self._open_pools if one is not pool] or self._open_pools
                return False
            pool.working, pool.free = pool.working - 1, pool.free - (self._running[session] is None)
            self._running[session] = None
            if pool.asleep:  # this session may have put a request back
                pool.asleep.pop().release()
            return True

    def longest_running_s(self) -> float:
        now = self._clock()
        return max((now - running.started for running in self._running if running), default=0)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for pool in self._pools:
                while pool.asleep:
                    pool.asleep.pop().release()

    def _begin(self, session: int, pool: _SessionPool, batch: Batch, now: float) -> None:
        count, typical = len(batch.requests), batch.requests[0].catalogue is None
        self._running[session] = _Running(now, now + self.cost.of(count, batch.rows), count, batch.rows, typical)
        pool.free -= 1
        if not pool.free:
            pool.next_free = min(running.ends for number in pool.sessions if (running := self._running[number]))

    def _share(self, pool: _SessionPool) -> int:
        """A short batch takes a free session's part of the queue. A long one also leaves the busy sessions theirs.

        They will come free before it ends, and would idle while its first request waited for its last.
        """
        rows, seconds = pool.queue.rows, self.cost.of(pool.queue.count, pool.queue.rows)
        share = rows // pool.free
        if seconds > _SHORT_BATCH_S * pool.free:
            share = max(rows // pool.working, int(rows * _SHORT_BATCH_S / seconds))
        return min(self._max_rows, max(_SMALLEST_SHARE_ROWS, share))

    def _follow_rules(self, rules: QueueRules, pool: _SessionPool, request: Request, now: float) -> None:
        policy = rules.place(request)
        if pool.queue.count < pool.free:
            return  # it has nothing to wait for
        if policy.max_size and sum(one.queue.count_beside(request) for one in self._pools) >= policy.max_size:
            raise UnavailableError(
                f"the queue is full: max_queue_size is {policy.max_size} for priority {request.priority}",
                self.cost.of(1, self._max_rows),
            )
        request.start_by = now + min(policy.max_wait_s, request.timeout_s if policy.request_may_shorten else math.inf)

    def _admit(self, pool: _SessionPool, request: Request, now: float) -> None:
        options, cost, slack_s = self._options, self.cost, request.deadline - now
        if self.queued >= options.max_queued_requests:
            raise UnavailableError(
                f"the queue is full: max_queued_requests is {options.max_queued_requests}", cost.of(1, self._max_rows)
            )
        if pool.queue.count < pool.free and slack_s > 0:
            return  # a free session always accepts: nobody else loses by it, and the estimate may be wrong
        wait_s = pool.queue.seconds_ahead_of(request, cost) / pool.working
        if wait_s > options.max_queue_s:
            raise UnavailableError(
                f"the model is overloaded: {wait_s * 1000:.0f} ms of work is waiting, and max_queue_s is "
                f"{options.max_queue_s:g}",
                wait_s - options.max_queue_s,
            )
        if slack_s == math.inf:
            return
        if not pool.free and pool.next_free > now:
            wait_s += pool.next_free - now
        needed_s = wait_s + cost.of(1, request.binding.rows)
        if (excess_s := needed_s - slack_s * _USABLE_SLACK) >= 0:
            raise UnavailableError(
                f"the request cannot meet its deadline: it would take about {needed_s * 1000:.1f} ms, "
                f"and {max(0, slack_s) * 1000:.1f} ms are left",
                min(wait_s, excess_s),
            )
