"""The native transport: the Rust extension, driven by the event loop that it serves."""

import asyncio
import socket
from typing import Any

from freshrank.api.grpc import _native
from freshrank.api.grpc.transport import Handlers
from freshrank.api.options import KEEP_ALIVE_S, FrontEndSettings
from session_group.errors import SettingsError

_BACKLOG = 2048
_TIME_CHECK_S = 0.25  # how late the limits on time may act
_DRAIN_CHECK_S = 0.01


class NativeTransport:
    split = staticmethod(_native.split)

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._server: _native.Server | None = None
        self._flush_is_due = self._tracing = False
        self._handlers: Handlers
        self._timer: asyncio.TimerHandle

    async def start(self, handlers: Handlers, settings: FrontEndSettings) -> None:
        limits, tls = settings.limits, settings.tls
        try:
            self._server = _native.Server(
                _listen(settings.grpc_address).detach(),
                [(method.path, method.streams_requests, method.max_message_bytes) for method in handlers.methods],
                None if tls is None else (tls.cert, tls.key, tls.client_ca),
                settings.grpc_compression,
                limits.max_connections,
                limits.max_bytes_in_flight,
                limits.transfer_timeout_s,
                KEEP_ALIVE_S,
            )
        except ValueError as error:
            raise SettingsError(
                f"the native gRPC transport cannot use the TLS files ({error}); give it a P-256, P-384 or Ed25519 "
                "key, or an RSA key of 2,048 to 4,096 bits, or else pass --grpc-transport grpcio"
            ) from None
        self._handlers, self._tracing = handlers, settings.tracing
        if self._tracing:
            self._server.report_traces()
        self._loop.add_reader(self._server.fileno(), self._poll)
        self._check_time()

    async def stop(self, grace_s: float) -> None:
        assert self._server is not None
        self._server.stop_listening()
        deadline = self._loop.time() + grace_s
        try:
            while self._server.connections() and self._loop.time() < deadline:
                await asyncio.sleep(_DRAIN_CHECK_S)
                self._poll()
        finally:
            self._timer.cancel()
            self._loop.remove_reader(self._server.fileno())
            self._server = None  # closes whatever is still open

    def reply(self, replies: list[tuple[int, bytes]]) -> None:
        if server := self._server:
            server.reply(replies)
            server.flush()

    def send(self, call_id: int, messages: list[bytes]) -> None:
        if server := self._writable():
            server.send(call_id, messages)

    def finish(self, call_id: int, code: int, details: str, retry_after_ms: int | None) -> None:
        if server := self._writable():
            server.finish(call_id, code, details, retry_after_ms)

    def pause(self, call_id: int, paused: bool) -> None:
        if server := self._writable():
            server.pause(call_id, paused)

    def buffered_bytes(self) -> int:
        return self._server.buffered_bytes() if self._server else 0

    def _poll(self) -> None:
        if server := self._server:
            handlers = self._handlers
            events, requests = server.poll(handlers.held_bytes)
            if self._tracing:
                events = _tell_traces(handlers, events)
            if requests:  # first, since the events may say that one of these calls is already over
                handlers.requests(requests)
            for name, arguments in events:
                getattr(handlers, name)(*arguments)

    def _check_time(self) -> None:
        self._timer = self._loop.call_later(_TIME_CHECK_S, self._check_time)
        self._poll()

    def _writable(self) -> _native.Server | None:
        """What is written to it goes out at the end of this turn of the loop, all together."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)
        return self._server

    def _flush(self) -> None:
        self._flush_is_due = False
        if self._server:
            self._server.flush()


def _tell_traces(handlers: Handlers, events: list[tuple[str, tuple[Any, ...]]]) -> list[tuple[str, tuple[Any, ...]]]:
    """They must come before the requests that they belong to. Returns the other events."""
    for name, arguments in events:
        if name == "traced":
            handlers.traced(*arguments)
    return [event for event in events if event[0] != "traced"]


def _listen(address: str) -> socket.socket:
    """The processor holds the port, and each front end joins it there."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host.strip("[]"), int(port)), family=family, backlog=_BACKLOG, reuse_port=True, dualstack_ipv6=host == "[::]"
    )
