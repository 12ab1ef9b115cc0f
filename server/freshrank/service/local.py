"""The service for transports that run inside the processor."""

import asyncio

from freshrank.service.dispatcher import Dispatcher
from freshrank.service.interface import Answer, Call
from freshrank.status import ModelMetadata
from session_group.errors import FreshrankError
from session_group.request import Request


class LocalService:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._sink = dispatcher.sink(_deliver)

    def infer(self, call: Call) -> asyncio.Future[Answer]:
        future = self._loop.create_future()
        self._dispatcher.submit(call, self._sink, future)
        return future

    async def count_refusal(self, model: str, error: FreshrankError) -> None:
        self._dispatcher.count_failure(model, error.kind)

    async def why_not_ready(self) -> str | None:
        return self._dispatcher.why_not_ready()

    async def metadata(self, model: str, version: int | None) -> ModelMetadata:
        return self._dispatcher.metadata(model, version)


def _deliver(requests: list[Request]) -> None:
    for request in requests:
        future = request.context[1]
        if future.cancelled():
            continue
        if request.error is None:
            future.set_result(Answer(0, request.version or 0, request.results))
        else:
            future.set_exception(request.error)
