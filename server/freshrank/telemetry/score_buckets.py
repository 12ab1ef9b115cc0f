"""Counts a float output's values into buckets. It keeps the GIL, which NumPy would hand over at every step."""

from itertools import pairwise

import numba
import numpy as np

from session_group.native import BYTES, INT, VECTOR, kernel
from session_group.tensors import Array

_COUNTED_VALUES = 2**15


class ScoreBuckets:
    def __init__(self, bounds: tuple[float, ...], dtype: np.dtype[np.floating]) -> None:
        """The bounds are rounded as the values were, so that a score of 0.1 is at most 0.1 in every type."""
        self._dtype, self._wide = dtype, np.promote_types(dtype, np.float32)
        self._edges = np.array([-np.inf, *bounds, np.finfo(dtype).max], dtype).astype(self._wide)

    def count(self, data: bytearray) -> tuple[list[int], float, int]:
        """The finite values in each bucket, their sum, and how many others there are."""
        values, at_most = np.frombuffer(data, self._dtype), np.empty(len(self._edges), np.int64)
        if (given := len(values)) > _COUNTED_VALUES:
            values = values[np.isfinite(values)]  # so that a sample misses none of the others
        # A large output is sampled. The step is odd, so that it does not keep to one of two columns.
        step = len(values) // _COUNTED_VALUES | 1
        sample = np.ascontiguousarray(values[::step], self._wide)
        total = _count(sample.view(np.uint8), self._edges.view(np.uint8), self._wide.itemsize, at_most)
        ends = at_most.tolist()
        counts = [step * (end - start) for start, end in pairwise(ends)]
        return counts, step * total, given - len(values) + len(sample) - (ends[-1] - ends[0])


@numba.njit(fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _count_as(values: Array, edges: Array, at_most: Array) -> float:
    """A pass for each edge has no branch and uses vectors, so it is quicker than a search for each value.

    The sum may add in any order, which lets it use vectors too.
    """
    for j in range(len(edges)):
        edge, count = edges[j], np.int32(0)
        for i in range(len(values)):
            count = np.int32(count + (values[i] <= edge))
        at_most[j] = count
    total = 0.0
    for i in range(len(values)):
        total += values[i] if abs(values[i]) < np.inf else 0.0
    return total


@kernel(BYTES, BYTES, INT, VECTOR, release_gil=False)
def _count(values: Array, edges: Array, item_bytes: int, at_most: Array) -> float:
    if item_bytes == 8:
        return _count_as(values.view(np.float64), edges.view(np.float64), at_most)  # type: ignore[no-any-return]
    return _count_as(values.view(np.float32), edges.view(np.float32), at_most)  # type: ignore[no-any-return]
