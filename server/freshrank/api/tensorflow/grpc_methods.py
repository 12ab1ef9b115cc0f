"""PredictionService and ModelService. The gRPC port's handlers have checked the token."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from freshrank.api.grpc.added_protocol import Arrival
from freshrank.api.grpc.budget import Budget
from freshrank.api.grpc.codec import parse
from freshrank.api.http.large_bodies import LARGE_BYTES, run_for_size
from freshrank.api.options import Limits
from freshrank.api.tensorflow import messages, outline, tensor_codec
from freshrank.api.tensorflow.model_spec import (
    DEFAULT_SIGNATURE,
    ModelSpec,
    check_signature,
    find_version,
    read_signatures,
    read_status,
)
from freshrank.service.interface import Call, Outcome, Service, resolve_futures
from session_group.errors import FreshrankError, InvalidRequestError, UnavailableError

_SIGNATURES = "signature_def"


class GrpcMethods:
    """An `AddedProtocol`."""

    def __init__(self, service: Service, limits: Limits) -> None:
        self._service, self._decoder = service, tensor_codec.TensorDecoder(limits)
        self._submit = service.submitter(_deliver)
        self.file = messages.FILE
        self.infer_path = f"/{messages.PACKAGE}.PredictionService/Predict"
        self.questions: dict[str, Callable[[bytes], Awaitable[Any]]] = {
            f"/{messages.PACKAGE}.PredictionService/GetModelMetadata": self._metadata,
            f"/{messages.PACKAGE}.ModelService/GetModelStatus": self._status,
        }

    async def infer(self, message: bytes, arrival: Arrival, budget: Budget) -> bytes:
        """A call's bytes count until the model lets go of it, even if its caller has gone."""
        held, waiting = contextlib.ExitStack(), asyncio.get_running_loop().create_future()
        try:
            call, signature = await self._decode(
                message, arrival, lambda size: held.enter_context(budget.holding(size))
            )
            if (refusal := self._submit(call, (waiting, held))) is not None:
                raise refusal.without_frames()
        except BaseException:
            held.close()
            raise
        try:
            answer = await waiting
        except asyncio.CancelledError:
            self._service.abandon(call)
            raise
        finally:
            del waiting  # or its error, this frame and the request's data would form a cycle
        size = sum([len(tensor.data) for tensor in answer.results])
        return await run_for_size(
            size, tensor_codec.encode_reply, call.model, answer.version, signature, answer.results
        )

    async def _decode(self, message: bytes, arrival: Arrival, hold: Callable[[int], None]) -> tuple[Call, str]:
        service, model, large = self._service, "", len(message) > LARGE_BYTES
        try:
            if large:
                request = await run_for_size(len(message), outline.read_model_spec, message)
            else:
                request = parse(messages.PredictRequest, message)
            model, signature = request.model_spec.name, request.model_spec.signature_name or DEFAULT_SIGNATURE
            hold(len(message))
            version = await find_version(service, _spec(request))
            if signature != DEFAULT_SIGNATURE:
                check_signature(await service.metadata(model, version), signature)
            if large:
                request = await self._parse_large(message, model, version)
            outputs, (layout, tensors, size) = tensor_codec.read_outputs(request), self._decoder.read_layout(request)
            if size > LARGE_BYTES and not large:
                await service.check_layout(model, version, layout.key)
            hold(max(size - len(message), 0))
            data = await run_for_size(max(size, len(message)), self._decoder.pack, layout, tensors)
        except FreshrankError as error:
            with contextlib.suppress(UnavailableError):
                await service.count_refusal(model, error)
            raise
        call = Call(model, version, outputs, layout.key, data, arrival.peer, arrival.received)
        call.deadline, call.trace = arrival.deadline, arrival.trace
        return call, signature

    async def _parse_large(self, message: bytes, model: str, version: int | None) -> Any:
        """Its values are parsed only once the model has accepted their shapes."""
        layout, _, _ = self._decoder.read_layout(await run_for_size(len(message), outline.read_shapes, message))
        await self._service.check_layout(model, version, layout.key)
        await run_for_size(len(message), outline.check_counts, message, layout)
        return await run_for_size(len(message), parse, messages.PredictRequest, message)

    async def _metadata(self, message: bytes) -> Any:
        request = parse(messages.GetModelMetadataRequest, message)
        if set(request.metadata_field) != {_SIGNATURES}:
            raise InvalidRequestError(f'metadata_field must be ["{_SIGNATURES}"]')
        version, signatures = await read_signatures(self._service, spec := _spec(request))
        reply = messages.GetModelMetadataResponse(model_spec={"name": spec.name, "version": {"value": version}})
        reply.metadata[_SIGNATURES].Pack(signatures)
        return reply

    async def _status(self, message: bytes) -> Any:
        return await read_status(self._service, _spec(parse(messages.GetModelStatusRequest, message)))


def _deliver(outcomes: list[tuple[Call, Any, Outcome]]) -> None:
    for call, (waiting, held), outcome in outcomes:
        held.close()
        resolve_futures([(call, waiting, outcome)])


def _spec(request: Any) -> ModelSpec:
    spec = request.model_spec
    if not spec.name:
        raise InvalidRequestError("the request has no model_spec.name")
    version = spec.version.value if spec.HasField("version") else None
    return ModelSpec(spec.name, version, spec.version_label if spec.HasField("version_label") else None)
