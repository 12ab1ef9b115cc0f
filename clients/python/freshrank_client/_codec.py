"""ModelInfer requests and replies as bytes. It touches no channel, so requests can be serialised ahead of time.

Calls of one kind share a header (names, datatypes and shapes), which is built or parsed once.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
from google.protobuf.message import DecodeError

from freshrank_client import _messages as messages
from freshrank_client._errors import InvalidRequestError, ServerError
from freshrank_client._results import Array, ModelMetadata, Prediction, TensorMetadata

INFER_METHOD = f"/{messages.SERVICE}/ModelInfer"

_CACHED_HEADERS = 1024
_FEATURE_VERSION = "feature_version."
_LENGTH = struct.Struct("<I")
_STRING_KINDS = "OUST"
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}

_Signature = tuple[tuple[str, np.dtype[Any], tuple[int, ...]], ...]


def encode_request(
    model: str,
    inputs: Mapping[str, npt.ArrayLike],
    outputs: Sequence[str] = (),
    version: int | None = None,
    parameters: Sequence[tuple[str, int | str]] = (),
) -> bytes:
    arrays = {name: value if type(value) is np.ndarray else as_array(name, value) for name, value in inputs.items()}
    signature = tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])
    header, plain = _request_header(model, version, signature, (outputs,) if type(outputs) is str else tuple(outputs))
    tensors = [array.tobytes() for array in arrays.values()] if plain else [_to_wire(*item) for item in arrays.items()]
    body: bytes = messages.RequestEnvelope(tensors=tensors).SerializeToString()
    return header + _parameters(tuple(parameters)) + body if parameters else header + body


def decode_reply(reply: bytes) -> Prediction:
    try:
        envelope = messages.ReplyEnvelope.FromString(reply)
        version, request_id, tensors = int(envelope.model_version), envelope.id, envelope.tensors[:]
        for field in ("model_version", "id", "tensors"):
            envelope.ClearField(field)
        header, served_by, features = _reply_header(envelope.SerializeToString())
        outputs = {
            name: _from_wire(datatype, data).reshape(shape)
            for (name, datatype, shape), data in zip(header, tensors, strict=True)
        }
    except (DecodeError, KeyError, ValueError, struct.error) as error:
        raise ServerError(f"the reply cannot be read: {error!r}") from error
    prediction = Prediction(outputs, version, served_by)
    prediction.request_id = request_id
    if features:
        prediction.feature_versions.update(features)
    return prediction


def decode_metadata(reply: bytes) -> ModelMetadata:
    try:
        model = messages.ModelMetadataResponse.FromString(reply)
        versions = tuple(map(int, model.versions))
    except (DecodeError, ValueError) as error:
        raise ServerError(f"the reply cannot be read: {error!r}") from error
    inputs, outputs = (
        tuple(TensorMetadata(tensor.name, tensor.datatype, tuple(tensor.shape)) for tensor in tensors)
        for tensors in (model.inputs, model.outputs)
    )
    optional = tuple(tensor.name for tensor in inputs if f"optional.{tensor.name}" in model.properties)
    return ModelMetadata(model.name, versions, model.platform, inputs, outputs, optional)


def as_array(name: str, value: npt.ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidRequestError(f"input {name!r} is not a rectangular array: {error}") from None
    # NumPy's fixed-width strings drop trailing zero bytes.
    return np.asarray(value, object) if array.dtype.kind in "US" else array


@lru_cache(_CACHED_HEADERS)
def _request_header(
    model: str, version: int | None, signature: _Signature, outputs: tuple[str, ...]
) -> tuple[bytes, bool]:
    """The header, and whether every array's memory is already its wire form."""
    header = messages.ModelInferRequest(model_name=model, model_version="" if version is None else str(version))
    for name, dtype, shape in signature:
        datatype = "BYTES" if dtype.kind in _STRING_KINDS else _DATATYPES.get(dtype.newbyteorder("<"))
        if datatype is None:
            raise InvalidRequestError(f"input {name!r}: type {dtype} cannot be sent; use numbers, booleans or strings")
        header.inputs.add(name=name, datatype=datatype, shape=shape)
    for name in outputs:
        header.outputs.add(name=name)
    return header.SerializeToString(), all(dtype in _DATATYPES for _, dtype, _ in signature)


@lru_cache(_CACHED_HEADERS)
def _parameters(parameters: tuple[tuple[str, int | str], ...]) -> bytes:
    """Serialised messages merge when joined, so a new `min_version` does not cost a new header."""
    message = messages.ModelInferRequest()
    for name, value in parameters:
        setattr(message.parameters[name], "string_param" if isinstance(value, str) else "int64_param", value)
    data: bytes = message.SerializeToString(deterministic=True)
    return data


@lru_cache(_CACHED_HEADERS)
def _reply_header(header: bytes) -> tuple[tuple[tuple[str, str, tuple[int, ...]], ...], str | None, dict[str, int]]:
    """The outputs, the model that a route chose, and the versions of feature sets."""
    reply = messages.ModelInferResponse.FromString(header)
    outputs = tuple((output.name, output.datatype, tuple(output.shape)) for output in reply.outputs)
    features = {
        name.removeprefix(_FEATURE_VERSION): value.int64_param
        for name, value in reply.parameters.items()
        if name.startswith(_FEATURE_VERSION)
    }
    return outputs, reply.parameters["served_by"].string_param or None, features


def _to_wire(name: str, array: Array) -> bytes:
    if array.dtype.kind not in _STRING_KINDS:
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    parts: list[bytes] = []
    for item in array.ravel().tolist():
        if not isinstance(item, str | bytes):
            raise InvalidRequestError(f"input {name!r}: {item!r} is not a string; give numbers a numeric dtype")
        data = item.encode() if isinstance(item, str) else item
        parts += _LENGTH.pack(len(data)), data
    return b"".join(parts)


def _from_wire(datatype: str, data: bytes) -> Array:
    if datatype != "BYTES":
        return np.frombuffer(bytearray(data), _DTYPES[datatype])  # a bytearray, so that callers may write to it
    items, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(data[start:end])
    return np.array(items, object)
