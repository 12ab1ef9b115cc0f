"""The gRPC port. Handlers take and return bytes, so that no message is parsed further than it has to be."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
import msgspec

from freshrank.api import grpc_codec, protocol
from freshrank.service.interface import Service
from freshrank_client import _messages as messages
from session_group.errors import FreshrankError, NotFoundError, SettingsError, UnavailableError

# gRPC cancels calls beyond this many that no handler has taken yet. At its default, 1,000, a burst loses calls with no
# reason given and no count, before the model's own queue can accept or refuse them.
MAX_PENDING_CALLS = 2**15

_STATUS = {
    "invalid": grpc.StatusCode.INVALID_ARGUMENT,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
}
# An error's text travels percent-encoded in a trailer, and clients drop trailers over 8 KiB.
_MAX_DETAIL_BYTES = 2400


class _Methods:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._decode = grpc_codec.GrpcDecoder().decode

    async def infer(self, message: bytes, context: Any) -> bytes:
        try:
            try:
                call, request_id = self._decode(message, hash(context.peer()), time.monotonic())
            except FreshrankError as error:
                await self._service.count_refusal(grpc_codec.model_named_in(message), error)
                raise
            return grpc_codec.encode_reply(call.model, request_id, await self._service.infer(call))
        except FreshrankError as error:
            return _fail(context, error)

    async def server_live(self, message: bytes) -> Any:
        return messages.ServerLiveResponse(live=True)

    async def server_ready(self, message: bytes) -> Any:
        return messages.ServerReadyResponse(ready=await self._service.why_not_ready() is None)

    async def server_metadata(self, message: bytes) -> Any:
        return messages.ServerMetadataResponse(**protocol.SERVER_METADATA)

    async def model_ready(self, message: bytes) -> Any:
        request = grpc_codec.parse(messages.ModelReadyRequest, message)
        try:
            await self._service.metadata(request.name, protocol.parse_version(request.version))
        except (NotFoundError, UnavailableError):
            return messages.ModelReadyResponse(ready=False)
        return messages.ModelReadyResponse(ready=True)

    async def model_metadata(self, message: bytes) -> Any:
        request = grpc_codec.parse(messages.ModelMetadataRequest, message)
        metadata = await self._service.metadata(request.name, protocol.parse_version(request.version))
        return messages.ModelMetadataResponse(**msgspec.to_builtins(metadata))


@asynccontextmanager
async def serve_grpc(service: Service, address: str, max_request_bytes: int, grace_s: float) -> AsyncIterator[None]:
    """Listens on entry. On exit it takes no new calls and gives those in flight `grace_s` to finish."""
    methods = _Methods(service)
    handlers = {
        "ModelInfer": methods.infer,
        "ServerLive": _handler(methods.server_live),
        "ServerReady": _handler(methods.server_ready),
        "ServerMetadata": _handler(methods.server_metadata),
        "ModelReady": _handler(methods.model_ready),
        "ModelMetadata": _handler(methods.model_metadata),
    }
    unary = {name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in handlers.items()}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(messages.SERVICE, unary)],
        options=[
            ("grpc.so_reuseport", 1),
            ("grpc.max_receive_message_length", max_request_bytes),
            ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
            ("grpc.enable_channelz", 0),
        ],
    )
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise SettingsError(f"gRPC cannot listen on {address}; change --grpc-port or --host") from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace_s)


def _handler(method: Callable[[bytes], Awaitable[Any]]) -> Callable[[bytes, Any], Awaitable[bytes]]:
    async def handle(message: bytes, context: Any) -> bytes:
        try:
            reply: bytes = (await method(message)).SerializeToString()
        except FreshrankError as error:
            return _fail(context, error)
        return reply

    return handle


def _fail(context: Any, error: FreshrankError) -> bytes:
    context.set_code(_STATUS.get(error.kind, grpc.StatusCode.INTERNAL))
    context.set_details(str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore"))
    return b""
