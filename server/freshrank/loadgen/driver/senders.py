"""Sends ready-made requests over gRPC or HTTP from one thread, and reports how each one ended."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import grpc
import httptools
import msgspec
import uvloop
from google.protobuf.message import DecodeError

from freshrank.loadgen.requests.payloads import LENGTH, Payloads, Route
from freshrank.loadgen.security import open_channel, ssl_context
from freshrank_client import _messages as messages
from freshrank_client._codec import INFER_METHOD

LOST = "no answer in time"
MAX_REPLY_BYTES = 2**28
_GRPC_CHANNELS = 4  # a connection stays with one gateway
_GRPC_IN_FLIGHT = 4096
_HTTP_CONNECTIONS = 512
_SHOWN_CHARACTERS = 400


class Answer(NamedTuple):
    """How one request ended."""

    request_id: int
    error: str | None
    round_trip_s: float = 0
    version: str = ""
    reply: bytes = b""
    lag_s: float = 0  # how long the sender's loop took to notice the request
    overloaded: bool = False  # the error says that the server had too much to do


Outgoing: TypeAlias = tuple[int, int]  # a request's id, and the index of a payload
Done: TypeAlias = Callable[[Sequence[Answer]], None]


class Sender(Protocol):
    def send(self, outgoing: Sequence[Outgoing]) -> None:
        """Any thread may call it. It does not wait for the server."""

    def cpu_seconds(self) -> list[float]:
        """So far, for each process that does nothing but generate load."""


class _FailureError(Exception):
    def __init__(self, text: str, overloaded: bool = False) -> None:
        super().__init__(text)
        self.overloaded = overloaded


class NetworkSender:
    def __init__(self, route: Route, payloads: Payloads, done: Done) -> None:
        self._payloads, self._done, self._timeout_s = payloads, done, route.timeout_s
        self._waiting: deque[tuple[int, int, float, float]] = deque()  # bounded by the driver
        self._callers: set[asyncio.Task[None]] = set()
        self._active = 0
        self._wire = _Grpc(route) if route.protocol == "grpc" else _Http(route)
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="sender", daemon=True).start()

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        self._loop.call_soon_threadsafe(self._take, outgoing, time.monotonic() + self._timeout_s)

    def cpu_seconds(self) -> list[float]:
        return [time.process_time()]

    def _take(self, outgoing: Sequence[Outgoing], deadline: float) -> None:
        lag_s = time.monotonic() - (deadline - self._timeout_s)
        for request_id, index in outgoing:
            self._waiting.append((request_id, index, deadline, lag_s))
            if self._active < self._wire.limit:
                self._active += 1
                task = self._loop.create_task(self._call_waiting())
                self._callers.add(task)
                task.add_done_callback(self._callers.discard)

    async def _call_waiting(self) -> None:
        try:
            while self._waiting:
                request_id, index, deadline, lag_s = self._waiting.popleft()
                started = time.monotonic()
                try:
                    if started >= deadline:
                        raise _FailureError(LOST)
                    version, reply = await self._wire.call(self._payloads[index], deadline - started)
                    answer = Answer(request_id, None, time.monotonic() - started, version, reply, lag_s)
                except _FailureError as failure:
                    answer = Answer(
                        request_id, str(failure)[:_SHOWN_CHARACTERS], lag_s=lag_s, overloaded=failure.overloaded
                    )
                self._done((answer,))
        finally:
            self._active -= 1


class _Grpc:
    limit = _GRPC_IN_FLIGHT

    def __init__(self, route: Route) -> None:
        self._address, self._tls = route.address, route.tls
        self._metadata = grpc.aio.Metadata(*route.headers.items())
        self._methods: deque[Any] = deque()

    async def call(self, payload: bytes, timeout_s: float) -> tuple[str, bytes]:
        while len(self._methods) < _GRPC_CHANNELS:  # a channel belongs to the loop that it is made on
            self._methods.append(open_channel(grpc.aio, self._address, self._tls).unary_unary(INFER_METHOD))
        self._methods.rotate()
        try:
            reply = await self._methods[0](payload, timeout=timeout_s, metadata=self._metadata)
            response = messages.ModelInferResponse.FromString(reply)
        except grpc.RpcError as error:
            status = error.code().name
            text = LOST if status == "DEADLINE_EXCEEDED" else f"{status}: {error.details()}"
            raise _FailureError(text, status in ("UNAVAILABLE", "RESOURCE_EXHAUSTED")) from None
        except DecodeError:
            raise _FailureError("the reply is not a ModelInferResponse") from None
        if not response.outputs:
            raise _FailureError("the reply has no outputs")
        return response.model_version, reply


class _Document(msgspec.Struct):
    outputs: list[msgspec.Raw] = []
    model_version: str | int | None = None


class _Http:
    limit = _HTTP_CONNECTIONS

    def __init__(self, route: Route) -> None:
        host, _, port = route.address.rpartition(":")
        self._host, self._port, self._context = host.strip("[]"), int(port), ssl_context(route.tls)
        self._idle: list[_Connection] = []
        self._decode = msgspec.json.Decoder(_Document).decode

    async def call(self, payload: bytes, timeout_s: float) -> tuple[str, bytes]:
        while self._idle and not self._idle[-1].usable():
            self._idle.pop().close()
        connection = self._idle.pop() if self._idle else _Connection()
        try:
            async with asyncio.timeout(timeout_s):
                if connection.transport is None:
                    loop = asyncio.get_running_loop()
                    await loop.create_connection(lambda: connection, self._host, self._port, ssl=self._context)
                status, length, body = await connection.exchange(payload)
        except OSError as error:
            connection.close()
            raise _FailureError(LOST if isinstance(error, TimeoutError) else f"connection: {error}") from None
        self._idle.append(connection)
        if status != 200:
            raise _FailureError(
                f"HTTP {status}: {body[:_SHOWN_CHARACTERS].decode(errors='replace')}", status in (429, 503, 504)
            )
        try:
            document = self._decode(body[:length])
        except (ValueError, RecursionError):
            raise _FailureError("the reply is not an inference response") from None
        if not document.outputs:
            raise _FailureError("the reply has no outputs")
        return str(document.model_version or ""), LENGTH.pack(length) + body


class _Connection(asyncio.Protocol):
    """One exchange at a time. The `on_` methods are the parser's."""

    # A server may close an idle connection just as a request is written to it, which would count against it.
    _MAX_IDLE_S = 2

    def __init__(self) -> None:
        self.transport: Any = None
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[tuple[int, int, bytes]] | None = None
        self._body, self._json_length, self._idle_since = bytearray(), MAX_REPLY_BYTES, 0.0

    def usable(self) -> bool:
        return not self.transport.is_closing() and time.monotonic() - self._idle_since < self._MAX_IDLE_S

    def exchange(self, payload: bytes) -> asyncio.Future[tuple[int, int, bytes]]:
        if self.transport.is_closing():
            raise ConnectionError("closed by the server")
        self._body, self._json_length = bytearray(), MAX_REPLY_BYTES
        self._reply = asyncio.get_running_loop().create_future()
        self.transport.write(payload)
        return self._reply

    def close(self, reason: str = "closed by the server") -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionError(reason))
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close("the reply is not HTTP/1.1; is this the gRPC port?")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"inference-header-content-length":
            self._json_length = max(0, int(value))

    def on_body(self, part: bytes) -> None:
        self._body += part
        if len(self._body) > MAX_REPLY_BYTES:
            self.close(f"the reply is over {MAX_REPLY_BYTES} bytes")

    def on_message_complete(self) -> None:
        self._idle_since = time.monotonic()
        if self._reply and not self._reply.done():
            length = min(self._json_length, len(self._body))
            self._reply.set_result((self._parser.get_status_code(), length, bytes(self._body)))
        if not self._parser.should_keep_alive():
            self.close()
