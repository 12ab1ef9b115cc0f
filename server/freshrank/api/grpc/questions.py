"""The inference service's methods that ask about models, or load and unload them. Each takes its request's bytes."""

from typing import Any

import msgspec

from freshrank.api import extensions, protocol
from freshrank.api.grpc import codec
from freshrank.service.interface import Service
from freshrank_client import _messages as messages
from session_group.errors import NotFoundError, UnavailableError


class Questions:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def server_live(self, message: bytes) -> Any:
        return messages.ServerLiveResponse(live=await self._service.why_not_live() is None)

    async def server_ready(self, message: bytes) -> Any:
        return messages.ServerReadyResponse(ready=await self._service.why_not_ready() is None)

    async def server_metadata(self, message: bytes) -> Any:
        return messages.ServerMetadataResponse(**protocol.SERVER_METADATA)

    async def model_ready(self, message: bytes) -> Any:
        request = codec.parse(messages.ModelReadyRequest, message)
        try:
            await self._service.metadata(request.name, protocol.parse_version(request.version))
        except (NotFoundError, UnavailableError):
            return messages.ModelReadyResponse(ready=False)
        return messages.ModelReadyResponse(ready=True)

    async def model_metadata(self, message: bytes) -> Any:
        request = codec.parse(messages.ModelMetadataRequest, message)
        metadata = await self._service.metadata(request.name, protocol.parse_version(request.version))
        fields = msgspec.to_builtins(msgspec.structs.replace(metadata, version_labels={}, signature_names=()))
        optional = [tensor["name"] for tensor in fields["inputs"] if tensor.pop("optional", False)]
        return messages.ModelMetadataResponse(**fields, properties={f"optional.{name}": "true" for name in optional})

    async def model_config(self, message: bytes) -> Any:
        request = codec.parse(messages.ModelConfigRequest, message)
        config = await extensions.model_config(self._service, request.name, request.version)
        return messages.ModelConfigResponse(config=config)

    async def statistics(self, message: bytes) -> Any:
        request = codec.parse(messages.ModelStatisticsRequest, message)
        statistics = await extensions.statistics(self._service, request.name, request.version)
        return messages.ModelStatisticsResponse(**statistics)

    async def repository_index(self, message: bytes) -> Any:
        request = codec.parse(messages.RepositoryIndexRequest, message)
        return messages.RepositoryIndexResponse(models=await extensions.repository_index(self._service, request.ready))

    async def load_model(self, message: bytes) -> Any:
        request = codec.parse(messages.RepositoryModelLoadRequest, message)
        await extensions.control_model(self._service, request.model_name, True, request.parameters)
        return messages.RepositoryModelLoadResponse()

    async def unload_model(self, message: bytes) -> Any:
        request = codec.parse(messages.RepositoryModelUnloadRequest, message)
        await extensions.control_model(self._service, request.model_name, False, request.parameters)
        return messages.RepositoryModelUnloadResponse()
