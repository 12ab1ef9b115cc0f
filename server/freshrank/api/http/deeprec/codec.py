"""DeepRec's PredictRequest and PredictResponse, to and from tensors."""

from collections.abc import Collection, Iterable
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from freshrank.api import protocol
from session_group.errors import InvalidRequestError
from session_group.tensors import DTYPES, MAX_INPUTS, MAX_RANK, Entry, Layout, Tensor, quote

NOT_A_REQUEST = "the body is not a serialised PredictRequest; JSON goes to /v2/models/{model}/infer"

_POOL = descriptor_pool.DescriptorPool()
_DESCRIPTORS = files("freshrank.api.http.deeprec").joinpath("deeprec.binpb").read_bytes()
_POOL.AddSerializedFile(descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS).file[0].SerializeToString())
PredictRequest: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("freshrank.deeprec.PredictRequest"))
PredictResponse: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("freshrank.deeprec.PredictResponse"))


class _Type(NamedTuple):
    number: int
    name: str
    datatype: str
    field: str


_TYPES = (
    _Type(1, "DT_FLOAT", "FP32", "float_val"),
    _Type(2, "DT_DOUBLE", "FP64", "double_val"),
    _Type(3, "DT_INT32", "INT32", "int_val"),
    _Type(4, "DT_UINT8", "UINT8", "int_val"),
    _Type(5, "DT_INT16", "INT16", "int_val"),
    _Type(6, "DT_INT8", "INT8", "int_val"),
    _Type(7, "DT_STRING", "BYTES", "string_val"),
    _Type(9, "DT_INT64", "INT64", "int64_val"),
    _Type(10, "DT_BOOL", "BOOL", "bool_val"),
    _Type(17, "DT_UINT16", "UINT16", "int_val"),
)
_BY_NUMBER = {kind.number: kind for kind in _TYPES}
_BY_DATATYPE = {kind.datatype: kind for kind in _TYPES}
# Outputs that DeepRec's clients cannot read go in the next wider type.
_WIDER = {"FP16": "FP32", "UINT8": "INT32", "UINT16": "INT32", "UINT32": "INT64", "UINT64": "INT64"}


def parse_request(body: bytes) -> Any:
    try:
        request = PredictRequest.FromString(body)
    except DecodeError:
        raise InvalidRequestError(NOT_A_REQUEST) from None
    for role, names in ("inputs", request.inputs), ("outputs", request.output_filter):
        if len(names) > MAX_INPUTS:
            raise InvalidRequestError(f"the request has {len(names)} {role}; the limit is {MAX_INPUTS}")
    return request


def model_name_for(name: str, known: Collection[str]) -> str:
    """TensorFlow calls one tensor both `x` and `x:0`, and an export keeps either."""
    if name in known:
        return name
    other = name[:-2] if name.endswith(":0") else f"{name}:0"
    return other if other in known else name


def read_layout(request: Any, known: Collection[str]) -> Layout:
    # A map has no order, and requests share a cached binding only if their layouts are equal.
    return Layout(_entry(model_name_for(name, known), array) for name, array in sorted(request.inputs.items()))


def pack_inputs(request: Any, layout: Layout) -> bytes:
    arrays = sorted(request.inputs.items())
    return b"".join([_pack(entry, array) for entry, (_, array) in zip(layout.entries, arrays, strict=True)])


def encode_reply(outputs: Iterable[tuple[str, Tensor]]) -> bytes:
    reply = PredictResponse()
    for name, tensor in outputs:
        values, kind = tensor.array().ravel(), _BY_DATATYPE[_WIDER.get(tensor.datatype, tensor.datatype)]
        if tensor.datatype == "UINT64" and values.max(initial=0) >= 2**63:
            raise InvalidRequestError(
                f"output {quote(name)}: {values.max()} is outside DT_INT64; leave it out with output_filter, "
                "or use /v2/models/{model}/infer"
            )
        array = reply.outputs[name]
        array.dtype = kind.number
        array.array_shape.dim.extend(tensor.shape)
        getattr(array, kind.field).extend(values.tolist())
    body: bytes = reply.SerializeToString()
    return body


def _entry(name: str, array: Any) -> Entry:
    kind, sizes = _BY_NUMBER.get(array.dtype), array.array_shape.dim
    if kind is None:
        names = ", ".join(kind.name for kind in _TYPES)
        raise InvalidRequestError(f"input {quote(name)}: dtype {array.dtype} is not one of {names}")
    if len(sizes) > MAX_RANK:
        raise InvalidRequestError(f"input {quote(name)}: the shape has {len(sizes)} axes; the limit is {MAX_RANK}")
    return Entry(name, kind.datatype, tuple(sizes))


def _pack(entry: Entry, array: Any) -> bytes:
    field = _BY_NUMBER[array.dtype].field
    values = getattr(array, field)
    try:
        protocol.check_count(entry, len(values))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error} in {field}") from None
    if field == "string_val":
        return protocol.pack_strings(values)
    if field == "int_val" and entry.datatype != "INT32":
        return protocol.pack_integers(entry, values[:])
    return np.asarray(values, DTYPES[entry.datatype]).tobytes()
