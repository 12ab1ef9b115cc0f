"""The values of any version, as a base with deltas laid over it. Tables are never held or copied whole."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from freshrank.checkpoints.format.commit import Commit
from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.format.snapshot import Base
from freshrank.checkpoints.storage.local import file_errors
from freshrank.checkpoints.storage.store import BLOCK_BYTES, require_space
from session_group.delta import TensorType
from session_group.errors import DeltaError
from session_group.stored import Stored
from session_group.tensors import Array

_MEMORY_BYTES = 2 * 2**20  # of changed rows for each table; more go to a scratch file


def spans(kind: TensorType) -> Iterator[tuple[int, int]]:
    """Ranges of rows, each of about a block. A scalar counts as one row."""
    rows = kind.shape[0] if kind.shape else 1
    step = max(1, BLOCK_BYTES // max(1, math.prod(kind.shape[1:]) * kind.dtype.itemsize))
    return ((start, min(rows, start + step)) for start in range(0, rows, step))


def read_rows(tensor: Stored | Array, start: int, stop: int) -> Array:
    """A copy of some rows. Those past the end are zeros."""
    rows, *rest = tensor.shape or (1,)
    block = np.zeros((stop - start, *rest), tensor.dtype)
    held = block[: max(0, rows - start)]
    if isinstance(tensor, Stored):
        offset = tensor.offset + start * math.prod(rest) * tensor.dtype.itemsize
        Stored(tensor.path, offset, tensor.dtype, held.shape).read(held)
    else:
        held[...] = np.atleast_1d(tensor)[start:stop]
    return block


class Replay:
    """Valid while the base's files are. Scratch files have no name, and go when it does."""

    def __init__(self, base: Base, scratch: Path) -> None:
        export = base.export
        self.model, self.schema = export.model, Schema(export, base.ledgers)
        self.content_id, self.time = base.content_id, base.time
        self._tensors, self._scratch = dict(export.tensors), scratch
        self._changed: dict[str, _Overlay] = {}

    def apply(self, commit: Commit) -> None:
        check_commit(self.schema, commit)
        self.schema.advance(commit.delta, commit.time)
        for name, values in commit.delta.weights.items():
            self._tensors[name] = values.copy()  # a view would keep the whole commit in memory
            self._changed.pop(name, None)
        for name, rows in commit.delta.rows.items():
            if name not in self._changed:
                self._changed[name] = _Overlay(self.schema.types[name], self._scratch)
            self._changed[name].write(rows.ids, rows.values, rows.size)
        self.content_id, self.time = commit.content_id, commit.time

    def rows(self, name: str, start: int, stop: int) -> Array:
        block = read_rows(self._tensors[name], start, stop)
        if name in self._changed:
            self._changed[name].patch(block, start)
        return block

    def blocks(self, name: str) -> Iterator[Array]:
        return (self.rows(name, start, stop) for start, stop in spans(self.schema.types[name]))


def check_commit(schema: Schema, commit: Commit) -> None:
    try:
        schema.check(commit.delta)
    except DeltaError as error:
        raise DeltaError(f"version {commit.version}: {error}") from error


class _Overlay:
    """The newest value of each changed row of one table."""

    def __init__(self, kind: TensorType, scratch: Path) -> None:
        self._scratch, self._count = scratch, 0
        self._slots: Array = np.zeros(kind.shape[0], np.uint32)  # 0 for a row that has not changed
        self._values: Array = np.empty((0, *kind.shape[1:]), kind.dtype)

    def write(self, ids: Array, values: Array, size: int) -> None:
        if size > len(self._slots):
            self._slots = np.pad(self._slots, (0, max(size - len(self._slots), len(self._slots) // 4)))
        new = ids[self._slots[ids] == 0]
        if self._count + len(new) > len(self._values):
            self._grow(min(len(self._slots), 2 * (self._count + len(new))))
        self._slots[new] = np.arange(self._count + 1, self._count + len(new) + 1)
        self._count += len(new)
        self._values[self._slots[ids] - 1] = values

    def patch(self, block: Array, start: int) -> None:
        slots = self._slots[start : start + len(block)]
        changed = np.flatnonzero(slots)
        block[changed] = self._values[slots[changed] - 1]

    def _grow(self, rows: int) -> None:
        old = self._values
        shape = (rows, *old.shape[1:])
        size = math.prod(shape) * old.itemsize
        if size <= _MEMORY_BYTES:
            self._values = np.empty(shape, old.dtype)
        else:
            with file_errors(self._scratch), tempfile.TemporaryFile(dir=self._scratch) as file:
                require_space(self._scratch, size, "replaying deltas")
                # Written, not left sparse: a full disk under a mapping would kill the process.
                file.writelines(bytes(min(BLOCK_BYTES, size - start)) for start in range(0, size, BLOCK_BYTES))
                file.flush()
                self._values = np.asarray(np.memmap(file, old.dtype, "r+", shape=shape))
        self._values[: self._count] = old[: self._count]
