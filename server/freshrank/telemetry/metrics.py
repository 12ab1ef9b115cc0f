"""Prometheus metrics. They live in the processor alone, so totals are exact however many gateways come and go."""

import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Protocol

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from freshrank.service.route_status import Distribution, RouteStatus
from freshrank.service.status import ModelStatus
from freshrank.telemetry.traffic import CAUSES, OUTCOMES, STAGES, Histogram, Traffic

_UNKNOWN_MODEL = ""
_STATES = ("loading", "ready", "failed")

_Samples = Sequence[tuple[Sequence[object], float | None]]


class Models(Protocol):
    def has_model(self, model: str) -> bool: ...

    def status(self) -> list[ModelStatus]: ...

    def route_status(self) -> list[RouteStatus]: ...


class Metrics(Collector):
    """One thread records; any thread may scrape `registry`."""

    def __init__(self, models: Models) -> None:
        self.gateways = 0
        self.gateway_restarts = 0
        self.gateway_pids: set[int] = set()
        self._models = models
        self._live = {_UNKNOWN_MODEL: Traffic()}
        self._benchmark: dict[str, Traffic] = {}
        self._shadow: dict[str, Traffic] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def traffic(self, model: str, benchmark: bool = False, shadow: bool = False) -> Traffic:
        """Names come from callers, so only those of real models become labels."""
        counts = self._benchmark if benchmark else self._shadow if shadow else self._live
        name = model if model in counts or self._models.has_model(model) else _UNKNOWN_MODEL
        return counts.get(name) or counts.setdefault(
            name, Traffic(scored=counts is self._live and name != _UNKNOWN_MODEL)
        )

    def recorded(self, model: str, benchmark: bool) -> Traffic:
        """For readers: unlike `traffic`, it starts no series."""
        return (self._benchmark if benchmark else self._live).get(model) or Traffic()

    def collect(self) -> Iterator[Metric]:
        models = self._models.status()
        for counts in (self._live, self._benchmark, self._shadow):
            for name in list(counts):
                if name != _UNKNOWN_MODEL and not self._models.has_model(name):
                    counts.pop(name, None)
        live = {model.name: Traffic() for model in models} | self._live
        yield from _traffic_families(
            [((name, "live"), counts) for name, counts in live.items()]
            + [((name, "benchmark"), counts) for name, counts in dict(self._benchmark).items()]
            + [((name, "shadow"), counts) for name, counts in dict(self._shadow).items()]
        )
        yield from _score_families(live)
        yield _gauge("gateways", "Gateway processes that take requests.", "", [((), self.gateways)])
        yield _counter("gateway_restarts", "Gateways that ended unasked.", "", [((), self.gateway_restarts)])
        memory = [(("processor",), _resident_bytes("self"))]
        memory.append((("gateways",), sum(map(_resident_bytes, list(self.gateway_pids)))))
        yield _gauge("resident_memory_bytes", "Memory in use, by kind of process.", "process", memory)
        yield from _model_families(models)
        yield from _session_families(models)
        yield from _table_families(models)
        yield from _route_families(self._models.route_status())
        yield from _feature_families(models)
        yield from _item_families(models)
        yield from _remote_families(models)
        yield from _log_families(models)


def _resident_bytes(pid: int | str) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    except (OSError, IndexError):
        return 0  # it has just ended


def _traffic_families(traffic: list[tuple[tuple[str, str], Traffic]]) -> Iterator[Metric]:
    outcomes = [((*key, outcome), counts.outcomes[outcome]) for key, counts in traffic for outcome in OUTCOMES]
    yield _counter("requests", "Inference requests, by how they ended.", "model traffic outcome", outcomes)
    causes = [((*key, cause), counts.causes[cause]) for key, counts in traffic for cause in CAUSES]
    yield _counter("request_errors", "Requests that failed, by cause.", "model traffic cause", causes)
    known = [(key, counts) for key, counts in traffic if key[0] != _UNKNOWN_MODEL]
    stages = [((*key, stage), one) for key, counts in known for stage, one in zip(STAGES, counts.stages, strict=True)]
    yield _histogram("request_duration_seconds", "Time that answered requests took.", "model traffic stage", stages)
    batches = [(key, counts.batch_rows) for key, counts in known]
    yield _histogram("request_batch_rows", "Rows of the batch that answered each request.", "model traffic", batches)


def _score_families(traffic: dict[str, Traffic]) -> Iterator[Metric]:
    outputs = [((model, name), scores) for model, counts in traffic.items() for name, scores in counts.scores.items()]
    for _, scores in outputs:
        scores.count_pending()
    finite = [(key, scores.histogram) for key, scores in outputs]
    yield _histogram("scores", "The finite values of a float output.", "model output", finite)
    others = [(key, scores.non_finite) for key, scores in outputs]
    yield _counter("non_finite_scores", "Its values that were NaN or infinite.", "model output", others)


def _model_families(models: list[ModelStatus]) -> Iterator[Metric]:
    def each(value: Callable[[ModelStatus], float | None]) -> _Samples:
        return [((model.name,), value(model)) for model in models]

    states = [((model.name, state), model.state == state) for model in models for state in _STATES]
    yield _gauge("model_state", "1 for the state that the model is in.", "model state", states)
    gauges: list[tuple[str, str, Callable[[ModelStatus], float | None]]] = [
        ("model_version", "The newest version that serves.", lambda model: model.version),
        ("model_retained_versions", "Versions that can be asked for.", lambda model: len(model.retained)),
        ("model_served_timestamp_seconds", "When the newest version began to serve.", lambda model: model.served_at),
        ("model_version_age_seconds", "How long it has served.", lambda m: m.served_at and time.time() - m.served_at),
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
    device = [(key, session.device_bytes) for key, session in sessions]
    yield _gauge("session_device_bytes", "Bytes of tables on the session's GPU.", labels, device)
    pinned = [(key, len(session.cpuset)) for key, session in sessions]
    yield _gauge("session_pinned_cpus", "CPUs in the session's cpuset; 0 if it is not pinned.", labels, pinned)


def _table_families(models: list[ModelStatus]) -> Iterator[Metric]:
    tables = [((model.name, table.name), table) for model in models for table in model.tables]
    yield _gauge("table_rows", "Rows of the table.", "model table", [(key, table.rows) for key, table in tables])
    yield _gauge("table_bytes", "Bytes of the table.", "model table", [(key, table.bytes) for key, table in tables])


def _log_families(models: list[ModelStatus]) -> Iterator[Metric]:
    logs = [((model.name,), model.prediction_log) for model in models if model.prediction_log]
    for family, name, text, field in (
        (_counter, "rows", "Requests written to the prediction log.", "written_rows"),
        (_counter, "files", "Files written to it.", "written_files"),
        (_gauge, "pending_rows", "Requests that wait to be written.", "pending_rows"),
    ):
        yield family(f"prediction_log_{name}", text, "model", [(key, getattr(log, field)) for key, log in logs])
    dropped = [((*key, cause), rows) for key, log in logs for cause, rows in log.dropped_rows.items()]
    yield _counter("prediction_log_dropped_rows", "Requests that could not be logged.", "model cause", dropped)


def _feature_families(models: list[ModelStatus]) -> Iterator[Metric]:
    sets = [((model.name, one.key), one) for model in models for one in model.features]
    for family, name, field, text in (
        (_gauge, "feature_version", "version", "The version of the feature set that serves."),
        (_gauge, "feature_keys", "keys", "Keys in that version."),
        (_gauge, "feature_bytes", "bytes", "Bytes reserved for the set's values and keys."),
        (_gauge, "feature_served_timestamp_seconds", "served_at", "When that version began to serve."),
        (_gauge, "feature_update_lag_seconds", "update_lag_s", "From its commit to then."),
        (_counter, "feature_updates", "updates", "Versions of the set served since the start."),
        (_counter, "feature_unknown_keys", "unknown_keys", "Keys that were asked for and are not in the set."),
    ):
        yield family(name, text, "model key", [(labels, getattr(one, field)) for labels, one in sets])
    refusals = [((*labels, cause), count) for labels, one in sets for cause, count in one.refusal_counts.items()]
    yield _counter("feature_refusals", "Versions of the set that were refused.", "model key cause", refusals)


def _item_families(models: list[ModelStatus]) -> Iterator[Metric]:
    for family, name, field, text in (
        (_counter, "item_store_hits", "hits", "Items whose side of the model was found in the store."),
        (_counter, "item_store_misses", "misses", "Items whose side was looked for there, and had to be computed."),
        (_gauge, "item_store_entries", "entries", "Items in the store."),
        (_gauge, "item_store_bytes", "bytes", "Bytes that they take."),
        (_gauge, "item_store_limit_bytes", "limit_bytes", "The most that one export's may take; 0 if it has no store."),
        (_counter, "catalogue_skipped_items", "skipped", "Items left out of a ranking for an id that is unknown."),
    ):
        yield family(name, text, "model", [((m.name,), getattr(m.item_store, field)) for m in models if m.item_store])


def _remote_families(models: list[ModelStatus]) -> Iterator[Metric]:
    parts = [((model.name, one.part), one) for model in models for one in model.remote]
    for family, name, field, text in (
        (_counter, "hot_rows_hits", "hits", "Remote rows and keys that a batch found in memory."),
        (_counter, "hot_rows_misses", "misses", "Those that it had to fetch."),
        (_gauge, "hot_rows_entries", "cached", "Rows and keys in the cache."),
        (_gauge, "hot_rows_bytes", "cached_bytes", "Bytes that they take."),
        (_gauge, "hot_rows_limit_bytes", "limit_bytes", "The most that they may take."),
        (_counter, "remote_fetches", "fetches", "Fetches from the remote store."),
        (_counter, "remote_fetch_seconds", "fetch_s", "Time that they took."),
        (_counter, "remote_fetch_failures", "failures", "Those that failed."),
        (_gauge, "remote_base_version", "base", "The version up to which changes have been left to the store."),
        (_gauge, "remote_changed_bytes", "changed_bytes", "Bytes of the later changes, which the replica holds."),
    ):
        yield family(name, text, "model part", [(labels, getattr(one, field)) for labels, one in parts])


def _route_families(routes: list[RouteStatus]) -> Iterator[Metric]:
    def each(value: Callable[[RouteStatus], float]) -> _Samples:
        return [((route.name,), value(route)) for route in routes]

    yield _gauge("route_ready", "1 if an arm of the route is ready.", "route", each(lambda r: r.state == "ready"))
    yield _gauge("route_edit_refused", "1 while its file is not what serves.", "route", each(lambda r: r.edit_refused))
    yield _counter("route_unkeyed_requests", "Requests that lacked split_by.", "route", each(lambda r: r.unkeyed))
    yield _counter("route_refused_requests", "Requests that found no arm ready.", "route", each(lambda r: r.refused))

    arms, labels = (
        [((route.name, arm.model, arm.role), arm) for route in routes for arm in route.arms],
        "route model role",
    )
    yield _gauge("route_share", "The share of requests set for it.", labels, [(key, arm.share) for key, arm in arms])
    ready = [(key, arm.version is not None) for key, arm in arms]
    yield _gauge("route_arm_ready", "1 if the arm's or shadow's model is ready.", labels, ready)
    outcomes = [((*key, outcome), count) for key, arm in arms for outcome, count in arm.outcomes.items()]
    yield _counter("route_requests", "Its requests, by how they ended.", f"{labels} outcome", outcomes)
    latencies = [(key, arm.latency_s) for key, arm in arms]
    yield _histogram("route_request_duration_seconds", "Time that its answered requests took.", labels, latencies)
    scores = [((*key, output), one) for key, arm in arms for output, one in arm.scores.items()]
    yield _histogram("route_scores", "The finite values of its float outputs.", f"{labels} output", scores)
    diverted = [(key, arm.diverted) for key, arm in arms if arm.role == "arm"]
    yield _counter("route_diverted_requests", "An arm's requests that another arm took.", labels, diverted)

    dropped = [(key, arm.dropped) for key, arm in arms if arm.role == "shadow"]
    yield _counter("route_shadow_dropped", "Copies that were not run.", labels, dropped)
    differences = [(key, arm.score_difference) for key, arm in arms if arm.score_difference]
    yield _histogram("route_shadow_score_difference", "Mean distance from the caller's scores.", labels, differences)
    overlaps = [(key, arm.top_ten_overlap) for key, arm in arms if arm.top_ten_overlap]
    yield _histogram(
        "route_shadow_top_ten_overlap", "The share of the caller's best ten that it kept.", labels, overlaps
    )


def _gauge(name: str, text: str, labels: str, samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"freshrank_{name}", text, labels=labels.split()), samples)


def _counter(name: str, text: str, labels: str, samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"freshrank_{name}", text, labels=labels.split()), samples)


def _histogram(
    name: str, text: str, labels: str, samples: Sequence[tuple[Sequence[str], Histogram | Distribution]]
) -> Metric:
    family = HistogramMetricFamily(f"freshrank_{name}", text, labels=labels.split())
    for key, histogram in samples:
        bounds = [*map(str, histogram.bounds), "+Inf"]
        family.add_metric(key, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.sum)
        if histogram.bounds[0] < 0:  # the library leaves these out where a sum can fall
            named = dict(zip(labels.split(), key, strict=True))
            family.add_sample(f"{family.name}_count", named, family.samples[-1].value)
            family.add_sample(f"{family.name}_sum", named, histogram.sum)
    return family


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for labels, value in samples:
        if value is not None:
            family.add_metric([str(label) for label in labels], float(value))
    return family
