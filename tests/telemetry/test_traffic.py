import numpy as np
import pytest

from freshrank.telemetry.traffic import BOUNDS_SCORE, Histogram, Scores
from session_group.tensors import DTYPES


def test_a_batch_of_values_is_counted_with_each_bound_in_its_own_bucket():
    histogram = Histogram((1.0, 2.0, 4.0, 8.0))
    for values in ([9.0, 1.0, 0.5, 8.0, 2.0, 1.5, 2.0, 100.0], [], [1.0]):
        histogram.add(values)
    assert (histogram.counts, histogram.sum) == ([3, 3, 0, 1, 2], 125.0)


def counted(datatype, *outputs):
    scores = Scores(datatype)
    scores.add([np.asarray(values, DTYPES[datatype]).tobytes() for values in outputs])
    scores.count_pending()
    return scores


@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64"])
def test_scores_of_every_float_type_are_counted_as_a_search_would(datatype):
    dtype = DTYPES[datatype]
    bounds, largest = np.array(BOUNDS_SCORE, dtype), np.finfo(dtype).max
    drawn = np.random.default_rng(0).normal(0, 2, 1001).astype(dtype)
    finite = np.concatenate([drawn, bounds, np.nextafter(bounds, largest)])
    scores = counted(datatype, finite[:7], [], [np.nan, np.inf, -np.inf, np.nan], finite[7:])
    assert scores.histogram.counts == np.bincount(bounds.searchsorted(finite)).tolist()
    assert (scores.histogram.sum, scores.non_finite) == (pytest.approx(finite.sum(dtype=np.float64)), 4)
    assert counted(datatype, [-largest, largest]).histogram.counts == [1, *[0] * (len(bounds) - 1), 1]
    assert counted(datatype).histogram.counts == [0] * (len(bounds) + 1)


@pytest.mark.parametrize(("width", "rows"), [(2, 50_000), (3, 33_000), (10, 17_000), (21, 11_000)])
def test_a_large_output_is_sampled_from_every_column_and_misses_no_nan(width, rows):
    values = np.tile([0.95] + [0.05] * (width - 1), rows)
    values[[1, 8, 50_003]] = np.nan
    scores = counted("FP32", values)
    assert scores.non_finite == 3
    assert [n for n in scores.histogram.counts if n] == pytest.approx([rows * (width - 1), rows], rel=0.005)
    assert scores.histogram.sum == pytest.approx(np.nansum(values), rel=0.005)


def test_a_large_batch_of_small_outputs_is_not_sampled():
    outputs = np.random.default_rng(0).random((41, 5000), np.float32)
    wanted = np.bincount(np.float32(BOUNDS_SCORE).searchsorted(outputs.ravel()), minlength=len(BOUNDS_SCORE) + 1)
    assert counted("FP32", *outputs).histogram.counts == wanted.tolist()
