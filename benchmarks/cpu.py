"""Server CPU for each gRPC request at 16 in flight, over that of bare in-process ONNX Runtime on the original graph.

The two take turns, round by round. The server gets the user's inputs as one row; ONNX Runtime needs them repeated.
"""

from pathlib import Path
from typing import Any

from benchmarks import harness, traffic
from benchmarks.empty_server import empty_server
from freshrank.runtime.launch import launch

DEFAULT_POINTS = ["rank:fp32", "rank:int8", "dcn:fp32", "dcn:int8", "small:fp32"]


def server_cpu(pid: int, target: str, bodies: list[bytes], seconds: float) -> tuple[float, traffic.Outcome]:
    before = harness.cpu_seconds(pid)
    outcome = traffic.closed_loop(target, bodies, seconds).checked()
    return (harness.cpu_seconds(pid) - before) / len(outcome.latencies), outcome


def measure(folder: Path, precision: str, candidates: int | None, rounds: int, seconds: float) -> dict[str, Any]:
    name = folder.name
    tiled = harness.make_requests(name, 512, tiled=True, candidates=candidates)
    bodies = traffic.serialise(name, harness.make_requests(name, 512, candidates=candidates))
    harness.write_warmup(folder, harness.make_requests(name, 200, seed=1))
    session, bare, served, empty = harness.bare_session(folder / "1" / "model.onnx"), [], [], []
    with launch(folder, "--device=cpu", overrides=[f"precision={precision}"]) as server, empty_server() as floor:
        harness.await_loader_exit(server.pid)
        traffic.closed_loop(server.grpc, bodies, 1)
        for _ in range(rounds):
            bare.append(harness.cpu_per_call(lambda n: session.run(None, tiled[n % len(tiled)]), seconds / 2))
            served.append(server_cpu(server.pid, server.grpc, bodies, seconds)[0])
            empty.append(server_cpu(*floor, bodies, seconds / 3)[0])
    ratios = [ours / theirs for ours, theirs in zip(served, bare, strict=True)]
    return {
        "workload": name,
        "precision": precision,
        "candidates": len(tiled[0]["dense"]),
        "bare_us": harness.median(bare) * 1e6,
        "server_us": harness.median(served) * 1e6,
        "ratio": harness.median(ratios),
        "spread": harness.spread(ratios),
        "empty_handler_us": harness.median(empty) * 1e6,
        "ratio_above_empty": harness.median([(a - b) / c for a, b, c in zip(served, empty, bare, strict=True)]),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("points", nargs="*", default=DEFAULT_POINTS, help="WORKLOAD:PRECISION[:CANDIDATES]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of load in each round")
    arguments, rows = parser.parse_args(), []
    with harness.scratch() as root:
        for point in arguments.points:
            harness.progress(point)
            name, precision, *count = point.split(":")
            folder = root / name if (root / name).exists() else harness.write_workload(name, root)
            rows.append(
                measure(folder, precision, int(count[0]) if count else None, arguments.rounds, arguments.seconds)
            )
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
