"""What the HTTP port and the admin port share: JSON replies, the form of errors, and uvicorn."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import msgspec
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from session_group.errors import FreshrankError
from session_group.tensors import quote

# Longer than load balancers keep an idle connection, so that it is never we who close one under a request.
KEEP_ALIVE_S = 620

_STATUS = {"invalid": 400, "not_found": 404, "too_large": 413, "unavailable": 503}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: FreshrankError) -> Response:
    return json_response({"error": str(error).encode(errors="replace").decode()}, _STATUS.get(error.kind, 500))


def new_app() -> FastAPI:
    """An application whose every error is `{"error": text}`."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(FreshrankError)
    async def refused(request: Request, error: FreshrankError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        text = f"{request.method} {quote(request.scope['path'])}: {error.detail.lower()}"
        return json_response({"error": text}, error.status_code, error.headers)

    return app


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.listening = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to the process's own lifecycle

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            await super().startup(sockets)
        finally:
            self.listening.set()


@asynccontextmanager
async def serve_app(app: ASGIApp, listener: socket.socket, grace_s: int) -> AsyncIterator[None]:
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
    server = _Server(config)
    config.load()
    running = asyncio.create_task(server.serve([listener]))
    await server.listening.wait()
    try:
        if server.started:
            yield
    finally:
        server.should_exit = True
        await running
