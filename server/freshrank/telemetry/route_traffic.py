"""What one arm or shadow of a route has done, and how a shadow's scores compare with those that callers got."""

import math
from bisect import bisect_left

import numpy as np

from freshrank.service.route_status import Distribution
from freshrank.service.top_k import KEYS, SCORES, TopK, best_positions
from freshrank.telemetry.traffic import Histogram, Traffic
from session_group.tensors import Array, Tensor

BOUNDS_DIFFERENCE = (0.0, 1e-6, 1e-5, 1e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
BOUNDS_OVERLAP = tuple(n / 10 for n in range(11))
_BEST = 10


class ArmTraffic(Traffic):
    def __init__(self) -> None:
        super().__init__()
        self.diverted = self.dropped = 0
        self.score_difference, self.top_ten_overlap = Histogram(BOUNDS_DIFFERENCE), Histogram(BOUNDS_OVERLAP)

    def compare(self, served: list[Tensor], shadow: list[Tensor], top: TopK | None) -> None:
        """It compares what `top_k` ranks by. Answers with no scores, or with unequal numbers of them, are left out."""
        theirs = _scored(served, (top.output or (SCORES if top.column is None else None)) if top else None)
        own = theirs and _scored(shadow, theirs.name)
        if not (theirs and own):
            return
        one, other = _column(theirs, top.column if top else None), _column(own, top.column if top else None)
        if one is None or other is None:
            return
        best, own_best = best_positions(one, _BEST), best_positions(other, _BEST)
        if (keys := _keys(served)) is not None and (own_keys := _keys(shadow)) is not None:
            # Each ranked the whole catalogue and kept its own best rows, so rows are matched by key.
            best, own_best = keys[best], own_keys[own_best]
            _, rows, own_rows = np.intersect1d(keys, own_keys, return_indices=True)
            one, other = one[rows], other[own_rows]
        elif len(one) != len(other):
            return
        _observe(self.top_ten_overlap, len(set(best.tolist()).intersection(own_best.tolist())) / len(best))
        with np.errstate(all="ignore"):
            if len(one) and math.isfinite(difference := float(np.abs(one - other).mean())):
                _observe(self.score_difference, difference)


def distribution(histogram: Histogram) -> Distribution:
    return Distribution(histogram.bounds, tuple(histogram.counts), histogram.sum)


def _scored(results: list[Tensor], name: str | None) -> Tensor | None:
    """The output of that name, or else the first of floats."""
    named = (tensor for tensor in results if tensor.name == name and tensor.datatype != "BYTES")
    return next(named, None) or next((tensor for tensor in results if tensor.datatype[0] == "F"), None)


def _keys(results: list[Tensor]) -> Array | None:
    """As text, since two models may store one key in different types."""
    keys = next((tensor.array().ravel() for tensor in results if tensor.name == KEYS), None)
    return None if keys is None else keys.astype(bytes)


def _column(tensor: Tensor, column: int | None) -> Array | None:
    if not tensor.data:
        return None
    table = tensor.array().reshape(*tensor.shape[:1] or (1,), -1)
    return table[:, -1 if column is None else column].astype(np.float64) if (column or 0) < table.shape[1] else None


def _observe(histogram: Histogram, value: float) -> None:
    histogram.counts[bisect_left(histogram.bounds, value)] += 1
    histogram.sum += value
