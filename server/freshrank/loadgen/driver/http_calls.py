"""Inference requests over HTTP/1.1, each connection carrying one at a time."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import httptools
import msgspec

from freshrank.loadgen.driver.answers import LOST, MAX_REPLY_BYTES, SHOWN_CHARACTERS, Answer, Done, Outgoing
from freshrank.loadgen.requests.payloads import LENGTH, Payloads, Route
from freshrank.loadgen.security import ssl_context

_MAX_CONNECTIONS = 512


class _FailureError(Exception):
    def __init__(self, text: str, overloaded: bool = False) -> None:
        super().__init__(text)
        self.overloaded = overloaded


class _Document(msgspec.Struct):
    outputs: list[msgspec.Raw] = []
    model_version: str | int | None = None


class HttpCalls:
    """Used from one event loop."""

    def __init__(self, route: Route, payloads: Payloads, done: Done) -> None:
        self._payloads, self._done, self._timeout_s = payloads, done, route.timeout_s
        self._waiting: deque[tuple[int, int, float, float]] = deque()  # bounded by the driver
        self._callers: set[asyncio.Task[None]] = set()
        self._active = 0
        (self._host, self._port), self._context = route.host_and_port, ssl_context(route.tls)
        self._idle: list[_Connection] = []
        self._decode = msgspec.json.Decoder(_Document).decode

    def start(self, outgoing: Sequence[Outgoing], issued: float) -> None:
        lag_s, deadline = time.monotonic() - issued, issued + self._timeout_s
        for request_id, index in outgoing:
            self._waiting.append((request_id, index, deadline, lag_s))
            if self._active < _MAX_CONNECTIONS:
                self._active += 1
                task = asyncio.create_task(self._call_waiting())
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
                    version, reply = await self._call(self._payloads[index], deadline - started)
                    answer = Answer(request_id, None, time.monotonic() - started, version, reply, lag_s)
                except _FailureError as failure:
                    answer = Answer(
                        request_id, str(failure)[:SHOWN_CHARACTERS], lag_s=lag_s, overloaded=failure.overloaded
                    )
                self._done((answer,))
        finally:
            self._active -= 1

    async def _call(self, payload: bytes, timeout_s: float) -> tuple[str, bytes]:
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
                f"HTTP {status}: {body[:SHOWN_CHARACTERS].decode(errors='replace')}", status in (429, 503, 504)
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
