"""The gRPC port: one set of handlers, on whichever transport was chosen."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from freshrank.api.grpc.added_protocol import AddedProtocol
from freshrank.api.grpc.choice import choose_transport
from freshrank.api.grpc.codec import GrpcDecoder
from freshrank.api.grpc.handlers import GrpcHandlers
from freshrank.api.options import FrontEndSettings
from freshrank.service.interface import Service
from session_group.errors import SettingsError

if TYPE_CHECKING:
    from freshrank.api.grpc.grpcio_transport import GrpcioTransport
    from freshrank.api.grpc.native_transport import NativeTransport


@asynccontextmanager
async def serve_grpc(
    service: Service, settings: FrontEndSettings, added: AddedProtocol, grace_s: float
) -> AsyncIterator[None]:
    """Listens on entry. On exit it takes no new calls and gives those in flight `grace_s` to finish."""
    transport = _new_transport(settings.grpc_transport)
    decoder = GrpcDecoder(settings.limits, transport.split, settings.triton_compatible)
    handlers = GrpcHandlers(service, settings, transport, decoder, added)
    try:
        await transport.start(handlers, settings)
    except OSError:
        raise SettingsError(f"gRPC cannot listen on {settings.grpc_address}; change --grpc-port or --host") from None
    try:
        yield
    finally:
        handlers.close()
        await transport.stop(grace_s)


def _new_transport(setting: str) -> "NativeTransport | GrpcioTransport":
    """Imports only the one that serves: the native one may be missing, and grpcio is slow to load."""
    if choose_transport(setting) == "native":
        from freshrank.api.grpc.native_transport import NativeTransport

        return NativeTransport()
    from freshrank.api.grpc.grpcio_transport import GrpcioTransport

    return GrpcioTransport()
