"""Cuts the packed tensors of many requests into one Arrow column for each tensor.

The work is a few calls for each column, whatever the number of requests, and those that copy release the GIL. Arrays
are made from buffers because `pyarrow.array` imports pandas where that is installed.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from session_group.native import READ_BYTES, READ_VECTOR, VECTOR, kernel
from session_group.tensors import DTYPES, Array

Column: TypeAlias = Any  # a `pyarrow.Array`
_STRING = -1  # in place of a piece's size
_LENGTH_BYTES = 4


class PackedTensors:
    """The tensors of requests that agree in their datatypes and ranks, though not in their sizes.

    `data` is the requests' bytes, one after another. `shapes` has an array of [requests, rank] for each tensor.
    """

    def __init__(self, datatypes: Sequence[str], shapes: Sequence[Array], data: bytes) -> None:
        self._datatypes = datatypes
        self._counts = np.stack([shape.prod(axis=1) for shape in shapes], axis=1)
        # The bytes are seen as pieces: a tensor of numbers is one, and each string is two, its length and its text.
        is_text = np.array([datatype == "BYTES" for datatype in datatypes])
        pieces = np.where(is_text, 2 * self._counts, 1).ravel()
        sizes = np.where(is_text, _STRING, self._counts * [DTYPES[datatype].itemsize for datatype in datatypes])
        self._first_piece = (pieces.cumsum() - pieces).reshape(self._counts.shape)
        bounds = np.zeros(pieces.sum() + 1, np.int64)
        _find_bounds(np.frombuffer(data, np.uint8), sizes.ravel().repeat(pieces), bounds)
        if bounds[-1] != len(data):
            raise ValueError("the requests' bytes do not match their shapes")
        self._pieces = _from_buffers(pa.large_binary(), len(bounds) - 1, bounds, data)

    def values(self, position: int, datatype: str) -> Column:
        """All values of one tensor, request after request, converted to `datatype`."""
        first, counts = self._first_piece[:, position], self._counts[:, position]
        if datatype == "BYTES":
            texts = (first - 2 * (counts.cumsum() - counts)).repeat(counts) + 2 * np.arange(counts.sum()) + 1
            return _as_text(self._pieces.take(numbers(texts)))
        joined = self._pieces.take(numbers(first)).buffers()[2]
        values = np.frombuffer(joined or b"", DTYPES[self._datatypes[position]], counts.sum())
        if values.dtype.kind == "b":
            values = values.view(np.uint8) != 0
        return numbers(values.astype(DTYPES[datatype], copy=False))


@kernel(READ_BYTES, READ_VECTOR, VECTOR)
def _find_bounds(data: Array, sizes: Array, bounds: Array) -> None:
    """Writes where each piece ends. It stops at a string that starts past the data."""
    piece = 0
    while piece < len(sizes):
        size, at = sizes[piece], bounds[piece]
        if size == _STRING:
            if at + _LENGTH_BYTES > len(data):
                return
            size = 0
            for byte in range(_LENGTH_BYTES):
                size += np.int64(data[at + byte]) << (8 * byte)
            piece, at = piece + 1, at + _LENGTH_BYTES
            bounds[piece] = at
        piece += 1
        bounds[piece] = at + size


def numbers(values: Array) -> Column:
    """FP16 is widened, since few readers of Parquet know it."""
    if values.dtype.kind == "b":
        return _from_buffers(pa.bool_(), len(values), np.packbits(values, bitorder="little"))
    values = np.ascontiguousarray(values, np.float32 if values.dtype == np.float16 else None)
    return _from_buffers(pa.from_numpy_dtype(values.dtype), len(values), values)


def texts(values: Sequence[str]) -> Column:
    encoded = [value.encode(errors="replace") for value in values]
    return _from_buffers(pa.string(), len(values), offsets(list(map(len, encoded))), b"".join(encoded))


def offsets(lengths: Array | Sequence[int]) -> Array:
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=starts[1:])
    return starts


def nested(values: Column, shapes: Array) -> Column:
    """A cell for each row of `shapes`, with a level of lists for each axis."""
    for axis in reversed(range(shapes.shape[1])):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1)) if axis else shapes[:, 0]
        kind = pa.list_(pa.field("element", values.type, nullable=False))
        values = pa.Array.from_buffers(kind, len(lengths), [None, pa.py_buffer(offsets(lengths))], children=[values])
    return values


def nulls(count: int, datatype: str, rank: int) -> Column:
    """For a tensor that the requests lack, in the type that it would have had."""
    values = texts([]) if datatype == "BYTES" else numbers(np.empty(0, DTYPES[datatype]))
    return pa.nulls(count, nested(values, np.empty((0, rank), np.int64)).type)


def _as_text(strings: Column) -> Column:
    try:
        return strings.cast(pa.string())
    except pa.ArrowInvalid:
        return texts([one.decode(errors="backslashreplace") for one in strings.to_pylist()])


def _from_buffers(kind: Any, length: int, *buffers: Array | bytes) -> Column:
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])
