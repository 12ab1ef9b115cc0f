"""Finds an ONNX file's large inline tensors without reading them.

The protobuf library can only parse a whole message, which for an export means two copies of every table.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MODEL_GRAPH, _GRAPH_INITIALIZER = 7, 5
_TENSOR_FLOAT_DATA, _TENSOR_RAW_DATA = 4, 9
_LARGE_BYTES = 4096


class Span(NamedTuple):
    offset: int
    size: int


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    body: int
    end: int


def read_skeleton(file: BinaryIO) -> tuple[bytes, dict[int, Span]]:
    """The serialised model without its large initializers' values, and where those lie, by initializer position."""
    spans: dict[int, Span] = {}
    model, position = [], 0
    for field in read_fields(file, 0, file.seek(0, os.SEEK_END)):
        if field[:2] != (_MODEL_GRAPH, _DELIMITED):
            model.append(_read(file, field))
            continue
        graph = []
        for member in read_fields(file, field.body, field.end):
            if member[:2] != (_GRAPH_INITIALIZER, _DELIMITED):
                graph.append(_read(file, member))
                continue
            tensor, span = _without_values(file, member)
            graph.append(_delimited(_GRAPH_INITIALIZER, tensor))
            if span:
                spans[position] = span
            position += 1
        model.append(_delimited(_MODEL_GRAPH, b"".join(graph)))
    return b"".join(model), spans


def _without_values(file: BinaryIO, tensor: Field) -> tuple[bytes, Span | None]:
    parts, span = [], None
    for field in read_fields(file, tensor.body, tensor.end):
        size = field.end - field.body
        if field.number in (_TENSOR_FLOAT_DATA, _TENSOR_RAW_DATA) and size >= _LARGE_BYTES:
            span = Span(field.body, size)
        else:
            parts.append(_read(file, field))
    return b"".join(parts), span


def read_fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """The protobuf fields between two offsets, with their values unread. Damage raises ValueError."""
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_varint(file), 8)
        if number == 0 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise ValueError(f"byte {start} does not begin a field")
        value = _varint(file) if wire_type in (_VARINT, _DELIMITED) else 0
        body = file.tell()
        stop = body + {_VARINT: 0, _FIXED64: 8, _DELIMITED: value, _FIXED32: 4}[wire_type]
        if stop > end:
            raise ValueError(f"it is cut short: a field needs {stop} bytes, and there are {end}")
        yield Field(number, wire_type, start, body, stop)
        start = stop


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it is cut short or damaged")


def _read(file: BinaryIO, field: Field) -> bytes:
    file.seek(field.start)
    return file.read(field.end - field.start)


def _delimited(number: int, body: bytes) -> bytes:
    head, size = bytearray([number << 3 | _DELIMITED]), len(body)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + body
