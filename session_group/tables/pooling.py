"""Kernels for bags. In a batch a bag is one row of three numbers: where its ids are, how many, and their factors."""

import numpy as np

from session_group import native
from session_group.native import FLOATS, INT, MATRIX, READ_VECTOR, VECTOR, inlined, kernel
from session_group.tensors import Array

IDS, COUNT, SCALES = range(3)
SUM, MEAN, MAX = range(3)
MODES = {"sum": SUM, "mean": MEAN, "max": MAX}
_AHEAD = 12


@kernel(READ_VECTOR, INT, READ_VECTOR, MATRIX, release_gil=False)
def describe_bags(ids: Array, scales: int, offsets: Array, bags: Array) -> int:
    """A bag that repeats the one before gets the same row, so that it can be shared.

    `scales` is the address of the ids' factors, or 0. Returns the position of a bad offset, or -1.
    """
    for i in range(len(bags)):
        start, stop = offsets[i], offsets[i + 1] if i + 1 < len(offsets) else len(ids)
        if not 0 <= start <= stop <= len(ids):
            return i if not 0 <= start <= len(ids) else i + 1
        count = stop - start
        bags[i, IDS], bags[i, COUNT], bags[i, SCALES] = native.address(ids) + start * 8, count, 0
        if scales:
            bags[i, SCALES] = scales + start * 4
        repeats = i and count == bags[i - 1, COUNT] and not native.compare(bags[i, IDS], bags[i - 1, IDS], count * 8)
        if repeats and not (scales and native.compare(bags[i, SCALES], bags[i - 1, SCALES], count * 4)):
            bags[i, IDS], bags[i, SCALES] = bags[i - 1, IDS], bags[i - 1, SCALES]
    return -1


@kernel(MATRIX, VECTOR)
def list_ids(bags: Array, ids: Array) -> None:
    at = native.address(ids)
    for i in range(len(bags)):
        native.copy(at, bags[i, IDS], bags[i, COUNT] * 8)
        at += bags[i, COUNT] * 8


@inlined
def _is_among(value: int, values: Array) -> bool:
    found = False
    for i in range(len(values)):
        found |= values[i] == value
    return found


@kernel(MATRIX, READ_VECTOR, READ_VECTOR, INT, READ_VECTOR, native.FLOAT, FLOATS)
def pool(bags: Array, ids: Array, addresses: Array, mode: int, padding: Array, empty: float, out: Array) -> None:
    """Reduces the FP32 rows at `addresses`, where 0 is a row of zeros. The ids in `padding` are skipped."""
    first, width = 0, out.shape[1]
    for i in range(len(bags)):
        taken = 0
        for column in range(width):
            out[i, column] = -np.inf if mode == MAX else 0
        for j in range(bags[i, COUNT]):
            if first + j + _AHEAD < len(addresses):
                native.prefetch(addresses[first + j + _AHEAD])
                native.prefetch(addresses[first + j + _AHEAD] + width * 4 - 1)
            if _is_among(ids[first + j], padding):
                continue
            row, taken = addresses[first + j], taken + 1
            scale = native.load_float(bags[i, SCALES] + j * 4) if bags[i, SCALES] else np.float32(1)
            if mode == MAX:
                for column in range(width):
                    out[i, column] = max(out[i, column], native.load_float(row + column * 4) if row else np.float32(0))
            elif row:
                for column in range(width):
                    out[i, column] += scale * native.load_float(row + column * 4)
        for column in range(width if mode == MEAN or not taken else 0):
            out[i, column] = out[i, column] / np.float32(taken) if taken else empty
        first += bags[i, COUNT]
