"""Where the time went, and on how much hardware, from a Freshrank server's own counters."""

import http.client
from collections import Counter
from contextlib import closing
from functools import partial
from urllib.parse import quote as quote_url

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from freshrank.loadgen.report.result import BenchmarkError, Reading
from freshrank.loadgen.security import ssl_context
from freshrank.service.status import ModelStatus
from freshrank_client import Tls
from session_group.tensors import quote

_DURATION = "freshrank_request_duration_seconds"
_TIMEOUT_S = 30
_MAX_BODY_BYTES = 2**26


def http_get(address: str, path: str, tls: Tls | None, headers: dict[str, str] | None = None) -> bytes:
    connect = partial(http.client.HTTPSConnection, context=ssl_context(tls)) if tls else http.client.HTTPConnection
    try:
        with closing(connect(address, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            body = response.read(_MAX_BODY_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BenchmarkError(f"cannot reach {quote(address)} over HTTP{'S' * bool(tls)}: {quote(str(error))}") from None
    if response.status != 200:
        raise BenchmarkError(f"{address}{path} answers {response.status}: {quote(body.decode(errors='replace'))}")
    return body


def read_admin(address: str, model: str, tls: Tls | None) -> Reading:
    sums, counts = dict[str, float](), Counter[str]()
    try:
        status = msgspec.json.decode(http_get(address, f"/models/{quote_url(model, safe='')}", tls), type=ModelStatus)
        lines = http_get(address, "/metrics", tls).decode().split("\n")
        wanted = "\n".join(line for line in lines if line.startswith((f"{_DURATION}_sum", f"{_DURATION}_count")))
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except ValueError as error:
        raise BenchmarkError(f"{quote(address)} is not a Freshrank admin port: {error}") from None
    for sample in (sample for sample in samples if sample.labels.get("model") == model):
        stage = sample.labels["stage"]
        if sample.name.endswith("_sum"):
            sums[stage] = sums.get(stage, 0) + sample.value
        else:
            counts[stage] += int(sample.value)
    return Reading(counts["total"], sums, status.sessions)


def mean_ms(before: Reading | None, after: Reading | None) -> float:
    """How long a request between two readings spent inside the server, or 0 if that is not known."""
    return sum(stage_means(before, after, round_trip_ms=0).values())


def stage_means(before: Reading | None, after: Reading | None, round_trip_ms: float) -> dict[str, float]:
    """In milliseconds. With no readings there is only the round trip."""
    if not before or not after or after.requests <= before.requests:
        return {"round_trip": round_trip_ms}
    count = after.requests - before.requests
    means = {stage: 1000 * (total - before.seconds.get(stage, 0)) / count for stage, total in after.seconds.items()}
    inside = means.pop("total")
    rest = {"server_other": inside - sum(means.values()), "transport": round_trip_ms - inside}
    return means | {stage: max(0.0, value) for stage, value in rest.items()}
