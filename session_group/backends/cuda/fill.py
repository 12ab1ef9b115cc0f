"""Copies a batch's feeds into pinned memory in one call. NumPy would hand the GIL over for each of them."""

from collections.abc import Mapping

import numpy as np

from session_group import native
from session_group.native import INT, MATRIX, kernel
from session_group.tables import gil
from session_group.tensors import Array


class Targets:
    """Where each feed goes. One that has fewer rows than its target is padded with copies of its last."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self._types = [(name, array.dtype) for name, array in arrays.items()]
        places = [(a.ctypes.data, a.nbytes, a.nbytes // len(a) if a.ndim and a.size else 0) for a in arrays.values()]
        self._places = np.array(places, np.int64).reshape(-1, 3)
        self._sources = np.empty((len(places), 2), np.int64)

    def fill(self, feeds: Mapping[str, Array]) -> None:
        """A target with no feed stays as it is. A feed may be the first rows of its own target, to pad those again."""
        assert feeds.keys() <= self.arrays.keys()
        sources = [np.asarray(feeds[name], dtype, "C") if name in feeds else b"" for name, dtype in self._types]
        _fill(self._places, id(sources), self._sources)


@kernel(MATRIX, INT, MATRIX, release_gil=False)
def _fill(places: Array, sources_id: int, sources: Array) -> None:
    native.locate(sources_id, sources)
    total = 0
    for i in range(len(places)):
        total += places[i, 1] if sources[i, 1] else 0
    thread = gil.release_if(total > gil.SHORT_COPY_BYTES)
    for i in range(len(places)):
        target, room, row_bytes, source = places[i, 0], places[i, 1], places[i, 2], sources[i, 0]
        size = min(sources[i, 1], room)
        if source != target:
            native.copy(target, source, size)
        last, copied = target + size - row_bytes, row_bytes if size else 0
        while 0 < copied < target + room - last:  # each step doubles the copies
            step = min(copied, target + room - last - copied)
            native.copy(last + copied, last, step)
            copied += step
    gil.restore(thread)
