"""Whether OpenTelemetry's standard variables ask for traces. Unless they do, none of its code is imported."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TypeAlias

from session_group.errors import SettingsError
from session_group.request import Request
from session_group.tensors import quote

# Makes the spans of requests that have ended.
Trace: TypeAlias = Callable[[Sequence[Request]], None]

_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}

_log = logging.getLogger(__name__)


@contextmanager
def open_tracing() -> Iterator[Trace | None]:
    """None if tracing is off. On exit, the spans that wait are sent."""
    if not (exporters := wanted_exporters()):
        yield None
        return
    try:
        from freshrank.telemetry.spans import Spans

        spans = Spans(exporters)
    except ImportError as error:
        # A cluster may set these variables in every pod, so this must not stop the server.
        _log.warning("OTEL_* variables ask for traces, but none is sent (%s); install the `tracing` extra", error)
        spans = None
    if spans is None:
        yield None
        return
    _log.info("traces go to the OpenTelemetry exporter %s", ", ".join(exporters))
    with closing(spans):
        yield spans.add


def wanted_exporters() -> list[str]:
    """By their entry points' names. An endpoint alone means `otlp`, which in the SDK speaks gRPC by default."""
    endpoint = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("OTEL_EXPORTER_OTLP_ENDPOINT")
    names = _variable("OTEL_TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    if names == "none" or _variable("OTEL_SDK_DISABLED") == "true":
        return []
    return [_otlp_exporter() if name == "otlp" else name for name in filter(None, map(str.strip, names.split(",")))]


def _otlp_exporter() -> str:
    names = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    name = next(filter(_variable, names), names[-1])
    if (protocol := _variable(name) or "grpc") not in _OTLP_EXPORTERS:
        raise SettingsError(f"{name}: {quote(protocol)} is not one of {', '.join(_OTLP_EXPORTERS)}")
    return _OTLP_EXPORTERS[protocol]


def _variable(name: str) -> str:
    return os.getenv(name, "").strip().lower()
