"""Log lines about single requests, each with the request's id."""

import logging
import time

from freshrank.service.context import Context
from session_group.request import Request

MAX_FAILURE_LINES_A_SECOND = 5

_log = logging.getLogger("freshrank.requests")


class RequestLog:
    """At debug level every request has a line. Otherwise only a few failures a second do, so overload stays cheap."""

    def __init__(self) -> None:
        self.every_request = _log.isEnabledFor(logging.DEBUG)
        self._second = 0
        self._lines = {logging.INFO: 0, logging.ERROR: 0}
        self._unlogged = 0

    def answered(self, request: Request, now: float) -> None:
        context: Context = request.context
        call = context.call
        fields = {"request_id": call.id, "model": context.model, "version": request.version}
        times = {"total_ms": now - call.received, "queue_ms": request.queue_s, "compute_ms": request.compute_s}
        _log.debug("answered", extra={"fields": fields | {name: round(1000 * s, 3) for name, s in times.items()}})

    def failed(self, model: str, request_id: str, cause: str, error: object) -> None:
        level = logging.ERROR if cause == "internal" else logging.INFO
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, dict.fromkeys(self._lines, 0)
        self._lines[level] += 1
        if self._lines[level] > MAX_FAILURE_LINES_A_SECOND and not self.every_request:
            self._unlogged += 1
            return
        fields = {"request_id": request_id, "model": model[:200], "cause": cause, "error": str(error)}
        unlogged, self._unlogged = {"unlogged_before": self._unlogged} if self._unlogged else {}, 0
        _log.log(level, "a request failed", extra={"fields": fields | unlogged})
