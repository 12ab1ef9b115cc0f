"""The shapes and sizes in a large PredictRequest, read before it is parsed.

The protobuf library can only parse a whole message, which takes up to a hundred times the message's bytes.
"""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from freshrank.api import protocol
from freshrank.api.grpc.outline import NOT_A_MESSAGE
from freshrank.api.http.deeprec.outline import input_fields, merge_shapes
from freshrank.api.tensorflow.messages import PredictRequest
from session_group.errors import InvalidRequestError
from session_group.graph.scan import Field, read_fields
from session_group.tensors import MAX_INPUTS, Layout

# Field numbers in proto/tensorflow/serving.proto.
_MODEL_SPEC, _CONTENT, _STRINGS = 1, 4, 8
_MAX_FIELDS = 3 * MAX_INPUTS
_MAX_NUMBER_BYTES = 16  # with its tag, however it is written
_SHORT_STRING_BYTES = 128  # counting strings is slow, so only longer ones are counted
_SPARE_BYTES = 2048  # for the dtype and the shape


def read_model_spec(message: bytes) -> Any:
    """The request with its model_spec and nothing else."""
    with _reading():
        fields = islice(read_fields(io.BytesIO(message), 0, len(message)), _MAX_FIELDS)
        return PredictRequest.FromString(b"".join(message[f.start : f.end] for f in fields if f.number == _MODEL_SPEC))


def read_shapes(message: bytes) -> Any:
    """The request with its inputs' names, dtypes and shapes, and nothing else."""
    with _reading():
        return merge_shapes(message, PredictRequest())


def check_counts(message: bytes, layout: Layout) -> None:
    """Refuses an input that holds far more values than its shape says. The exact check follows the parse."""
    file, entries = io.BytesIO(message), {entry.name: entry for entry in layout.entries}
    with _reading():
        for name, tensor in input_fields(file, message):
            if (entry := entries.pop(name, None)) is None:
                raise InvalidRequestError("the request has one input twice; send it once")
            if not _may_fit(file, tensor, math.prod(entry.shape), entry.datatype == "BYTES"):
                raise protocol.invalid(entry, f"it has more values than shape {list(entry.shape)} takes")


def _may_fit(file: io.BytesIO, tensor: Field, count: int, holds_strings: bool) -> bool:
    if tensor.end - tensor.body <= count * (_SHORT_STRING_BYTES if holds_strings else _MAX_NUMBER_BYTES) + _SPARE_BYTES:
        return True
    spare = _SPARE_BYTES
    for field in read_fields(file, tensor.body, tensor.end):
        if holds_strings and count and field.number in (_CONTENT, _STRINGS):
            count -= 1
        elif (spare := spare - (field.end - field.start)) < 0:
            return False
    return True


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, DecodeError):
        raise InvalidRequestError(NOT_A_MESSAGE) from None
