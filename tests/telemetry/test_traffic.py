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
    scores.pending += [np.asarray(values, DTYPES[datatype]).tobytes() for values in outputs]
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


def test_a_large_output_is_sampled_from_both_its_columns_and_misses_no_nan():
    values = np.tile([0.05, 0.95], 150_000)
    values[[1, 7, 100_003]] = np.nan
    scores = counted("FP32", values)
    assert scores.non_finite == 3
    assert [count for count in scores.histogram.counts if count] == pytest.approx([150_000] * 2, rel=0.001)
    assert scores.histogram.sum == pytest.approx(150_000, rel=0.001)
