"""Prometheus metrics. They live in the processor alone, so totals are exact however many gateways come and go."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Protocol

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from freshrank.status import ModelStatus

OUTCOMES = ("ok", "invalid", "not_found", "too_large", "unavailable", "internal")
STAGES = ("total", "queue", "compute")
BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)

_UNKNOWN_MODEL = ""
_STATES = ("loading", "ready", "failed")

_Samples = Sequence[tuple[Sequence[object], float | None]]


class Models(Protocol):
    def has_model(self, model: str) -> bool: ...

    def status(self) -> list[ModelStatus]: ...


class _Traffic:
    """One model's counts, as plain numbers: the library's own objects take a lock for each observation."""

    __slots__ = ("buckets", "outcomes", "sums")

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.buckets = [[0] * (len(BOUNDS_S) + 1) for _ in STAGES]
        self.sums = [0.0] * len(STAGES)


class Metrics(Collector):
    """One thread records; any thread may scrape `registry`."""

    def __init__(self, models: Models) -> None:
        self.gateways = 0
        self.gateway_restarts = 0
        self._models = models
        self._traffic = {_UNKNOWN_MODEL: _Traffic()}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def record(self, model: str, total_s: float, queue_s: float, compute_s: float) -> None:
        traffic = self._traffic.get(model) or self._admit(model)
        traffic.outcomes["ok"] += 1
        buckets, sums = traffic.buckets, traffic.sums
        buckets[0][bisect_left(BOUNDS_S, total_s)] += 1
        buckets[1][bisect_left(BOUNDS_S, queue_s)] += 1
        buckets[2][bisect_left(BOUNDS_S, compute_s)] += 1
        sums[0] += total_s
        sums[1] += queue_s
        sums[2] += compute_s

    def record_failure(self, model: str, kind: str) -> None:
        (self._traffic.get(model) or self._admit(model)).outcomes[kind if kind in OUTCOMES else "internal"] += 1

    def collect(self) -> Iterator[Metric]:
        models = self._models.status()
        for name in list(self._traffic):
            if name != _UNKNOWN_MODEL and not self._models.has_model(name):
                self._traffic.pop(name, None)
        yield from _traffic_families({model.name: _Traffic() for model in models} | self._traffic)
        yield _gauge("gateways", "Gateway processes that take requests.", "", [((), self.gateways)])
        yield _counter("gateway_restarts", "Gateways that ended unasked.", "", [((), self.gateway_restarts)])
        yield from _model_families(models)
        yield from _session_families(models)
        yield from _table_families(models)

    def _admit(self, model: str) -> _Traffic:
        """Names come from callers, so only those of real models become labels."""
        return self._traffic.setdefault(model if self._models.has_model(model) else _UNKNOWN_MODEL, _Traffic())


def _traffic_families(traffic: dict[str, _Traffic]) -> Iterator[Metric]:
    outcomes = [((name, outcome), counts.outcomes[outcome]) for name, counts in traffic.items() for outcome in OUTCOMES]
    yield _counter("requests", "Inference requests, by how they ended.", "model outcome", outcomes)
    latency = HistogramMetricFamily(
        "freshrank_request_duration_seconds", "Time that answered requests took, by stage.", labels=("model", "stage")
    )
    bounds = [*map(str, BOUNDS_S), "+Inf"]
    for name, counts in traffic.items():
        if name != _UNKNOWN_MODEL:
            for stage, buckets, total in zip(STAGES, counts.buckets, counts.sums, strict=True):
                latency.add_metric((name, stage), list(zip(bounds, accumulate(buckets), strict=True)), total)
    yield latency


def _model_families(models: list[ModelStatus]) -> Iterator[Metric]:
    def each(value: Callable[[ModelStatus], float | None]) -> _Samples:
        return [((model.name,), value(model)) for model in models]

    states = [((model.name, state), model.state == state) for model in models for state in _STATES]
    yield _gauge("model_state", "1 for the state that the model is in.", "model state", states)
    gauges: list[tuple[str, str, Callable[[ModelStatus], float | None]]] = [
        ("model_version", "The newest version that serves.", lambda model: model.version),
        ("model_retained_versions", "Versions that can be asked for.", lambda model: len(model.retained)),
        ("model_served_timestamp_seconds", "When the newest version began to serve.", lambda model: model.served_at),
        ("model_update_lag_seconds", "From the newest version's commit to then.", lambda model: model.update_lag_s),
        ("model_queued_requests", "Requests that wait for a session.", lambda model: model.queued_requests),
        ("model_table_bytes", "Bytes reserved for all retained tables and keys.", lambda model: model.table_bytes),
    ]
    for name, text, value in gauges:
        yield _gauge(name, text, "model", each(value))
    yield _counter("model_updates", "Versions served since the start.", "model", each(lambda model: model.updates))
    refusals = [((model.name, cause), count) for model in models for cause, count in model.refusal_counts.items()]
    yield _counter("model_refusals", "Versions that were refused.", "model cause", refusals)
    unknown = [((model.name, name), count) for model in models for name, count in model.unknown_ids.items()]
    yield _counter("unknown_ids", "Ids and keys that had no row.", "model input", unknown)


def _session_families(models: list[ModelStatus]) -> Iterator[Metric]:
    sessions = [((model.name, index, one.device), one) for model in models for index, one in enumerate(model.sessions)]
    labels = "model session device"
    for name, field, text in (
        ("session_batches", "batches", "Batches run."),
        ("session_requests", "requests", "Requests in those batches."),
        ("session_rows", "rows", "Candidate rows in those batches."),
        ("session_busy_seconds", "busy_s", "Time spent running them."),
    ):
        yield _counter(name, text, labels, [(key, getattr(session, field)) for key, session in sessions])
    yield _gauge("session_threads", "Threads of the session.", labels, [(key, one.threads) for key, one in sessions])
    pinned = [(key, len(session.cpuset)) for key, session in sessions]
    yield _gauge("session_pinned_cpus", "CPUs in the session's cpuset; 0 if it is not pinned.", labels, pinned)


def _table_families(models: list[ModelStatus]) -> Iterator[Metric]:
    tables = [((model.name, table.name), table) for model in models for table in model.tables]
    yield _gauge("table_rows", "Rows of the table.", "model table", [(key, table.rows) for key, table in tables])
    yield _gauge("table_bytes", "Bytes of the table.", "model table", [(key, table.bytes) for key, table in tables])


def _gauge(name: str, text: str, labels: str, samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"freshrank_{name}", text, labels=labels.split()), samples)


def _counter(name: str, text: str, labels: str, samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"freshrank_{name}", text, labels=labels.split()), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for labels, value in samples:
        if value is not None:
            family.add_metric([str(label) for label in labels], float(value))
    return family
