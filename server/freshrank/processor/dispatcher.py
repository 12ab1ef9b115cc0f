"""The one door to the processor: every request passes it on the way in and on the way out."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable

from freshrank.processor.processor import Processor
from freshrank.processor.version_wait import BehindError, VersionWait
from freshrank.service.interface import Call, ModelSummary
from freshrank.service.status import ModelMetadata
from freshrank.service.top_k import ranked_output
from freshrank.telemetry.metrics import Metrics
from freshrank.telemetry.request_log import RequestLog
from freshrank.telemetry.timeline import Timeline
from session_group.errors import FreshrankError, UnknownIdError
from session_group.request import Request, Sink

MAX_KNOWN_PEERS = 2**15

_log = logging.getLogger(__name__)


class Dispatcher:
    """Belongs to the processor's event loop. Only its sinks are called from other threads."""

    def __init__(self, processor: Processor, metrics: Metrics) -> None:
        self.listening = self.draining = False
        self.timeline = Timeline()
        self._processor = processor
        self._metrics = metrics
        self._request_log = RequestLog()
        self._version_wait = VersionWait(processor.newest_version, processor.hurry, self._release)
        self._defer: Callable[[Callable[[], None]], object] | None = None
        self._numbers = itertools.count()
        self._peers: dict[int, int] = {}
        self._older_peers: dict[int, int] = {}

    def sink(self, deliver: Callable[[list[Request]], None]) -> Sink:
        """A sink that wakes the loop once a batch, counts the requests there and passes them to `deliver`."""
        loop, own_thread = asyncio.get_running_loop(), threading.get_ident()
        self._defer = loop.call_soon

        def finish(requests: list[Request]) -> None:
            try:
                self._count(requests)
            finally:
                deliver(requests)

        def sink(requests: list[Request]) -> None:
            if threading.get_ident() == own_thread and requests[0].batch_rows:
                finish(requests)
                return
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits for these
                loop.call_soon_threadsafe(finish, requests)

        return sink

    def submit(self, call: Call, sink: Sink, handle: object) -> Request | FreshrankError:
        """A refusal, already counted, or a request that reaches `sink` once with `(call, handle)` as its context."""
        connection = self._peers.get(call.peer)
        if connection is None:
            connection = self._number(call.peer)
        request = Request(call.layout_key, call.data, sink, (call, handle), call.outputs, call.version, connection)
        request.deadline, request.priority, request.defer = call.deadline, call.priority, self._defer
        try:
            if not (call.min_version and self._version_wait.holds(request)):
                self._processor.submit(call.model, request)
        except Exception as error:
            failure = as_failure(error, call.id)
            self._count_failure(request, failure)
            return failure
        return request

    def count_refusal(self, model: str, kind: str, text: str, request_id: str) -> None:
        """For a request that a front end refused by itself."""
        cause = "overloaded" if kind == "unavailable" else kind
        self._metrics.traffic(model).failed(kind, cause)
        self._request_log.failed(model, request_id, cause, text)

    def why_not_live(self) -> str | None:
        return self._processor.why_not_live()

    def why_not_ready(self) -> str | None:
        if self.draining:
            return "the server is shutting down"
        if not self.listening:
            return "the inference ports are not open yet"
        return self._processor.why_not_ready() or self._processor.why_not_live()

    def metadata(self, model: str, version: int | None) -> ModelMetadata:
        return self._processor.metadata(model, version)

    def check_layout(self, model: str, version: int | None, layout_key: bytes) -> None:
        self._processor.check_layout(model, version, layout_key)

    def summaries(self) -> list[ModelSummary]:
        return [self._metrics.summary(status) for status in self._processor.status()]

    def _release(self, request: Request) -> None:
        call = request.context[0]
        try:
            self._processor.submit(call.model, request)
        except Exception as error:
            raise as_failure(error, call.id) from None

    def _count(self, requests: list[Request]) -> None:
        """The requests are from one batch, or were refused."""
        now, live, benchmark = time.monotonic(), list[Request](), list[Request]()
        for request in requests:
            call = request.context[0]
            if call.top is not None and request.error is None:
                try:
                    ranked_output(call.top, request.results)
                except FreshrankError as error:
                    request.error = error.with_traceback(None)
            if request.error is None:
                (benchmark if call.benchmark else live).append(request)
            else:
                self._count_failure(request, request.error)
        for answered in filter(None, (live, benchmark)):
            self._metrics.traffic(answered[0].context[0].model, answered is benchmark).answered(answered, now)
            for recording in self.timeline.recordings:
                recording.add(answered, now)
            for request in answered if self._request_log.every_request else ():
                self._request_log.answered(request.context[0], request, now)

    def _count_failure(self, request: Request, error: FreshrankError) -> None:
        call, cause = request.context[0], error.kind
        if cause == "unavailable":
            serving = self._processor.is_serving(call.model)
            cause = "behind" if isinstance(error, BehindError) else "overloaded" if serving else "not_ready"
        elif cause == "deadline" and request.abandoned:
            cause = "abandoned"
        elif isinstance(error, UnknownIdError):
            cause = "unknown_id"
        self._metrics.traffic(call.model, call.benchmark).failed(error.kind, cause)
        self._request_log.failed(call.model, call.id, cause, error)

    def _number(self, peer: int) -> int:
        """Numbers connections in order of arrival. One that stays in use keeps its number as the table turns over."""
        if len(self._peers) >= MAX_KNOWN_PEERS:
            self._older_peers, self._peers = self._peers, {}
        number = self._older_peers.get(peer)
        return self._peers.setdefault(peer, next(self._numbers) if number is None else number)


def as_failure(error: Exception, request_id: str = "") -> FreshrankError:
    """What the caller is told. An error that nobody meant to raise is logged, and its text stays in the log."""
    if isinstance(error, FreshrankError):
        return error.with_traceback(None)  # the frames hold the request's data
    _log.error("a request failed unexpectedly", exc_info=error, extra={"fields": {"request_id": request_id}})
    return FreshrankError(f"internal error ({type(error).__name__}); the server's log has the details")
