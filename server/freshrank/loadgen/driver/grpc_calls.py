"""Unary ModelInfer calls over a few HTTP/2 connections. A call makes no task or timer, and is never retried."""

import asyncio
import math
import struct
import time
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from freshrank.loadgen.driver.answers import LOST, SHOWN_CHARACTERS, Answer, Done, Outgoing
from freshrank.loadgen.driver.http2 import Connection, Exchange, encode_headers
from freshrank.loadgen.requests.payloads import Payloads, Route
from freshrank.loadgen.security import ssl_context
from freshrank_client import _messages as messages
from freshrank_client._codec import INFER_METHOD

_CONNECTIONS = 4  # a connection stays with one gateway
_MAX_IN_FLIGHT = 1024  # on each
_LEAST_SHARE = 8  # of calls that start together, since a write costs as much as several
_EXPIRE_S = 0.1
_PREFIX = struct.Struct(">BI")  # of a message: whether it is compressed, and its length
_STATUSES = {str(code.value[0]): code.name for code in grpc.StatusCode}


class GrpcCalls:
    """Used from one event loop."""

    def __init__(self, route: Route, payloads: Payloads, done: Done) -> None:
        self._payloads, self._done, self._timeout_s = payloads, done, route.timeout_s
        (self._host, self._port), self._context = route.host_and_port, ssl_context(route.tls)
        if self._context:
            self._context.set_alpn_protocols(["h2"])
        self._headers = encode_headers(
            {
                ":method": "POST",
                ":scheme": "https" if route.tls else "http",
                ":path": INFER_METHOD,
                ":authority": route.address,
                "te": "trailers",
                "content-type": "application/grpc",
                "grpc-timeout": f"{math.ceil(route.timeout_s * 1000)}m",
                **route.headers,
            }.items()
        )
        self._waiting: deque[tuple[int, int, float, float]] = deque()  # bounded by the driver
        self._connections: deque[Connection] = deque()
        self._draining: list[Connection] = []  # they take no more calls, and still have some
        self._connecting: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def start(self, outgoing: Sequence[Outgoing], issued: float) -> None:
        lag_s, deadline = time.monotonic() - issued, issued + self._timeout_s
        self._waiting.extend([(request_id, index, deadline, lag_s) for request_id, index in outgoing])
        if len(self._connections) < _CONNECTIONS:  # one at a time, so that a server which is down gets no storm
            self._connect()
        self._timer = self._timer or asyncio.get_running_loop().call_later(_EXPIRE_S, self._expire)
        self._send_waiting()

    def _connect(self) -> None:
        async def connect() -> None:
            try:
                async with asyncio.timeout(self._timeout_s):
                    await loop.create_connection(lambda: connection, self._host, self._port, ssl=self._context)
            except OSError as error:
                connection.close(LOST if isinstance(error, TimeoutError) else str(error))
                return
            await asyncio.sleep(self._timeout_s)
            if not connection.greeted:
                connection.close(LOST)

        loop, connection = asyncio.get_running_loop(), Connection(self._headers, lambda e: self._report(connection, e))
        self._connections.append(connection)
        self._connecting.add(task := loop.create_task(connect()))
        task.add_done_callback(self._connecting.discard)

    def _send_waiting(self) -> None:
        """The connections take equal shares, in turn."""
        now, waiting = time.monotonic(), self._waiting
        ready = sum(connection.has_room() for connection in self._connections)
        share = max(_LEAST_SHARE, -(-len(waiting) // max(1, ready)))
        for _ in range(len(self._connections)):
            if not waiting:
                return
            self._connections.rotate()
            connection = self._connections[0]
            for _ in range(min(share, len(waiting), _MAX_IN_FLIGHT - len(connection.open))):
                if not connection.has_room():
                    break
                request_id, index, deadline, lag_s = waiting.popleft()
                payload = self._payloads[index]
                connection.begin(Exchange((request_id, deadline, now, lag_s), _PREFIX.pack(0, len(payload)) + payload))
            connection.flush()

    def _report(self, connection: Connection, ended: list[Exchange]) -> None:
        now = time.monotonic()
        answers = [_answer(exchange, now) for exchange in ended]
        if not connection.accepts and connection in self._connections:
            self._connections.remove(connection)
            self._draining.append(connection)
            if connection.greeted and self._waiting:
                self._connect()
            elif not self._connections:
                answers += [_failed(one[0], *one[2:], connection.failure) for one in self._waiting]
                self._waiting.clear()
        if answers:
            self._done(answers)
        if self._waiting:
            self._send_waiting()

    def _expire(self) -> None:
        """For a server that says nothing, even at the deadline."""
        now, lost = time.monotonic(), []
        while self._waiting and self._waiting[0][2] <= now:
            lost.append(Answer(self._waiting.popleft()[0], LOST))
        for connection in (*self._connections, *self._draining):
            for exchange in list(takewhile(lambda one: one.handle[1] <= now, connection.open.values())):
                connection.cancel(exchange)
                lost.append(Answer(exchange.handle[0], LOST))
            connection.flush()
        self._draining = [connection for connection in self._draining if connection.open]
        self._timer = asyncio.get_running_loop().call_later(_EXPIRE_S, self._expire)
        if lost:
            self._done(lost)
            self._send_waiting()


def _answer(exchange: Exchange, now: float) -> Answer:
    (request_id, deadline, started, lag_s), headers = exchange.handle, exchange.headers
    if exchange.failure:
        return _failed(request_id, deadline, lag_s, exchange.failure)
    if (code := headers.get("grpc-status")) is None:
        return Answer(request_id, f"the reply is not gRPC; its HTTP status is {headers.get(':status')}", lag_s=lag_s)
    if (status := _STATUSES.get(code, "UNKNOWN")) != "OK":
        text = LOST if status == "DEADLINE_EXCEEDED" else f"{status}: {unquote(headers.get('grpc-message', ''))}"
        overloaded = status in ("UNAVAILABLE", "RESOURCE_EXHAUSTED")
        return Answer(request_id, text[:SHOWN_CHARACTERS], lag_s=lag_s, overloaded=overloaded)
    reply = bytes(memoryview(exchange.reply)[_PREFIX.size :])
    try:
        if exchange.reply[: _PREFIX.size] != _PREFIX.pack(0, len(reply)):
            raise DecodeError
        response = messages.ModelInferResponse.FromString(reply)
    except DecodeError:
        return Answer(request_id, "the reply is not a ModelInferResponse", lag_s=lag_s)
    if not response.outputs:
        return Answer(request_id, "the reply has no outputs", lag_s=lag_s)
    return Answer(request_id, None, now - started, response.model_version, reply, lag_s)


def _failed(request_id: int, deadline: float, lag_s: float, reason: str) -> Answer:
    if reason == LOST or time.monotonic() >= deadline:
        return Answer(request_id, LOST)
    return Answer(request_id, f"UNAVAILABLE: connection: {reason}"[:SHOWN_CHARACTERS], lag_s=lag_s, overloaded=True)
