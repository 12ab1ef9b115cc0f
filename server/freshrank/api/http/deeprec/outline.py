"""The shapes and sizes in a large PredictRequest, read before it is parsed.

The protobuf library can only parse a whole message, which takes up to a hundred times the message's bytes.
"""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from freshrank.api.http.deeprec.codec import NOT_A_REQUEST, PredictRequest
from session_group.errors import InvalidRequestError
from session_group.graph.scan import Field, read_fields
from session_group.tensors import MAX_INPUTS, quote

# Field numbers in proto/deeprec/predict.proto.
_INPUTS, _KEY, _ARRAY = 2, 1, 2
_DTYPE, _SHAPE, _FLOATS, _DOUBLES, _STRINGS = 1, 2, 3, 4, 6
_MAX_FIELDS = 3 * MAX_INPUTS
_LEADING_FIELDS = 8  # a serialiser writes the dtype and the shape before the values
_MAX_SHAPE_BYTES = 1024


def read_outline(body: bytes) -> Any:
    """The request with its inputs' names, dtypes and shapes, and nothing else."""
    with _reading():
        return merge_shapes(body, PredictRequest())


def merge_shapes(body: bytes, outline: Any) -> Any:
    """Fills an empty PredictRequest: DeepRec's, or TensorFlow Serving's, which has these in the same fields."""
    file = io.BytesIO(body)
    for name, array in input_fields(file, body):
        outline.inputs[name].Clear()
        for field in islice(read_fields(file, array.body, array.end), _LEADING_FIELDS):
            if field.number in (_DTYPE, _SHAPE) and field.end - field.start <= _MAX_SHAPE_BYTES:
                outline.inputs[name].MergeFromString(body[field.start : field.end])
    return outline


def check_counts(body: bytes, outline: Any) -> None:
    """Refuses an input that holds far more values than its shape says. The exact check follows the parse."""
    file = io.BytesIO(body)
    room = {name: math.prod(array.array_shape.dim) + _MAX_SHAPE_BYTES for name, array in outline.inputs.items()}
    with _reading():
        for name, array in input_fields(file, body):
            for field in read_fields(file, array.body, array.end):
                room[name] -= _count_values(body, field)
                if room[name] < 0:
                    shape = list(outline.inputs[name].array_shape.dim)
                    raise InvalidRequestError(f"input {quote(name)}: it has more values than shape {shape} takes")


def _count_values(body: bytes, field: Field) -> int:
    size = field.end - field.body
    if field.number == _STRINGS or size <= 8:
        return 1
    if field.number in (_FLOATS, _DOUBLES):
        return size // (4 if field.number == _FLOATS else 8)
    return int(np.count_nonzero(np.frombuffer(body, np.int8, size, field.body) >= 0))  # each varint's last byte


def input_fields(file: io.BytesIO, body: bytes) -> Iterator[tuple[str, Field]]:
    for entry in _at_most(_MAX_FIELDS, read_fields(file, 0, len(body))):
        if entry.number == _INPUTS:
            parts = _at_most(2, read_fields(file, entry.body, entry.end))
            name = b"".join(body[part.body : part.end] for part in parts if part.number == _KEY).decode()
            yield from ((name, part) for part in parts if part.number == _ARRAY)


def _at_most(limit: int, fields: Iterator[Field]) -> list[Field]:
    if len(found := list(islice(fields, limit + 1))) > limit:
        raise InvalidRequestError(f"the request has too many fields; it may have {MAX_INPUTS} inputs or outputs")
    return found


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, DecodeError):
        raise InvalidRequestError(NOT_A_REQUEST) from None
