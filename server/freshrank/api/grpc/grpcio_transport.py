"""The grpcio transport, which serves where the native one was not built."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import deque
from functools import partial
from typing import Any

import grpc

from freshrank.api.grpc.transport import Handlers
from freshrank.api.options import KEEP_ALIVE_S, FrontEndSettings
from freshrank.api.parameters import trace_headers
from freshrank.service.interface import TraceHeaders

# gRPC cancels calls beyond this many that no handler has taken yet. At its default, 1,000, a burst loses calls with no
# reason given and no count, before the model's own queue can accept or refuse them.
MAX_PENDING_CALLS = 2**15

_COMPRESSION = {"none": None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class _Call:
    def __init__(self, context: Any) -> None:
        self.context = context
        self.reply = b""
        self.unsent: deque[bytes] = deque()
        self.paused = self.finished = False
        self.changed = asyncio.Event()

    async def change(self) -> None:
        self.changed.clear()
        await self.changed.wait()


class GrpcioTransport:
    split = None

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._calls: dict[int, _Call] = {}
        self._reading: dict[asyncio.Task[Any], float] = {}  # when each began to wait for its one request
        self._unsent_bytes = 0
        self._tracing = False
        self._handlers: Handlers
        self._server: Any
        self._sweeping: asyncio.Task[None]

    async def start(self, handlers: Handlers, settings: FrontEndSettings) -> None:
        self._handlers, self._server, self._tracing = handlers, _bound_server(settings), settings.tracing
        for index, method in enumerate(handlers.methods):
            # Even one request is read as a stream, which is the same on the wire. The library would otherwise read it
            # before its token is checked, and wait for it without limit.
            kind = grpc.stream_stream_rpc_method_handler if method.streams_replies else None
            handler = (kind or grpc.stream_unary_rpc_method_handler)(partial(self._serve, index))
            _, service, name = method.path.split("/")
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {name: handler})])
        await self._server.start()
        self._sweeping = asyncio.create_task(self._end_slow_reads(settings.limits.transfer_timeout_s))

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)
        self._sweeping.cancel()

    def reply(self, replies: list[tuple[int, bytes]]) -> None:
        for call_id, message in replies:
            if call := self._changing(call_id):
                call.reply, call.finished = message, True

    def send(self, call_id: int, messages: list[bytes]) -> None:
        if call := self._changing(call_id):
            call.unsent += messages
            self._unsent_bytes += sum(map(len, messages))

    def finish(self, call_id: int, code: int, details: str, retry_after_ms: int | None) -> None:
        if call := self._changing(call_id):
            call.finished = True
            call.context.set_code(_CODES[code])
            call.context.set_details(details)
            if retry_after_ms is not None:
                call.context.set_trailing_metadata((("grpc-retry-pushback-ms", str(retry_after_ms)),))

    def pause(self, call_id: int, paused: bool) -> None:
        if call := self._changing(call_id):
            call.paused = paused

    def buffered_bytes(self) -> int:
        """The library does not say how much it holds of requests that are not whole yet."""
        return self._unsent_bytes

    def _changing(self, call_id: int) -> _Call | None:
        call = self._calls.get(call_id)
        if call is None or call.finished:
            return None
        call.changed.set()
        return call

    async def _serve(self, method: int, _: object, context: Any) -> bytes:
        handlers, call_id, reading = self._handlers, next(self._ids), None
        self._calls[call_id] = call = _Call(context)
        tokens = (value for name, value in context.invocation_metadata() or () if name == "authorization")
        authorization = next((token.encode(errors="replace") for token in tokens), None)
        head = call_id, method, authorization, hash(context.peer())
        trace = _trace_headers(context) if self._tracing else None
        try:
            if trace:
                handlers.traced(call_id, *trace)
            handlers.opened(*head, _seconds_left(context))
            if handlers.methods[method].streams_requests:
                reading = asyncio.create_task(self._read_stream(call_id, method, call))
            elif not call.paused and (message := await self._read_one(call_id, method, context)) is not None:
                if trace:
                    handlers.traced(call_id, *trace)
                handlers.requests([(*head, _seconds_left(context), message)])
            while call.unsent or not call.finished:
                if call.unsent:
                    await context.write(call.unsent[0])
                    self._unsent_bytes -= len(call.unsent.popleft())
                    handlers.sent(call_id, 1)
                else:
                    await call.change()
        except grpc.aio.InternalError:
            pass  # a write to a caller that has gone
        finally:
            if reading is not None:
                reading.cancel()
            del self._calls[call_id]
            self._unsent_bytes -= sum(map(len, call.unsent))
            call.unsent.clear()
            if not call.finished:
                handlers.cancelled(call_id)
        return call.reply

    async def _read_one(self, call_id: int, method: int, context: Any) -> bytes | None:
        task: Any = asyncio.current_task()
        self._reading[task] = time.monotonic()
        try:
            message: bytes = await context.read()
        except asyncio.CancelledError:
            if task in self._reading:
                raise
            task.uncancel()
            self._handlers.refused(call_id, method, "Slow")
            return None
        finally:
            self._reading.pop(task, None)
        if message is grpc.aio.EOF:  # also when the library has refused the message for its size
            self._handlers.refused(call_id, method, "NoRequest")
        elif len(message) > self._handlers.methods[method].max_message_bytes:
            self._handlers.refused(call_id, method, "TooLarge")
        else:
            return message
        return None

    async def _read_stream(self, call_id: int, method: int, call: _Call) -> None:
        with contextlib.suppress(grpc.aio.InternalError):
            while True:
                while call.paused:
                    await call.change()
                if (message := await call.context.read()) is grpc.aio.EOF:
                    return self._handlers.half_closed(call_id)
                if len(message) > self._handlers.methods[method].max_message_bytes:
                    return self._handlers.refused(call_id, method, "TooLarge")
                self._handlers.message(call_id, message)
        return None

    async def _end_slow_reads(self, timeout_s: float) -> None:
        """One sweep for all calls, which is cheaper than a timer for each."""
        while True:
            await asyncio.sleep(min(1, timeout_s / 4))
            oldest = time.monotonic() - timeout_s
            for task in [task for task, since in self._reading.items() if since < oldest]:
                del self._reading[task]
                task.cancel()


def _trace_headers(context: Any) -> TraceHeaders | None:
    text = (pair for pair in context.invocation_metadata() or () if isinstance(pair[1], str))
    return trace_headers({name.encode(): value.encode(errors="replace") for name, value in text})


def _seconds_left(context: Any) -> float:
    seconds: float | None = context.time_remaining()
    return math.inf if seconds is None else seconds


def _bound_server(settings: FrontEndSettings) -> Any:
    limits, tls = settings.limits, settings.tls
    server = grpc.aio.server(
        compression=_COMPRESSION[settings.grpc_compression],
        options=[
            ("grpc.so_reuseport", 1),
            ("grpc.max_receive_message_length", limits.max_request_bytes),
            ("grpc.max_allowed_incoming_connections", limits.max_connections),
            ("grpc.server_handshake_timeout_ms", math.ceil(1000 * limits.transfer_timeout_s)),
            ("grpc.max_connection_idle_ms", 1000 * KEEP_ALIVE_S),
            # Pings find a caller that vanished with a stream open, and callers may send their own.
            ("grpc.keepalive_time_ms", 120_000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
            ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
            ("grpc.enable_channelz", 0),
        ],
    )
    try:
        if tls is None:
            server.add_insecure_port(settings.grpc_address)
        else:
            credentials = grpc.ssl_server_credentials([(tls.key, tls.cert)], tls.client_ca, tls.client_ca is not None)
            server.add_secure_port(settings.grpc_address, credentials)
    except RuntimeError as error:
        raise OSError(str(error)) from None
    return server
