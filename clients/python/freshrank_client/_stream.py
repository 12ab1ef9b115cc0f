"""Many predictions on one ModelStreamInfer call, which spares both ends the cost of a call for each.

A request on a stream ends as it would alone: with its own deadline, and with the same kinds of error.
"""

import asyncio
import itertools
import secrets
import time
from functools import lru_cache
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from freshrank_client import _messages as messages
from freshrank_client._errors import ClientError, DeadlineExceededError, UnavailableError, from_status, pushback_s

METHOD = f"/{messages.SERVICE}/ModelStreamInfer"
# A larger request would hold up those behind it, and gains nothing.
MAX_REQUEST_BYTES = 2**18
MAX_UNANSWERED = 1024
FINISH_TIMEOUT_S = 1


class BrokenStreamError(Exception):
    """The stream ended for a reason that may be another request's, such as its size."""


class Stream:
    """Belongs to one event loop, and lives until the server ends it or its channel closes."""

    def __init__(self, call: Any) -> None:
        self.ended = self._finishing = False
        self._call, self._loop = call, asyncio.get_running_loop()
        # A prediction log keeps these ids, so no other stream may have the same.
        self._prefix, self._numbers = secrets.token_hex(12), itertools.count()
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._unsent: dict[str, tuple[bytes, float]] = {}  # in order of arrival
        self._news = asyncio.Event()
        self._writing, self._reading = asyncio.create_task(self._write()), asyncio.create_task(self._read())

    @property
    def full(self) -> bool:
        return len(self._waiting) >= MAX_UNANSWERED

    async def infer(self, request: bytes, timeout_s: float) -> bytes:
        name = f"{self._prefix}-{next(self._numbers)}"
        future: asyncio.Future[bytes] = self._loop.create_future()
        self._waiting[name] = future
        self._unsent[name] = request, time.monotonic() + timeout_s
        self._news.set()
        timer = self._loop.call_later(timeout_s, _expire, future)
        try:
            return await future
        finally:
            timer.cancel()
            del self._waiting[name]
            self._unsent.pop(name, None)

    async def finish(self) -> None:
        """Lets the server end the stream. gRPC prints errors if a cancelled one ends after its event loop has."""
        self._finishing = True
        self._news.set()
        await asyncio.wait([self._reading], timeout=FINISH_TIMEOUT_S)

    async def _write(self) -> None:
        try:
            while not self._finishing:
                await self._news.wait()
                self._news.clear()
                while self._unsent:
                    request, deadline = self._unsent.pop(name := next(iter(self._unsent)))
                    if (left_us := int((deadline - time.monotonic()) * 1e6)) > 0:
                        request_id = messages.RequestEnvelope(id=name).SerializeToString()
                        await self._call.write(request + _timeout(_round_up(left_us)) + request_id)
            await self._call.done_writing()
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # the reader learns why

    async def _read(self) -> None:
        unavailable = None
        try:
            while (message := await self._call.read()) is not grpc.aio.EOF:
                self._deliver(messages.StreamEnvelope.FromString(message))
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                unavailable = error.details() or "the stream has ended"
        except DecodeError:
            self._call.cancel()
        finally:
            self.ended = True
            self._writing.cancel()
            for future in self._waiting.values():
                if not future.done():
                    future.set_exception(_dropped(unavailable) if unavailable else BrokenStreamError())

    def _deliver(self, envelope: Any) -> None:
        reply = envelope.reply
        future = self._waiting.get(messages.ReplyEnvelope.FromString(reply).id)
        if future is None or future.done():
            return
        if envelope.error_message:
            future.set_exception(_error(reply, envelope.error_message))
        else:
            future.set_result(reply)


def _expire(future: asyncio.Future[bytes]) -> None:
    if not future.done():
        future.set_exception(DeadlineExceededError("Deadline Exceeded"))


def _dropped(text: str) -> UnavailableError:
    error = UnavailableError(text)
    error._dropped = True
    return error


def _error(reply: bytes, text: str) -> ClientError:
    parameters = messages.ModelInferResponse.FromString(reply).parameters
    error = from_status(parameters["error_code"].string_param or "UNKNOWN", text)
    if isinstance(error, UnavailableError) and "retry_pushback_ms" in parameters:
        error._pushback_s = pushback_s(str(parameters["retry_pushback_ms"].int64_param))
    return error


def _round_up(microseconds: int) -> int:
    """By at most 1 part in 32, so that both ends can cache the few values that result."""
    return ((microseconds >> (shift := max(0, microseconds.bit_length() - 6))) + 1) << shift


@lru_cache(256)
def _timeout(microseconds: int) -> bytes:
    message = messages.ModelInferRequest()
    message.parameters["timeout"].int64_param = microseconds
    data: bytes = message.SerializeToString()
    return data
