"""The service for transports in a gateway: every call crosses the link to the processor."""

import asyncio
import itertools
from typing import Any

from freshrank.gateway import frames
from freshrank.gateway.request_memory import RequestMemory
from freshrank.service.interface import Answer, Call, Deliver, ModelSummary, Outcome, Submit, resolve_futures
from freshrank.service.status import ModelMetadata
from session_group.errors import FreshrankError, UnavailableError
from session_group.tensors import Tensor

MAX_BACKLOG_BYTES = 256 * 2**20
MAX_UNANSWERED_MESSAGES = 2**16  # beyond it, refusals on a backed-up link go uncounted

_MAX_NAME_CHARACTERS = 1024
_RETRY_AFTER_S = 0.1
_GONE = "the processor has stopped"


class RemoteService:
    """`link` is to be connected before the first call. `stop_asked` is set when the processor says so."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self.link = frames.Link(frames.FromProcessor, self._receive)
        self.stop_asked = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._tickets = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._running: dict[int, tuple[Call, Any, Deliver]] = {}
        self._submit_future = self.submitter(resolve_futures)

    def infer(self, call: Call) -> asyncio.Future[Answer]:
        future = self._loop.create_future()
        if (refusal := self._submit_future(call, future)) is not None:
            raise refusal.without_frames()  # a copy, or the error, this frame and the data would form a cycle
        return future

    def submitter(self, deliver: Deliver) -> Submit:
        def submit(call: Call, handle: Any) -> FreshrankError | None:
            if self.link.closed.is_set():
                return UnavailableError(_GONE)
            if self.link.backlog_bytes > MAX_BACKLOG_BYTES:
                text = f"over {MAX_BACKLOG_BYTES} bytes of requests wait for the processor; try again"
                self._count_later(call.model, UnavailableError.kind, text, call.id)
                return UnavailableError(text, _RETRY_AFTER_S)
            call.ticket = ticket = next(self._tickets)
            self._running[ticket] = call, handle, deliver
            self.link.send(self._memory.put(call))
            return None

        return submit

    def abandon(self, call: Call) -> None:
        if call.ticket in self._running:
            self.link.send(frames.Abandon(call.ticket))

    async def count_refusal(self, model: str, error: FreshrankError, request_id: str = "") -> None:
        text = str(error).encode(errors="replace").decode()
        if self.link.backlog_bytes > MAX_BACKLOG_BYTES:
            self._count_later(model, error.kind, text, request_id)
        else:  # awaited, so that a caller who has seen the refusal also finds it in the metrics
            await self._ask(frames.CountRefusal(model, error.kind, text, request_id))

    async def why_not_live(self) -> str | None:
        reason: str | None = await self._ask(frames.AskLive())
        return reason

    async def why_not_ready(self) -> str | None:
        reason: str | None = await self._ask(frames.AskReady())
        return reason

    async def metadata(self, model: str, version: int | None) -> ModelMetadata:
        metadata: ModelMetadata = await self._ask(frames.AskMetadata(model, version))
        return metadata

    async def check_layout(self, model: str, version: int | None, layout_key: bytes) -> None:
        await self._ask(frames.CheckLayout(model, version, layout_key))

    async def example(self, model: str) -> tuple[Tensor, ...]:
        example: tuple[Tensor, ...] = await self._ask(frames.AskExample(model))
        return example

    async def summaries(self) -> list[ModelSummary]:
        summaries: list[ModelSummary] = await self._ask(frames.AskSummaries())
        return summaries

    async def max_batch_size(self, model: str) -> int:
        size: int = await self._ask(frames.AskMaxBatchSize(model))
        return size

    async def control(self, model: str, load: bool) -> None:
        await self._ask(frames.Control(model, load))

    async def until_closed(self) -> None:
        """Returns when the processor is gone, having failed the calls that waited for it."""
        await self.link.closed.wait()
        tickets = (*self._waiting, *self._running)
        self._receive([frames.Failure(ticket, UnavailableError.kind, _GONE) for ticket in tickets])

    def _ask(self, message: frames.Question | frames.Control) -> asyncio.Future[Any]:
        if self.link.closed.is_set():
            raise UnavailableError(_GONE)
        message.ticket = ticket = next(self._tickets)
        self._waiting[ticket] = future = self._loop.create_future()
        self.link.send(message)
        return future

    def _count_later(self, model: str, kind: str, text: str, request_id: str) -> None:
        """To wait for the count would hold the refusal, and the request's data, behind the whole backlog."""
        if len(self._waiting) + len(self._running) < MAX_UNANSWERED_MESSAGES:
            self._ask(frames.CountRefusal(model[:_MAX_NAME_CHARACTERS], kind, text, request_id)).cancel()

    def _receive(self, messages: list[frames.FromProcessor]) -> None:
        batches: dict[Deliver, list[tuple[Call, Any, Outcome]]] = {}
        for message in messages:
            if isinstance(message, frames.Stop):
                self.stop_asked.set()
            elif message.ticket in self._running:
                assert not isinstance(message, frames.Reply | frames.Example)
                call, handle, deliver = self._running.pop(message.ticket)
                self._memory.free(message.ticket)
                outcome = message if isinstance(message, Answer) else message.error()
                batches.setdefault(deliver, []).append((call, handle, outcome))
            elif (future := self._waiting.pop(message.ticket)).cancelled():
                continue
            elif isinstance(message, frames.Reply | frames.Example):
                future.set_result(message.value)
            elif isinstance(message, frames.Failure):
                future.set_exception(message.error())
        for deliver, outcomes in batches.items():
            deliver(outcomes)
