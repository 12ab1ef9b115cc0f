"""gRPC's health service. It needs no token, but only a caller who has the token learns which models exist."""

import asyncio
from collections.abc import Callable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_health.v1 import health_pb2

from freshrank.api.grpc.codec import parse
from freshrank.runtime.waiting import first_of
from freshrank.service.interface import Service
from freshrank_client import _messages as messages
from session_group.errors import NotFoundError, UnavailableError

SERVICE = "grpc.health.v1.Health"
LIVENESS = "liveness"
_WATCH_INTERVAL_S = 0.1
_Reply = health_pb2.HealthCheckResponse


class Health:
    """The empty name and the inference service's stand for readiness, `liveness` for that, and others for models."""

    def __init__(self, service: Service, closing: asyncio.Event, max_watches: int) -> None:
        self._service, self._closing = service, closing
        self._watches, self._max_watches = 0, max_watches

    async def check(self, message: bytes, trusted: bool) -> Any:
        return _Reply(status=await self._status(_name_in(message), trusted))

    async def list_all(self, message: bytes, trusted: bool) -> Any:
        models = [model.name for model in await self._service.summaries()] if trusted else []
        pool = descriptor_pool.DescriptorPool()
        pool.Add(described_file())
        reply: Any = message_factory.GetMessageClass(pool.FindMessageTypeByName("grpc.health.v1.HealthListResponse"))()
        for name in ("", messages.SERVICE, LIVENESS, *models):
            reply.statuses[name].status = await self._status(name, trusted=False)
        return reply

    async def watch(self, message: bytes, trusted: bool, send: Callable[[bytes], None]) -> None:
        if self._watches >= self._max_watches:
            raise UnavailableError(f"{self._max_watches} watches are open; close some or raise --max-connections")
        self._watches += 1
        try:
            await self._follow(_name_in(message), trusted, send)
        finally:
            self._watches -= 1

    async def _follow(self, name: str, trusted: bool, send: Callable[[bytes], None]) -> None:
        sent = None
        while True:
            try:
                status = _Reply.NOT_SERVING if self._closing.is_set() else await self._status(name, trusted)
            except NotFoundError:
                status = _Reply.SERVICE_UNKNOWN
            if status != sent:
                send(_Reply(status=(sent := status)).SerializeToString())
            if self._closing.is_set() and sent == _Reply.NOT_SERVING:
                return
            await first_of(self._closing, timeout_s=_WATCH_INTERVAL_S)

    async def _status(self, name: str, trusted: bool) -> Any:
        try:
            if name == LIVENESS:
                return _Reply.NOT_SERVING if await self._service.why_not_live() else _Reply.SERVING
            if name not in ("", messages.SERVICE):
                await self._service.metadata(name, None)
            return _Reply.NOT_SERVING if await self._service.why_not_ready() else _Reply.SERVING
        except UnavailableError:
            return _Reply.NOT_SERVING
        except NotFoundError:
            if trusted:
                raise
            return _Reply.NOT_SERVING


def described_file() -> Any:
    """The library's description of the service, with the method List added if it is too old to have it."""
    file = descriptor_pb2.FileDescriptorProto.FromString(health_pb2.DESCRIPTOR.serialized_pb)
    if "HealthListResponse" in health_pb2.DESCRIPTOR.message_types_by_name:
        return file
    field = descriptor_pb2.FieldDescriptorProto
    file.message_type.add(name="HealthListRequest")
    reply = file.message_type.add(name="HealthListResponse")
    entry = reply.nested_type.add(name="StatusesEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, label=field.LABEL_OPTIONAL, type=field.TYPE_STRING)
    for message, name, number, label, kind in (
        (entry, "value", 2, field.LABEL_OPTIONAL, "HealthCheckResponse"),
        (reply, "statuses", 1, field.LABEL_REPEATED, "HealthListResponse.StatusesEntry"),
    ):
        message.field.add(
            name=name, number=number, label=label, type=field.TYPE_MESSAGE, type_name=f".{file.package}.{kind}"
        )
    file.service[0].method.add(
        name="List", input_type=f".{file.package}.HealthListRequest", output_type=f".{file.package}.HealthListResponse"
    )
    return file


def _name_in(message: bytes) -> str:
    return str(parse(health_pb2.HealthCheckRequest, message).service)
