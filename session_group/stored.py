"""A tensor that lies in a file, or in a remote store."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from session_group.errors import ModelError
from session_group.tensors import Array, Shape

_FETCHED_ROWS = 2**16


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    dtype: np.dtype[np.generic]
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(self) -> Array:
        """A read-only view. Truncating the file under it kills the process, so the processor uses `read`."""
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, math.prod(self.shape))).reshape(self.shape)

    def rows(self, start: int, count: int) -> "Stored":
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return Stored(self.path, offset, self.dtype, (count, *self.shape[1:]))

    def take(self, ids: Array) -> Array:
        """A copy of a few rows."""
        size = self.nbytes // self.shape[0]
        try:
            with self.path.open("rb", buffering=0) as file:
                data = b"".join([os.pread(file.fileno(), size, self.offset + row * size) for row in ids.tolist()])
            return np.frombuffer(data, self.dtype).reshape(len(ids), *self.shape[1:])
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.path}: {error}") from error

    def read(self, into: Array | None = None) -> Array:
        """A copy, in `into` if given. The GIL is released while it is read."""
        array = np.empty(self.shape, self.dtype) if into is None else into
        rest = array.reshape(-1).view(np.uint8).data
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(self.offset)
                while rest.nbytes:
                    if not (count := file.readinto(rest)):
                        raise ModelError(f"{self.path} ends before byte {self.offset + self.nbytes}")
                    rest = rest[count:]
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        return array


@dataclass(frozen=True)
class Fetched(Stored):
    """A table that lies in a remote store. `offset` counts rows, and no value's magnitude is beyond `largest`."""

    get: Callable[[Array], Array]  # the rows for some ids
    largest: float
    bad_values: int  # NaN, infinite or huge

    def map(self) -> Array:
        return self.read()

    def rows(self, start: int, count: int) -> "Fetched":
        return replace(self, offset=self.offset + start, shape=(count, *self.shape[1:]))

    def take(self, ids: Array) -> Array:
        return self.get(ids + self.offset)

    def read(self, into: Array | None = None) -> Array:
        array = np.empty(self.shape, self.dtype) if into is None else into
        for start in range(0, len(array), _FETCHED_ROWS):
            array[start : start + _FETCHED_ROWS] = self.take(np.arange(start, min(start + _FETCHED_ROWS, len(array))))
        return array
