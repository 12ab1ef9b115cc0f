"""ModelInfer messages to calls, and answers to messages."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from freshrank.api import protocol
from freshrank.api.header_cache import HeaderCache
from freshrank.service.interface import Answer, Call
from freshrank_client import _messages as messages
from session_group.errors import InvalidRequestError
from session_group.tensors import DTYPES, Entry, Layout, Shape

_CACHED_REPLY_HEADERS = 4096
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


class _Header(NamedTuple):
    model: str
    version: int | None
    outputs: tuple[str, ...]
    layout: Layout


class GrpcDecoder:
    def __init__(self) -> None:
        self._headers: HeaderCache[_Header] = HeaderCache()

    def decode(self, message: bytes, peer: int, received: float) -> tuple[Call, str]:
        """The call, and the id that its reply must carry."""
        envelope = parse(messages.RequestEnvelope, message)
        request_id, tensors = envelope.id, envelope.tensors[:]
        if tensors:
            envelope.ClearField("id")
            envelope.ClearField("tensors")
            key = envelope.SerializeToString()
            model, version, outputs, layout = self._headers.get(key) or self._learn(key)
            data = protocol.join_raw(layout, tensors)
        else:
            request = parse(messages.ModelInferRequest, message)
            model, version, outputs, layout = _read_header(request)
            data = b"".join(map(_pack_contents, layout.entries, (tensor.contents for tensor in request.inputs)))
        return Call(model, version, outputs, layout.key, data, peer, received), request_id

    def _learn(self, key: bytes) -> _Header:
        request = parse(messages.ModelInferRequest, key)
        header = _read_header(request)
        for entry, tensor in zip(header.layout.entries, request.inputs, strict=True):
            if tensor.HasField("contents") and tensor.contents.ListFields():
                raise protocol.invalid(entry, "it has contents beside the request's raw_input_contents; send one kind")
        self._headers.put(key, header, len(key), len(request.inputs) + len(request.outputs))
        return header


def encode_reply(model: str, request_id: str, answer: Answer) -> bytes:
    results = answer.results
    envelope = messages.ReplyEnvelope(
        model_version=str(answer.version), id=request_id, tensors=[tensor.data for tensor in results]
    )
    body: bytes = envelope.SerializeToString()
    return _reply_header(model, tuple([tensor[:3] for tensor in results])) + body


def parse(message_type: Any, message: bytes) -> Any:
    try:
        return message_type.FromString(message)
    except DecodeError:
        raise InvalidRequestError("the request is not a valid protobuf message for this method") from None


def model_named_in(message: bytes) -> str:
    """The model of a request that could not be decoded, if that much of it can be read."""
    try:
        return str(messages.ModelReadyRequest.FromString(message).name)  # the name is field 1 of both
    except DecodeError:
        return ""


def _read_header(request: Any) -> _Header:
    version = protocol.parse_version(request.model_version)
    outputs = protocol.read_outputs(request.outputs)
    return _Header(request.model_name, version, outputs, protocol.read_layout(request.inputs))


def _pack_contents(entry: Entry, contents: Any) -> bytes:
    field = _CONTENTS.get(entry.datatype)
    if field is None:
        raise protocol.invalid(entry, f"{entry.datatype} has no typed contents; send it in raw_input_contents")
    for other, _ in contents.ListFields():
        if other.name != field:
            raise protocol.invalid(entry, f"{entry.datatype} values go in {field}, not {other.name}")
    values = getattr(contents, field)[:]
    protocol.check_count(entry, len(values))
    dtype = DTYPES[entry.datatype]
    if dtype.kind == "O":
        return protocol.pack_strings(values)
    return protocol.pack_integers(entry, values) if dtype.kind in "iu" else np.array(values, dtype).tobytes()


@lru_cache(_CACHED_REPLY_HEADERS)
def _reply_header(model: str, outputs: tuple[tuple[str, str, Shape], ...]) -> bytes:
    header = messages.ModelInferResponse(model_name=model)
    for name, datatype, shape in outputs:
        header.outputs.add(name=name, datatype=datatype, shape=shape)
    encoded: bytes = header.SerializeToString()
    return encoded
