"""Where requests wait. A batch is whatever is waiting when a session comes free; nothing waits for company."""

import itertools
import threading
from collections import deque

from session_group.errors import UnavailableError
from session_group.options import Selection
from session_group.request import Request

_LOOK_AHEAD = 64  # requests that may be passed over in search of ones that fit the batch


class ClosedError(UnavailableError):
    """The group no longer takes requests."""


def form_batch(waiting: deque[Request], max_rows: int) -> tuple[list[Request], int]:
    """Removes the first request and the later ones that can run with it. Returns them and their rows."""
    first = waiting.popleft()
    batch, rows, passed = [first], first.binding.rows, list[Request]()
    while waiting and 0 < rows < max_rows and len(passed) < _LOOK_AHEAD:
        request = waiting.popleft()
        binding = request.binding
        alike = binding is first.binding or (binding.rows and binding.row_shapes == first.binding.row_shapes)
        if not alike or request.version != first.version:
            passed.append(request)
        elif rows + binding.rows > max_rows:
            passed.append(request)
            break
        else:
            batch.append(request)
            rows += binding.rows
    waiting.extendleft(reversed(passed))
    return batch, rows


class _Lane:
    def __init__(self) -> None:
        self.waiting: deque[Request] = deque()
        self.idle: list[threading.Lock] = []  # each held, with a session blocked on it


class Batcher:
    """Under `least_busy` all sessions draw from one lane, so work goes to whichever is free. Else each has its own."""

    def __init__(self, sessions: int, selection: Selection, max_rows: int, max_requests: int) -> None:
        self._lanes = [_Lane() for _ in range(1 if selection == "least_busy" else sessions)]
        self._turns = itertools.count() if selection == "round_robin" else None
        self._max_rows, self._max_requests = max_rows, max_requests
        self._bells = [threading.Lock() for _ in range(sessions)]
        for bell in self._bells:
            bell.acquire()
        self._lock = threading.Lock()
        self._closed = False
        self.queued = 0

    def put(self, request: Request) -> None:
        lane = self._lanes[(next(self._turns) if self._turns else request.connection) % len(self._lanes)]
        with self._lock:
            if self._closed:
                raise ClosedError("the model is shutting down")
            if self.queued >= self._max_requests:
                raise UnavailableError(f"the model's queue is full (max_queued_requests is {self._max_requests})")
            self.queued += 1
            lane.waiting.append(request)
            if lane.idle:
                lane.idle.pop().release()  # the session that ran last has the warmest caches

    def take(self, session: int) -> tuple[list[Request], int] | None:
        """Blocks until there is a batch. After `close`, returns None once nothing is waiting."""
        lane, bell = self._lanes[session % len(self._lanes)], self._bells[session]
        while True:
            with self._lock:
                if lane.waiting:
                    batch, rows = form_batch(lane.waiting, self._max_rows)
                    self.queued -= len(batch)
                    return batch, rows
                if self._closed:
                    return None
                lane.idle.append(bell)
            bell.acquire()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for lane in self._lanes:
                while lane.idle:
                    lane.idle.pop().release()
