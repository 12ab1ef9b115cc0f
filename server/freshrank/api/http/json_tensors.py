"""A tensor's values as JSON. Integers are exact or refused, never rounded."""

import math
import operator
from decimal import Decimal, InvalidOperation
from itertools import accumulate, chain
from typing import Any

import msgspec
import numpy as np

from freshrank.api import protocol
from session_group.errors import InvalidRequestError
from session_group.tensors import DTYPES, MAX_RANK, Entry, Tensor

# JSON has no numbers for these, so they travel as strings, spelt as in protobuf's JSON mapping.
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_LARGEST_INTEGER = 2**64

_PLAIN = msgspec.json.Decoder()
_EXACT = msgspec.json.Decoder(float_hook=Decimal)


def from_json(entry: Entry, text: msgspec.Raw) -> bytes:
    """The wire form of an input's `data`, which may be flat or nested."""
    kind = DTYPES[entry.datatype].kind
    try:
        data = (_EXACT if kind in "iu" else _PLAIN).decode(text)
    except (ValueError, InvalidOperation) as error:
        raise protocol.invalid(entry, f"the data cannot be read as {entry.datatype}: {error}") from None
    values, types = _flatten(entry, data)
    if kind in "iu":
        return protocol.pack_integers(entry, values if types <= {int} else [_integer(entry, one) for one in values])
    if kind == "f":
        return _pack_floats(entry, values if types <= {int, float} else [_float(entry, one) for one in values])
    for value in values:
        if not (type(value) is str if kind == "O" else value in (0, 1)):
            raise _wrong(entry, value, "a string" if kind == "O" else "true or false")
    return protocol.pack_strings(map(str.encode, values)) if kind == "O" else np.array(values, np.bool_).tobytes()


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


def _flatten(entry: Entry, data: Any) -> tuple[list[Any], set[type]]:
    values = data if type(data) is list else [data]
    counts = [len(values)]
    while list in (types := set(map(type, values))):
        if len(types) > 1 or len(set(map(len, values))) > 1:
            raise protocol.invalid(entry, "the rows of its data differ in length or depth; pad them to the shape")
        if len(counts) >= MAX_RANK:
            raise protocol.invalid(entry, f"its data is nested deeper than the limit of {MAX_RANK} axes")
        values = list(chain.from_iterable(values))
        counts.append(len(values))
    protocol.check_count(entry, len(values))
    # Nesting may merge axes or add axes of one, but data nested [3][2] under shape [2, 3] is somebody's mistake.
    if len(counts) > 1 and not set(counts) <= {1, *accumulate(entry.shape, operator.mul)}:
        nesting = [inner // outer for outer, inner in zip([1, *counts], counts, strict=False)]
        raise protocol.invalid(entry, f"its data is nested as {nesting}, but its shape is {list(entry.shape)}")
    return values, types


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
