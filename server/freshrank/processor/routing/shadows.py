"""Runs copies of routes' requests on their shadows, with the time that callers leave free.

A copy is made only once its caller has the answer. A priority would not be enough to keep it out of callers' way, as
each model has its own queue and threads. So copies wait here, and start only while no model is busy.
"""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from freshrank.processor.routing.inputs import keep_inputs
from freshrank.processor.routing.route import Route
from freshrank.service.context import Context
from freshrank.service.interface import Answer, Call, Deliver, Outcome
from freshrank.telemetry.route_traffic import ArmTraffic
from session_group.machine import usable_cores
from session_group.request import Request, Sink
from session_group.scheduling.queue import LOWEST_PRIORITY
from session_group.tensors import Tensor

MAX_WAITING_COPIES = 256
MAX_WAITING_BYTES = 64 * 2**20
MAX_WAIT_S = 1
_CORES_FOR_EACH_RUNNING = 4
_RETRY_S = 0.002


class _Copy(NamedTuple):
    context: Context
    size: int
    made: float


class _Comparison(NamedTuple):
    """A copy's handle."""

    traffic: ArmTraffic
    served: list[Tensor]


class Shadows:
    """Belongs to the dispatcher's loop, and is given its `sink`. `start` says whether a model took the request."""

    def __init__(
        self, sink: Callable[[Deliver], Sink], start: Callable[[Request], bool], is_busy: Callable[[], bool]
    ) -> None:
        self._sink, self._start, self._is_busy = sink(self._finished), start, is_busy
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[_Copy] = deque()
        self._waiting_bytes = 0
        self._running, self._max_running = 0, max(1, usable_cores() // _CORES_FOR_EACH_RUNNING)
        self._scheduled = False

    def offer(self, route: Route, requests: list[Request]) -> None:
        """Takes requests that a route has answered, or has refused under load, whose copies count as dropped."""
        if (rules := route.rules) is None:
            return
        for model, traffic in rules.shadows.items():
            for request in requests:
                if 100 * random.random() < rules.settings.shadow[model]:
                    traffic.dropped += not (route.is_ready(model) and self._copy(request, model, traffic))

    def _copy(self, request: Request, model: str, traffic: ArmTraffic) -> bool:
        context: Context = request.context
        size = len(context.call.data) + sum([len(tensor.data) for tensor in request.results])
        full = len(self._waiting) >= MAX_WAITING_COPIES or self._waiting_bytes + size > MAX_WAITING_BYTES
        if full or request.error is not None:
            return False
        # The caller's deadline and versions were for another model.
        call = replace(context.call, version=None, min_version=0, deadline=math.inf, priority=LOWEST_PRIORITY)
        handle = _Comparison(traffic, request.results)
        copy = Context(call, handle, model, context.route, True, keep_inputs, reply_id=context.reply_id)
        self._waiting.append(_Copy(copy, size, time.monotonic()))
        self._waiting_bytes += size
        self._advance_later()
        return True

    def _finished(self, outcomes: list[tuple[Call, Any, Outcome]]) -> None:
        self._running -= len(outcomes)
        self._advance()
        for call, (traffic, served), outcome in outcomes:
            if isinstance(outcome, Answer):
                traffic.compare(served, outcome.results, call.top)

    def _advance(self) -> None:
        waiting, now = self._waiting, time.monotonic()
        while waiting:
            context, size, made = waiting[0]
            late = now - made > MAX_WAIT_S
            if not late and (self._running >= self._max_running or self._is_busy()):
                return self._advance_later()
            waiting.popleft()
            self._waiting_bytes -= size
            if late:
                context.handle.traffic.dropped += 1
            else:
                self._running += self._start(self._request(context, now))
        return None

    def _request(self, context: Context, now: float) -> Request:
        """It has no `defer`, so however small it is, it never runs on the loop."""
        call = context.call
        call.received = now  # so that its latency is the model's, without the wait here
        request = Request(call.layout_key, call.data, self._sink, context, call.outputs)
        request.priority, request.top = call.priority, call.top
        return request

    def _advance_later(self) -> None:
        """The pause also lets the caller's reply go out first."""
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_later(_RETRY_S, self._wake)

    def _wake(self) -> None:
        self._scheduled = False
        self._advance()
