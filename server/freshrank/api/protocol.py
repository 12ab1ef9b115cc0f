"""The parts of the Open Inference Protocol that are the same on both transports."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from freshrank import __version__
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.tensors import DTYPES, MAX_INPUTS, Entry, Layout, quote, skip_strings
from session_group.tensors import pack_strings as pack_strings

SERVER_METADATA: dict[str, Any] = {
    "name": "freshrank",
    "version": __version__,
    "extensions": [
        *("binary_tensor_data", "model_configuration", "statistics", "schedule_policy"),
        *("classification", "model_repository"),
    ],
}

_MAX_VERSION_DIGITS = 18
# To ignore one of these would be to answer another question than the one asked.
_UNSUPPORTED_PARAMETERS = {"input": ("classification", "shared_memory_region"), "output": ("shared_memory_region",)}


def parse_version(text: str) -> int | None:
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_VERSION_DIGITS):
        raise InvalidRequestError(
            f"version {quote(text)} is not a whole number of up to {_MAX_VERSION_DIGITS} digits; "
            "leave it out for the newest"
        )
    return int(text)


def read_layout(inputs: Sequence[Any]) -> Layout:
    """The layout of either transport's input tensors, which have a name, datatype, shape and parameters."""
    _check_tensors("input", inputs)
    return Layout(Entry(tensor.name, tensor.datatype.upper(), tuple(tensor.shape)) for tensor in inputs)


def read_outputs(outputs: Sequence[Any]) -> tuple[str, ...]:
    _check_tensors("output", outputs)
    return tuple(tensor.name for tensor in outputs)


def join_raw(layout: Layout, tensors: Sequence[bytes]) -> bytes:
    """One buffer from each input's bytes, which must be exactly what its shape and datatype say."""
    if tuple(map(len, tensors)) != layout.sizes:
        if len(tensors) != len(layout.entries):
            raise InvalidRequestError(f"the request has {len(layout.entries)} inputs but data for {len(tensors)}")
        for entry, size, data in zip(layout.entries, layout.sizes, tensors, strict=True):
            if size < 0:
                _check_strings(entry, data)
            else:
                check_size(entry, size, len(data))
    return b"".join(tensors)


def check_string_lengths(layout: Layout, data: bytes, limit: int) -> None:
    """The data is known to fit the layout."""
    if len(data) <= limit or -1 not in layout.sizes:
        return
    end = 0
    for entry, size in zip(layout.entries, layout.sizes, strict=True):
        end += max(size, 0)
        end, length = skip_strings(data, end, math.prod(entry.shape) if size < 0 else 0, limit)
        if length:
            raise TooLargeError(
                f"input {quote(entry.name)} has a string of {length} bytes; --max-string-bytes is {limit}"
            )


def check_size(entry: Entry, needed: int, given: int) -> None:
    if given != needed:
        raise invalid(entry, f"shape {list(entry.shape)} of {entry.datatype} takes {needed} bytes, not {given}")


def check_count(entry: Entry, given: int) -> None:
    if given != (needed := math.prod(entry.shape)):
        raise invalid(entry, f"shape {list(entry.shape)} takes {needed} values, not {given}")


def pack_integers(entry: Entry, values: list[int]) -> bytes:
    try:
        return np.array(values, DTYPES[entry.datatype]).tobytes()
    except OverflowError:
        limits = np.iinfo(DTYPES[entry.datatype])
        raise out_of_range(entry, next(value for value in values if not limits.min <= value <= limits.max)) from None


def invalid(entry: Entry, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"input {quote(entry.name)}: {problem}")


def out_of_range(entry: Entry, value: object) -> InvalidRequestError:
    dtype = DTYPES[entry.datatype]
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return invalid(entry, f"{str(value)[:40]} is outside {entry.datatype} ({limits.min} to {limits.max})")


def _check_tensors(role: str, tensors: Sequence[Any]) -> None:
    if len(tensors) > MAX_INPUTS:
        raise InvalidRequestError(f"the request has {len(tensors)} {role}s; the limit is {MAX_INPUTS}")
    for name, count in Counter([tensor.name for tensor in tensors]).most_common(1):
        if count > 1:
            raise InvalidRequestError(f"{role} {quote(name)} is named {count} times; name it once")
    for tensor in tensors:
        if parameters := tensor.parameters:
            for parameter in _UNSUPPORTED_PARAMETERS[role]:
                if parameter in parameters:
                    raise InvalidRequestError(f"{role} {quote(tensor.name)}: parameter {parameter} is not supported")


def _check_strings(entry: Entry, data: bytes) -> None:
    if skip_strings(data, 0, math.prod(entry.shape))[0] != len(data):
        raise invalid(
            entry,
            f"its {len(data)} bytes are not the {math.prod(entry.shape)} strings of shape {list(entry.shape)}; "
            "each is a 32-bit little-endian length and then that many bytes",
        )
