"""ModelInfer and ModelStreamInfer: decode, submit, and encode the answers a batch at a time.

A request that succeeds makes no task, future or timer.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from freshrank.api.grpc import codec, status
from freshrank.api.grpc.budget import Budget
from freshrank.api.grpc.stream import Stream, Turn
from freshrank.api.grpc.transport import Transport
from freshrank.service.interface import MAX_LOGGED_ID_CHARACTERS, Answer, Call, Outcome, Service, TraceHeaders
from freshrank_client import _messages as messages
from session_group.errors import FreshrankError, InvalidRequestError, UnavailableError


class Inference:
    def __init__(self, service: Service, transport: Transport, budget: Budget, decoder: codec.GrpcDecoder) -> None:
        self.service, self.transport, self.budget, self.decode = service, transport, budget, decoder.decode
        self.orders_every_reply = decoder.triton_compatible
        self.process = os.getpid() << 32  # sets this front end's connections apart from those of the others
        self.submit_streamed = service.submitter(self._answer_streams)
        self._submit = service.submitter(self._answer)
        self._running: dict[int, Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def infer(
        self, call_id: int, peer: int, left_s: float, message: bytes, trace: TraceHeaders | None, checked: bool = False
    ) -> None:
        now, size = time.monotonic(), len(message)
        try:
            self.budget.check_request(size)
            call, request_id = self.decode(message, peer ^ self.process, now, now + left_s, checked)
        except codec.UncheckedLayoutError as large:
            again = partial(self.infer, call_id, peer, left_s, message, trace, True)
            return self.check_layout(large, size, again, partial(status.finish, self.transport, call_id))
        except Exception as error:
            return self.refuse(call_id, status.as_failure(error), message)
        call.trace = trace
        if (refusal := self._submit(call, (call_id, request_id, size))) is not None:
            return status.finish(self.transport, call_id, refusal)
        self._running[call_id] = call
        self.budget.held += size
        return None

    def abandon(self, call_id: int) -> None:
        if (call := self._running.get(call_id)) is not None:
            self.service.abandon(call)

    def refuse(self, call_id: int, error: FreshrankError, message: bytes = b"") -> None:
        """Ends a call whose request never reached the service."""
        self.count_refusal(*codec.names_in(message), error, partial(status.finish, self.transport, call_id, error))

    def count_refusal(self, model: str, request_id: str, error: FreshrankError, then: Callable[[], None]) -> None:
        """`then` tells the caller, who can rely on finding the refusal in the metrics."""

        async def count() -> None:
            try:
                with contextlib.suppress(UnavailableError):
                    await self.service.count_refusal(model, error, request_id[:MAX_LOGGED_ID_CHARACTERS])
            finally:
                then()

        self._start(count())

    def check_layout(
        self,
        request: codec.UncheckedLayoutError,
        size: int,
        accepted: Callable[[], None],
        refused: Callable[[FreshrankError], None],
    ) -> None:
        async def check() -> None:
            try:
                await self.service.check_layout(request.model, request.version, request.layout_key)
            except Exception as error:
                # It may fit the version that it waits for.
                if not (request.waits_for_version and isinstance(error, InvalidRequestError | UnavailableError)):
                    failure = status.as_failure(error)
                    return self.count_refusal(request.model, request.request_id, failure, partial(refused, failure))
            finally:
                self.budget.held -= size
            return accepted()

        self.budget.held += size
        request.__traceback__ = None  # its frames hold the parsed values
        self._start(check())

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _answer(self, outcomes: list[tuple[Call, Any, Outcome]]) -> None:
        replies, batch_bytes, budget = [], 0, self.budget
        for call, (call_id, request_id, size), outcome in outcomes:
            del self._running[call_id]
            budget.held -= size
            if not isinstance(outcome, Answer):
                status.finish(self.transport, call_id, outcome)
                continue
            try:
                reply = codec.encode_reply(call, request_id, outcome)
                budget.check_reply(len(reply), batch_bytes)
            except Exception as error:
                status.finish(self.transport, call_id, status.as_failure(error))
            else:
                replies.append((call_id, reply))
                batch_bytes += len(reply)
        self.transport.reply(replies)

    def _answer_streams(self, outcomes: list[tuple[Call, Any, Outcome]]) -> None:
        answered = set()
        for call, (stream, turn, request_id), outcome in outcomes:
            if not stream.closed:
                stream.deliver(call, turn, request_id, outcome)
                answered.add(stream)
        for stream in answered:
            stream.advance()


class InferStream(Stream):
    """Requests run as they arrive. A reply with an id is sent when it is ready; those with none keep their order.

    Under `--triton-compatible` all of them do.
    """

    def __init__(
        self,
        inference: Inference,
        call_id: int,
        peer: int,
        left_s: float,
        trace: TraceHeaders | None,
        forget: Callable[[int], object],
    ) -> None:
        super().__init__(call_id, inference.transport, inference.budget, forget)
        self._inference, self._peer, self._deadline = inference, peer ^ inference.process, time.monotonic() + left_s
        self._trace = trace
        self._calls: dict[Turn, Call] = {}

    def begin(self, message: bytes, turn: Turn, checked: bool = False) -> None:
        inference, call = self._inference, None
        try:
            if not checked:
                inference.budget.check_request(len(message))
            call, request_id = inference.decode(message, self._peer, time.monotonic(), self._deadline, checked)
        except codec.UncheckedLayoutError as large:
            request_id = large.request_id
            inference.check_layout(
                large, 0, partial(self._accepted, message, turn), partial(self._refused, turn, request_id)
            )
        except Exception as error:
            failure, (model, request_id) = status.as_failure(error), codec.names_in(message)
            inference.count_refusal(model, request_id, failure, partial(self._refused, turn, request_id, failure))
        if not checked and (not request_id or inference.orders_every_reply):
            self.keep_order(turn)
        if call is None:
            return
        call.trace = self._trace
        if (refusal := inference.submit_streamed(call, (self, turn, request_id))) is None:
            self._calls[turn] = call
        else:
            self.answer(turn, _failure(request_id, refusal))

    def deliver(self, call: Call, turn: Turn, request_id: str, outcome: Outcome) -> None:
        del self._calls[turn]
        if not isinstance(outcome, Answer):
            return self.answer(turn, _failure(request_id, outcome))
        try:
            reply = messages.StreamEnvelope(reply=codec.encode_reply(call, request_id, outcome)).SerializeToString()
            self.largest_reply = max(self.largest_reply, len(reply))
            self._inference.budget.check_reply(len(reply), self.ready_bytes)
        except Exception as error:
            reply = _failure(request_id, status.as_failure(error))
        return self.answer(turn, reply)

    def close(self) -> None:
        super().close()
        for call in self._calls.values():
            self._inference.service.abandon(call)
        self._calls.clear()

    def _accepted(self, message: bytes, turn: Turn) -> None:
        if not self.closed:
            self.begin(message, turn, checked=True)
            self.advance()

    def _refused(self, turn: Turn, request_id: str, error: FreshrankError) -> None:
        if not self.closed:
            self.answer(turn, _failure(request_id, error))
            self.advance()


def _failure(request_id: str, error: FreshrankError) -> bytes:
    reply = messages.ModelStreamInferResponse(error_message=status.details_of(error))
    reply.infer_response.id = request_id
    reply.infer_response.parameters["error_code"].string_param = status.code_of(error).name
    if (delay := status.retry_after_ms(error)) is not None:
        reply.infer_response.parameters["retry_pushback_ms"].int64_param = delay
    encoded: bytes = reply.SerializeToString()
    return encoded
