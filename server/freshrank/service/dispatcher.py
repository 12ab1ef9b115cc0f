"""The one door to the processor: every request passes it on the way in and on the way out."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from freshrank.metrics import Metrics
from freshrank.processor import Processor
from freshrank.service.interface import Call
from freshrank.status import ModelMetadata
from session_group.errors import FreshrankError
from session_group.request import Request, Sink

MAX_KNOWN_PEERS = 2**15

_log = logging.getLogger(__name__)


class Dispatcher:
    """Belongs to the processor's event loop. Only its sinks are called from other threads."""

    def __init__(self, processor: Processor, metrics: Metrics) -> None:
        self.draining = False
        self._processor = processor
        self._metrics = metrics
        self._numbers = itertools.count()
        self._peers: dict[int, int] = {}
        self._older_peers: dict[int, int] = {}

    def sink(self, deliver: Callable[[list[Request]], None]) -> Sink:
        """A sink that wakes the loop once a batch, counts the requests there and passes them to `deliver`."""
        loop = asyncio.get_running_loop()

        def finish(requests: list[Request]) -> None:
            now, record = time.monotonic(), self._metrics.record
            for request in requests:
                call = request.context[0]
                if request.error is None:
                    record(call.model, now - call.received, request.queue_s, request.compute_s)
                else:
                    self.count_failure(call.model, request.error.kind)
            deliver(requests)

        def sink(requests: list[Request]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits for these
                loop.call_soon_threadsafe(finish, requests)

        return sink

    def submit(self, call: Call, sink: Sink, handle: Any) -> None:
        """The request reaches `sink` exactly once, even if it is refused, with `(call, handle)` as its context."""
        connection = self._peers.get(call.peer)
        if connection is None:
            connection = self._number(call.peer)
        request = Request(call.layout_key, call.data, sink, (call, handle), call.outputs, call.version, connection)
        try:
            self._processor.submit(call.model, request)
        except Exception as error:
            request.error = as_failure(error)
            sink([request])

    def count_failure(self, model: str, kind: str) -> None:
        self._metrics.record_failure(model, kind)

    def why_not_ready(self) -> str | None:
        return "the server is shutting down" if self.draining else self._processor.why_not_ready()

    def metadata(self, model: str, version: int | None) -> ModelMetadata:
        return self._processor.metadata(model, version)

    def _number(self, peer: int) -> int:
        """Numbers connections in order of arrival. One that stays in use keeps its number as the table turns over."""
        if len(self._peers) >= MAX_KNOWN_PEERS:
            self._older_peers, self._peers = self._peers, {}
        number = self._older_peers.get(peer)
        return self._peers.setdefault(peer, next(self._numbers) if number is None else number)


def as_failure(error: Exception) -> FreshrankError:
    """What the caller is told. An error that nobody meant to raise is logged, and its text stays in the log."""
    if isinstance(error, FreshrankError):
        return error.with_traceback(None)  # the frames hold the request's data
    _log.error("a request failed unexpectedly", exc_info=error)
    return FreshrankError(f"internal error ({type(error).__name__}); the server's log has the details")
