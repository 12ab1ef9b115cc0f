"""The blocking client."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import grpc
import numpy.typing as npt

from freshrank_client import _messages as messages
from freshrank_client._codec import decode_reply, encode_request
from freshrank_client._errors import DeadlineExceededError, NotFoundError, UnavailableError, from_rpc_error
from freshrank_client._results import ModelMetadata, Prediction, TensorMetadata

_METHODS = ("ServerReady", "ModelReady", "ModelMetadata", "ModelInfer")
_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.05


def channel_options(target: str) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", -1),
        # Channels to one target otherwise share a connection, and so a gateway.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 2000),
        # A proxy named in the environment cannot reach this machine's loopback.
        ("grpc.enable_http_proxy", int(not target.startswith(("127.", "localhost:", "[::1]:")))),
    ]


class Client:
    """One connection to a server's gRPC port, such as `"localhost:8001"`. Threads may share it.

    `timeout_s` bounds each call that does not give its own.
    """

    def __init__(self, target: str, *, timeout_s: float = 30) -> None:
        target = target.strip().removeprefix("grpc://").removeprefix("http://").removesuffix("/")
        self._timeout_s = timeout_s
        self._channel = grpc.insecure_channel(target, channel_options(target))
        self._methods = {name: self._channel.unary_unary(f"/{messages.SERVICE}/{name}") for name in _METHODS}

    def predict(
        self,
        model: str,
        inputs: Mapping[str, npt.ArrayLike],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        timeout_s: float | None = None,
    ) -> Prediction:
        """Scores one request: by default all outputs, from the newest version. Strings come back as `bytes`."""
        return decode_reply(self._call("ModelInfer", encode_request(model, inputs, outputs, version), timeout_s))

    def metadata(self, model: str, *, version: int | None = None, timeout_s: float | None = None) -> ModelMetadata:
        request = messages.ModelMetadataRequest(name=model, version="" if version is None else str(version))
        reply = messages.ModelMetadataResponse.FromString(
            self._call("ModelMetadata", request.SerializeToString(), timeout_s)
        )
        versions = tuple(map(int, reply.versions))
        return ModelMetadata(reply.name, versions, reply.platform, _tensors(reply.inputs), _tensors(reply.outputs))

    def is_ready(self, model: str | None = None, *, timeout_s: float | None = None) -> bool:
        """Whether the server, or one model, takes requests. A server that cannot be reached is not ready."""
        try:
            if model is None:
                return bool(messages.ServerReadyResponse.FromString(self._call("ServerReady", b"", timeout_s)).ready)
            request = messages.ModelReadyRequest(name=model).SerializeToString()
            return bool(messages.ModelReadyResponse.FromString(self._call("ModelReady", request, timeout_s)).ready)
        except (UnavailableError, DeadlineExceededError):
            return False

    def wait_for_version(self, model: str, version: int, *, timeout_s: float | None = None) -> int:
        """Waits until `version` or a later one serves, and returns the newest. The server need not be up yet."""
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        deadline, pause_s, seen = time.monotonic() + timeout_s, _FIRST_POLL_S, "the server has not answered"
        while (left_s := deadline - time.monotonic()) > 0:
            try:
                newest = max(self.metadata(model, timeout_s=left_s).versions)
                if newest >= version:
                    return newest
                seen = f"it serves version {newest}"
            except (NotFoundError, UnavailableError) as error:
                seen = str(error)
            except DeadlineExceededError:
                break
            time.sleep(min(pause_s, left_s))
            pause_s = min(pause_s * 1.25, _LONGEST_POLL_S)
        raise DeadlineExceededError(f"model {model!r} did not reach version {version} in {timeout_s:g} s: {seen}")

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: bytes, timeout_s: float | None) -> bytes:
        try:
            reply: bytes = self._methods[method](request, timeout=self._timeout_s if timeout_s is None else timeout_s)
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None
        return reply


def _tensors(tensors: Any) -> tuple[TensorMetadata, ...]:
    return tuple(TensorMetadata(tensor.name, tensor.datatype, tuple(tensor.shape)) for tensor in tensors)
