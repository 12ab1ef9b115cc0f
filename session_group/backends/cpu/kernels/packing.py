"""Turns chains and one version's weights into the kernel's tables. It runs off the request path."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from session_group.backends.cpu.kernels import encoding as field
from session_group.backends.cpu.kernels.encoding import BLOCK_ROWS, LANES, VECTOR_BYTES, Operation
from session_group.plan import Chain, Layer, Operand, Step
from session_group.tensors import Array

_TILE_COLUMNS = 4 * LANES  # of the widest tile


class PackedChains:
    """The kernel's `call` is the address of `owner`, each chain's number of rows, and the addresses of `arrays`."""

    def __init__(self, chains: Sequence[Chain], weights: Mapping[str, Array]) -> None:
        self._weights = weights
        self.arrays = list(dict.fromkeys(name for c in chains for name in (*c.inputs, *c.gathered, *c.outputs)))
        self._positions = {name: n for n, name in enumerate(self.arrays, 1 + len(chains))}
        self._steps: list[list[int]] = []
        self._values: list[list[int]] = []
        self._owned: list[Array] = []  # the tables hold their addresses
        self._start = _round_up(field.OPERANDS * field.ROW_TABLE_BYTES, VECTOR_BYTES)
        self.scratch_bytes = self._start
        spans = []
        for number, chain in enumerate(chains):
            first = len(self._steps)
            self._add_chain(chain)
            self._share_scratch(self._steps[first:])
            spans.append((first, len(self._steps), 1 + number))
        self.steps, self.values, self.chains = (np.array(rows, np.int64) for rows in (self._steps, self._values, spans))

    def _add_chain(self, chain: Chain) -> None:
        made: dict[str, int] = {}

        def given(name: str, kind: int, width: int) -> int:
            return self._value(kind, self._positions[name], 4 * width)

        def value(operand: Operand | None, width: int) -> int:
            if operand is None:
                return field.ABSENT
            if operand.kind == "weight":
                return self._vector(self._weights[operand.name], width)
            if operand.kind == "gathered":
                return given(operand.name, field.BY_OWNER, width)
            return made[operand.name] if operand.name in made else given(operand.name, field.BY_ROW, width)

        for step in chain.steps:
            target = self._local(4 * _round_up(step.width, _TILE_COLUMNS))
            if step.layer:
                data, *others = step.operands
                self._product(
                    step, step.layer, target, value(data, step.layer.inputs), [value(o, step.width) for o in others]
                )
            elif step.operation == "concat":
                for operand, width, column in zip(
                    step.operands, step.widths, np.cumsum((0, *step.widths)), strict=False
                ):
                    self._step(Operation.COPY, width, target, value(operand, width))[field.COLUMN] = column
            elif step.operation == "batch_normalise":
                gain, shift, mean, variance, epsilon = (self._weights[one.name] for one in step.operands[1:] if one)
                scale = gain / np.sqrt(variance + epsilon)
                vectors = (self._vector(vector, step.width) for vector in (scale, shift - mean * scale))
                self._step(Operation.MULTIPLY_ADD, step.width, target, value(step.operands[0], step.width), *vectors)
            else:
                operands = (value(operand, step.width) for operand in step.operands)
                self._step(Operation[step.operation.upper()], step.width, target, *operands)
            made[step.target] = target
            if step.target in chain.outputs:
                self._step(Operation.COPY, step.width, given(step.target, field.BY_ROW, step.width), target)

    def _product(self, step: Step, layer: Layer, target: int, data: int, others: list[int]) -> None:
        if others[0] == field.ABSENT:
            others[0] = self._vector(np.zeros(1), step.width)
        if (int8 := layer.int8) and self._weights[int8.switch].item():
            quantised = self._local(field.QUANTISED_START + layer.inputs)
            self._step(Operation.QUANTISE, layer.inputs, quantised, data)[field.ZERO_POINT] = int8.zero_point
            fields = self._step(Operation.INT8_PRODUCT, step.width, target, quantised, *others)
            matrix = self._weights[int8.values]
            fields[field.SCALES] = self._padded(self._weights[int8.scales], step.width)
            fields[field.FIRST_SUMS] = self._padded(-int8.zero_point * matrix.sum(0, np.int32), step.width, np.int32)
        else:
            fields = self._step(Operation.FP32_PRODUCT, step.width, target, data, *others)
            matrix = self._weights[layer.matrix].T if layer.transposed else self._weights[layer.matrix]
        panels, depth = _panels(matrix), -(-layer.inputs * matrix.itemsize // 4)
        fields[field.WEIGHTS], fields[field.DEPTH], fields[field.RELU] = self._own(panels), depth, step.relu

    def _share_scratch(self, steps: list[list[int]]) -> None:
        """Gives a local value the memory of one that is no longer read, which is still in the cache."""
        used = [
            [v for v in step[: field.OPERANDS] if v >= 0 and self._values[v][field.KIND] == field.LOCAL]
            for step in steps
        ]
        last_use = {value: number for number, values in enumerate(used) for value in values}
        live: dict[int, tuple[int, int]] = {}
        for number, values in enumerate(used):
            for value in (value for value in values if value not in live):
                size, start = BLOCK_ROWS * self._values[value][field.STRIDE], self._start
                for taken, end in sorted(live.values()):
                    start = end if taken < start + size else start
                live[value], self._values[value][field.PLACE] = (start, start + size), start
                self.scratch_bytes = max(self.scratch_bytes, start + size)
            live = {value: span for value, span in live.items() if last_use[value] > number}

    def _step(self, operation: Operation, width: int, *operands: int) -> list[int]:
        fields = [*operands, *[field.ABSENT] * (field.OPERANDS - len(operands))] + [0] * (field.FIELDS - field.OPERANDS)
        fields[field.OPERATION], fields[field.WIDTH] = operation, width
        self._steps.append(fields)
        return fields

    def _value(self, kind: int, place: int, stride: int) -> int:
        self._values.append([kind, place, stride])
        return len(self._values) - 1

    def _local(self, row_bytes: int) -> int:
        """Rows are an odd number of cache lines apart, so that those of a tile do not compete for one cache set."""
        return self._value(field.LOCAL, 0, _round_up(row_bytes, VECTOR_BYTES) | VECTOR_BYTES)

    def _vector(self, array: Array, width: int) -> int:
        """A value whose rows are all the same."""
        return self._value(field.FIXED, self._padded(array, width), 0)

    def _padded(self, array: Array, width: int, dtype: Any = np.float32) -> int:
        padded = np.zeros(_round_up(width, _TILE_COLUMNS), dtype)
        padded[:width] = array.ravel()
        return self._own(padded)

    def _own(self, array: Array) -> int:
        """The address of a copy that starts on a cache line."""
        memory, address = aligned_memory(array.nbytes)
        memory.view(array.dtype).reshape(array.shape)[...] = array
        self._owned.append(memory)
        return address


def aligned_memory(size: int) -> tuple[Array, int]:
    """Bytes that start on a cache line, and their address."""
    memory = np.empty(size + VECTOR_BYTES, np.uint8)
    skipped = -memory.ctypes.data % VECTOR_BYTES
    return memory[skipped : skipped + size], memory.ctypes.data + skipped


def _panels(matrix: Array) -> Array:
    """[inputs, outputs] as [panel, depth, column] of four bytes each: one FP32 input, or four INT8 inputs."""
    group, (inputs, outputs) = 4 // matrix.itemsize, matrix.shape
    padded = np.zeros((_round_up(inputs, group * LANES), _round_up(outputs, _TILE_COLUMNS)), matrix.dtype)
    padded[:inputs, :outputs] = matrix
    words = np.stack([padded[n::group] for n in range(group)], -1).view(np.uint32)
    return words.reshape(len(words), -1, LANES).transpose(1, 0, 2)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
