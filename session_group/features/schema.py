"""The columns of a feature set."""

import math
from typing import Any

import numpy as np
from msgspec import Struct

from session_group.delta import TensorType
from session_group.tensors import DTYPES, Shape

MAX_COLUMNS = 4096
MAX_TEXT_BYTES = 1024
MAX_RECORD_BYTES = 2**20


class Column(Struct, frozen=True):
    """One value, vector or list for each key. A string is stored as UTF-8, with zeros after it up to `text_bytes`."""

    name: str
    datatype: str
    shape: Shape = ()  # of one key's value
    text_bytes: int = 0
    padding: int | str | None = None  # what fills a list that is shorter than `shape`; None if none may be

    @property
    def is_text(self) -> bool:
        return self.datatype == "BYTES"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"S{self.text_bytes}") if self.is_text else DTYPES[self.datatype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def table(self) -> str:
        """The name under which commits and snapshots hold it."""
        return f"column/{self.name}"

    def table_type(self, rows: int) -> TensorType:
        if self.is_text:
            return TensorType(DTYPES["UINT8"], (rows, *self.shape, self.text_bytes))
        return TensorType(self.dtype, (rows, *self.shape))


class FeatureSchema(Struct, frozen=True):
    """The first column holds the keys themselves. In memory, a key's columns lie side by side in one record."""

    columns: tuple[Column, ...]

    @property
    def key(self) -> str:
        return self.columns[0].name

    @property
    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @property
    def record_bytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def spans(self) -> dict[str, slice]:
        """Where each column is in a record."""
        spans, start = {}, 0
        for column in self.columns:
            spans[column.name], start = slice(start, start + column.nbytes), start + column.nbytes
        return spans
