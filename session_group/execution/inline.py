"""Runs tiny requests on the caller's event loop, since waking a session would cost more than they do.

They wait only until the loop has taken in whatever else has arrived, and then run as one batch.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

from session_group.execution.runner import Runner
from session_group.execution.session import Session
from session_group.request import Request
from session_group.scheduling.cost import Cost
from session_group.scheduling.queue import RequestQueue
from session_group.tables.version import Version

_MAX_FIXED_S = 200e-6  # for a batch, however small
_MAX_REQUEST_S = 60e-6  # on top of that
_MAX_WAITING = 64  # so the loop is never held for more than a few milliseconds
# A call takes several turns of the loop to come through gRPC. An empty turn costs a microsecond or two.
_QUIET_TURNS, _ENOUGH_REQUESTS = 12, 16
_TIMINGS = 8
_NO_COST = Cost()


class InlineSession:
    """Used from one event loop."""

    def __init__(self, session: Session, runner: Runner, max_bytes: int, max_rows: int) -> None:
        self.session, self._runner, self._max_bytes, self._max_rows = session, runner, max_bytes, max_rows
        self._queue, self._turns = RequestQueue(), 0

    def takes(self, request: Request) -> bool:
        """Size stands for cost, so that a long history counts like many candidates."""
        if request.defer is None or _size(request) > self._max_bytes or self._queue.count >= _MAX_WAITING:
            return False
        request.submitted = time.monotonic()
        if request.deadline <= request.submitted:
            return False
        if not self._queue.count:
            request.defer(partial(self._run_waiting, request.defer))
        self._turns = _QUIET_TURNS
        self._queue.add((request,), request.binding.rows)
        return True

    def _run_waiting(self, defer: Callable[[Callable[[], None]], object]) -> None:
        if self._turns and self._queue.count < _ENOUGH_REQUESTS:
            self._turns -= 1
            defer(partial(self._run_waiting, defer))
            return
        while self._queue.count:
            self.session.serve(self._runner, self._queue.form_batch(self._max_rows, time.monotonic(), _NO_COST))


def largest_tiny_request(runner: Runner, version: Version, samples: Sequence[Request]) -> int:
    """In bytes, from the CPU time of the smallest and the largest sample; 0 if no request is tiny."""

    def cost_s(request: Request) -> float:
        started = time.thread_time()
        runner.answer(request, version, "rows")
        return time.thread_time() - started

    small, large = samples[0], samples[-1]
    if _size(large) <= _size(small) or min(cost_s(small) for _ in range(2)) > 5 * _MAX_FIXED_S:
        return 0
    least, most = (min(cost_s(request) for _ in range(_TIMINGS)) for request in (small, large))
    per_byte_s = max(most - least, 0.1 * least) / (_size(large) - _size(small))
    return int(_MAX_REQUEST_S / per_byte_s) if 0 < least <= _MAX_FIXED_S else 0


def _size(request: Request) -> int:
    return max(len(request.data), request.binding.rows * request.binding.all_row_bytes)
