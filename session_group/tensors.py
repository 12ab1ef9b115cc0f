"""Tensors as they travel: one buffer of little-endian values, and a layout that says what is in it.

Requests of one kind have equal layouts, so whatever is worked out per tensor is cached by `Layout.key`.
"""

import math
import re
import struct
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt

from session_group.errors import InvalidRequestError

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 32
MAX_INPUTS = 4096
MAX_ELEMENTS = 2**40

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
_RUN = 16


class Entry(NamedTuple):
    """One tensor of a layout. `datatype` is a key of `DTYPES`."""

    name: str
    datatype: str
    shape: Shape


class Tensor(NamedTuple):
    """One output, in its wire form."""

    name: str
    datatype: str
    shape: Shape
    data: bytes

    @classmethod
    def of(cls, name: str, array: Array) -> "Tensor":
        return cls(name, datatype_of(array), array.shape, encode(array))

    def array(self) -> Array:
        return decode(Entry(self.name, self.datatype, self.shape), self.data)[0]


class Layout:
    """The names, types and shapes of a request's inputs, in the order of their bytes. It knows no model.

    `sizes` has each tensor's bytes, or -1 for BYTES, whose elements carry their own lengths.
    """

    __slots__ = ("entries", "key", "sizes")

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = tuple(entries)
        if len(self.entries) > MAX_INPUTS:
            raise InvalidRequestError(f"the request has {len(self.entries)} inputs; the limit is {MAX_INPUTS}")
        self.sizes = tuple(map(_checked_size, self.entries))
        self.key = msgspec.msgpack.encode(self.entries)

    @classmethod
    def from_key(cls, key: bytes) -> "Layout":
        return cls(Entry(name, datatype, tuple(shape)) for name, datatype, shape in msgspec.msgpack.decode(key))


def _checked_size(entry: Entry) -> int:
    name, datatype, shape = entry
    if datatype not in DTYPES:
        raise InvalidRequestError(f"input {quote(name)}: datatype {quote(datatype)} is not one of {', '.join(DTYPES)}")
    if len(shape) > MAX_RANK:
        raise InvalidRequestError(f"input {quote(name)}: the shape has {len(shape)} axes; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise InvalidRequestError(f"input {quote(name)}: shape {list(shape)} has a negative size")
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise InvalidRequestError(f"input {quote(name)}: shape {list(shape)} is over {MAX_ELEMENTS} elements")
    return -1 if datatype == "BYTES" else math.prod(shape) * DTYPES[datatype].itemsize


def quote(text: str) -> str:
    """A user's text for a message: quoted, escaped to one line and cut to a readable length."""
    shown = text if len(text) <= 200 else text[:200] + "..."
    return msgspec.json.encode(shown.encode(errors="replace").decode()).decode()


def datatype_of(array: Array) -> str:
    if array.dtype.kind in "OUST":
        return "BYTES"
    if array.dtype not in _DATATYPES:
        raise InvalidRequestError(f"arrays of type {array.dtype} cannot be sent")
    return _DATATYPES[array.dtype]


def encode(array: Array) -> bytes:
    """An array's wire form. A string is its UTF-8 bytes behind a 32-bit length."""
    if array.dtype.kind not in "OUST":
        return array.tobytes()
    return pack_strings(item if isinstance(item, bytes) else str(item).encode() for item in array.ravel().tolist())


def pack_strings(strings: Iterable[bytes]) -> bytes:
    items = list(strings)
    parts = items * 2
    parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, items)), items
    return b"".join(parts)


def skip_strings(data: bytes, start: int, count: int, limit: int = 2**32) -> tuple[int, int]:
    """Where `count` strings end, which is past the data if it is too short, and 0.

    At a string of over `limit` bytes it stops, and gives that length in place of 0.
    """
    short_run = _short_run(min(limit, 255)).match
    while count:
        if count >= _RUN and (run := short_run(data, start)):
            start, count = run.end(), count - _RUN
            continue
        if start + _LENGTH.size > len(data):
            return len(data) + 1, 0
        if (length := _LENGTH.unpack_from(data, start)[0]) > limit:
            return start, length
        start, count = start + _LENGTH.size + length, count - 1
    return start, 0


@cache
def _short_run(longest: int) -> re.Pattern[bytes]:
    """Passes several strings in one call. A kernel would be quicker, but a gateway would have to load Numba for it."""
    strings = (re.escape(_LENGTH.pack(length)) + b".{%d}" % length for length in range(longest + 1))
    return re.compile(b"(?:%b){%d}+" % (b"|".join(strings), _RUN), re.DOTALL)


def decode(entry: Entry, data: bytes, start: int = 0) -> tuple[Array, int]:
    """The tensor at `data[start:]` and where it ends. BYTES gives an object array of `bytes`."""
    count, dtype = math.prod(entry.shape), DTYPES[entry.datatype]
    if count * (_LENGTH.size if entry.datatype == "BYTES" else dtype.itemsize) > len(data) - start:
        raise _too_short(entry)
    if entry.datatype != "BYTES":
        return np.frombuffer(data, dtype, count, start).reshape(entry.shape), start + count * dtype.itemsize
    items = np.empty(count, object)
    for position in range(count):
        body = start + _LENGTH.size
        if body > len(data) or (start := body + _LENGTH.unpack_from(data, start)[0]) > len(data):
            raise _too_short(entry)
        items[position] = data[body:start]
    return items.reshape(entry.shape), start


def _too_short(entry: Entry) -> InvalidRequestError:
    return InvalidRequestError(f"input {quote(entry.name)}: the data is too short for shape {list(entry.shape)}")


def pack(arrays: Mapping[str, Array]) -> tuple[Layout, bytes]:
    layout = Layout(Entry(name, datatype_of(array), array.shape) for name, array in arrays.items())
    return layout, b"".join(map(encode, arrays.values()))


def unpack(layout: Layout, data: bytes) -> dict[str, Array]:
    arrays, position = {}, 0
    for entry in layout.entries:
        arrays[entry.name], position = decode(entry, data, position)
    return arrays
