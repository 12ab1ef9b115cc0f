"""Replaces the string keys in a request's bytes by their 64-bit codes, in one kernel.

The codes are those of `delta.key_codes`: the kernel calls the C function that the `xxhash` package is built on.
"""

import ctypes
import math
from collections.abc import Collection

import numpy as np
import xxhash
from llvmlite import binding
from numba import types
from xxhash import _xxhash  # type: ignore[attr-defined]

from session_group import native
from session_group.errors import InvalidRequestError
from session_group.native import BYTES, INT, READ_BYTES, READ_VECTOR, inlined, kernel
from session_group.tensors import Array, Layout, quote


def _hash_in_python(address: int, size: int) -> int:
    return xxhash.xxh3_64_intdigest(ctypes.string_at(address, size))


# The package does not promise to export its C function. Without it keys are slower, and their codes are the same.
_hash_function = getattr(ctypes.CDLL(_xxhash.__file__), "XXH3_64bits", None) or ctypes.CFUNCTYPE(
    ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int64
)(_hash_in_python)
binding.add_symbol("XXH3_64bits", ctypes.cast(_hash_function, ctypes.c_void_p).value)
xxh3 = types.ExternalFunction("XXH3_64bits", INT(INT, INT))

_NUMBERS, _STRINGS, _KEYS = range(3)
_TOO_SHORT, _NOT_UTF8 = range(2)
_PROBLEMS = ("{}: the data is too short for its shape", "{} holds a string that is not UTF-8")


class KeyHasher:
    """For requests of one layout. `layout` is that of the bytes that it gives, in which the keys are INT64."""

    def __init__(self, sent: Layout, keyed: Collection[str]) -> None:
        self.layout = Layout(e._replace(datatype="INT64") if e.name in keyed else e for e in sent.entries)
        steps = [
            (_NUMBERS, size) if size >= 0 else (_KEYS if entry.name in keyed else _STRINGS, math.prod(entry.shape))
            for entry, size in zip(sent.entries, sent.sizes, strict=True)
        ]
        self._steps = np.array(steps, np.int64).ravel()
        self._growth = sum(4 * count for kind, count in steps if kind == _KEYS)

    def hash(self, data: bytes) -> bytes:
        # A key grows from at least 4 bytes to 8. The shapes may promise far more keys than the data holds.
        out = np.empty(len(data) + min(self._growth, len(data)), np.uint8)
        if (size := _hash_keys(np.frombuffer(data, np.uint8), self._steps, out)) < 0:
            number, problem = divmod(~size, len(_PROBLEMS))
            raise InvalidRequestError(_PROBLEMS[problem].format(f"input {quote(self.layout.entries[number].name)}"))
        return out[:size].tobytes()


@inlined
def _is_utf8(data: Array, at: int, stop: int) -> bool:
    """As strict as Python: no long forms, no surrogates, and nothing beyond U+10FFFF."""
    while at < stop:
        first, at = data[at], at + 1
        if first < 0x80:
            continue
        more = 1 if first < 0xE0 else 2 if first < 0xF0 else 3
        if not 0xC2 <= first <= 0xF4 or at + more > stop:
            return False
        least = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
        most = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
        for _ in range(more):
            if not least <= data[at] <= most:
                return False
            at, least, most = at + 1, 0x80, 0xBF
    return True


@inlined
def _is_ascii(address: int, size: int, end: int) -> bool:
    """Reads whole words, so it says no for a string that is too near the `end` of the data."""
    if address + size + 8 > end:
        return False
    bits = native.load64(address + (size & -8)) & ((1 << 8 * (size & 7)) - 1)
    for at in range(address, address + (size & -8), 8):
        bits |= native.load64(at)
    return not bits & ~0x7F7F7F7F7F7F7F7F


@kernel(READ_BYTES, READ_VECTOR, BYTES, release_gil=False)
def _hash_keys(data: Array, steps: Array, out: Array) -> int:
    """Returns the bytes written, or the complement of (2 * input + problem). Steps are pairs of a kind and a count."""
    base, target, at = native.address(data), native.address(out), 0
    for step in range(0, len(steps), 2):
        kind, count, first = steps[step], steps[step + 1], at
        if kind == _NUMBERS:
            at += count
        for _ in range(0 if kind == _NUMBERS else count):
            start = at + 4
            if start > len(data):
                return ~(step + _TOO_SHORT)
            size = native.load32(base + at) & 0xFFFFFFFF
            at = start + size
            if at > len(data):
                break
            if kind == _KEYS:
                if not (_is_ascii(base + start, size, base + len(data)) or _is_utf8(data, start, at)):
                    return ~(step + _NOT_UTF8)
                native.store64(target, xxh3(base + start, size))
                target += 8
        if at > len(data):
            return ~(step + _TOO_SHORT)
        if kind != _KEYS:
            native.copy(target, base + first, at - first)
            target += at - first
    return int(target - native.address(out))
