"""Requests as ready-made bytes for each protocol, and the replies of any server as arrays."""

import mmap
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote as quote_url

import msgspec
import numpy as np

from freshrank.loadgen.spec import Protocol
from freshrank_client import Tls
from freshrank_client import _messages as messages
from freshrank_client._codec import encode_request
from session_group.tensors import DTYPES, Array, Entry, Tensor, datatype_of, decode, encode, pack

LENGTH = struct.Struct("<I")  # before the first part of a payload or reply that has two


@dataclass(frozen=True)
class Route:
    """How requests reach a model."""

    protocol: Protocol
    address: str  # `host:port`, or in process the model's path
    model: str
    timeout_s: float = 5
    parameters: Mapping[str, bool | int | str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # with names in lower case
    overrides: tuple[str, ...] = ()  # in process only, as is the device
    device: str | None = None
    tls: Tls | None = None

    @property
    def host_and_port(self) -> tuple[str, int]:
        host, _, port = self.address.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def model_path(self) -> str:
        return f"/v2/models/{quote_url(self.model, safe='')}"


class Payloads:
    """A file of serialised requests, mapped once however many processes send them."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, prot=mmap.PROT_READ)
        self._starts: list[int] = np.load(path.with_suffix(".npy")).tolist()

    def __getitem__(self, index: int) -> bytes:
        return self._data[self._starts[index] : self._starts[index + 1]]


def write_payloads(path: Path, route: Route, requests: Iterable[Mapping[str, Array]]) -> None:
    with path.open("wb") as file:
        sizes = [file.write(_serialise(route, request)) for request in requests]
    np.save(path.with_suffix(".npy"), np.cumsum([0, *sizes]))


def read_outputs(protocol: Protocol, reply: bytes) -> dict[str, Array]:
    if protocol == "in-process":
        return {tensor.name: tensor.array() for tensor in msgspec.msgpack.decode(reply, type=list[Tensor])}
    return _grpc_outputs(reply) if protocol == "grpc" else _http_outputs(reply)


def _serialise(route: Route, request: Mapping[str, Array]) -> bytes:
    if route.protocol == "in-process":
        layout, data = pack(request)
        return LENGTH.pack(len(layout.key)) + layout.key + data
    if route.protocol != "grpc":
        return _http_request(route, request)
    extra = messages.ModelInferRequest()
    for name, value in route.parameters.items():
        kind = "bool" if isinstance(value, bool) else "int64" if isinstance(value, int) else "string"
        setattr(extra.parameters[name], f"{kind}_param", value)
    return bytes(extra.SerializeToString()) + encode_request(route.model, request)  # joined messages merge


def _http_request(route: Route, request: Mapping[str, Array]) -> bytes:
    binary = route.protocol == "http"
    tensors = [encode(array) if binary else b"" for array in request.values()]
    inputs = [
        {"name": name, "datatype": datatype_of(array), "shape": array.shape}
        | ({"parameters": {"binary_data_size": len(data)}} if binary else {"data": array.ravel().tolist()})
        for (name, array), data in zip(request.items(), tensors, strict=True)
    ]
    parameters = {**route.parameters, **({"binary_data_output": True} if binary else {})}
    document = msgspec.json.encode({"inputs": inputs} | ({"parameters": parameters} if parameters else {}))
    body = b"".join([document, *tensors])
    headers = {
        "host": route.address,
        "content-type": "application/octet-stream" if binary else "application/json",
        **route.headers,
        "content-length": len(body),
        **({"inference-header-content-length": len(document)} if binary else {}),
    }
    lines = [f"POST {route.model_path}/infer HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def _grpc_outputs(reply: bytes) -> dict[str, Array]:
    response, arrays = messages.ModelInferResponse.FromString(reply), {}
    for position, output in enumerate(response.outputs):
        entry = Entry(output.name, output.datatype, tuple(output.shape))
        if response.raw_output_contents:
            arrays[entry.name] = decode(entry, response.raw_output_contents[position])[0]
        else:
            arrays[entry.name] = _typed(entry, [item for _, items in output.contents.ListFields() for item in items])
    return arrays


def _http_outputs(reply: bytes) -> dict[str, Array]:
    position, arrays = LENGTH.size + LENGTH.unpack_from(reply)[0], {}
    for output in msgspec.json.decode(reply[LENGTH.size : position])["outputs"]:
        entry = Entry(output["name"], output["datatype"], tuple(output["shape"]))
        if "data" in output:
            arrays[entry.name] = _typed(entry, output["data"])
        else:
            arrays[entry.name], position = decode(entry, reply, position)
    return arrays


def _typed(entry: Entry, values: list[Any]) -> Array:
    array = np.array(values, DTYPES[entry.datatype])
    if entry.datatype == "BYTES":
        array = np.array([item.encode() if isinstance(item, str) else item for item in array.flat], object)
    return array.reshape(entry.shape)
