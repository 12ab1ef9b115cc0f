"""The body of an HTTP inference request to a call, and an answer to a body: JSON, with or without binary tensors."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from freshrank.api import parameters, protocol
from freshrank.api.header_cache import HeaderCache
from freshrank.api.http import json_tensors
from freshrank.api.options import Limits
from freshrank.api.parameters import Parameters
from freshrank.service.interface import Answer, Call
from freshrank.service.top_k import best_rows
from session_group.errors import InvalidRequestError
from session_group.tensors import Entry, Layout, quote

_NULL = Raw(b"null")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class _Envelope(Struct):
    """The parts are left unparsed, since their text is the key to what they meant the last time."""

    inputs: Raw
    outputs: Raw = _NULL
    parameters: Raw = _NULL
    id: str | int | None = None


class _Input(Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Raw = _NULL
    parameters: dict[str, Any] | None = None


class _Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class Header(NamedTuple):
    layout: Layout
    outputs: tuple[str, ...]
    binary_outputs: dict[str, bool]  # where an output says for itself
    sources: tuple[Raw | int, ...]  # for each input its JSON data, or how many bytes it has after the JSON
    binary_bytes: int
    packed: bool  # the bytes after the JSON are the call's data, and their total size is all there is to check


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_INPUTS = msgspec.json.Decoder(list[_Input], strict=False)
_OUTPUTS = msgspec.json.Decoder(list[_Output] | None)
_PARAMETERS = msgspec.json.Decoder(dict[str, Any] | None)


class HttpDecoder:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._headers: HeaderCache[Header] = HeaderCache()

    def decode(self, body: bytes, json_bytes: int | None) -> tuple[Header, bytes, str | None, Parameters | None]:
        """The header, the inputs' data, the id and the parameters. `json_bytes` is where binary tensors begin."""
        if json_bytes is not None and json_bytes > len(body):
            raise InvalidRequestError(f"Inference-Header-Content-Length is {json_bytes}, over the body's {len(body)}")
        text, binary = (body, b"") if json_bytes is None else (body[:json_bytes], body[json_bytes:])
        try:
            envelope = _parse(_ENVELOPE, text := _as_utf8(text), "$")
            key = (bytes(envelope.inputs), bytes(envelope.outputs)) if binary else None
            header = self._headers.get(key) or self._learn(key, envelope, text)
            data, given = _read_data(header, binary), None
            if envelope.parameters is not _NULL:
                short = len(raw := bytes(envelope.parameters)) <= parameters.MAX_CACHED_BYTES
                given = (_cached_parameters if short else _read_parameters)(raw, self._limits.max_json_depth)
        except RecursionError:
            raise _too_deep(self._limits.max_json_depth) from None
        protocol.check_string_lengths(header.layout, data, self._limits.max_string_bytes)
        return header, data, None if envelope.id is None else str(envelope.id), given

    def _learn(self, key: tuple[bytes, bytes] | None, envelope: _Envelope, text: bytes) -> Header:
        _check_depth(text, self._limits.max_json_depth)
        header = _read_header(envelope)
        if key and all(type(source) is int for source in header.sources):
            self._headers.put(key, header, sum(map(len, key)), len(header.sources) + len(header.outputs))
        return header


def encode_reply(
    call: Call, request_id: str | None, header: Header, binary_by_default: bool, answer: Answer
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow."""
    outputs, binary = [], []
    for tensor in answer.results if call.top is None else best_rows(call.top, answer.results):
        output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if header.binary_outputs.get(tensor.name, binary_by_default):
            output["parameters"] = {"binary_data_size": len(tensor.data)}
            binary.append(tensor.data)
        else:
            output["data"] = json_tensors.to_json(tensor)
        outputs.append(output)
    reply = {"model_name": call.model, "model_version": str(answer.version), "outputs": outputs}
    if request_id is not None:
        reply["id"] = request_id
    text = msgspec.json.encode(reply)
    return (b"".join([text, *binary]), len(text)) if binary else (text, None)


def _as_utf8(text: bytes) -> bytes:
    """Windows tools write a byte order mark, and some of them UTF-16."""
    encoding = "utf-8" if text.startswith(b'{"') else json.detect_encoding(text)
    try:
        return text if encoding == "utf-8" else text.decode(encoding).encode()
    except UnicodeError:
        raise InvalidRequestError("the body is not text; send JSON in UTF-8") from None


def _parse(decoder: msgspec.json.Decoder[Any], text: bytes | Raw, path: str) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$", f"`{path}") if "`$" in str(error) else f"{error} - at `{path}`"
        raise InvalidRequestError(f"the JSON is not an inference request: {problem}") from None
    except ValueError as error:
        hint = ""
        if b"NaN" in bytes(text) or b"Infinity" in bytes(text):
            hint = '; write NaN and infinities as the strings "NaN", "Infinity" and "-Infinity"'
        raise InvalidRequestError(f"the body is not valid JSON in UTF-8: {error}{hint}") from None


def _check_depth(text: bytes, limit: int, outer: int = 0) -> None:
    """The text is valid JSON, inside `outer` other levels."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    if b'"' in marks:  # a string holds brackets
        marks = b"".join(marks.split(b'"')[::2])
    if outer + len(marks) // 2 > limit and outer + np.frombuffer(marks, np.int8).cumsum(dtype=np.int32).max() > limit:
        raise _too_deep(limit)


def _too_deep(limit: int) -> InvalidRequestError:
    return InvalidRequestError(f"the JSON is nested too deeply; --max-json-depth is {limit}")


def _read_parameters(text: bytes, max_depth: int) -> Parameters:
    _check_depth(text, max_depth, outer=1)
    return parameters.read_parameters(_parse(_PARAMETERS, text, "$.parameters") or {})


_cached_parameters = lru_cache(parameters.CACHED)(_read_parameters)


def _read_header(envelope: _Envelope) -> Header:
    inputs = _parse(_INPUTS, envelope.inputs, "$.inputs")
    outputs = _parse(_OUTPUTS, envelope.outputs, "$.outputs") or []
    layout = protocol.read_layout(inputs)
    sources = tuple(map(_source, layout.entries, layout.sizes, inputs))
    choices = {one.name: one.parameters.get("binary_data") for one in outputs if one.parameters}
    return Header(
        layout,
        protocol.read_outputs(outputs),
        {name: bool(choice) for name, choice in choices.items() if choice is not None},
        sources,
        binary_bytes=sum(source for source in sources if isinstance(source, int)),
        packed=sources == layout.sizes,
    )


def _source(entry: Entry, needed: int, tensor: _Input) -> Raw | int:
    size = (tensor.parameters or {}).get("binary_data_size")
    if (size is None) == (tensor.data == _NULL):
        raise protocol.invalid(entry, 'give it either "data" or the parameter "binary_data_size"')
    if size is None:
        return tensor.data
    if type(size) is not int or size < 0:
        raise protocol.invalid(entry, f"binary_data_size {quote(str(size))} is not a number of bytes")
    if needed >= 0:
        protocol.check_size(entry, needed, size)
    return size


def _read_data(header: Header, binary: bytes) -> bytes:
    if len(binary) != header.binary_bytes:
        raise InvalidRequestError(
            f"the inputs' binary_data_size values add up to {header.binary_bytes} bytes, but {len(binary)} follow the "
            "JSON, whose length goes in the header Inference-Header-Content-Length"
        )
    if header.packed:
        return binary
    tensors, end = [], 0
    for entry, source in zip(header.layout.entries, header.sources, strict=True):
        if isinstance(source, int):
            start, end = end, end + source
            tensors.append(binary[start:end])
        else:
            tensors.append(json_tensors.from_json(entry, source))
    return protocol.join_raw(header.layout, tensors)
