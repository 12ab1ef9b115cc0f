"""Sends requests to a processor in the driver's own process, with no network between them."""

import time
from collections.abc import Sequence

import msgspec

from freshrank.config.server import ServerSettings
from freshrank.loadgen.driver.answers import Answer, Done, Outgoing
from freshrank.loadgen.report.result import Reading
from freshrank.loadgen.requests.payloads import LENGTH, Payloads, Route
from freshrank.processor.processor import Processor
from session_group.errors import DeadlineError, FreshrankError, ModelError, UnavailableError
from session_group.request import Request

_LOAD_TIMEOUT_S = 600
_POLL_S = 0.02


class ProcessorSender:
    """The processor lives as long as the process does."""

    def __init__(self, route: Route, payloads: Payloads, done: Done) -> None:
        self._model, self._payloads, self._done = route.model, payloads, done
        self._times: list[float] = [0, 0, 0, 0]  # requests, and their total, queue and compute time
        settings = ServerSettings.from_flags(device=route.device, gateways=0)
        self._processor = Processor(route.address, settings, route.overrides).__enter__()
        deadline = time.monotonic() + _LOAD_TIMEOUT_S
        while reason := self._processor.why_not_ready():
            if time.monotonic() > deadline or any(model.state == "failed" for model in self._processor.status()):
                raise ModelError(reason)
            time.sleep(_POLL_S)

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        for request_id, index in outgoing:
            payload = self._payloads[index]
            split = LENGTH.size + LENGTH.unpack_from(payload)[0]
            context = request_id, time.monotonic()
            request = Request(payload[LENGTH.size : split], payload[split:], self._sink, context, connection=request_id)
            try:
                self._processor.submit(self._model, request)
            except FreshrankError as error:
                self._done((_failure(request_id, error),))

    def cpu_seconds(self) -> list[float]:
        return []

    def reading(self) -> Reading:
        count, *sums = self._times
        stages = dict(zip(("total", "queue", "compute"), sums, strict=True))
        return Reading(int(count), stages, self._processor.status()[0].sessions)

    def _sink(self, requests: list[Request]) -> None:
        now, answers, times = time.monotonic(), [], self._times
        for request in requests:
            request_id, started = request.context
            if request.error:
                answers.append(_failure(request_id, request.error))
                continue
            reply = msgspec.msgpack.encode(request.results)
            answers.append(Answer(request_id, None, now - started, str(request.version), reply))
            times[0] += 1
            times[1] += now - started
            times[2] += request.queue_s
            times[3] += request.compute_s
        self._done(answers)


def _failure(request_id: int, error: Exception) -> Answer:
    return Answer(request_id, str(error), overloaded=isinstance(error, UnavailableError | DeadlineError))
