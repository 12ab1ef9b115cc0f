"""Server CPU for each gRPC request at 16 in flight, over that of bare in-process ONNX Runtime on the original graph.

The two take turns, round by round. The server gets the user's inputs as one row; ONNX Runtime needs them repeated.
A Python caller cannot keep the server busy with one-candidate requests, so h2load sends those. It repeats one request,
and ONNX Runtime is then given that one too.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, traffic
from freshrank.runtime.launch import Server, launch
from session_group.tensors import Array

DEFAULT_POINTS = ["rank:fp32", "rank:int8", "dcn:fp32", "dcn:int8", "small:fp32"]


def server_cpu(pid: int, target: str, bodies: list[bytes], seconds: float) -> tuple[float, traffic.Outcome]:
    """For any server."""
    before = harness.cpu_seconds(pid)
    outcome = traffic.closed_loop(target, bodies, seconds).checked()
    return (harness.cpu_seconds(pid) - before) / len(outcome.latencies), outcome


def _load(server: Server, bodies: list[bytes], seconds: float) -> tuple[float, float]:
    """The CPU seconds for each request that a session ran, and the requests in each batch."""

    def counts() -> Array:
        sessions = server.status()[0].sessions
        return np.array([sum(s.requests for s in sessions), sum(s.batches for s in sessions)])

    counted, before = counts(), harness.cpu_seconds(server.pid)
    if len(bodies) == 1:
        traffic.h2load(server.grpc, bodies[0], seconds)
    else:
        traffic.closed_loop(server.grpc, bodies, seconds).checked()
    used, (requests, batches) = harness.cpu_seconds(server.pid) - before, counts() - counted
    return used / requests, requests / batches


def measure(folder: Path, precision: str, candidates: int | None, arguments: argparse.Namespace) -> dict[str, Any]:
    name, seconds = folder.name, arguments.seconds
    tiled = harness.make_requests(name, 512, tiled=True, candidates=candidates)
    bodies = traffic.serialise(name, harness.make_requests(name, 512, candidates=candidates))
    if len(tiled[0]["dense"]) == 1:
        tiled, bodies = tiled[:1], bodies[:1]
    harness.write_warmup(folder, harness.make_requests(name, 200, seed=1))
    session, bare, served = harness.bare_session(folder / "1" / "model.onnx"), [], []
    flags = "--device=cpu", f"--grpc-transport={arguments.grpc_transport}"
    with launch(folder, *flags, overrides=[f"precision={precision}", *arguments.set]) as server:
        harness.await_loader_exit(server.pid)
        traffic.closed_loop(server.grpc, bodies, 1).checked()  # h2load does not read a call's status
        for _ in range(arguments.rounds):
            bare.append(harness.cpu_per_call(lambda n: session.run(None, tiled[n % len(tiled)]), seconds / 2))
            served.append(_load(server, bodies, seconds))
    ratios = [ours / theirs for (ours, _), theirs in zip(served, bare, strict=True)]
    return {
        "workload": name,
        "precision": precision,
        "candidates": len(tiled[0]["dense"]),
        "bare_us": harness.median(bare) * 1e6,
        "server_us": harness.median([cpu for cpu, _ in served]) * 1e6,
        "ratio": harness.median(ratios),
        "spread": harness.spread(ratios),
        "requests_a_batch": harness.median([batch for _, batch in served]),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("points", nargs="*", default=DEFAULT_POINTS, help="WORKLOAD:PRECISION[:CANDIDATES]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of load in each round")
    parser.add_argument("--grpc-transport", default="native", choices=["native", "grpcio"])
    parser.add_argument("--set", action="append", default=[], help="a model setting, as KEY=VALUE")
    arguments, rows = parser.parse_args(), []
    with harness.scratch() as root:
        for point in arguments.points:
            harness.progress(point)
            name, precision, *count = point.split(":")
            folder = root / name if (root / name).exists() else harness.write_workload(name, root)
            rows.append(measure(folder, precision, int(count[0]) if count else None, arguments))
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
