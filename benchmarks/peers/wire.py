"""The few Open Inference Protocol calls that are made of every server, outside the timed load."""

from collections.abc import Sequence
from typing import Any

import grpc

from benchmarks.harness import Arrays
from benchmarks.peers.processes import PeerError
from freshrank.loadgen.requests.payloads import read_outputs
from freshrank_client import _messages as messages
from freshrank_client._codec import INFER_METHOD
from freshrank_client._targets import channel_options
from session_group.tensors import Array

_TIMEOUT_S = 30


def is_ready(address: str, model: str) -> bool:
    try:
        reply = _ask(address, "ModelReady", messages.ModelReadyRequest(name=model).SerializeToString())
    except PeerError:
        return False
    return bool(messages.ModelReadyResponse.FromString(reply).ready)


def version(address: str) -> str:
    return str(messages.ServerMetadataResponse.FromString(_ask(address, "ServerMetadata", b"")).version)


def metadata(address: str, model: str) -> Any:
    request = messages.ModelMetadataRequest(name=model).SerializeToString()
    return messages.ModelMetadataResponse.FromString(_ask(address, "ModelMetadata", request))


def fitted(requests: Sequence[Arrays], ranks: dict[str, int]) -> list[Arrays]:
    """Triton batches only inputs with an axis after the first, so it takes ids as a column. The bytes are the same."""
    return [
        {name: array[:, None] if ranks.get(name) == array.ndim + 1 else array for name, array in request.items()}
        for request in requests
    ]


def scores(address: str, bodies: Sequence[bytes]) -> list[Array]:
    """All are sent at once, so that a server's batching is checked too."""
    with grpc.insecure_channel(address, channel_options(address)) as channel:
        calls = [channel.unary_unary(INFER_METHOD).future(body, timeout=_TIMEOUT_S) for body in bodies]
        try:
            return [read_outputs("grpc", call.result())["score"] for call in calls]
        except grpc.RpcError as error:
            raise PeerError(f"a request failed: {error.code().name}: {error.details()}") from None


def _ask(address: str, method: str, request: bytes) -> bytes:
    with grpc.insecure_channel(address, channel_options(address)) as channel:
        try:
            return bytes(channel.unary_unary(f"/{messages.SERVICE}/{method}")(request, timeout=_TIMEOUT_S))
        except grpc.RpcError as error:
            raise PeerError(f"{method} at {address} failed: {error.code().name}: {error.details()}") from None
