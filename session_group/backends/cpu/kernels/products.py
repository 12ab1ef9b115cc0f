"""The matrix product of a layer, in INT8 or FP32, with all that can follow it while the sums are in registers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from session_group.backends.cpu.instruction_sets import AMX, AVX_VNNI
from session_group.backends.cpu.kernels import amx
from session_group.backends.cpu.kernels import encoding as field
from session_group.backends.cpu.kernels.encoding import LANES, QUANTISED_START, VECTOR_BYTES
from session_group.backends.cpu.kernels.vectors import FLOAT, FLOATS, I8, I16, I32, I64, INTS, StepWriter, floats

_HALF, _BYTES, _WORDS = ir.VectorType(I32, 8), ir.VectorType(I8, 32), ir.VectorType(I16, 16)


def write_product(b: StepWriter, *, int8: bool) -> None:
    if not (int8 and b.instructions == AMX):
        _write_with_vectors(b, int8)
        return
    with b.if_else(b.icmp_signed(">=", b.rows, I64(amx.FEWEST_ROWS))) as (many, few):
        with many, amx.sums_in_tiles(b) as (panel, start, stop, sums_of):
            for row, height in _row_tiles(b, start, stop, (4, 1)):
                _Tile(b, row, height, panel, amx.PANELS, int8).write(sums_of)
        with few:
            _write_with_vectors(b, int8)


def _write_with_vectors(b: StepWriter, int8: bool) -> None:
    """The outer loop is over the weights, so each panel comes from memory once for a block of rows."""
    wide = b.instructions.tile_panels
    panels = b.udiv(b.add(b.field(field.WIDTH), I64(LANES - 1)), I64(LANES))
    # Weights and targets are padded to whole tiles, and a tile that lacks one panel is faster than its panels singly.
    tiled = b.and_(b.add(panels, I64(int(wide > 1))), I64(-wide))
    for start, stop, width in [(I64(0), tiled, wide), *[(tiled, panels, 1)] * (wide > 1)]:
        with b.count(start, stop, width) as panel:
            for row, height in _row_tiles(b, I64(0), b.rows, (b.instructions.tile_rows, 2, 1)):
                _Tile(b, row, height, panel, width, int8).write()


def _row_tiles(b: StepWriter, start: Any, stop: Any, heights: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """Writes a loop for each height, over the rows that the one before left. Gives each loop's row and height."""
    for height in heights:
        end = b.sub(stop, b.urem(b.sub(stop, start), I64(height)))
        with b.count(start, end, height) as row:
            yield row, height
        start = end


class _Tile:
    def __init__(self, b: StepWriter, row: Any, height: int, panel: Any, width: int, int8: bool) -> None:
        self._b, self._int8, self._panel = b, int8, panel
        self._rows = [b.add(row, I64(n)) for n in range(height)]
        self._columns = [b.mul(b.add(panel, I64(n)), I64(LANES)) for n in range(width)]
        self._data = [b.row_address(field.DATA, one) for one in self._rows]

    def write(self, sums_of: Callable[[Any], Sequence[Any]] | None = None) -> None:
        """`sums_of` gives a row's sums, if they have been computed already."""
        b = self._b
        first = self._by_column(INTS, b.field(field.FIRST_SUMS)) if self._int8 else [floats(0)] * len(self._columns)
        sums = [list(map(b.add, first, sums_of(row))) for row in self._rows] if sums_of else self._sums(first)
        if self._int8:
            scales = self._by_column(FLOATS, b.field(field.SCALES))
            for data, row in zip(self._data, sums, strict=True):
                step = b.splat(b.read(FLOAT, data))
                row[:] = [b.fmul(b.sitofp(total, FLOATS), step) for total in row]
        biases = self._by_column(FLOATS, b.row_address(field.BIAS, I64(0)))
        for row in sums:
            row[:] = map(b.multiply_add, row, scales, biases) if self._int8 else map(b.fadd, row, biases)
        self._finish([[b.variable(value) for value in row] for row in sums])

    def _sums(self, first: Sequence[Any]) -> list[list[Any]]:
        b, depth, width = self._b, self._b.field(field.DEPTH), len(self._columns)
        sums = [[b.variable(value) for value in first] for _ in self._rows]
        weights, panel_bytes = b.field(field.WEIGHTS), b.panel_bytes()
        *panels, following = [b.add(weights, b.mul(b.add(self._panel, I64(n)), panel_bytes)) for n in range(width + 1)]
        # The first tiles of these panels each fetch one of the next panels, which other work may have evicted.
        turn = b.and_(b.udiv(self._rows[0], I64(len(self._rows))), I64(width - 1))
        ahead = b.add(following, b.mul(turn, panel_bytes))
        with b.count(I64(0), depth) as k:
            vectors = [b.read(first[0].type, b.offset(panel, k, VECTOR_BYTES)) for panel in panels]
            b.llvm("prefetch.p0", ir.VoidType(), b.pointer(I8, b.offset(ahead, k, VECTOR_BYTES)), *map(I32, (0, 2, 1)))
            for data, row in zip(self._data, sums, strict=True):
                at = b.offset(data, k, 4)
                value = b.splat(b.read(I32, at, QUANTISED_START) if self._int8 else b.read(FLOAT, at))
                for total, vector in zip(row, vectors, strict=True):
                    add = self._add_byte_products if self._int8 else b.multiply_add
                    b.store(add(value, vector, b.load(total)), total)
        return [[b.load(total) for total in row] for row in sums]

    def _add_byte_products(self, unsigned: Any, signed: Any, total: Any) -> Any:
        """Adds to each lane the four products of its bytes."""
        b, halves = self._b, []
        if "avx512vnni" in b.instructions.features:
            return b.llvm("x86.avx512.vpdpbusd.512", INTS, total, unsigned, signed)
        for lanes in (range(8), range(8, 16)):
            left, right, before = (b.lanes(vector, vector, lanes) for vector in (unsigned, signed, total))
            if b.instructions == AVX_VNNI:
                halves.append(b.llvm("x86.avx512.vpdpbusd.256", _HALF, before, left, right))
            else:  # pairs are summed in 16 bits, which is what limits the weights to INT8_WEIGHT_LIMIT
                pairs = b.llvm("x86.avx2.pmadd.ub.sw", _WORDS, b.bitcast(left, _BYTES), b.bitcast(right, _BYTES))
                halves.append(b.add(before, b.llvm("x86.avx2.pmadd.wd", _HALF, pairs, _WORDS([1] * 16))))
        return b.lanes(halves[0], halves[1], range(LANES))

    def _finish(self, results: list[list[Any]]) -> None:
        b = self._b
        # An operand may be an input of the graph, whose rows have no padding.
        masks = [b.first_lanes(b.sub(b.field(field.WIDTH), column)) for column in self._columns]
        for operand, combine in ((field.ADDEND, b.fadd), (field.FACTOR, b.fmul), (field.RESIDUAL, b.fadd)):
            with b.if_then(b.icmp_signed("!=", b.field(operand), I64(field.ABSENT))):
                for row, variables in zip(self._rows, results, strict=True):
                    address = b.row_address(operand, row)
                    for column, mask, result in zip(self._columns, masks, variables, strict=True):
                        b.store(combine(b.load(result), b.read_floats(b.offset(address, column, 4), mask)), result)
        least = b.splat(b.select(b.icmp_signed("!=", b.field(field.RELU), I64(0)), FLOAT(0), FLOAT(float("-inf"))))
        for row, variables in zip(self._rows, results, strict=True):
            address = b.row_address(field.TARGET, row)
            for column, result in zip(self._columns, variables, strict=True):
                b.write(b.at_least(b.load(result), least), b.offset(address, column, 4))

    def _by_column(self, kind: Any, address: Any) -> list[Any]:
        return [self._b.read(kind, self._b.offset(address, column, 4)) for column in self._columns]
