"""What the HTTP port and the admin port share: JSON replies, the form of errors, and uvicorn."""

import asyncio
import math
import socket
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import msgspec
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from freshrank.api.http.bytes_in_flight import BytesInFlight
from freshrank.api.http.connection import HttpConnection
from freshrank.api.options import KEEP_ALIVE_S, FrontEndSettings
from session_group.errors import FreshrankError, UnavailableError
from session_group.tensors import quote

_STATUS = {
    "invalid": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "too_large": 413,
    "unavailable": 503,
    "deadline": 504,
}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: FreshrankError) -> Response:
    status = _STATUS.get(error.kind, 500)
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, UnavailableError) and error.retry_after_s is not None:
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s)))  # it takes only whole seconds
    return json_response({"error": str(error).encode(errors="replace").decode()}, status, headers)


def new_app(directions: str) -> FastAPI:
    """An application whose every error is `{"error": text}`. A caller with an unknown path is given `directions`."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(FreshrankError)
    async def refused(request: Request, error: FreshrankError) -> Response:
        return error_response(error)

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        text = f"{request.method} {quote(request.scope['path'])}: {error.detail.lower()}"
        if error.status_code == 404:
            text += f"; {directions}"
        return json_response({"error": text}, error.status_code, error.headers)

    return app


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, settings: FrontEndSettings) -> None:
        super().__init__(config)
        self._limits, self._tls = settings.limits, settings.tls
        self.listening = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to the process's own lifecycle

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        bounds = self._limits, BytesInFlight(self._limits.max_bytes_in_flight)
        connection = partial(HttpConnection, *bounds, config=self.config, server_state=self.server_state)
        tls: dict[str, Any] = {}
        try:
            if self._tls is not None:
                tls = {"ssl": self._tls.context(), "ssl_handshake_timeout": self._limits.transfer_timeout_s}
            await super().startup([])
            create_server = partial(asyncio.get_running_loop().create_server, backlog=self.config.backlog, **tls)
            self.servers = [await create_server(connection, sock=listener) for listener in sockets or ()]
        finally:
            self.listening.set()

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # uvicorn ticks ten times a second
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.check_time(now)
        return await super().on_tick(counter)


@asynccontextmanager
async def serve_app(
    app: ASGIApp, listener: socket.socket, settings: FrontEndSettings, grace_s: int
) -> AsyncIterator[None]:
    """Serves on entry. On exit it closes `listener` and gives requests in flight `grace_s` to finish."""
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=grace_s,
    )
    server = _Server(config, settings)
    config.load()
    running = asyncio.create_task(server.serve([listener]))
    await server.listening.wait()
    try:
        if server.started:
            yield
    finally:
        server.should_exit = True
        await running
