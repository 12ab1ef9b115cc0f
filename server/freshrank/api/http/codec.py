"""The body of an HTTP inference request to a call, and an answer to a body: JSON, with or without binary tensors."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from freshrank.api import parameters, protocol
from freshrank.api.header_cache import HeaderCache
from freshrank.api.http import json_structure, json_tensors
from freshrank.api.options import Limits
from freshrank.api.parameters import Parameters
from freshrank.service.interface import Answer, Call
from freshrank.service.top_k import best_rows
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.tensors import Entry, Layout, quote

# These bound what is parsed whole, which is everything but the inputs' values.
MAX_DESCRIPTION_BYTES = 2 * 2**20
MAX_JSON_OBJECTS = 2**16

_NULL = Raw(b"null")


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


class _InputData(Struct):
    data: Raw = _NULL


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
    classes: dict[str, int] | None


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_INPUTS = msgspec.json.Decoder(list[_Input], strict=False)
_INPUTS_DATA = msgspec.json.Decoder(list[_InputData])
_OUTPUTS = msgspec.json.Decoder(list[_Output] | None)
_PARAMETERS = msgspec.json.Decoder(dict[str, Any] | None)


class HttpDecoder:
    """`json_bytes` is where a body's binary tensors begin, if it has any."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._headers: HeaderCache[Header] = HeaderCache()

    def decode(self, body: bytes, json_bytes: int | None) -> tuple[Header, bytes, str | None, Parameters | None]:
        """The header, the inputs' data, the id and the parameters."""
        header, request_id, given = self.read_header(body, json_bytes)
        return header, self.read_data(header, body, json_bytes), request_id, given

    def read_header(self, body: bytes, json_bytes: int | None) -> tuple[Header, str | None, Parameters | None]:
        """All but the inputs' values, of which it parses none."""
        if json_bytes is not None and json_bytes > len(body):
            raise InvalidRequestError(f"Inference-Header-Content-Length is {json_bytes}, over the body's {len(body)}")
        text, given = as_utf8(body[:json_bytes]), None
        try:
            try:
                envelope = _parse(_ENVELOPE, text, "$")
            except InvalidRequestError:
                envelope = _parse(_ENVELOPE, text := json_structure.quote_non_finite(text), "$")
            has_binary = json_bytes is not None and json_bytes < len(body)
            key = (bytes(envelope.inputs), bytes(envelope.outputs)) if has_binary else None
            header = self._headers.get(key) or self._learn(key, envelope, text)
            if envelope.parameters is not _NULL:
                short = len(raw := bytes(envelope.parameters)) <= parameters.MAX_CACHED_BYTES
                given = (_cached_parameters if short else _read_parameters)(raw, self._limits.max_json_depth)
        except RecursionError:
            raise _too_deep(self._limits.max_json_depth) from None
        return header, None if envelope.id is None else str(envelope.id), given

    def read_data(self, header: Header, body: bytes, json_bytes: int | None) -> bytes:
        data = _read_data(header, b"" if json_bytes is None else body[json_bytes:])
        protocol.check_string_lengths(header.layout, data, self._limits.max_string_bytes)
        return data

    def _learn(self, key: tuple[bytes, bytes] | None, envelope: _Envelope, text: bytes) -> Header:
        check_structure(text, self._limits.max_json_depth)
        if (size := len(envelope.inputs) + len(envelope.outputs)) > MAX_DESCRIPTION_BYTES:
            size -= sum(len(tensor.data) for tensor in _parse(_INPUTS_DATA, envelope.inputs, "$.inputs"))
            _check_description('"inputs" and "outputs", apart from "data", take', size)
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
    reply: dict[str, Any] = {"model_name": call.model, "model_version": str(answer.version), "outputs": outputs}
    if request_id is not None or answer.id:
        reply["id"] = request_id or answer.id
    if answer.parameters:
        reply["parameters"] = dict(answer.parameters)
    text = msgspec.json.encode(reply)
    return (b"".join([text, *binary]), len(text)) if binary else (text, None)


def as_utf8(text: bytes) -> bytes:
    """Reads the encodings that `json.loads` does: Windows tools write a byte order mark, and some of them UTF-16."""
    try:
        return text.decode(json.detect_encoding(text)).encode()
    except UnicodeError:
        raise InvalidRequestError("the body is not text; send JSON in UTF-8") from None


def _parse(decoder: msgspec.json.Decoder[Any], text: bytes | Raw, path: str) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$", f"`{path}") if "`$" in str(error) else f"{error} - at `{path}`"
        raise InvalidRequestError(f"the JSON is not an inference request: {problem}") from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON in UTF-8: {error}") from None


def check_structure(text: bytes, max_depth: int, outer: int = 0) -> None:
    """The text is valid JSON, inside `outer` other levels."""
    depth, objects = json_structure.measure(text)
    if outer + depth > max_depth:
        raise _too_deep(max_depth)
    if objects > MAX_JSON_OBJECTS:
        raise TooLargeError(f"the JSON has {objects} objects; the limit is {MAX_JSON_OBJECTS}")


def _check_description(what: str, size: int) -> None:
    if size > MAX_DESCRIPTION_BYTES:
        raise TooLargeError(f"the request's {what} {size} bytes; the limit is {MAX_DESCRIPTION_BYTES}")


def _too_deep(limit: int) -> InvalidRequestError:
    return InvalidRequestError(f"the JSON is nested too deeply; --max-json-depth is {limit}")


def _read_parameters(text: bytes, max_depth: int) -> Parameters:
    _check_description('"parameters" take', len(text))
    check_structure(text, max_depth, outer=1)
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
        classes=parameters.read_classes({one.name: one.parameters for one in outputs if one.parameters}),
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
