"""The kernel that does plain id arithmetic: hashing, offsets, and columns of a packed input.

It stands in for an index graph that needs nothing else, since a call to ONNX Runtime costs more than such work does.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from session_group import native
from session_group.native import BYTES, INT, MATRIX, READ_VECTOR, inlined, kernel
from session_group.plan import IdStep, IdSteps
from session_group.tables import gil
from session_group.tables.gather import ADDRESS, LENGTH
from session_group.tables.reader import Buffer
from session_group.tensors import Array

OPERATIONS = ("Add", "Sub", "Mul", "Div", "Mod", "spread", "int64", "int32", "widen", "truncate")
_ADD, _SUB, _MUL, _DIV, _MOD, _SPREAD, _INT64, _INT32, _WIDEN, _TRUNCATE = range(len(OPERATIONS))
_COLUMNS = 7
_SHORT_BYTES = 2**16  # of ids, which are computed in about the time that it takes to hand the GIL over
_NO_INTEGER = -(2**63)  # what x86 makes of NaN and of floats beyond int64; no table has such a row


@inlined
def _combine(operation: int, out: int, left: int, lefts: int, right: int, rights: int) -> int:
    """The shorter operand repeats, as a scalar or a row of offsets does when it is broadcast."""
    count, i, j = max(lefts, rights), 0, 0
    for n in range(count):
        a, b = native.load64(left + i * 8), native.load64(right + j * 8)
        if operation == _ADD:
            result = native.add(a, b)
        elif operation == _SUB:
            result = native.subtract(a, b)
        elif operation == _MUL:
            result = native.multiply(a, b)
        elif operation == _DIV:
            result = native.divide(a, b)
        else:
            result = a % b
        native.store64(out + n * 8, result)
        i, j = 0 if i + 1 == lefts else i + 1, 0 if j + 1 == rights else j + 1
    return count * 8


@inlined
def _take_columns(operation: int, out: int, source: int, size: int, width: int, start: int, count: int) -> int:
    item, at = 8 if operation == _INT64 else 4, out
    for row in range(source + start * item, source + size, width * item):
        for value in range(row, row + count * item, item):
            if operation == _INT32:
                native.store32(at, native.load32(value))
            elif operation == _TRUNCATE:
                number = native.load_float(value)
                native.store64(at, int(number) if abs(number) < 2.0**63 else _NO_INTEGER)
            else:
                native.store64(at, native.load64(value) if operation == _INT64 else native.load32(value))
            at += 4 if operation == _INT32 else 8
    return at - out


@kernel(READ_VECTOR, MATRIX, BYTES, INT, release_gil=False)
def _compute(steps: Array, sources: Array, room: Array, needed: int) -> None:
    out, thread = native.address(room), gil.release_if(needed > _SHORT_BYTES)
    for first in range(0, len(steps), _COLUMNS):
        operation, target, left, right = steps[first], steps[first + 1], steps[first + 2], steps[first + 3]
        width, start, count = steps[first + 4], steps[first + 5], steps[first + 6]
        a, a_size = sources[left, ADDRESS], sources[left, LENGTH]
        b, b_size = sources[right, ADDRESS], sources[right, LENGTH]
        if operation < _SPREAD:
            size = _combine(operation, out, a, a_size // 8, b, b_size // 8)
        elif operation == _SPREAD:
            size = b_size * width
            for row in range(b_size // 8):
                user = a + native.load64(b + row * 8) * width * 8
                for column in range(width):
                    native.store64(out + (row * width + column) * 8, native.load64(user + column * 8))
        else:
            size = _take_columns(operation, out, a, a_size, width, start, count)
        sources[target, ADDRESS], sources[target, LENGTH] = out, size
        out += native.aligned(size)
    gil.restore(thread)


def names_in(steps: IdSteps) -> list[str]:
    """The values that need a row in `sources`, besides the inputs."""
    return [*steps.constants, *(step.target for step in steps.steps)]


class IdComputer:
    """Owns a buffer, so it belongs to one thread. `sources` has each value's place, in the row that `numbers` gives."""

    def __init__(self, steps: IdSteps, numbers: Mapping[str, int], sources: Array) -> None:
        self._constants = {name: np.array(values, np.int64) for name, values in steps.constants.items()}
        for name, array in self._constants.items():
            sources[numbers[name]] = array.ctypes.data, array.nbytes
        self._steps = np.array([_row(step, numbers) for step in steps.steps], np.int64).ravel()
        self._row_bytes, self._slack = 8 * sum(step.count for step in steps.steps), 64 * len(steps.steps)
        self._sources, self.buffer = sources, Buffer()

    def compute(self, rows: int) -> None:
        self.buffer.ensure(needed := rows * self._row_bytes + self._slack)
        _compute(self._steps, self._sources, self.buffer.bytes, needed)


def _row(step: IdStep, numbers: Mapping[str, int]) -> Sequence[int]:
    places = (numbers[name] for name in (step.target, step.left, step.right or step.left))
    return OPERATIONS.index(step.operation), *places, step.width, step.start, step.count
