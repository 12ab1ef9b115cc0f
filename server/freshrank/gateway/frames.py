"""What a gateway and its processor say to each other over their Unix socket.

A frame is a 64-bit length and a MessagePack list of messages: all that one side had to say in one turn of its loop.
Both ends are the same installed code, so the format has no version.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import msgspec
from msgspec import Struct

from freshrank.service.interface import Answer, Call, ModelSummary
from freshrank.service.status import ModelMetadata
from session_group.errors import (
    DeadlineError,
    FreshrankError,
    InvalidRequestError,
    NotFoundError,
    TooLargeError,
    UnavailableError,
)
from session_group.tensors import Tensor

_LENGTH = struct.Struct("<Q")
_BUFFER_BYTES = 2**19  # a larger frame gets a buffer of its own
_ERRORS = {
    error.kind: error for error in (InvalidRequestError, NotFoundError, TooLargeError, UnavailableError, DeadlineError)
}


class Listening(Struct, array_like=True, tag=2):
    """The gateway takes requests on both ports."""


class Stop(Struct, array_like=True, tag=3):
    """The gateway is to finish its requests and exit."""


class CountRefusal(Struct, array_like=True, tag=4):
    model: str
    kind: str
    text: str = ""
    request_id: str = ""
    ticket: int = 0


class Abandon(Struct, array_like=True, tag=9):
    """Nobody waits for this call. It is answered all the same, so that the gateway forgets it."""

    ticket: int


class AskLive(Struct, array_like=True, tag=10):
    ticket: int = 0


class AskSummaries(Struct, array_like=True, tag=11):
    ticket: int = 0


class AskReady(Struct, array_like=True, tag=5):
    ticket: int = 0


class AskMetadata(Struct, array_like=True, tag=6):
    model: str
    version: int | None
    ticket: int = 0


class AskExample(Struct, array_like=True, tag=13):
    model: str
    ticket: int = 0


class CheckLayout(Struct, array_like=True, tag=12):
    model: str
    version: int | None
    layout_key: bytes
    ticket: int = 0


class AskMaxBatchSize(Struct, array_like=True, tag=15):
    model: str
    ticket: int = 0


class Control(Struct, array_like=True, tag=16):
    """Its reply comes once the model is loaded or unloaded."""

    model: str
    load: bool
    ticket: int = 0


class Reply(Struct, array_like=True, tag=7):
    ticket: int
    value: ModelMetadata | list[ModelSummary] | str | int | None


class Example(Struct, array_like=True, tag=14):
    """A `Reply` of its own kind, since a decoder could not tell one list from another."""

    ticket: int
    value: tuple[Tensor, ...]


class Failure(Struct, array_like=True, tag=8):
    ticket: int
    kind: str
    text: str
    retry_after_s: float | None = None

    @classmethod
    def of(cls, ticket: int, error: FreshrankError) -> "Failure":
        text = str(error).encode(errors="replace").decode()
        return cls(ticket, error.kind, text, getattr(error, "retry_after_s", None))

    def error(self) -> FreshrankError:
        if self.retry_after_s is not None:
            return UnavailableError(self.text, self.retry_after_s)
        return _ERRORS.get(self.kind, FreshrankError)(self.text)


Question: TypeAlias = (
    CountRefusal | AskLive | AskReady | AskMetadata | AskExample | AskSummaries | CheckLayout | AskMaxBatchSize
)
FromGateway: TypeAlias = Call | Abandon | Question | Control | Listening
FromProcessor: TypeAlias = Answer | Reply | Example | Failure | Stop


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """The processor's end and the gateway's. The usual buffer holds too few requests to make a GPU's batch."""
    processor, gateway = socket.socketpair()
    gateway.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return processor, gateway


class Link(asyncio.BufferedProtocol):
    """One end of the socket. `receive` gets the messages that have arrived, which are of the type `incoming`."""

    def __init__(self, incoming: Any, receive: Callable[[list[Any]], None]) -> None:
        self.closed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._decode = msgspec.msgpack.Decoder(list[incoming]).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._receive = receive
        self._buffer = self._usual_buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = 0  # of the bytes in it that are not yet decoded
        self._unsent: list[Struct] = []
        self._transport: asyncio.Transport

    @property
    def backlog_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def send(self, message: Struct) -> None:
        """Sends at the end of this turn of the loop, with whatever else is sent by then."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def send_now(self, messages: list[Any]) -> None:
        if not self._transport.is_closing():
            body = self._encode(messages)
            self._transport.writelines((_LENGTH.pack(len(body)), body))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._end :]

    def buffer_updated(self, nbytes: int) -> None:
        """Frames are decoded where the socket put them. It leaves room for all of the next one."""
        self._end += nbytes
        messages = []
        while self._start + (size := self._frame_bytes()) <= self._end:
            body = self._buffer[self._start + _LENGTH.size : self._start + size]
            self._start += size
            messages += self._decode(body)
        if self._start == self._end or self._start + size > len(self._buffer):
            unread = self._buffer[self._start : self._end]
            self._buffer = self._usual_buffer if size <= _BUFFER_BYTES else memoryview(bytearray(size))
            self._buffer[: len(unread)] = unread
            self._start, self._end = 0, len(unread)
        if messages:
            self._receive(messages)

    def _frame_bytes(self) -> int:
        """Of the next frame, as far as is known."""
        has_length = self._end - self._start >= _LENGTH.size
        return _LENGTH.size + (_LENGTH.unpack_from(self._buffer, self._start)[0] if has_length else 0)

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        self.send_now(messages)
