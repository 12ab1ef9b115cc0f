"""Copies a batch's feeds into pinned memory in one call. NumPy would hand the GIL over for each of them."""

from collections.abc import Mapping

import numpy as np

from session_group import native
from session_group.native import MATRIX, kernel
from session_group.tables import gil
from session_group.tensors import Array


class Targets:
    """Where each feed goes. One that has fewer rows than its target is padded with copies of its last."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self._places = {
            name: (array.ctypes.data, array.nbytes, array.nbytes // len(array) if array.ndim and array.size else 0)
            for name, array in arrays.items()
        }

    def fill(self, feeds: Mapping[str, Array]) -> None:
        """A feed may be the first rows of its own target, to pad those again."""
        sources = {name: np.asarray(array, self.arrays[name].dtype, order="C") for name, array in feeds.items()}
        if sources:
            _fill(np.array([(*self._places[name], one.ctypes.data, one.nbytes) for name, one in sources.items()]))


@kernel(MATRIX, release_gil=False)
def _fill(spans: Array) -> None:
    total = 0
    for i in range(len(spans)):
        total += spans[i, 1]
    thread = gil.release_if(total > gil.SHORT_COPY_BYTES)
    for i in range(len(spans)):
        target, room, row_bytes, source = spans[i, 0], spans[i, 1], spans[i, 2], spans[i, 3]
        size = min(spans[i, 4], room)
        if source != target:
            native.copy(target, source, size)
        last, copied = target + size - row_bytes, row_bytes if size else 0
        while 0 < copied < target + room - last:  # each step doubles the copies
            step = min(copied, target + room - last - copied)
            native.copy(last + copied, last, step)
            copied += step
    gil.restore(thread)
