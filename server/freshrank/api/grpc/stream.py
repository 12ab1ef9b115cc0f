"""One ModelStreamInfer call. Requests run as they arrive, and each reply is sent as soon as it is ready."""

import asyncio
import contextlib
import math
import time
from collections import deque
from functools import partial
from typing import Any

import grpc

from freshrank.api.grpc import codec as grpc_codec
from freshrank.api.grpc.calls import details_of, fail, status_of
from freshrank.service.interface import MAX_LOGGED_ID_CHARACTERS, Answer, Call, Service
from freshrank_client import _messages as messages
from session_group.errors import FreshrankError, UnavailableError

# Beyond either, the stream is not read until replies have gone out, so flow control holds the caller back.
MAX_UNANSWERED_REQUESTS = 1024
MAX_UNANSWERED_BYTES = 64 * 2**20


class InferStream:
    def __init__(self, service: Service, decoder: grpc_codec.GrpcDecoder, context: Any) -> None:
        self._service, self._decode, self._context = service, decoder.decode, context
        self._running: dict[asyncio.Future[Answer], Call] = {}
        self._replies: deque[tuple[bytes, int]] = deque()  # each with the size of its request
        self._unanswered = self._unanswered_bytes = 0
        self._news, self._room = asyncio.Event(), asyncio.Event()
        self._finishing = False
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(lambda _: self._news.set())

    def finish(self) -> None:
        """Reads no more. The stream ends as UNAVAILABLE, once all that it has read is answered."""
        self._finishing = self._reading.cancel()

    async def serve(self) -> None:
        try:
            while self._unanswered or not self._reading.done():
                if not self._replies:
                    self._news.clear()
                    await self._news.wait()
                    continue
                reply, size = self._replies.popleft()
                await self._context.write(reply)
                self._unanswered, self._unanswered_bytes = self._unanswered - 1, self._unanswered_bytes - size
                self._room.set()
            if self._finishing:
                fail(self._context, UnavailableError("the server is shutting down; unanswered requests were not run"))
            else:
                self._reading.result()
        except grpc.aio.InternalError:
            pass  # a write to a caller that has gone
        finally:
            self._reading.cancel()
            for call in self._running.values():
                self._service.abandon(call)

    async def _read(self) -> None:
        context, left_s = self._context, self._context.time_remaining()
        peer, deadline = hash(context.peer()), math.inf if left_s is None else time.monotonic() + left_s
        while (message := await context.read()) is not grpc.aio.EOF:
            size = len(message)
            self._unanswered, self._unanswered_bytes = self._unanswered + 1, self._unanswered_bytes + size
            try:
                call, request_id = self._decode(message, peer, time.monotonic(), deadline)
            except FreshrankError as error:
                model, request_id = grpc_codec.names_in(message)
                self._reply(_failure(request_id, error), size)
                with contextlib.suppress(UnavailableError):
                    await self._service.count_refusal(model, error, request_id[:MAX_LOGGED_ID_CHARACTERS])
            else:
                self._submit(call, request_id, size)
            while self._unanswered >= MAX_UNANSWERED_REQUESTS or self._unanswered_bytes >= MAX_UNANSWERED_BYTES:
                self._room.clear()
                await self._room.wait()

    def _submit(self, call: Call, request_id: str, size: int) -> None:
        try:
            future = self._service.infer(call)
        except FreshrankError as error:
            self._reply(_failure(request_id, error), size)
        else:
            self._running[future] = call
            future.add_done_callback(partial(self._answered, request_id, size))

    def _answered(self, request_id: str, size: int, future: asyncio.Future[Answer]) -> None:
        call = self._running.pop(future)
        if isinstance(error := future.exception(), FreshrankError):
            self._reply(_failure(request_id, error), size)
        else:
            reply = grpc_codec.encode_reply(call, request_id, future.result())
            self._reply(messages.StreamEnvelope(reply=reply).SerializeToString(), size)

    def _reply(self, reply: bytes, size: int) -> None:
        self._replies.append((reply, size))
        self._news.set()


def _failure(request_id: str, error: FreshrankError) -> bytes:
    reply = messages.ModelStreamInferResponse(error_message=details_of(error))
    reply.infer_response.id = request_id
    reply.infer_response.parameters["error_code"].string_param = status_of(error).name
    encoded: bytes = reply.SerializeToString()
    return encoded
