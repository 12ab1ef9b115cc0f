"""Writes LLVM functions that compute on vectors of 16 floats.

All instruction sets get the same floating-point operations in the same order, and LLVM is given no leave to reorder
them, so their results are equal to the bit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from session_group.backends.cpu.instruction_sets import InstructionSet
from session_group.backends.cpu.kernels.encoding import DEPTH, LANES, ROW_TABLE_BYTES, VECTOR_BYTES

I8, I16, I32, I64, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)


def floats(value: float) -> Any:
    return FLOATS([value] * LANES)


def ints(value: int) -> Any:
    return INTS([value] * LANES)


class StepWriter(ir.IRBuilder):  # type: ignore[misc]
    """Writes a function of a step's address, the address of its operands' row tables, and a number of rows."""

    def __init__(self, module: Any, name: str, instructions: InstructionSet) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * 3)
        function = ir.Function(module, kind, module.get_unique_name(name))
        function.linkage = "internal"
        function.attributes.add("noinline")
        # The function names its own target, so the rest of the module may be compiled for an older processor.
        # llvmlite's own `add` refuses attributes that have values.
        features = ",".join(f"+{feature}" for feature in instructions.features)
        set.add(function.attributes, f'"target-cpu"="x86-64" "tune-cpu"="generic" "target-features"="{features}"')
        super().__init__(function.append_basic_block())
        self.instructions = instructions
        self._step, self._tables, self.rows = function.args

    def field(self, number: int) -> Any:
        return self.read(I64, self._step, 8 * number)

    def row_address(self, operand: int, row: Any) -> Any:
        return self.read(I64, self.offset(self._tables, row, 8), operand * ROW_TABLE_BYTES)

    def panel_bytes(self) -> Any:
        return self.mul(self.and_(self.add(self.field(DEPTH), I64(LANES - 1)), I64(-LANES)), I64(VECTOR_BYTES))

    def offset(self, address: Any, count: Any, size: int) -> Any:
        return self.add(address, self.mul(count, I64(size)))

    def pointer(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.inttoptr(self.add(address, I64(offset)), kind.as_pointer())

    def read(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.load(self.pointer(kind, address, offset), align=1)

    def write(self, value: Any, address: Any, offset: int = 0) -> None:
        self.store(value, self.pointer(value.type, address, offset), align=1)

    def read_floats(self, address: Any, mask: Any) -> Any:
        """Lanes outside the mask are not read, and are 0. A mask of None takes all."""
        if mask is None:
            return self.read(FLOATS, address)
        return self.llvm("masked.load.v16f32.p0", FLOATS, self.pointer(FLOATS, address), I32(1), mask, floats(0))

    def write_floats(self, value: Any, address: Any, mask: Any) -> None:
        if mask is None:
            self.write(value, address)
        else:
            self.llvm("masked.store.v16f32.p0", ir.VoidType(), value, self.pointer(FLOATS, address), I32(1), mask)

    def first_lanes(self, count: Any) -> Any:
        return self.icmp_signed("<", INTS(list(range(LANES))), self.splat(self.trunc(count, I32)))

    def splat(self, scalar: Any) -> Any:
        vector = self.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
        return self.lanes(vector, vector, [0] * LANES)

    def lanes(self, first: Any, second: Any, chosen: Sequence[int]) -> Any:
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(chosen))(list(chosen)))

    def llvm(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), arguments)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.llvm("fma.v16f32", FLOATS, left, right, addend)

    def at_least(self, value: Any, least: Any) -> Any:
        """NaN stays NaN."""
        return self.select(self.fcmp_ordered(">", least, value), least, value)

    def variable(self, initial: Any) -> Any:
        return cgutils.alloca_once_value(self, initial)

    @contextmanager
    def count(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        with cgutils.for_range_slice(self, start, stop, I64(step)) as (index, _):
            yield index

    def for_each_vector(self, width: Any, body: Callable[[Any, Any], None]) -> None:
        """Calls `body(column, mask)` for the whole vectors of a row, and then for what is left."""
        whole = self.and_(width, I64(-LANES))
        with self.count(I64(0), whole, LANES) as column:
            body(column, None)
        with self.if_then(self.icmp_signed("<", whole, width)):
            body(whole, self.first_lanes(self.sub(width, whole)))
