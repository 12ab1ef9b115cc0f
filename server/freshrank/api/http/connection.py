"""One HTTP connection: uvicorn's, with limits on their number, their headers, their bytes and their time."""

import asyncio
import time
import weakref
from collections.abc import Callable, Sized
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from freshrank.api.http.bytes_in_flight import RETRY_AFTER_S, BytesInFlight, HeldBytes
from freshrank.api.options import Limits

MAX_HEADER_BYTES = 2**16
# A refused caller may still be sending. To close at once would reset the connection, and lose the refusal with it.
_LINGER_S = 1


class _Flow(FlowControl):
    """Reads nothing while pipelined requests wait. uvicorn would read more after each reply, without bound."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


class _ReplyWriter:
    """What uvicorn writes replies to. It writes a head and a body apart, and each write is a costly system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.close, self.is_closing = transport.close, transport.is_closing
        self._transport, self._joining, self._head = transport, False, b""

    def join_next_two(self) -> None:
        self._joining = True

    def write(self, data: bytes) -> None:
        if self._joining:
            self._joining, self._head = False, data
        else:
            head, self._head = self._head, b""
            self._transport.write(head + data)


class HttpConnection(HttpToolsProtocol):
    """A request finds it at `scope["state"]["connection"]`, and may set `when_lost` while it waits.

    A route that reads a body holds it in `request_bytes`, and releases that when it ends.
    """

    def __init__(self, limits: Limits, in_flight: BytesInFlight, **arguments: Any) -> None:
        super().__init__(app_state={"connection": self}, **arguments)
        self.when_lost: Callable[[], None] | None = None
        own = weakref.proxy(self)  # a cycle would keep a closed connection's buffers until the next collection
        self.request_bytes = HeldBytes(in_flight, lambda: own._is_uploading(), lambda text: own._refuse(503, text))
        self._reply_bytes = HeldBytes(in_flight, lambda: True, lambda _: own.transport.abort())
        self._limits = limits
        self._receiving_since: float | None = None
        self._sending_since: float | None = None
        self._wire_bytes = self._body_bytes = 0  # of the request that is arriving
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow, self.reply_writer = _Flow(transport, self.pipeline), _ReplyWriter(transport)
        self._receiving_since = time.monotonic()
        if len(self.connections) > (limit := self._limits.max_connections):
            self._refuse(503, f"this port has its limit of {limit} connections; reuse them or raise --max-connections")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.app_state.clear()
        self._reply_bytes.release()
        if self.when_lost is not None:
            self.when_lost()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if self._receiving_since is None:
            self._receiving_since = time.monotonic()
        self._wire_bytes += len(data)
        super().data_received(data)
        # Chunk sizes and trailers are held to the same limit, with room for framing in step with the body.
        if self._wire_bytes > MAX_HEADER_BYTES + 2 * self._body_bytes:
            self._refuse_headers()

    def on_headers_complete(self) -> None:
        if self._receiving_since is None:  # it came in one read with the request before it
            self._receiving_since = time.monotonic()
        if self._wire_bytes > MAX_HEADER_BYTES:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > MAX_HEADER_BYTES:
                self._refuse_headers()
                raise ValueError("this stops the parser")
        super().on_headers_complete()
        self.cycle.transport = self.reply_writer  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving_since, self._wire_bytes, self._body_bytes = None, 0, 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reply_bytes.hold_reply(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reply_bytes.release()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP/1.1; this port speaks neither gRPC nor, unless set, TLS")

    def check_time(self, now: float) -> None:
        """Called now and then for all connections, which is cheaper than a timer for each request."""
        limit_s = self._limits.transfer_timeout_s
        if not self.transport.get_write_buffer_size():
            self._sending_since = None
        elif self._sending_since is None:
            self._sending_since = now
        elif now - self._sending_since > limit_s:
            self.transport.abort()
            return
        if self._receiving_since is None:
            return
        if self.pipeline:  # it is we who are not reading
            self._receiving_since = now
        elif now - self._receiving_since > limit_s:
            self._refuse(408, f"the request did not arrive within {limit_s:g} s; see --transfer-timeout-s")

    def on_response_complete(self) -> None:
        self._sending_since = None
        super().on_response_complete()

    def _is_uploading(self) -> bool:
        return self._receiving_since is not None and not self.pipeline

    def _refuse_headers(self) -> None:
        self._refuse(431, f"the request's headers are over the limit of {MAX_HEADER_BYTES} bytes")

    def _refuse(self, status: int, text: str) -> None:
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        self.connections.discard(self)
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        body = msgspec.json.encode({"error": text})
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        head += f"retry-after: {RETRY_AFTER_S}\r\n" if status == 503 else ""
        self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.loop.call_later(_LINGER_S, self.transport.abort)
