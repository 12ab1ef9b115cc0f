"""Triton's `nv_inference_*` metrics, for dashboards and autoscalers that were written for it."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric, UnknownMetricFamily
from prometheus_client.registry import Collector

from freshrank.service.interface import ModelSummary, Statistics

_COUNTERS: dict[str, tuple[str, Callable[[Statistics], float]]] = {
    "request_success": ("Requests that were answered.", lambda one: one.answered),
    "count": ("Their rows.", lambda one: one.rows),
    "exec_count": ("Batches that they ran in.", lambda one: one.executions),
    "request_duration_us": ("Their time in the server.", lambda one: round(one.stage_s[0] * 1e6)),
    "queue_duration_us": ("Their wait for a session.", lambda one: round(one.stage_s[1] * 1e6)),
    "compute_input_duration_us": ("Always 0: it is part of compute_infer.", lambda _: 0),
    "compute_infer_duration_us": ("Their time on a session.", lambda one: round(one.stage_s[2] * 1e6)),
    "compute_output_duration_us": ("Always 0: it is part of compute_infer.", lambda _: 0),
}
_LABELS = ["model", "version"]


class TritonMetrics(Collector):
    """The counters are untyped, because the library would add `_total` to their names. Queries do not see types."""

    def __init__(self, models: Callable[[], list[ModelSummary]]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        series = [([model.name, str(one.loaded_as)], one) for model in self._models() for one in model.statistics]
        for name, (text, value) in _COUNTERS.items():
            family = UnknownMetricFamily(f"nv_inference_{name}", text, labels=_LABELS)
            for labels, one in series:
                family.add_metric(labels, value(one))
            yield family
        failures = UnknownMetricFamily("nv_inference_request_failure", "Failed requests.", labels=[*_LABELS, "reason"])
        waiting = GaugeMetricFamily("nv_inference_pending_request_count", "Requests that wait.", labels=_LABELS)
        for labels, one in series:
            waiting.add_metric(labels, one.waiting)
            for reason, count in one.failures.items():
                failures.add_metric([*labels, reason], count)
        yield from (failures, waiting)
