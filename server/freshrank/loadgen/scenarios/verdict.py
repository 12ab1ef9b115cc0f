"""Reads LoadGen's log of one run and judges it. LoadGen knows nothing of errors, so its verdict is only a part."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freshrank.loadgen.driver.messages import Run, Tally
from freshrank.loadgen.report.result import BenchmarkError, Latency
from session_group.tensors import quote

_MARK = ":::MLLOG "
# A generator that uses this much of a core sets the rate. With one request in flight it takes turns with the server.
_BUSY = {"server": 0.9, "offline": 0.9, "multi-stream": 0.9, "single-stream": 0.5}
_PERCENTILES = {"server": "p99", "multi-stream": "p99", "single-stream": "p90"}
# MLPerf's result in these scenarios: a value that the true percentile is very likely under. 0 if queries were too few.
_ESTIMATES = {"single-stream": "early_stopping_latency_ss", "multi-stream": "early_stopping_latency_ms"}


@dataclass(frozen=True)
class Outcome:
    tally: Tally
    latency_ms: Latency
    qps: float
    reasons: tuple[str, ...]  # empty if the run is valid
    too_short: bool  # LoadGen ran out of queries before the time was up
    limited: bool  # by the generator
    version: str
    server_is_slow: bool = False  # it would miss the bound whatever the generator did


def read_log(folder: Path) -> dict[str, Any]:
    try:
        with (folder / "mlperf_log_detail.txt").open(errors="replace") as file:
            entries = [json.loads(line.removeprefix(_MARK), strict=False) for line in file if line.startswith(_MARK)]
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"cannot read LoadGen's log in {folder}: {error}") from None
    return {entry["key"]: entry["value"] for entry in entries}


def failures(tally: Tally) -> list[str]:
    reasons = []
    if tally.errors:
        reasons.append(f"{tally.errors} of {tally.issued} requests failed, the first with {quote(tally.first_error)}")
    if tally.lost:
        reasons.append(f"{tally.lost} of {tally.issued} requests got no answer in time")
    return reasons


def judge(
    run: Run, tally: Tally, log: dict[str, Any], own: Latency, bound_ms: float | None, server_ms: float = 0
) -> Outcome:
    """Says whether a run is valid, and whether the generator was its limit.

    `own` is the driver's measure of each request, for runs in which LoadGen times none singly. `server_ms` is the
    mean time that a request spent inside the server, if the server reports it.
    """
    reasons, version = failures(tally), str(log.get("loadgen_version", "")).split(" @")[0]
    qps = tally.answered / tally.elapsed_s if tally.elapsed_s else 0.0
    if run.each_once:
        return Outcome(tally, own, qps, tuple(reasons), False, False, version)
    if not reasons:
        qps = log.get("result_completed_samples_per_sec", log.get("result_samples_per_second", qps))
    latency = own if run.scenario == "offline" else _latency(log, "query_" * (run.scenario == "multi-stream"))

    late = server_is_slow = False
    if bound_ms and (percentile := _PERCENTILES.get(run.scenario)):
        estimate = log.get(_ESTIMATES.get(run.scenario, ""), 0) / 1e6
        measured, percentile = estimate or getattr(latency, percentile), "estimated " * bool(estimate) + percentile
        if late := measured > bound_ms:
            server_is_slow = server_ms > bound_ms or tally.slow_trips == tally.answered
            cause = f"; the server itself took {server_ms:.3f} ms on average" * (server_ms > bound_ms)
            reasons.append(f"{percentile} latency is {measured:.3f} ms, over the bound of {bound_ms:g} ms{cause}")
    too_short = not log.get("result_min_duration_met", True)
    if log.get("result_validity") != "VALID" and not reasons:
        reasons.append(_why_invalid(run, tally, log, too_short))
    prompt = late and run.scenario == "server" and tally.slow_trips < 0.005 * tally.answered
    behind = late and (tally.slow_starts > 0.01 * tally.issued or (prompt and not failures(tally)))
    busy = (tally.busy or 0) >= _BUSY[run.scenario] and (bool(reasons) or run.scenario != "server")
    limited = (behind or busy) and not server_is_slow
    return Outcome(tally, latency, qps, tuple(reasons), too_short, limited, version, server_is_slow)


def _latency(log: dict[str, Any], prefix: str) -> Latency:
    middle = [f"{percent}.00_percentile_{'per_' * bool(prefix)}{prefix}" for percent in (50, 90, 95, 99)]
    keys = [f"result_{name}latency_ns" for name in (f"mean_{prefix}", *middle, f"max_{prefix}")]
    if missing := [key for key in keys if key not in log]:
        raise BenchmarkError(f"LoadGen's log has no {missing[0]}")
    return Latency(*(round(log[key] / 1e6, 4) for key in keys))


def _why_invalid(run: Run, tally: Tally, log: dict[str, Any], too_short: bool) -> str:
    if too_short:
        return "the run ended early, since " + (
            "too many requests were waiting" if run.scenario == "server" else "LoadGen ran out of queries"
        )
    if not log.get("early_stopping_met", True) or not log.get("result_min_queries_met", True):
        return f"{tally.issued} requests are too few for LoadGen to be sure of the percentile; raise --duration"
    return f"LoadGen calls the run invalid: {' '.join(str(log.get('result_invalid_reason', '')).split())}"
