"""The kernel itself: a loop over chains, blocks of rows and steps, compiled for one instruction set."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from numba import types
from numba.extending import intrinsic

from session_group import native
from session_group.backends.cpu.instruction_sets import INSTRUCTION_SETS, InstructionSet, is_x86
from session_group.backends.cpu.kernels import encoding as field
from session_group.backends.cpu.kernels.encoding import BLOCK_ROWS, Operation
from session_group.backends.cpu.kernels.products import write_product
from session_group.backends.cpu.kernels.row_steps import write_elementwise, write_quantise, write_standardise
from session_group.backends.cpu.kernels.vectors import I64, StepWriter
from session_group.native import INT, MATRIX, VECTOR, address, load64, store64


def write_steps(module: Any, instructions: InstructionSet) -> Any:
    """Adds to an LLVM module the function that runs any one step on a block of rows."""
    chooser = StepWriter(module, "run_step", instructions)
    for operation in Operation:
        writer = StepWriter(module, operation.name.lower(), instructions)
        if operation in (Operation.INT8_PRODUCT, Operation.FP32_PRODUCT):
            write_product(writer, int8=operation == Operation.INT8_PRODUCT)
        elif operation == Operation.QUANTISE:
            write_quantise(writer)
        elif operation == Operation.STANDARDISE:
            write_standardise(writer)
        else:
            write_elementwise(writer, operation)
        writer.ret_void()
        with chooser.if_then(chooser.icmp_signed("==", chooser.field(field.OPERATION), I64(operation.value))):
            chooser.call(writer.function, chooser.function.args)
    chooser.ret_void()
    return chooser.function


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _run_step(_: Any, choice: Any, step: Any, tables: Any, rows: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.call(write_steps(builder.module, INSTRUCTION_SETS[choice.literal_value]), arguments[1:])
        return context.get_dummy_value()

    return types.void(choice, INT, INT, INT), generate


@cache
def compile_kernel(instructions: InstructionSet) -> Callable[..., Any]:
    """Compiles it, or reads it from Numba's cache. Only a processor that has the instructions may call it."""
    choice = INSTRUCTION_SETS.index(instructions)

    def run_chains(steps: Any, values: Any, chains: Any, call: Any, scratch: int, part: int, parts: int) -> None:
        """Runs one of `parts` equal shares of the rows.

        A chain is its first step, the step after its last, and the position in `call` of its number of rows. `call`
        starts with the address of `owner`.
        """
        for chain in range(len(chains)):
            total = call[chains[chain, 2]]
            stop = total * (part + 1) // parts
            for start in range(total * part // parts, stop, BLOCK_ROWS):
                rows = min(BLOCK_ROWS, stop - start)
                for step in range(chains[chain, 0], chains[chain, 1]):
                    for operand in range(field.OPERANDS):
                        value, table = steps[step, operand], scratch + operand * field.ROW_TABLE_BYTES
                        if value != field.ABSENT:
                            _list_rows(values, value, call, scratch, start, rows, table)
                    _run_step(choice, address(steps) + 8 * field.FIELDS * step, scratch, rows)

    # Numba files its cache under a function's name, and watches only the file that the function is in.
    folder = Path(__file__).parent
    source = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    run_chains.__qualname__ = f"run_chains_{choice}_{xxhash.xxh3_64_hexdigest(source + repr(instructions).encode())}"
    return native.kernel(MATRIX, MATRIX, MATRIX, VECTOR, INT, INT, INT)(run_chains)


def compile_every_kernel() -> None:
    """Fills Numba's cache for processors other than this one too, as an image needs."""
    for instructions in INSTRUCTION_SETS if is_x86() else ():
        compile_kernel(instructions)


@native.inlined
def _list_rows(values: Any, value: int, call: Any, scratch: int, start: int, rows: int, table: int) -> None:
    kind, place, stride = values[value, field.KIND], values[value, field.PLACE], values[value, field.STRIDE]
    if kind == field.BY_OWNER:
        for row in range(rows):
            store64(table + 8 * row, call[place] + stride * load64(call[0] + 8 * (start + row)))
        return
    if kind != field.FIXED:
        place = scratch + place if kind == field.LOCAL else call[place] + stride * start
    for row in range(rows):
        store64(table + 8 * row, place + stride * row)
