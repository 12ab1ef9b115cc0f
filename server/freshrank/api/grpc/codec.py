"""ModelInfer messages to calls, and answers to messages."""

import math
from array import array
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from freshrank.api import parameters, protocol
from freshrank.api.grpc.outline import LARGE_BYTES, NOT_A_MESSAGE, Outline, only_names
from freshrank.api.header_cache import HeaderCache
from freshrank.api.options import Limits
from freshrank.service.interface import MAX_LOGGED_ID_CHARACTERS, Answer, Call, ReplyParameters
from freshrank.service.top_k import best_rows
from freshrank_client import _messages as messages
from session_group.errors import InvalidRequestError
from session_group.tensors import DTYPES, MAX_INPUTS, Entry, Layout, Shape

_CACHED_REPLY_HEADERS = 4096
_MAX_CACHED_PARAMETERS = 16
_OUTPUT_TAG = 6 << 3 | 2  # raw_output_contents, which has a length
_PARAMETER = messages.ModelInferRequest.ParametersEntry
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

_Parts: TypeAlias = tuple[bytes, str, tuple[bytes, ...], bytes, bytes]


class _Header(NamedTuple):
    model: str
    version: int | None
    outputs: tuple[str, ...]
    layout: Layout
    sizes: bytes  # the layout's, packed as the native `split` gives them
    classes: dict[str, int] | None


class UncheckedLayoutError(Exception):
    """A request has so many typed values that its shapes should be checked against the model before they are read."""

    def __init__(self, header: _Header, request_id: str, waits_for_version: bool) -> None:
        self.model, self.version, self.layout_key = header.model, header.version, header.layout.key
        self.request_id, self.waits_for_version = request_id, waits_for_version


class GrpcDecoder:
    """`split` is the native transport's shortcut, which saves making an object for each tensor."""

    def __init__(
        self, limits: Limits, split: Callable[[bytes], _Parts | None] | None = None, triton_compatible: bool = False
    ) -> None:
        self._max_string_bytes, self._split, self.triton_compatible = limits.max_string_bytes, split, triton_compatible
        self._headers: HeaderCache[_Header] = HeaderCache()

    def decode(
        self, message: bytes, peer: int, received: float, deadline: float = math.inf, checked: bool = True
    ) -> tuple[Call, str]:
        """The call, and the id that its reply must carry. Unless `checked`, it may raise `UncheckedLayoutError`."""
        parts, header = self._split and self._split(message), None
        if parts:
            key, request_id, entries, sizes, data = parts
            header = self._headers.get(key)
        if header is None or header.sizes != sizes:
            header, request_id, entries, data = self._parse(message, checked)
        model, version, outputs, layout, _, classes = header
        protocol.check_string_lengths(layout, data, self._max_string_bytes)
        logged_id = request_id[:MAX_LOGGED_ID_CHARACTERS]
        call = Call(model, version, outputs, layout.key, data, peer, received, logged_id, deadline)
        call.classes = classes
        if entries:
            short = sum(map(len, entries)) <= parameters.MAX_CACHED_BYTES and len(entries) <= _MAX_CACHED_PARAMETERS
            (_cached_parameters if short else _read_parameters)(entries).apply(call, self.triton_compatible)
        return call, request_id

    def _parse(self, message: bytes, checked: bool) -> tuple[_Header, str, tuple[bytes, ...], bytes]:
        """The header, the id, the parameters and the joined tensors."""
        if len(message) > LARGE_BYTES:
            _check_outline(Outline(message), checked)
        envelope = parse(messages.RequestEnvelope, message)
        request_id, tensors, entries = envelope.id, envelope.tensors[:], tuple(envelope.parameters[:])
        if not tensors:
            request = parse(messages.ModelInferRequest, message)
            header = _read_header(request)
            data = b"".join(map(_pack_contents, header.layout.entries, (tensor.contents for tensor in request.inputs)))
            return header, request_id, entries, data
        envelope.ClearField("id")
        envelope.ClearField("tensors")
        if entries:
            envelope.ClearField("parameters")
        key = envelope.SerializeToString()
        header = self._headers.get(key) or self._learn(key)
        return header, request_id, entries, protocol.join_raw(header.layout, tensors)

    def _learn(self, key: bytes) -> _Header:
        request = parse(messages.ModelInferRequest, key)
        header = _read_header(request)
        for entry, tensor in zip(header.layout.entries, request.inputs, strict=True):
            if tensor.HasField("contents") and tensor.contents.ListFields():
                raise protocol.invalid(entry, "it has contents beside the request's raw_input_contents; send one kind")
        self._headers.put(key, header, len(key), len(request.inputs) + len(request.outputs))
        return header


def encode_reply(call: Call, request_id: str, answer: Answer) -> bytes:
    results = answer.results if call.top is None else best_rows(call.top, answer.results)
    parts = [_reply_header(call.model, answer.version, tuple([tensor[:3] for tensor in results]), answer.parameters)]
    if request_id := request_id or answer.id:  # serialised messages merge when they are joined
        parts.append(messages.ReplyEnvelope(id=request_id).SerializeToString())
    for tensor in results:
        parts += _tensor_prefix(len(tensor.data)), tensor.data
    return b"".join(parts)


def parse(message_type: Any, message: bytes) -> Any:
    try:
        return message_type.FromString(message)
    except DecodeError:
        raise InvalidRequestError(NOT_A_MESSAGE) from None


def names_in(message: bytes) -> tuple[str, str]:
    """The model and the id of a request that could not be decoded, if that much of it can be read."""
    if len(message) > LARGE_BYTES:
        message = only_names(message)
    try:
        model = messages.ModelReadyRequest.FromString(message).name  # the name is field 1 of both
        return model, messages.RequestEnvelope.FromString(message).id
    except DecodeError:
        return "", ""


def _check_outline(outline: Outline, checked: bool) -> None:
    if not outline.has_typed_values:
        return
    request = parse(messages.ModelInferRequest, outline.rest)
    request.inputs.extend([parse(messages.ModelInferRequest.InferInputTensor, tensor) for tensor in outline.inputs])
    header = _read_header(request)
    if not checked:
        entries = tuple(parse(messages.RequestEnvelope, outline.rest).parameters)
        raise UncheckedLayoutError(header, request.id, _read_parameters(entries).defers_layout)
    outline.check_counts(header.layout)


def _read_parameters(entries: tuple[bytes, ...]) -> parameters.Parameters:
    if len(entries) > MAX_INPUTS:
        raise InvalidRequestError(f"the request has {len(entries)} parameters; the limit is {MAX_INPUTS}")
    values = {}
    for encoded in entries:
        entry = parse(_PARAMETER, encoded)
        for _, value in entry.value.ListFields():
            values[entry.key] = value
    return parameters.read_parameters(values)


_cached_parameters = lru_cache(parameters.CACHED)(_read_parameters)


def _read_header(request: Any) -> _Header:
    version = protocol.parse_version(request.model_version)
    outputs, layout = protocol.read_outputs(request.outputs), protocol.read_layout(request.inputs)
    classes = parameters.read_classes({one.name: _values(one.parameters) for one in request.outputs})
    return _Header(request.model_name, version, outputs, layout, array("q", layout.sizes).tobytes(), classes)


def _values(given: Any) -> dict[str, Any]:
    return {name: value for name in given for _, value in given[name].ListFields()}


def _pack_contents(entry: Entry, contents: Any) -> bytes:
    field = _CONTENTS.get(entry.datatype)
    if field is None:
        raise protocol.invalid(entry, f"{entry.datatype} has no typed contents; send it in raw_input_contents")
    for other, _ in contents.ListFields():
        if other.name != field:
            raise protocol.invalid(entry, f"{entry.datatype} values go in {field}, not {other.name}")
    protocol.check_count(entry, len(getattr(contents, field)))
    values = getattr(contents, field)[:]
    dtype = DTYPES[entry.datatype]
    if dtype.kind == "O":
        return protocol.pack_strings(values)
    return protocol.pack_integers(entry, values) if dtype.kind in "iu" else np.array(values, dtype).tobytes()


@lru_cache(_CACHED_REPLY_HEADERS)
def _reply_header(
    model: str, version: int, outputs: tuple[tuple[str, str, Shape], ...], given: ReplyParameters
) -> bytes:
    header = messages.ModelInferResponse(model_name=model, model_version=str(version))
    for name, datatype, shape in outputs:
        header.outputs.add(name=name, datatype=datatype, shape=shape)
    for name, value in given:
        setattr(header.parameters[name], "string_param" if isinstance(value, str) else "int64_param", value)
    encoded: bytes = header.SerializeToString()
    return encoded


@lru_cache(_CACHED_REPLY_HEADERS)
def _tensor_prefix(size: int) -> bytes:
    """What protobuf writes in front of an output's bytes: the field's tag, and their number in base 128."""
    digits = [size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([_OUTPUT_TAG, *(digit | 0x80 for digit in digits[:-1]), digits[-1]])
