"""The service for transports that run inside the processor."""

import asyncio
import itertools
from typing import Any

from freshrank.processor.dispatcher import Dispatcher
from freshrank.service.interface import Answer, Call, Deliver, ModelSummary, Outcome, Submit, resolve_futures
from freshrank.service.status import ModelMetadata
from session_group.errors import FreshrankError
from session_group.request import Request
from session_group.tensors import Tensor


class LocalService:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._tickets = itertools.count(1)
        self._running: dict[int, Request] = {}
        self._submit_future = self.submitter(resolve_futures)

    def infer(self, call: Call) -> asyncio.Future[Answer]:
        future = self._loop.create_future()
        if (refusal := self._submit_future(call, future)) is not None:
            raise refusal.without_frames()  # a copy, or the error, this frame and the data would form a cycle
        return future

    def submitter(self, deliver: Deliver) -> Submit:
        dispatcher, running, tickets = self._dispatcher, self._running, self._tickets

        def answer(outcomes: list[tuple[Call, Any, Outcome]]) -> None:
            for call, _, _ in outcomes:
                del running[call.ticket]
            deliver(outcomes)

        sink = dispatcher.sink(answer)

        def submit(call: Call, handle: Any) -> FreshrankError | None:
            request = dispatcher.submit(call, sink, handle)
            if isinstance(request, FreshrankError):
                return request
            call.ticket = ticket = next(tickets)
            running[ticket] = request
            return None

        return submit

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

    async def check_layout(self, model: str, version: int | None, layout_key: bytes) -> None:
        self._dispatcher.check_layout(model, version, layout_key)

    async def example(self, model: str) -> tuple[Tensor, ...]:
        return self._dispatcher.example(model)

    async def summaries(self) -> list[ModelSummary]:
        return self._dispatcher.summaries()

    async def max_batch_size(self, model: str) -> int:
        return self._dispatcher.max_batch_size(model)

    async def control(self, model: str, load: bool) -> None:
        await self._dispatcher.control(model, load)
