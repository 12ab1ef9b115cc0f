"""A safetensors file that carries a format version and checksums.

It is read and written here, not by the safetensors library, because the checksum needs a fixed place in the header,
a header must be readable alone, and arrays must be views of the bytes that were verified.
"""

import math
import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import xxhash

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.storage.store import Bytes
from session_group.tensors import MAX_RANK, Array, quote

FORMAT = 1
MAX_HEADER_BYTES = 16 * 2**20

_DTYPES = {
    "BOOL": np.dtype(np.bool_),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_OPENING = re.compile(rb'\{"__metadata__":\{"freshrank_format":"([0-9]{1,9})",(?:"checksum":"([0-9a-f]{32})",)?')
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct, omit_defaults=True):
    """A tensor's entry, or the metadata: one type lets the whole header be decoded in one call."""

    dtype: str = ""
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)] | None = None
    data_offsets: tuple[_Size, _Size] | None = None
    payload_checksum: str = ""
    fields: str = ""


_HEADER = msgspec.json.Decoder(dict[str, _Entry])


class Payload(NamedTuple):
    """Tensors ready to be written."""

    entries: bytes  # their part of the header
    parts: list[Bytes]
    checksum: str


class Head(NamedTuple):
    """A verified header."""

    fields: str
    entries: dict[str, _Entry]
    payload_checksum: str
    start: int  # of the payload


def lay_out(tensors: Mapping[str, Array]) -> Payload:
    entries, parts, position, digest = {}, list[Bytes](), 0, xxhash.xxh3_128()
    # The widest types go first, which aligns every tensor with no padding.
    for name, array in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        entries[name] = _Entry(_NAMES[array.dtype], array.shape, (position, position + array.nbytes))
        parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        digest.update(parts[-1])
        position += array.nbytes
    return Payload(msgspec.json.encode(entries), parts, digest.hexdigest())


def seal(fields: msgspec.Struct, payload: Payload) -> list[Bytes]:
    """The pieces of the whole file."""
    metadata = msgspec.json.encode(
        _Entry(payload_checksum=payload.checksum, fields=msgspec.json.encode(fields).decode())
    )
    rest = metadata[1:] + (b"}" if payload.entries == b"{}" else b"," + payload.entries[1:])
    opening = b'{"__metadata__":{"freshrank_format":"%d","checksum":"%b",'
    rest += b" " * (-(len(opening % (FORMAT, bytes(32))) + len(rest)) % 8)
    header = opening % (FORMAT, xxhash.xxh3_128_hexdigest(rest).encode()) + rest
    if len(header) > MAX_HEADER_BYTES:
        raise CheckpointError(f"the header would have {len(header)} bytes; the limit is {MAX_HEADER_BYTES}")
    return [len(header).to_bytes(8, "little") + header, *payload.parts]


def head_bytes(data: bytes) -> int:
    """How much of the file that starts with `data` is needed for `read_head`."""
    return 8 + min(int.from_bytes(data[:8], "little"), MAX_HEADER_BYTES)


def read_head(data: bytes, where: str) -> Head:
    opening = _OPENING.match(data, 8)
    if opening is None:
        raise CheckpointError(f"{where} is damaged or was not written by Freshrank: it does not start with its header")
    check_format(int(opening[1]), where)
    start = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), 8 + MAX_HEADER_BYTES):
        raise CheckpointError(f"{where} is damaged or incomplete: it ends before its header of {start - 8} bytes does")
    if xxhash.xxh3_128_hexdigest(data[opening.end() : start]).encode() != opening[2]:
        raise CheckpointError(f"{where} is damaged: the checksum of its header does not match")
    try:
        entries = _HEADER.decode(data[8:start])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{where} has a malformed header: {error}") from error
    metadata = entries.pop("__metadata__")
    return Head(metadata.fields, entries, metadata.payload_checksum, start)


def check_format(found: int, where: str) -> None:
    if found != FORMAT:
        raise CheckpointError(
            f"{where} is in format {found}, and this release reads format {FORMAT}; upgrade Freshrank"
        )


def read_tensors(data: bytes, head: Head, where: str) -> dict[str, Array]:
    """Read-only views of `data`."""
    if xxhash.xxh3_128_hexdigest(memoryview(data)[head.start :]) != head.payload_checksum:
        raise CheckpointError(f"{where} is damaged or incomplete: the checksum of its data does not match")
    tensors, position = {}, 0
    for name, entry in head.entries.items():
        dtype, shape = _DTYPES.get(entry.dtype), entry.shape
        try:
            if dtype is None or shape is None:
                raise ValueError("it has no shape, or an unknown type")
            end = position + math.prod(shape) * dtype.itemsize
            if entry.data_offsets != (position, end) or head.start + end > len(data):
                raise ValueError("its offsets do not fit its shape or the file")
            tensors[name] = np.ndarray(shape, dtype, data, head.start + position)
        except ValueError as error:
            raise CheckpointError(f"{where}: tensor {quote(name)} is malformed: {error}") from error
        position = end
    return tensors


def pack_keys(role: str, name: str, keys: Array) -> dict[str, Array]:
    """Keys as tensors: int64 as they are, and strings as their UTF-8 bytes and where each ends."""
    if keys.dtype.kind in "iu":
        return {f"{role}/{name}": keys}
    texts = keys.tolist()
    ends = np.cumsum(np.fromiter(map(len, map(str.encode, texts)), np.int64, len(texts)))
    return {f"{role}/{name}": ends, f"{role}_text/{name}": np.frombuffer("".join(texts).encode(), np.uint8)}


def take_vector(tensors: dict[str, Array], name: str, dtype: type[np.generic] = np.int64) -> Array:
    """Removes a tensor from `tensors`. Raises ValueError if it is missing or of another kind."""
    array = tensors.pop(name, None)
    if array is None or array.dtype != dtype or array.ndim != 1:
        raise ValueError(f"{quote(name)} is not a vector of {np.dtype(dtype)}")
    return array


def take_keys(tensors: dict[str, Array], role: str, name: str) -> Array:
    numbers = take_vector(tensors, f"{role}/{name}")
    if f"{role}_text/{name}" not in tensors:
        return numbers
    text = take_vector(tensors, f"{role}_text/{name}", np.uint8).tobytes()
    bounds = np.concatenate([[0], numbers])
    if (bounds[1:] < bounds[:-1]).any() or bounds[-1] != len(text):
        raise ValueError(f"the strings of {quote(name)} do not fit their text")
    ends = bounds.tolist()
    return np.fromiter((text[ends[i] : ends[i + 1]].decode() for i in range(len(numbers))), object, len(numbers))
