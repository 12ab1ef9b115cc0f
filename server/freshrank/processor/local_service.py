"""The service for transports that run inside the processor."""

import asyncio
import itertools

from freshrank.processor.dispatcher import Dispatcher
from freshrank.service.interface import Answer, Call, ModelSummary
from freshrank.service.status import ModelMetadata
from session_group.errors import FreshrankError
from session_group.request import Request


class LocalService:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._sink = dispatcher.sink(self._deliver)
        self._tickets = itertools.count(1)
        self._running: dict[int, Request] = {}

    def infer(self, call: Call) -> asyncio.Future[Answer]:
        future = self._loop.create_future()
        request = self._dispatcher.submit(call, self._sink, future)
        if isinstance(request, FreshrankError):
            raise type(request)(*request.args)  # a copy, or the error, this frame and the data would form a cycle
        call.ticket = ticket = next(self._tickets)
        self._running[ticket] = request
        return future

    def abandon(self, call: Call) -> None:
        if request := self._running.get(call.ticket):
            request.abandoned = True

    async def count_refusal(self, model: str, error: FreshrankError, request_id: str = "") -> None:
        self._dispatcher.count_refusal(model, error.kind, str(error).encode(errors="replace").decode(), request_id)

    async def why_not_live(self) -> str | None:
        return self._dispatcher.why_not_live()

    async def why_not_ready(self) -> str | None:
        return self._dispatcher.why_not_ready()

    async def metadata(self, model: str, version: int | None) -> ModelMetadata:
        return self._dispatcher.metadata(model, version)

    async def summaries(self) -> list[ModelSummary]:
        return self._dispatcher.summaries()

    def _deliver(self, requests: list[Request]) -> None:
        for request in requests:
            call, future = request.context
            del self._running[call.ticket]
            if future.cancelled():
                continue
            if request.error is None:
                future.set_result(Answer(0, request.version or 0, request.results))
            else:
                future.set_exception(type(request.error)(*request.error.args))
