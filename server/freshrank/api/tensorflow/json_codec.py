"""The JSON of a REST predict request to tensors, and tensors to the JSON of its reply.

A request gives its inputs by rows, under "instances", or by columns, under "inputs". Rows are joined into columns as
text, so that neither form makes a Python object for every value at once.
"""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from freshrank.api import protocol
from freshrank.api.http import codec as http_codec
from freshrank.api.http import json_structure, json_tensors
from freshrank.service.status import ROUTE_PLATFORM, ModelMetadata
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.tensors import MAX_INPUTS, Entry, Layout, Tensor, quote

MAX_JSON_KEYS = 2**20

_MARK_COLONS = bytes.maketrans(b":", b"\xfd")  # a byte that UTF-8 never uses
_OBJECT_FIRST = re.compile(rb"\[\s*\{")
_EMPTY_LIST = re.compile(rb"\[\s*\]")
_ABSENT = Raw()


class _Envelope(Struct):
    signature_name: str = ""
    instances: Raw = _ABSENT
    inputs: Raw = _ABSENT


class _Binary(Struct, forbid_unknown_fields=True):
    b64: str


class JsonRequest(NamedTuple):
    signature: str
    by_rows: bool
    layout: Layout
    columns: list[bytes]  # each input's JSON


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_ROWS = msgspec.json.Decoder(list[dict[str, Raw]])
_COLUMNS = msgspec.json.Decoder(dict[str, Raw])
_STRINGS = msgspec.json.Decoder(list[str | _Binary])


def read_request(body: bytes, model: ModelMetadata, max_depth: int) -> JsonRequest:
    """All but the values. JSON has no datatypes, so they are the model's."""
    text = http_codec.as_utf8(body)
    http_codec.check_structure(text, max_depth)
    if text.count(b":") > MAX_JSON_KEYS and json_structure.mark(text, _MARK_COLONS).count(b"\xfd") > MAX_JSON_KEYS:
        raise TooLargeError(f'the JSON has over {MAX_JSON_KEYS} keys; send columns, under "inputs", in place of rows')
    envelope = _parse(_ENVELOPE, json_structure.quote_non_finite(text), "the body is not a predict request")
    if (by_rows := envelope.inputs is _ABSENT) == (envelope.instances is _ABSENT):
        raise InvalidRequestError('the body must have either "instances" or "inputs", and not both')
    columns = _from_rows(bytes(envelope.instances), model) if by_rows else _from_columns(bytes(envelope.inputs), model)
    datatypes = {tensor.name: tensor.datatype for tensor in model.inputs}
    layout = Layout(_entry(name, datatypes.get(name), column) for name, column in columns.items())
    return JsonRequest(envelope.signature_name, by_rows, layout, list(columns.values()))


def pack_inputs(request: JsonRequest, max_string_bytes: int) -> bytes:
    data = b"".join(map(_pack, request.layout.entries, request.columns))
    protocol.check_string_lengths(request.layout, data, max_string_bytes)
    return data


def encode_reply(outputs: Sequence[Tensor], by_rows: bool) -> bytes:
    """A model's only output goes without its name."""
    if by_rows and (len({tensor.shape[:1] for tensor in outputs}) > 1 or not outputs[0].shape):
        shapes = ", ".join(f"{quote(tensor.name)} is {list(tensor.shape)}" for tensor in outputs[:8])
        raise InvalidRequestError(f'the outputs cannot be cut into rows ({shapes}); send "inputs", not "instances"')
    columns = {tensor.name: _nested(tensor) for tensor in outputs}
    content: Any = columns
    if len(columns) == 1:
        (content,) = columns.values()
    elif by_rows:
        content = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    reply = {"predictions" if by_rows else "outputs": content}
    if all(np.isfinite(tensor.array()).all() for tensor in outputs if tensor.datatype.startswith("FP")):
        return msgspec.json.encode(reply)
    return json.dumps(reply).encode()  # slower, but it writes NaN and the infinities as bare words


def _parse(decoder: msgspec.json.Decoder[Any], text: bytes, problem: str) -> Any:
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{problem}: {str(error)[:200]}") from None


def _from_rows(text: bytes, model: ModelMetadata) -> dict[str, bytes]:
    if not text.startswith(b"[") or _EMPTY_LIST.match(text):
        raise InvalidRequestError('"instances" must be a list of at least one row')
    if not _OBJECT_FIRST.match(text) or _begins_with_binary(text[1:], model):
        return {_only_input(model): text}
    rows = _parse(_ROWS, text, 'every one of "instances" must be an object, as the first is')
    names = rows[0].keys()
    for number, row in enumerate(rows):
        if row.keys() != names:
            name = quote(min(row.keys() ^ names))
            raise InvalidRequestError(f"only one of instances 0 and {number} has {name}; each needs the same inputs")
    return {name: b"[%b]" % b",".join([row[name] for row in rows]) for name in _in_order(rows[0])}


def _from_columns(text: bytes, model: ModelMetadata) -> dict[str, bytes]:
    if not text.startswith(b"{") or _begins_with_binary(text, model):
        return {_only_input(model): text}
    columns = _parse(_COLUMNS, text, '"inputs" cannot be read')
    # TensorFlow Serving ignores other columns. But one may be a route's key, or the misspelt name of a missing input.
    if model.platform != ROUTE_PLATFORM and all(tensor.name in columns for tensor in model.inputs):
        columns = {tensor.name: columns[tensor.name] for tensor in model.inputs}
    return {name: bytes(columns[name]) for name in _in_order(columns)}


def _in_order(named: dict[str, Raw]) -> list[str]:
    """Requests share a cached binding only if their layouts are equal."""
    if len(named) > MAX_INPUTS:
        raise InvalidRequestError(f"the request has {len(named)} inputs; the limit is {MAX_INPUTS}")
    return sorted(named)


def _begins_with_binary(text: bytes, model: ModelMetadata) -> bool:
    return bool(re.match(rb'\s*\{\s*"b64"', text)) and all(tensor.name != "b64" for tensor in model.inputs)


def _only_input(model: ModelMetadata) -> str:
    names = [tensor.name for tensor in model.inputs if not tensor.optional or len(model.inputs) == 1]
    if len(names) != 1:
        shown = ", ".join(quote(tensor.name) for tensor in model.inputs[:8])
        raise InvalidRequestError(
            f"model {quote(model.name)} has several inputs, so the request must name them: {shown}"
        )
    return names[0]


def _entry(name: str, datatype: str | None, column: bytes) -> Entry:
    """An input that the model lacks gets any type that holds it: a route may split by it, and a model refuses it."""
    if (shape := json_structure.NestedLists(column).sizes()) is None:
        raise InvalidRequestError(f"input {quote(name)}: its rows differ in length or depth; pad them to one shape")
    signs = (b'"', "BYTES"), (b"true", "BOOL"), (b"false", "BOOL"), (b".", "FP64")
    return Entry(name, datatype or next((kind for sign, kind in signs if sign in column), "INT64"), tuple(shape))


def _pack(entry: Entry, column: bytes) -> bytes:
    if entry.datatype != "BYTES" or b"{" not in column:
        return json_tensors.from_json(entry, Raw(column))
    json_tensors.check_strings(entry, column)
    packed, count = [], 0
    for piece in json_structure.NestedLists(column).flat_pieces():
        values = _parse(_STRINGS, piece, f'input {quote(entry.name)}: each value must be a string or {{"b64": string}}')
        packed.append(protocol.pack_strings([_string(entry, value) for value in values]))
        count += len(values)
    protocol.check_count(entry, count)
    return b"".join(packed)


def _string(entry: Entry, value: str | _Binary) -> bytes:
    if isinstance(value, str):
        return value.encode()
    digits = "".join(value.b64.split()).rstrip("=")  # line breaks and missing padding are common
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise protocol.invalid(entry, f"{quote(value.b64[:40])} is not base64") from None


def _nested(tensor: Tensor) -> Any:
    def spell(value: bytes) -> Any:
        binary = tensor.name.endswith("_bytes")
        return {"b64": base64.b64encode(value).decode()} if binary else value.decode(errors="replace")

    array = tensor.array()
    return (np.vectorize(spell, [object])(array) if tensor.datatype == "BYTES" else array).tolist()
