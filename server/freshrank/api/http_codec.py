"""The body of an HTTP inference request to a call, and an answer to a body: JSON, with or without binary tensors."""

import json
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from freshrank.api import json_tensors, protocol
from freshrank.api.header_cache import HeaderCache
from freshrank.service.interface import Answer
from session_group.errors import InvalidRequestError
from session_group.tensors import MAX_RANK, Entry, Layout, quote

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


class _Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Parameters(Struct):
    binary_data_output: bool = False


class Header(NamedTuple):
    layout: Layout
    outputs: tuple[str, ...]
    binary_outputs: dict[str, bool]  # where an output says for itself
    binary_by_default: bool
    sources: tuple[Raw | int, ...]  # for each input its JSON data, or how many bytes it has after the JSON
    binary_bytes: int
    packed: bool  # the bytes after the JSON are the call's data, and their total size is all there is to check


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_INPUTS = msgspec.json.Decoder(list[_Input], strict=False)
_OUTPUTS = msgspec.json.Decoder(list[_Output] | None)
_PARAMETERS = msgspec.json.Decoder(_Parameters | None, strict=False)


class HttpDecoder:
    def __init__(self) -> None:
        self._headers: HeaderCache[Header] = HeaderCache()

    def decode(self, body: bytes, json_bytes: int | None) -> tuple[Header, bytes, str | None]:
        """The header, the inputs' data and the request's id. `json_bytes` is where binary tensors begin, if any do."""
        if json_bytes is not None and json_bytes > len(body):
            raise InvalidRequestError(f"Inference-Header-Content-Length is {json_bytes}, over the body's {len(body)}")
        text, binary = (body, b"") if json_bytes is None else (body[:json_bytes], body[json_bytes:])
        try:
            envelope = _parse(_ENVELOPE, _as_utf8(text), "$")
            header = self._cached_header(envelope) if binary else _read_header(envelope)
            data = _read_data(header, binary)
        except RecursionError:
            raise InvalidRequestError(f"the JSON is nested too deeply; a tensor has at most {MAX_RANK} axes") from None
        return header, data, None if envelope.id is None else str(envelope.id)

    def _cached_header(self, envelope: _Envelope) -> Header:
        key = bytes(envelope.inputs), bytes(envelope.outputs), bytes(envelope.parameters)
        header = self._headers.get(key)
        if header is None:
            header = _read_header(envelope)
            if all(type(source) is int for source in header.sources):
                self._headers.put(key, header, sum(map(len, key)), len(header.sources) + len(header.outputs))
        return header


def encode_reply(model: str, request_id: str | None, header: Header, answer: Answer) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow."""
    outputs, binary = [], []
    for tensor in answer.results:
        output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if header.binary_outputs.get(tensor.name, header.binary_by_default):
            output["parameters"] = {"binary_data_size": len(tensor.data)}
            binary.append(tensor.data)
        else:
            output["data"] = json_tensors.to_json(tensor)
        outputs.append(output)
    reply = {"model_name": model, "model_version": str(answer.version), "outputs": outputs}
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


def _read_header(envelope: _Envelope) -> Header:
    inputs = _parse(_INPUTS, envelope.inputs, "$.inputs")
    outputs = _parse(_OUTPUTS, envelope.outputs, "$.outputs") or []
    parameters = _parse(_PARAMETERS, envelope.parameters, "$.parameters") or _Parameters()
    layout = protocol.read_layout(inputs)
    sources = tuple(map(_source, layout.entries, layout.sizes, inputs))
    choices = {one.name: one.parameters.get("binary_data") for one in outputs if one.parameters}
    return Header(
        layout,
        protocol.read_outputs(outputs),
        {name: bool(choice) for name, choice in choices.items() if choice is not None},
        parameters.binary_data_output,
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
