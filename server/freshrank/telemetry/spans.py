"""OpenTelemetry spans, made when a request has ended from the times that it recorded on its way.

The SDK reads the other `OTEL_*` variables itself. It samples, holds a bounded queue and exports from its own thread.
"""

import threading
import time
from collections.abc import Sequence
from importlib.metadata import entry_points

from opentelemetry.context import Context as TraceContext
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from freshrank.service.context import Context
from freshrank.service.interface import Call
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.request import Request
from session_group.tensors import quote

_FLUSH_TIMEOUT_S = 5
_MAX_NAME_CHARACTERS = 200


class Spans:
    def __init__(self, exporters: Sequence[str]) -> None:
        resource = Resource.create()
        if str(resource.attributes.get(SERVICE_NAME)).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "freshrank"}))
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            for name in exporters:
                self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        except (ValueError, OSError) as error:
            raise SettingsError(f"the OTEL_* variables cannot be used: {error}") from None
        self._tracer = self._provider.get_tracer("freshrank")
        self._propagator = TraceContextTextMapPropagator()

    def add(self, requests: Sequence[Request]) -> None:
        ended_ns = time.time_ns()
        origin_ns = ended_ns - time.monotonic_ns()  # requests go by the monotonic clock
        for request in requests:
            context: Context = request.context
            span = self._tracer.start_span(
                "shadow" if context.shadow else "infer",
                self._parent(context.call),
                SpanKind.INTERNAL if context.shadow else SpanKind.SERVER,
                start_time=origin_ns + int(context.call.received * 1e9),
            )
            if span.is_recording():
                _describe(span, request)
                inside = set_span_in_context(span)
                for name, start, end in _stages(request):
                    stage = self._tracer.start_span(name, inside, start_time=origin_ns + int(start * 1e9))
                    stage.end(origin_ns + int(end * 1e9))
            span.end(ended_ns)

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, name="traces-flush", daemon=True)
        closing.start()
        closing.join(_FLUSH_TIMEOUT_S)

    def _parent(self, call: Call) -> TraceContext | None:
        """A request's parameters come first, since the headers of a stream are the same for all of its requests."""
        if call.parameters and "traceparent" in call.parameters:
            return self._propagator.extract(call.parameters)
        if call.trace is None:
            return None
        headers = zip(("traceparent", "tracestate"), call.trace, strict=True)
        return self._propagator.extract({name: value.decode("latin-1") for name, value in headers if value})


def _exporter(name: str) -> SpanExporter:
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        if name.startswith("otlp_proto_"):
            raise ImportError(f"there is no exporter {name}")
        raise SettingsError(f"OTEL_TRACES_EXPORTER: {quote(name)} is not installed; {nearest(name, installed.names)}")
    exporter: SpanExporter = installed[name].load()()
    return exporter


def _describe(span: Span, request: Request) -> None:
    context: Context = request.context
    attributes: dict[str, str | int | None] = {
        "model": context.model[:_MAX_NAME_CHARACTERS],
        "route": context.route,
        "request_id": context.call.id or context.reply_id,
        "version": None if request.error else request.version,
        "batch_rows": request.batch_rows or None,
    }
    span.set_attributes({f"freshrank.{name}": value for name, value in attributes.items() if value or value == 0})
    if request.error is not None:
        # Not the error's text, which may quote the request's values.
        span.set_attribute("error.type", request.error.kind)
        span.set_status(StatusCode.ERROR)


def _stages(request: Request) -> list[tuple[str, float, float]]:
    """Those that it reached, each with its start and end. The lookup and the computation are its whole batch's."""
    call: Call = request.context.call
    # A catalogue's ranking is submitted again for each turn, and its times are sums.
    start = call.received if call.top and call.top.candidates else request.submitted
    lengths = {"queue": request.queue_s, "lookup": request.lookup_s, "compute": request.compute_s - request.lookup_s}
    stages = []
    for name, length_s in lengths.items():
        if length_s:
            stages.append((name, start, start + length_s))
            start += length_s
    return stages
