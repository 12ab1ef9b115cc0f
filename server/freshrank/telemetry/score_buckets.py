"""Counts a float output's values into buckets. It keeps the GIL, which NumPy would hand over at every step."""

import itertools
import math

import numba
import numpy as np

from session_group.native import VECTOR, kernel
from session_group.tensors import Array

_COUNTED_VALUES = 2**15
_FP32, _FP64 = (numba.types.Array(kind, 1, "C", readonly=True) for kind in (numba.float32, numba.float64))


class ScoreBuckets:
    def __init__(self, bounds: tuple[float, ...], dtype: np.dtype[np.floating]) -> None:
        """The bounds are rounded as the values were, so that a score of 0.1 is at most 0.1 in every type."""
        self._dtype, self._wide = dtype, np.promote_types(dtype, np.float32)
        self._edges = np.array([-np.inf, *bounds, np.finfo(dtype).max], dtype).astype(self._wide)
        self._count = _count_fp64 if self._wide == np.float64 else _count_fp32

    def count(self, data: bytes) -> tuple[list[int], float, int]:
        """The finite values in each bucket, their sum, and how many others there are."""
        values, at_most = np.frombuffer(data, self._dtype), np.empty(len(self._edges), np.int64)
        # A large output is sampled. The step shares no factor with its size, so it visits every column alike.
        step = max(1, len(values) // _COUNTED_VALUES)
        while math.gcd(step, len(values)) > 1:
            step += 1
        total = self._count(np.ascontiguousarray(values[::step], self._wide), self._edges, at_most)
        counts = [step * (end - start) for start, end in itertools.pairwise(at_most.tolist())]
        finite = sum(counts) if step == 1 else np.count_nonzero(np.isfinite(values))
        return counts, step * total, len(values) - int(finite)


@numba.njit(fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _count(values: Array, edges: Array, at_most: Array) -> float:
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


@kernel(_FP32, _FP32, VECTOR, release_gil=False)
def _count_fp32(values: Array, edges: Array, at_most: Array) -> float:
    return _count(values, edges, at_most)  # type: ignore[no-any-return]


@kernel(_FP64, _FP64, VECTOR, release_gil=False)
def _count_fp64(values: Array, edges: Array, at_most: Array) -> float:
    return _count(values, edges, at_most)  # type: ignore[no-any-return]
