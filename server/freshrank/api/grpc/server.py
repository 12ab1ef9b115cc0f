"""The gRPC port. Handlers take and return bytes, so that no message is parsed further than it has to be."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
import msgspec

from freshrank.api import extensions, protocol
from freshrank.api.grpc import codec as grpc_codec
from freshrank.api.grpc.calls import NoRequestError, Reader, authenticate, fail
from freshrank.api.grpc.standard import add_standard_services
from freshrank.api.grpc.stream import InferStream
from freshrank.api.options import KEEP_ALIVE_S, FrontEndSettings
from freshrank.service.interface import MAX_LOGGED_ID_CHARACTERS, Service
from freshrank_client import _messages as messages
from session_group.errors import FreshrankError, NotFoundError, SettingsError, UnavailableError

# gRPC cancels calls beyond this many that no handler has taken yet. At its default, 1,000, a burst loses calls with no
# reason given and no count, before the model's own queue can accept or refuse them.
MAX_PENDING_CALLS = 2**15

_COMPRESSION = {"none": None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}


class _Inference:
    def __init__(self, service: Service, settings: FrontEndSettings, reader: Reader) -> None:
        self.closing = asyncio.Event()
        self._service, self._token, self._read = service, settings.token, reader.read
        self._decoder = grpc_codec.GrpcDecoder(settings.limits)
        self._streams: set[InferStream] = set()

    async def infer(self, _: object, context: Any) -> bytes:
        message = b""
        try:
            try:
                if self._token is not None:
                    authenticate(self._token, context)
                message = await self._read(context)
                now, left_s = time.monotonic(), context.time_remaining()
                deadline = math.inf if left_s is None else now + left_s
                call, request_id = self._decoder.decode(message, hash(context.peer()), now, deadline)
            except NoRequestError:
                raise
            except FreshrankError as error:
                model, request_id = grpc_codec.names_in(message)
                await self._service.count_refusal(model, error, request_id[:MAX_LOGGED_ID_CHARACTERS])
                raise
            try:
                return grpc_codec.encode_reply(call, request_id, await self._service.infer(call))
            except asyncio.CancelledError:
                self._service.abandon(call)
                raise
        except FreshrankError as error:
            return fail(context, error)

    async def stream(self, _: object, context: Any) -> None:
        try:
            if self._token is not None:
                authenticate(self._token, context)
        except FreshrankError as error:
            fail(context, error)
            await self._service.count_refusal("", error)
            return
        self._streams.add(stream := InferStream(self._service, self._decoder, context))
        if self.closing.is_set():
            stream.finish()
        try:
            await stream.serve()
        finally:
            self._streams.discard(stream)

    def close(self) -> None:
        """A stream would otherwise stay open for the whole grace period, and then lose what it had in flight."""
        self.closing.set()
        for stream in self._streams:
            stream.finish()


class _Questions:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def server_live(self, message: bytes) -> Any:
        return messages.ServerLiveResponse(live=await self._service.why_not_live() is None)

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

    async def model_config(self, message: bytes) -> Any:
        request = grpc_codec.parse(messages.ModelConfigRequest, message)
        config = await extensions.model_config(self._service, request.name, request.version)
        return messages.ModelConfigResponse(config=config)

    async def statistics(self, message: bytes) -> Any:
        request = grpc_codec.parse(messages.ModelStatisticsRequest, message)
        statistics = await extensions.statistics(self._service, request.name, request.version)
        return messages.ModelStatisticsResponse(**statistics)

    async def repository_index(self, message: bytes) -> Any:
        request = grpc_codec.parse(messages.RepositoryIndexRequest, message)
        return messages.RepositoryIndexResponse(models=await extensions.repository_index(self._service, request.ready))


@asynccontextmanager
async def serve_grpc(service: Service, settings: FrontEndSettings, grace_s: float) -> AsyncIterator[None]:
    """Listens on entry. On exit it takes no new calls and gives those in flight `grace_s` to finish."""
    reader = Reader(settings.limits.transfer_timeout_s)
    inference, questions = _Inference(service, settings, reader), _Questions(service)

    def unary(method: Callable[[bytes], Awaitable[Any]], probe: bool = False) -> Any:
        async def handle(_: object, context: Any) -> bytes:
            try:
                if settings.token is not None and not probe:
                    authenticate(settings.token, context)
                reply: bytes = (await method(await reader.read_question(context))).SerializeToString()
            except FreshrankError as error:
                return fail(context, error)
            return reply

        return grpc.stream_unary_rpc_method_handler(handle)

    handlers = {
        "ModelInfer": grpc.stream_unary_rpc_method_handler(inference.infer),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(inference.stream),
        "ServerLive": unary(questions.server_live, probe=True),
        "ServerReady": unary(questions.server_ready, probe=True),
        "ModelReady": unary(questions.model_ready, probe=True),
        "ServerMetadata": unary(questions.server_metadata),
        "ModelMetadata": unary(questions.model_metadata),
        "ModelConfig": unary(questions.model_config),
        "ModelStatistics": unary(questions.statistics),
        "RepositoryIndex": unary(questions.repository_index),
    }
    server = _bound_server(settings)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(messages.SERVICE, handlers)])
    add_standard_services(server, service, reader, inference.closing, settings.limits.max_connections)
    await server.start()
    sweeping = asyncio.create_task(reader.end_slow_reads())
    try:
        yield
    finally:
        inference.close()
        await server.stop(grace_s)
        sweeping.cancel()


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
    except RuntimeError:
        raise SettingsError(f"gRPC cannot listen on {settings.grpc_address}; change --grpc-port or --host") from None
    return server
