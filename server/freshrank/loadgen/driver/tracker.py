"""Follows every request of one run to its end, so that LoadGen is never left waiting for an answer."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from freshrank.loadgen.driver.answers import LOST, Answer, Outgoing
from freshrank.loadgen.driver.messages import Tally, Tick

_KEPT_BYTES = 2**30
_KEPT_UNDER_LOAD = 4096
_KEPT_VERSIONS = 10**6
_SILENT_TIMEOUTS = 3
_USUAL_LAG_S = 0.002  # more processes would not bring a sender under this
_request_ids = count()  # LoadGen reuses its own ids, and an answer may outlive its run


@dataclass(frozen=True)
class TrackingRules:
    timeout_s: float
    window: int | None = None  # the most requests in flight
    bound_s: float = float("inf")  # on latency
    timed: bool = True  # a failure then ends only at its timeout, so that it never counts as a fast answer
    finite: bool = False  # the work is a list, which is given up when the server stays silent
    keep: Collection[int] = ()  # the payloads whose replies are wanted


class RequestTracker:
    """Takes LoadGen's queries, passes them to `send` as the window allows, and counts how each one ends.

    Any thread may call it. `complete` gets each query id exactly once, with its reply if that is kept.
    """

    def __init__(
        self,
        rules: TrackingRules,
        send: Callable[[Sequence[Outgoing]], None],
        complete: Callable[[list[tuple[int, bytes]]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.tally = Tally()
        self._rules, self._send, self._complete, self._clock = rules, send, complete, clock
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, int]] = deque()  # query id and payload, until the window has room
        self._in_flight: dict[int, tuple[int, int, float]] = {}  # by request id, oldest first, with the time sent
        self._held: deque[tuple[float, int]] = deque()  # failed queries, each until its timeout
        self._latencies: list[float] = []
        self._started = self._heard = clock()
        self._keepable = self._kept_bytes = 0
        self._random = random.Random(0)

    def issue(self, queries: Iterable[tuple[int, int]]) -> None:
        with self._lock:
            before = len(self._waiting)
            self._waiting.extend(queries)
            if not self.tally.issued:
                self._started = self._heard = self._clock()
            self.tally.issued += len(self._waiting) - before
            outgoing = self._admit()
        if outgoing:
            self._send(outgoing)

    def finish(self, answers: Sequence[Answer]) -> None:
        now, tally, ended, refill = self._clock(), self.tally, [], False
        with self._lock:
            for request_id, error, round_trip_s, version, reply, lag_s, overloaded in answers:
                tally.slow_starts += lag_s > max(self._rules.bound_s, _USUAL_LAG_S)
                if (flight := self._in_flight.pop(request_id, None)) is None:
                    continue
                query, index, sent = flight
                if error is not None:
                    tally.overloaded += overloaded
                    ended += self._fail(query, index, sent, error)
                    continue
                tally.answered += 1
                tally.answers[index] = tally.answers.get(index, 0) + 1
                tally.round_trip_s += round_trip_s
                tally.slow_trips += round_trip_s > self._rules.bound_s
                tally.elapsed_s, self._heard, refill = now - self._started, now, True
                if version not in tally.versions and len(tally.versions) < _KEPT_VERSIONS:
                    tally.versions[version] = now
                self._latencies.append(now - sent)
                kept = index in self._rules.keep and self._keep(index, round_trip_s, reply)
                ended.append((query, reply if kept else b""))
            # A sender may refuse from within `send`, so room made by a failure is left for `expire` to fill.
            outgoing = self._admit() if refill else []
        if ended:
            self._complete(ended)
        if outgoing:
            self._send(outgoing)

    def expire(self) -> None:
        """Ends what has timed out. Call it often."""
        now, rules, ended = self._clock(), self._rules, []
        with self._lock:
            for request_id in list(
                takewhile(lambda one: self._in_flight[one][2] + rules.timeout_s <= now, self._in_flight)
            ):
                ended += self._fail(*self._in_flight.pop(request_id), LOST)
            while self._waiting and rules.finite and now - self._heard > _SILENT_TIMEOUTS * rules.timeout_s:
                ended += self._fail(*self._waiting.popleft(), self._heard, LOST)
            while self._held and self._held[0][0] <= now:
                ended.append((self._held.popleft()[1], b""))
            outgoing = self._admit()
        if ended:
            self._complete(ended)
        if outgoing:
            self._send(outgoing)

    def tick(self) -> Tick:
        with self._lock:
            latencies, self._latencies = self._latencies, []
            failed = self.tally.errors + self.tally.lost
        return Tick(self._clock() - self._started, np.array(latencies), failed)

    def _admit(self) -> list[Outgoing]:
        outgoing, now, window = [], self._clock(), self._rules.window
        while self._waiting and (window is None or len(self._in_flight) < window):
            request_id, (query, index) = next(_request_ids), self._waiting.popleft()
            self._in_flight[request_id] = query, index, now
            outgoing.append((request_id, index))
        return outgoing

    def _fail(self, query: int, index: int, sent: float, error: str) -> list[tuple[int, bytes]]:
        tally = self.tally
        if not tally.first_error or (tally.first_error == LOST != error):
            tally.first_error, tally.first_failed = error, index
        tally.lost += error == LOST
        tally.errors += error != LOST
        self._latencies.append(self._rules.timeout_s)
        if not self._rules.timed:
            return [(query, b"")]
        self._held.append((sent + self._rules.timeout_s, query))
        return []

    def _keep(self, index: int, round_trip_s: float, reply: bytes) -> bool:
        """All of an untimed run, and an even sample of a timed one."""
        kept, self._keepable = self.tally.kept, self._keepable + 1
        if self._kept_bytes < _KEPT_BYTES and not (self._rules.timed and len(kept) >= _KEPT_UNDER_LOAD):
            kept.append((index, round_trip_s, reply))
            self._kept_bytes += len(reply)
            return not self._rules.timed
        if self._rules.timed and (place := self._random.randrange(self._keepable)) < len(kept):
            kept[place] = index, round_trip_s, reply
        return False
