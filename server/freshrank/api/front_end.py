"""Both inference ports together, as a gateway runs them, or the processor when it has no gateways."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec import Struct

from freshrank.api.grpc_server import serve_grpc
from freshrank.api.http_server import HttpApp
from freshrank.api.web import serve_app
from freshrank.service.interface import Service

GRACE_S = 20


class FrontEndSettings(Struct, frozen=True):
    grpc_address: str
    max_request_bytes: int


@asynccontextmanager
async def serve_front_end(service: Service, settings: FrontEndSettings, listener: socket.socket) -> AsyncIterator[None]:
    """Listens on entry. On exit both ports close at once, and requests in flight get `GRACE_S` to finish."""
    grpc, http = AsyncExitStack(), AsyncExitStack()
    try:
        await grpc.enter_async_context(serve_grpc(service, settings.grpc_address, settings.max_request_bytes, GRACE_S))
        await http.enter_async_context(serve_app(HttpApp(service, settings.max_request_bytes), listener, GRACE_S))
        yield
    finally:
        await asyncio.gather(grpc.aclose(), http.aclose())
