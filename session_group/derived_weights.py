"""Weights that rewrites make, recorded as functions of the export's own so that a delta can replay them."""

from typing import TypeAlias

import numpy as np
from msgspec import Struct

from session_group.tensors import Array

# Processors without VNNI add pairs of products in 16 bits, which saturate beyond this.
INT8_WEIGHT_LIMIT = 64
INT8_LIMIT = 127  # on a GPU
SMALLEST_SCALE = 1e-30  # of a row or column of zeros


class Cut(Struct, frozen=True, tag=True):
    """Some spans of one axis, joined."""

    axis: int
    spans: tuple[tuple[int, int], ...]

    def apply(self, array: Array) -> Array:
        return np.concatenate([_span(array, self.axis, *span) for span in self.spans], self.axis)


class Combine(Struct, frozen=True, tag=True):
    """For each group of (sign, start, stop), the signed sum of those spans of one axis; the groups joined."""

    axis: int
    groups: tuple[tuple[tuple[int, int, int], ...], ...]

    def apply(self, array: Array) -> Array:
        sums = [np.sum([sign * _span(array, self.axis, *span) for sign, *span in group], 0) for group in self.groups]
        return np.concatenate(sums, self.axis)


class Transpose(Struct, frozen=True, tag=True):
    def apply(self, array: Array) -> Array:
        return np.ascontiguousarray(array.T)


class Half(Struct, frozen=True, tag=True):
    def apply(self, array: Array) -> Array:
        with np.errstate(over="ignore"):  # the accuracy gate sees the infinity
            return array.astype(np.float16)


class Int8(Struct, frozen=True, tag=True):
    """A matrix's INT8 values, or with `scales` what each of its columns must be multiplied by."""

    scales: bool
    limit: int = INT8_WEIGHT_LIMIT

    def apply(self, array: Array) -> Array:
        scales = np.maximum(np.abs(array).max(axis=0), SMALLEST_SCALE) / np.float32(self.limit)
        result: Array = scales if self.scales else np.rint(array / scales).astype(np.int8)
        return result


class Switch(Struct, frozen=True, tag=True):
    """Whether a layer runs in low precision, until the accuracy gate has judged the version."""

    on: bool

    def apply(self, array: Array) -> Array:
        return np.array([self.on])


class InputScale(Struct, frozen=True, tag=True):
    """What 1 stands for in a layer's INT8 input, until the version has been calibrated."""

    value: float

    def apply(self, array: Array) -> Array:
        return np.array([self.value], np.float32)


Step: TypeAlias = Cut | Combine | Transpose | Half | Int8 | Switch | InputScale


class Derived(Struct, frozen=True):
    source: str
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> "Derived":
        return Derived(self.source, (*self.steps, *steps))

    def compute(self, array: Array) -> Array:
        for step in self.steps:
            array = step.apply(array)
        return array


def _span(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[:, start:stop] if axis else array[start:stop]
