"""How a table's rows are stored: as they are, as FP16, or as INT8 behind one FP32 scale for each row."""

import math
from typing import NamedTuple

import numpy as np

from session_group.delta import TensorType
from session_group.plan import TablePrecision
from session_group.tensors import Array

PLAIN, HALF, INT8 = range(3)
CODES: dict[TablePrecision, int] = {"fp32": PLAIN, "fp16": HALF, "int8": INT8}
LARGEST_HALF = 65504.0


class RowFormat(NamedTuple):
    code: int
    row: TensorType

    @property
    def width(self) -> int:
        return math.prod(self.row.shape)

    @property
    def row_bytes(self) -> int:
        sizes = {PLAIN: self.width * self.row.dtype.itemsize, HALF: self.width * 2, INT8: 4 + -(-self.width // 4) * 4}
        return sizes[self.code]

    def encode(self, values: Array) -> Array:
        """Rows of bytes. A row of zeros is all zero bytes in every format."""
        rows = np.ascontiguousarray(values, np.float16 if self.code == HALF else None).reshape(len(values), self.width)
        if self.code != INT8:
            return rows.view(np.uint8)
        scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
        encoded = np.zeros((len(rows), self.row_bytes), np.uint8)
        encoded[:, :4] = scales.view(np.uint8)
        encoded.view(np.int8)[:, 4 : 4 + self.width] = np.rint(rows / np.maximum(scales, np.float32(1e-37)))
        return encoded

    def rounded(self, values: Array) -> Array:
        """The values that would be read back."""
        if self.code != INT8:
            return values.astype(np.float16).astype(values.dtype) if self.code == HALF else values
        encoded = self.encode(values)
        scales = np.ascontiguousarray(encoded[:, :4]).view(np.float32)
        return np.reshape(encoded.view(np.int8)[:, 4 : 4 + self.width] * scales, values.shape)
