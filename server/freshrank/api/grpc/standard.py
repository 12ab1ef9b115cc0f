"""gRPC's own services: health checking and reflection. Neither needs a token."""

import asyncio
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from freshrank.api.grpc.calls import Reader, fail
from freshrank.api.grpc.codec import parse
from freshrank.runtime.waiting import first_of
from freshrank.service.interface import Service
from freshrank_client import _messages as messages
from session_group.errors import FreshrankError, NotFoundError, UnavailableError

HEALTH = "grpc.health.v1.Health"
LIVENESS = "liveness"
_WATCH_INTERVAL_S = 0.1
_Reply = health_pb2.HealthCheckResponse


class _Health:
    """The empty name and the inference service's stand for readiness, `liveness` for that, and others for models."""

    def __init__(self, service: Service, reader: Reader, closing: asyncio.Event, max_watches: int) -> None:
        self._service, self._reader, self._closing = service, reader, closing
        self._watches, self._max_watches = 0, max_watches

    async def check(self, _: object, context: Any) -> bytes:
        try:
            return _encode(await self._status(await self._name(context)))
        except FreshrankError as error:
            return fail(context, error)

    async def watch(self, _: object, context: Any) -> None:
        self._watches += 1
        try:
            if self._watches > self._max_watches:
                raise UnavailableError(f"{self._max_watches} watches are open; close some or raise --max-connections")
            await self._follow(await self._name(context), context)
        except FreshrankError as error:
            fail(context, error)
        finally:
            self._watches -= 1

    async def _follow(self, name: str, context: Any) -> None:
        sent = None
        while True:
            try:
                status = _Reply.NOT_SERVING if self._closing.is_set() else await self._status(name)
            except NotFoundError:
                status = _Reply.SERVICE_UNKNOWN
            if status != sent:
                await context.write(_encode(sent := status))
            if self._closing.is_set() and sent == _Reply.NOT_SERVING:
                return
            await first_of(self._closing, timeout_s=_WATCH_INTERVAL_S)

    async def _name(self, context: Any) -> str:
        return str(parse(health_pb2.HealthCheckRequest, await self._reader.read_question(context)).service)

    async def _status(self, name: str) -> Any:
        try:
            if name == LIVENESS:
                return _Reply.NOT_SERVING if await self._service.why_not_live() else _Reply.SERVING
            if name not in ("", messages.SERVICE):
                await self._service.metadata(name, None)
            return _Reply.NOT_SERVING if await self._service.why_not_ready() else _Reply.SERVING
        except UnavailableError:
            return _Reply.NOT_SERVING


def add_standard_services(
    server: Any, service: Service, reader: Reader, closing: asyncio.Event, max_watches: int
) -> None:
    health = _Health(service, reader, closing, max_watches)
    methods = {
        "Check": grpc.stream_unary_rpc_method_handler(health.check),
        "Watch": grpc.stream_stream_rpc_method_handler(health.watch),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(HEALTH, methods)])
    # Our messages are not in protobuf's default pool, where reflection would look.
    pool = descriptor_pool.DescriptorPool()
    for file in (messages.ModelInferRequest.DESCRIPTOR.file, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR):
        pool.AddSerializedFile(file.serialized_pb)
    reflection.enable_server_reflection((messages.SERVICE, HEALTH, reflection.SERVICE_NAME), server, pool)


def _encode(status: Any) -> bytes:
    encoded: bytes = _Reply(status=status).SerializeToString()
    return encoded
