"""What both transports share: the version that a caller means, and a model's status and signature as messages."""

from typing import Any, NamedTuple

from freshrank.api.tensorflow import messages
from freshrank.service.interface import Service
from freshrank.service.status import ModelMetadata
from session_group.errors import InvalidRequestError
from session_group.tensors import quote

DEFAULT_SIGNATURE = "serving_default"


class ModelSpec(NamedTuple):
    name: str
    version: int | None = None
    label: str | None = None


async def find_version(service: Service, spec: ModelSpec) -> int | None:
    """None for the newest."""
    if spec.label is None:
        return spec.version
    labels = (await service.metadata(spec.name, None)).version_labels
    if spec.label not in labels:
        raise InvalidRequestError(
            f"model {quote(spec.name)} has no version label {quote(spec.label)}; "
            f"its setting version_labels has {', '.join(map(quote, labels)) or 'none'}"
        )
    return version if isinstance(version := labels[spec.label], int) else None


def check_signature(metadata: ModelMetadata, signature: str) -> None:
    """An export holds one signature. To answer for any name would give another signature's callers wrong scores."""
    if signature not in ("", DEFAULT_SIGNATURE, *metadata.signature_names):
        raise InvalidRequestError(
            f"model {quote(metadata.name)} has no signature {quote(signature)}; "
            "if its export was made from that one, add the name to its setting signature_names"
        )


async def read_status(service: Service, spec: ModelSpec) -> Any:
    """A GetModelStatusResponse, with the newest version first."""
    metadata, version = await _describe(service, spec)
    versions = map(int, reversed(metadata.versions)) if spec.version is None and spec.label is None else [version]
    return messages.GetModelStatusResponse(
        model_version_status=[{"version": number, "state": "AVAILABLE", "status": {}} for number in versions]
    )


async def read_signatures(service: Service, spec: ModelSpec) -> tuple[int, Any]:
    """The version, and its SignatureDefMap."""
    metadata, version = await _describe(service, spec)
    signature: dict[str, Any] = {"method_name": "tensorflow/serving/predict"}
    for role, tensors in ("inputs", metadata.inputs), ("outputs", metadata.outputs):
        signature[role] = {
            tensor.name: {
                "name": tensor.name,
                "dtype": messages.BY_DATATYPE[tensor.datatype].name,
                "tensor_shape": {"dim": [{"size": size} for size in tensor.shape]},
            }
            for tensor in tensors
        }
    names = DEFAULT_SIGNATURE, *metadata.signature_names
    return version, messages.SignatureDefMap(signature_def=dict.fromkeys(names, signature))


async def _describe(service: Service, spec: ModelSpec) -> tuple[ModelMetadata, int]:
    metadata = await service.metadata(spec.name, version := await find_version(service, spec))
    return metadata, int(metadata.versions[-1]) if version is None else version
