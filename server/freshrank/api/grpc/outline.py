"""The shapes and sizes in a large ModelInferRequest, read before it is parsed.

The protobuf library can only parse a whole message, which takes up to a hundred times the message's bytes.
"""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from freshrank.api import protocol
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.graph.scan import Field, read_fields
from session_group.tensors import MAX_INPUTS, Entry, Layout

LARGE_BYTES = 256 * 2**10
NOT_A_MESSAGE = "the request is not a valid protobuf message for this method"

# Field numbers in proto/inference.proto.
_MODEL, _ID, _INPUTS, _OUTPUTS, _RAW = 1, 3, 5, 6, 7
_CONTENTS, _STRINGS = 5, 8
_DELIMITED = 2
_MAX_FIELDS = 16 * MAX_INPUTS
_MAX_DESCRIPTION_BYTES = 2 * 2**20
_MAX_NUMBER_BYTES = 16  # with its tag, however it is written
_SHORT_STRING_BYTES = 128  # counting strings is slow, so only longer ones are counted
_SPARE_BYTES = 1024


class Outline:
    """`rest` is the request without its inputs and raw data, and `inputs` has each input without its typed values."""

    def __init__(self, message: bytes) -> None:
        self._file, self._fields_left = io.BytesIO(message), _MAX_FIELDS
        self.inputs: list[bytes] = []
        self._contents: list[list[Field]] = []  # of each input
        rest, described = [], 0
        for field in self._fields(0, len(message)):
            if field[:2] == (_INPUTS, _DELIMITED):
                parts = self._fields(field.body, field.end)
                self._contents.append([part for part in parts if part[:2] == (_CONTENTS, _DELIMITED)])
                others = (part for part in parts if part[:2] != (_CONTENTS, _DELIMITED))
                self.inputs.append(b"".join(message[part.start : part.end] for part in others))
                described += len(self.inputs[-1])
            elif field.number != _RAW:
                rest.append(message[field.start : field.end])
                described += len(rest[-1]) if field.number == _OUTPUTS else 0
        if described > _MAX_DESCRIPTION_BYTES:
            raise TooLargeError(
                f"the inputs and outputs take {described} bytes without their values; "
                f"the limit is {_MAX_DESCRIPTION_BYTES}"
            )
        self.rest = b"".join(rest)

    @property
    def has_typed_values(self) -> bool:
        return any(part.end > part.body for parts in self._contents for part in parts)

    def check_counts(self, layout: Layout) -> None:
        """Refuses an input that holds far more values than its shape says. The exact check follows the parse."""
        for entry, parts in zip(layout.entries, self._contents, strict=True):
            if not self._may_fit(entry, parts):
                raise protocol.invalid(entry, f"it has more values than shape {list(entry.shape)} takes")

    def _may_fit(self, entry: Entry, parts: list[Field]) -> bool:
        count, size = math.prod(entry.shape), sum(part.end - part.body for part in parts) - _SPARE_BYTES
        if entry.datatype != "BYTES":
            return size <= count * _MAX_NUMBER_BYTES
        if size <= count * _SHORT_STRING_BYTES:
            return True
        values = (value for part in parts for value in _checked_fields(self._file, part.body, part.end))
        return all(place < count and value.number == _STRINGS for place, value in enumerate(values))

    def _fields(self, start: int, end: int) -> list[Field]:
        fields = list(islice(_checked_fields(self._file, start, end), self._fields_left + 1))
        self._fields_left -= len(fields)
        if self._fields_left < 0:
            raise InvalidRequestError(
                f"the request has over {_MAX_FIELDS} fields besides its values; "
                f"the limit is {MAX_INPUTS} inputs, outputs or parameters"
            )
        return fields


def only_names(message: bytes) -> bytes:
    """The request with its model's name and its id, as far as they can be found, and nothing else."""
    found = {}
    with suppress(ValueError):
        for field in islice(read_fields(io.BytesIO(message), 0, len(message)), _MAX_FIELDS):
            found[field.number] = field
    return b"".join(message[field.start : field.end] for field in found.values() if field.number in (_MODEL, _ID))


def _checked_fields(file: io.BytesIO, start: int, end: int) -> Iterator[Field]:
    try:
        yield from read_fields(file, start, end)
    except ValueError:
        raise InvalidRequestError(NOT_A_MESSAGE) from None
