"""Runs LoadGen's four scenarios: the warm-up, the settings that each needs, and the search for a peak."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from freshrank.loadgen.driver.control import DriverHandle
from freshrank.loadgen.driver.live import LiveStats
from freshrank.loadgen.driver.messages import Run, Tally, Warm
from freshrank.loadgen.report.result import BenchmarkError, Progress, Reading, Trial
from freshrank.loadgen.report.stages import mean_ms
from freshrank.loadgen.scenarios.search import PRECISION, best_rate, next_rate
from freshrank.loadgen.scenarios.verdict import Outcome, judge, read_log
from freshrank.loadgen.spec import MAX_QUERIES, Scenario, Spec
from session_group.machine import usable_cores
from session_group.tensors import quote

# The fewest queries with which LoadGen can be sure of each scenario's percentile.
LEAST_QUERIES = {"server": 459, "single-stream": 64, "multi-stream": 662}
LONGEST_EXTENSION_S = 60
SAMPLES_PER_QUERY = 8
_QPS_PER_PROCESS = 2500
_TRIAL_S = 5
_ATTEMPTS = 4
_MAX_WAITING = 2**17


@dataclass(frozen=True)
class Measurement:
    outcome: Outcome
    target_qps: float | None
    before: Reading | None
    after: Reading | None
    search: tuple[Trial, ...] = ()


def seeds(seed: int) -> dict[str, int]:
    values = np.random.SeedSequence(seed).generate_state(3).tolist()
    return dict(zip(("qsl_rng_seed", "sample_index_rng_seed", "schedule_rng_seed"), values, strict=True))


class Runner:
    def __init__(self, spec: Spec, driver: DriverHandle, samples: int, bound_ms: float | None, logs: Path) -> None:
        self.keep: frozenset[int] = frozenset()  # the samples whose answers under load are wanted
        self.during: Callable[[], AbstractContextManager[object]] = nullcontext  # surrounds each timed run
        self._spec, self._driver, self._bound_ms, self._logs = spec, driver, bound_ms, logs
        self._indices, self._runs = tuple(range(samples)), 0
        in_process = driver.route.protocol == "in-process"
        self._most_processes = 1 if in_process else spec.processes or max(1, usable_cores() // 2)
        self._scale(spec.qps or 0)

    def try_first(self, indices: Sequence[int], advice: str) -> None:
        """A failure that does not repeat is the server's, and is left for the run to count."""
        for index in indices:
            for _ in range(3):
                if (tally := self._driver.warm(Warm((index,)))).answered:
                    break
            else:
                raise BenchmarkError(f"request {index + 1} fails with {quote(tally.first_error)}; {advice}")

    def each_once(self, scenario: Scenario, indices: Sequence[int], phase: Progress, window: int) -> Measurement:
        """LoadGen's accuracy mode. Every answer is kept."""
        settings = self._server_settings(phase.target_qps, 0, patience_s=None) if phase.target_qps else {}
        settings |= {"multi_stream_samples_per_query": SAMPLES_PER_QUERY}
        limit = window if scenario == "offline" else None
        run = Run(
            scenario, tuple(indices), self._seeded(settings), self._folder(phase), limit, True, frozenset(indices)
        )
        return self._run(run, phase)

    def measure(self) -> Measurement:
        spec = self._spec
        if spec.scenario != "server":
            return self._unpaced()
        if spec.qps is None:
            return self._peak()
        return self._paced(spec.qps, spec.duration_s, Progress("measuring", spec.qps), spec.warmup_s)

    def _paced(self, qps: float, duration_s: float, phase: Progress, warmup_s: float) -> Measurement:
        self._scale(qps)
        patience_s = max(1, (self._bound_ms or 0) / 100) if phase.phase == "searching" else None
        settings = self._seeded(self._server_settings(qps, duration_s, patience_s))
        while True:
            # Its last answers also show that the server has worked off any earlier run.
            self._warm(warmup_s, self._spec.concurrency, qps)
            found = self._run(Run("server", self._indices, settings, self._folder(phase), keep=self.keep), phase)
            if not (found.outcome.limited and self._grow()):
                return found

    def _peak(self) -> Measurement:
        spec, trials, bound_s = self._spec, list[Trial](), (self._bound_ms or 0) / 1000
        alone, capacity = self._warm(0.3, 1), _rate(self._warm(max(spec.warmup_s, 0.5), spec.concurrency))
        least, most = LEAST_QUERIES["server"] / LONGEST_EXTENSION_S, MAX_QUERIES / spec.duration_s
        if alone.round_trip_s > 2 * bound_s * alone.answered > 0:  # no rate can help, so one trial will show it
            least = most = max(least, min(most, capacity / 2))
        trial_s, runs = min(spec.duration_s, _TRIAL_S), dict[float, Measurement]()

        def attempt(rate: float, duration_s: float, phase: Progress) -> bool:
            found = runs[rate] = self._paced(rate, duration_s, phase, min(spec.warmup_s, 0.2))
            trials.append(Trial(rate, not found.outcome.reasons, found.outcome.latency_ms.p99))
            if found.outcome.tally.errors:
                self._require_recovery()
            return trials[-1].valid

        while rate := next_rate(trials, capacity, least, most):
            attempt(rate, trial_s, Progress("searching", rate))
        peak = best_rate(trials) or trials[-1].qps
        next_up = min((rate for rate in runs if rate > peak), default=peak)
        limited = any(runs[rate].outcome.limited for rate in runs if peak < rate <= max(next_up, peak * PRECISION**2))
        for step in range(_ATTEMPTS) if best_rate(trials) and trial_s < spec.duration_s else ():
            peak = round(peak / PRECISION ** (2 * step), 1)
            if attempt(peak, spec.duration_s, Progress("measuring", peak)):
                break
        found = runs[peak]
        outcome = replace(found.outcome, limited=limited or found.outcome.limited)
        return Measurement(outcome, peak, found.before, found.after, tuple(trials))

    def _require_recovery(self) -> None:
        """A server that has gone would otherwise pass for one that is overloaded at every further rate."""
        deadline = time.monotonic() + self._driver.route.timeout_s
        while not (tally := self._warm(0.5, 1, qps=10)).answered:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"the server no longer answers, so the search ends: {quote(tally.first_error)}")

    def _unpaced(self) -> Measurement:
        """LoadGen makes its queries from an expected speed, and a run that uses them up early is tried again."""
        spec, phase = self._spec, Progress("measuring")
        window = {"single-stream": 1, "multi-stream": SAMPLES_PER_QUERY}.get(spec.scenario, spec.concurrency)
        rate, attempts = _rate(self._warm(max(spec.warmup_s, 0.2), window)), 0
        while True:
            settings = self._seeded(self._unpaced_settings(rate, window))
            limit = window if spec.scenario == "offline" else None
            found = self._run(
                Run(spec.scenario, self._indices, settings, self._folder(phase), limit, keep=self.keep), phase
            )
            outcome, attempts = found.outcome, attempts + 1
            if outcome.limited and spec.scenario == "offline" and self._grow():
                rate = _rate(self._warm(max(spec.warmup_s, 0.2), window))
            elif outcome.too_short and attempts < _ATTEMPTS and outcome.tally.answered == outcome.tally.issued:
                rate = max(rate, outcome.qps) * 1.1**attempts
            else:
                return found

    def _unpaced_settings(self, rate: float, window: int) -> dict[str, int | float]:
        scenario, duration_s = self._spec.scenario, self._spec.duration_s
        settings: dict[str, int | float] = {"min_duration_ms": math.ceil(1000 * duration_s), "min_query_count": 1}
        if (needed := rate * duration_s * (1.2 if scenario == "offline" else 4)) > MAX_QUERIES:
            raise BenchmarkError(f"the run needs {needed:.0f} requests, over the limit of {MAX_QUERIES}; shorten it")
        if scenario == "offline":
            return settings | {"offline_expected_qps": 1.1 * rate}
        query_s, least = window / rate, LEAST_QUERIES[scenario]
        return settings | {
            f"{scenario.replace('-', '_')}_expected_latency_ns": max(1000, round(query_s / 2 * 1e9)),
            "multi_stream_samples_per_query": SAMPLES_PER_QUERY,
            "min_query_count": least,
            "max_duration_ms": math.ceil(1000 * max(duration_s + 1, min(5 * least * query_s, LONGEST_EXTENSION_S))),
        }

    def _server_settings(self, qps: float, duration_s: float, patience_s: float | None) -> dict[str, int | float]:
        """A trial stops once the server is `patience_s` behind."""
        least = LEAST_QUERIES["server"]
        return {
            "server_target_qps": qps,
            "server_target_latency_ns": round((self._bound_ms or 0) * 1e6) or sys.maxsize,
            "server_target_latency_percentile": 0.99,
            "server_coalesce_queries": True,  # those that are overdue come in one call, each timed from its own moment
            "server_max_async_queries": max(64, math.ceil(qps * patience_s)) if patience_s else _MAX_WAITING,
            "min_duration_ms": math.ceil(1000 * duration_s),
            "min_query_count": least if least / qps <= max(duration_s, LONGEST_EXTENSION_S * 1.01) else 1,
        }

    def _run(self, run: Run, phase: Progress) -> Measurement:
        live, before = LiveStats(self._spec.reset_s), self._driver.reading()
        with self.during():
            tally = self._driver.run(run, msgspec.structs.replace(phase, planned_s=_planned_s(run)), live)
        try:
            after = self._driver.reading()
        except BenchmarkError:  # a server that died in the run still gets its verdict
            after = None
        outcome = judge(
            run, tally, read_log(run.logs), live.whole.milliseconds(), self._bound_ms, mean_ms(before, after)
        )
        return Measurement(outcome, phase.target_qps, before, after)

    def _warm(self, seconds: float, window: int, qps: float | None = None) -> Tally:
        order = np.random.default_rng(self._runs).choice(len(self._indices), 4096)
        return self._driver.warm(Warm(tuple(order.tolist()), seconds, window, qps))

    def _seeded(self, settings: dict[str, int | float]) -> dict[str, int | float]:
        return {**settings, **seeds(self._spec.seed)}

    def _folder(self, phase: Progress) -> Path:
        self._runs += 1
        return self._logs / f"{self._runs:02}-{phase.phase}"

    def _scale(self, qps: float) -> None:
        wanted = self._spec.processes or max(1, self._driver.processes, math.ceil(qps / _QPS_PER_PROCESS))
        self._driver.use(min(wanted, self._most_processes))

    def _grow(self) -> bool:
        before = self._driver.processes
        self._driver.use(min(2 * before, self._most_processes))
        return self._driver.processes > before


def _planned_s(run: Run) -> float | None:
    """At a low rate, a run lasts until LoadGen has had its fewest queries."""
    qps, queries = run.settings.get("server_target_qps", math.inf), run.settings.get("min_query_count", 0)
    return max(run.settings.get("min_duration_ms", 0) / 1000, queries / qps) or None


def _rate(tally: Tally) -> float:
    return tally.answered / tally.elapsed_s if tally.answered and tally.elapsed_s else 1
