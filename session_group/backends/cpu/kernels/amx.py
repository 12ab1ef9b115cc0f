"""A product's integer sums in AMX's tile registers, each of which holds 16 rows of 64 bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from session_group.backends.cpu.kernels import encoding as field
from session_group.backends.cpu.kernels.encoding import LANES, QUANTISED_START, VECTOR_BYTES
from session_group.backends.cpu.kernels.vectors import I8, I64, INTS, StepWriter

FEWEST_ROWS = 12  # a tile takes as long for one row as for all of its own
PANELS, _ROWS = 4, 2 * LANES  # that are summed before the epilogue runs
_TILE_BYTES, _SUMS_STRIDE = LANES * VECTOR_BYTES, PANELS * VECTOR_BYTES
# Registers 0 to 3 hold the sums of two tiles of rows, in 4 and 5, with two panels, in 6 and 7.
_DATA, _WEIGHTS = 4, 6
_SUMS = [(2 * down + across, down, across) for down in range(2) for across in range(2)]
# The first palette, then each register's bytes in a row as 16 bits, then its rows.
_CONFIGURATION = [1] + [0] * 15 + [VECTOR_BYTES, 0] * 8 + [0] * 16 + [LANES] * 8 + [0] * 8


@contextmanager
def sums_in_tiles(b: StepWriter) -> Iterator[tuple[Any, Any, Any, Callable[[Any], list[Any]]]]:
    """Writes loops that sum some rows and panels at a time, around the caller's epilogue.

    Gives the first panel, the first row, the row after the last, and a function that reads one row's sums. Tiles
    reach past the last row, which the quantised rows' memory allows, since it is that of a whole block.
    """
    memory = cgutils.alloca_once(b, ir.ArrayType(INTS, _ROWS * PANELS))
    memory.align = VECTOR_BYTES
    sums = b.ptrtoint(memory, I64)
    b.write(ir.VectorType(I8, len(_CONFIGURATION))(_CONFIGURATION), sums)
    _call(b, "ldtilecfg", b.pointer(I8, sums))
    panels = b.udiv(b.add(b.field(field.WIDTH), I64(LANES - 1)), I64(LANES))
    with b.count(I64(0), panels, PANELS) as panel, b.count(I64(0), b.rows, _ROWS) as start:
        for pair in range(0, PANELS, 2):
            _sum(b, start, b.add(panel, I64(pair)), b.add(sums, I64(pair * VECTOR_BYTES)))

        def sums_of(row: Any) -> list[Any]:
            address = b.offset(sums, b.sub(row, start), _SUMS_STRIDE)
            return [b.read(INTS, address, n * VECTOR_BYTES) for n in range(PANELS)]

        yield panel, start, b.llvm("smin.i64", I64, b.rows, b.add(start, I64(_ROWS))), sums_of
    _call(b, "tilerelease")  # or every switch of threads would save them


def _sum(b: StepWriter, row: Any, panel: Any, sums: Any) -> None:
    data, panel_bytes = b.add(b.row_address(field.DATA, row), I64(QUANTISED_START)), b.panel_bytes()
    stride = b.sub(b.row_address(field.DATA, I64(1)), b.row_address(field.DATA, I64(0)))
    weights = b.add(b.field(field.WEIGHTS), b.mul(panel, panel_bytes))
    for register, _, _ in _SUMS:
        _call(b, "tilezero", I8(register))
    with b.count(I64(0), b.udiv(panel_bytes, I64(_TILE_BYTES))) as k:
        for n in range(2):
            rows = b.offset(b.offset(data, stride, n * LANES), k, VECTOR_BYTES)
            _call(b, "tileloadd64", I8(_DATA + n), b.pointer(I8, rows), stride)
            columns = b.offset(b.offset(weights, panel_bytes, n), k, _TILE_BYTES)
            _call(b, "tileloadd64", I8(_WEIGHTS + n), b.pointer(I8, columns), I64(VECTOR_BYTES))
        for register, down, across in _SUMS:
            _call(b, "tdpbusd", I8(register), I8(_DATA + down), I8(_WEIGHTS + across))
    for register, down, across in _SUMS:
        target = b.pointer(I8, sums, down * LANES * _SUMS_STRIDE + across * VECTOR_BYTES)
        _call(b, "tilestored64", I8(register), target, I64(_SUMS_STRIDE))


def _call(b: StepWriter, name: str, *arguments: Any) -> None:
    b.llvm(f"x86.{name}", ir.VoidType(), *arguments)
