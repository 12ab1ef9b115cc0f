"""A tensor's values as JSON. Integers are exact or refused, never rounded."""

import math
import operator
from decimal import Decimal, InvalidOperation
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from freshrank.api import protocol
from freshrank.api.http.json_structure import PIECE_BYTES, NestedLists, had_non_finite
from session_group.errors import InvalidRequestError
from session_group.tensors import DTYPES, MAX_RANK, Entry, Tensor

# JSON has no numbers for these, so they travel as strings, spelt as in protobuf's JSON mapping.
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_LARGEST_INTEGER = 2**64

_PLAIN = msgspec.json.Decoder()
_EXACT = msgspec.json.Decoder(float_hook=Decimal)


def from_json(entry: Entry, text: msgspec.Raw) -> bytes:
    """The wire form of an input's `data`, which may be flat or nested. Long data is counted before it is parsed."""
    check_strings(entry, data := bytes(text))
    if len(data) <= PIECE_BYTES and data.rfind(b"[") == 0:
        protocol.check_count(entry, len(values := _parse(entry, data)))
        return _pack(entry, values)
    lists, packed, count = NestedLists(data), [], 0
    for piece in lists.flat_pieces() if _count_values(entry, lists.sizes()) else ():
        packed.append(_pack(entry, values := _parse(entry, piece)))
        count += len(values)
    protocol.check_count(entry, count)  # an empty row among rows of one has been counted as a value
    return b"".join(packed)


def check_strings(entry: Entry, text: bytes) -> None:
    """A bare NaN among strings is a missing value, and must not be looked up as the key "NaN"."""
    if entry.datatype == "BYTES" and had_non_finite(text):
        raise protocol.invalid(entry, "NaN and the infinities are not strings, which BYTES needs")


def to_json(tensor: Tensor) -> list[Any]:
    """An output's values, flat. A float is written so that reading it back gives the same bits."""
    array = tensor.array().ravel()
    values: list[Any] = array.tolist()
    if array.dtype.kind == "O":
        return [item.decode(errors="replace") for item in values]
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        for position in np.flatnonzero(~finite).tolist():
            value = values[position]
            values[position] = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return values


def _parse(entry: Entry, text: bytes) -> list[Any]:
    try:
        values: list[Any] = (_EXACT if DTYPES[entry.datatype].kind in "iu" else _PLAIN).decode(text)
    except (ValueError, InvalidOperation) as error:
        raise protocol.invalid(entry, f"the data cannot be read as {entry.datatype}: {error}") from None
    return values


def _count_values(entry: Entry, nesting: list[int] | None) -> int:
    if nesting is None:
        raise protocol.invalid(entry, "the rows of its data differ in length or depth; pad them to the shape")
    if len(nesting) > MAX_RANK:
        raise protocol.invalid(entry, f"its data is nested deeper than the limit of {MAX_RANK} axes")
    protocol.check_count(entry, count := math.prod(nesting))
    # Nesting may merge axes or add axes of one, but data nested [3][2] under shape [2, 3] is somebody's mistake.
    if len(nesting) > 1 and not {*accumulate(nesting, operator.mul)} <= {1, *accumulate(entry.shape, operator.mul)}:
        raise protocol.invalid(entry, f"its data is nested as {nesting}, but its shape is {list(entry.shape)}")
    return count


def _pack(entry: Entry, values: list[Any]) -> bytes:
    kind, types = DTYPES[entry.datatype].kind, set(map(type, values))
    if kind in "iu":
        return protocol.pack_integers(entry, values if types <= {int} else [_integer(entry, one) for one in values])
    if kind == "f":
        return _pack_floats(entry, values if types <= {int, float} else [_float(entry, one) for one in values])
    for value in values:
        if not (type(value) is str if kind == "O" else value in (0, 1)):
            raise _wrong(entry, value, "a string" if kind == "O" else "true or false")
    return protocol.pack_strings(map(str.encode, values)) if kind == "O" else np.array(values, np.bool_).tobytes()


def _integer(entry: Entry, value: Any) -> int:
    if type(value) is int:
        return value
    if type(value) is Decimal:
        if not -_LARGEST_INTEGER <= value <= _LARGEST_INTEGER:
            raise protocol.out_of_range(entry, value)
        if value == (whole := int(value)):
            return whole
    raise _wrong(entry, value, "a whole number")


def _float(entry: Entry, value: Any) -> Any:
    if type(value) in (int, float):
        return value
    if type(value) is str and value in _NON_FINITE:
        return _NON_FINITE[value]
    raise _wrong(entry, value, "a number")


def _pack_floats(entry: Entry, values: list[Any]) -> bytes:
    dtype = DTYPES[entry.datatype]
    try:
        with np.errstate(over="raise"):
            return np.array(values, np.float64).astype(dtype).tobytes()
    except (OverflowError, FloatingPointError):
        largest = float(np.finfo(dtype).max)
        raise protocol.out_of_range(entry, next(one for one in values if largest < abs(one) < math.inf)) from None


def _wrong(entry: Entry, value: Any, wanted: str) -> InvalidRequestError:
    shown = str(value) if type(value) is Decimal else msgspec.json.encode(value).decode()
    return protocol.invalid(entry, f"{shown[:40]} is not {wanted}, which {entry.datatype} needs")
