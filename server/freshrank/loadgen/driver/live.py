"""The figures shown while a run goes on, in bounded memory."""

import math

import numpy as np

from freshrank.loadgen.driver.messages import Tick
from freshrank.loadgen.report.result import Latency, Window
from session_group.tensors import Array

_LEAST_S, _STEP, _BINS = 1e-6, 1.005, 4800  # from a microsecond to hours, in steps of half a percent


class Histogram:
    def __init__(self) -> None:
        self.count = 0
        self._bins, self._sum_s, self._max_s = np.zeros(_BINS, np.int64), 0.0, 0.0

    def add(self, seconds: Array) -> "Histogram":
        places = np.ceil(np.log(np.maximum(seconds, _LEAST_S) / _LEAST_S) / math.log(_STEP))
        self._bins += np.bincount(np.minimum(places, _BINS - 1).astype(np.int64), minlength=_BINS)
        self.count += len(seconds)
        self._sum_s, self._max_s = self._sum_s + float(seconds.sum()), float(seconds.max(initial=self._max_s))
        return self

    def milliseconds(self) -> Latency:
        places = np.searchsorted(self._bins.cumsum(), np.array([0.5, 0.9, 0.95, 0.99]) * self.count)
        percentiles = np.minimum(_LEAST_S * _STEP**places, self._max_s).tolist()
        values = self._sum_s / max(1, self.count), *percentiles, self._max_s
        return Latency(*(round(1000 * value, 4) for value in values))


class LiveStats:
    """Turns one run's ticks into the latest window and a running average, which starts again every `reset_s`."""

    def __init__(self, reset_s: float | None) -> None:
        self.whole = Histogram()
        self._reset_s = reset_s or math.inf
        self._running, self._since_s, self._failed_before = Histogram(), 0.0, 0
        self._last = Tick(0, np.empty(0), 0)

    def add(self, tick: Tick) -> tuple[Window, Window]:
        last, self._last = self._last, tick
        if last.elapsed_s - self._since_s >= self._reset_s:
            self._running, self._since_s, self._failed_before = Histogram(), last.elapsed_s, last.failed
        self.whole.add(tick.latencies_s)
        self._running.add(tick.latencies_s)
        return (
            _window(Histogram().add(tick.latencies_s), tick.elapsed_s - last.elapsed_s, tick.failed - last.failed),
            _window(self._running, tick.elapsed_s - self._since_s, tick.failed - self._failed_before),
        )


def _window(histogram: Histogram, seconds: float, failed: int) -> Window:
    latency, qps = histogram.milliseconds(), (histogram.count - failed) / max(seconds, 1e-9)
    return Window(round(seconds, 3), round(qps, 1), latency.mean, latency.p50, latency.p99)
