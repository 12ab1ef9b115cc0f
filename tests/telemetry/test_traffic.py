from freshrank.telemetry.traffic import Histogram


def test_a_batch_of_values_is_counted_with_each_bound_in_its_own_bucket():
    histogram = Histogram((1.0, 2.0, 4.0, 8.0))
    for values in ([9.0, 1.0, 0.5, 8.0, 2.0, 1.5, 2.0, 100.0], [], [1.0]):
        histogram.add(values)
    assert (histogram.counts, histogram.sum) == ([3, 3, 0, 1, 2], 125.0)
