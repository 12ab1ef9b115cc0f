"""The server beyond its usual load.

overload: `dcn` with 512 candidates, at three times its capacity and with 100 ms deadlines. An answer is in time if it
arrives within the deadline of when its request was due. The load comes from this machine, and so takes cores too.
sizes: server CPU for a request that is ten times the usual size in one respect, over that for a usual one.
"""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import harness, sizes, traffic
from freshrank.runtime.launch import Server, launch

CANDIDATES = 512
DEADLINE_S = 0.1
_PROBE_INTERVAL_S = 0.02


class Load(NamedTuple):
    times: float
    seconds: float
    in_flight: int


def probe(address: str, seconds: float) -> list[float]:
    """The latencies of readiness probes, each on a new connection as Kubernetes makes them."""
    latencies, ends = [], time.monotonic() + seconds
    while (began := time.monotonic()) < ends:
        with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
            connection.request("GET", "/v2/health/ready")
            if (response := connection.getresponse()).status != 200:
                raise RuntimeError(f"a readiness probe failed under load: {response.read()!r}")
        latencies.append(time.monotonic() - began)
        time.sleep(_PROBE_INTERVAL_S)
    return latencies


def measure_round(server: Server, bodies: list[bytes], load: Load, seed: int) -> dict[str, Any]:
    times, seconds, in_flight = load
    capacity = traffic.closed_loop(server.grpc, bodies, seconds / 2, in_flight).checked().rate
    before = harness.memory_bytes(server.pid, "Pss_Anon")
    with ThreadPoolExecutor(1) as prober:
        probes = prober.submit(probe, server.http, seconds)
        outcome = traffic.open_loop(server.grpc, bodies, seconds, times * capacity, DEADLINE_S, seed)
    if unexpected := outcome.failures.keys() - {"UNAVAILABLE", "DEADLINE_EXCEEDED"}:
        raise RuntimeError(f"calls failed with {unexpected}: {dict(outcome.failures)}")
    in_time = sum(latency <= DEADLINE_S for latency in outcome.latencies)
    return {
        "capacity": capacity,
        "sent": len(outcome.latencies) + outcome.failures.total(),
        "in_time": in_time,
        "late": len(outcome.latencies) - in_time + outcome.failures["DEADLINE_EXCEEDED"],
        "refused": len(outcome.refusals),
        "share_of_capacity": in_time / seconds / capacity,
        **_percentiles("refusal", outcome.refusals),
        **_percentiles("probe", probes.result()),
        "before_mb": before / 1e6,
        "after_mb": harness.memory_bytes(server.pid, "Pss_Anon") / 1e6,
    }


def _percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    return {f"{name}_p{rank}_ms": float(np.percentile(seconds, rank)) * 1000 for rank in (50, 99) if seconds}


def measure_overload(root: Path, load: Load, rounds: int) -> list[dict[str, Any]]:
    bodies = traffic.serialise("dcn", harness.make_requests("dcn", 128, candidates=CANDIDATES))
    with launch(harness.write_workload("dcn", root), "--device=cpu") as server:
        harness.await_loader_exit(server.pid)
        traffic.closed_loop(server.grpc, bodies, 1, load.in_flight)
        return [{"round": n + 1} | measure_round(server, bodies, load, n) for n in range(rounds)]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=["overload", "sizes"], choices=["overload", "sizes"])
    parser.add_argument("--times", type=float, default=3, help="the load, as a multiple of capacity")
    parser.add_argument("--in-flight", type=int, default=16, help="calls while capacity is measured")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="of overload in each round; a tenth for each size")
    arguments, tables = parser.parse_args(), {}
    load = Load(arguments.times, arguments.seconds, arguments.in_flight)
    if min(*load, arguments.rounds) <= 0:
        parser.error("--times, --in-flight, --rounds and --seconds must be above 0")
    with harness.scratch() as root:
        for part in arguments.parts:
            harness.progress(part)
            if part == "overload":
                tables[part] = measure_overload(root, load, arguments.rounds)
            else:
                tables[part] = sizes.measure(root, arguments.rounds, arguments.seconds / 10)
    harness.report_tables(tables, arguments.json)


if __name__ == "__main__":
    main()
