"""Both inference ports together, as a gateway runs them, or the processor when it has no gateways."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from freshrank.api.grpc.server import serve_grpc
from freshrank.api.http.server import HttpApp
from freshrank.api.http.web import serve_app
from freshrank.api.options import FrontEndSettings
from freshrank.api.tensorflow import rest
from freshrank.api.tensorflow.grpc_methods import GrpcMethods
from freshrank.service.interface import Service

GRACE_S = 20


@asynccontextmanager
async def serve_front_end(service: Service, settings: FrontEndSettings, listener: socket.socket) -> AsyncIterator[None]:
    """Listens on entry. On exit both ports close at once, and requests in flight get `GRACE_S` to finish."""
    grpc, http = AsyncExitStack(), AsyncExitStack()
    app = HttpApp(service, settings, {rest.PREFIX: rest.RestApp(service, settings)})
    try:
        await grpc.enter_async_context(serve_grpc(service, settings, GrpcMethods(service, settings.limits), GRACE_S))
        await http.enter_async_context(serve_app(app, listener, settings, GRACE_S))
        yield
    finally:
        await asyncio.gather(grpc.aclose(), http.aclose())
