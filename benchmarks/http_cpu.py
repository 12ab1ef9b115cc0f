"""Server CPU for each request over HTTP with binary tensors, as a multiple of that over gRPC, at 16 in flight.

The two take turns on one server, round by round. h2load (from nghttp2) sends both, the same request each time, since a
Python caller is too slow to keep a server busy and would so change the size of its batches.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from benchmarks import harness
from freshrank.runtime.launch import Server, launch
from freshrank_client._codec import INFER_METHOD, encode_request
from session_group.tensors import pack

IN_FLIGHT = 16
_LONGEST_ROUND_S = 300


def http_arguments(server: Server, model: str, request: harness.Arrays, file: Path) -> list[str]:
    layout, data = pack(request)
    inputs = [
        entry._asdict() | {"parameters": {"binary_data_size": size}}
        for entry, size in zip(layout.entries, layout.sizes, strict=True)
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}, separators=(",", ":")).encode()
    file.write_bytes(text + data)
    options = ["--h1", f"--clients={IN_FLIGHT}", f"--header=inference-header-content-length: {len(text)}"]
    return [*options, f"--data={file}", f"http://{server.http}/v2/models/{model}/infer"]


def grpc_arguments(server: Server, model: str, request: harness.Arrays, file: Path) -> list[str]:
    message = encode_request(model, request)
    file.write_bytes(b"\0" + len(message).to_bytes(4) + message)
    options = ["--clients=4", f"--max-concurrent-streams={IN_FLIGHT // 4}"]
    options += ["--header=content-type: application/grpc", "--header=te: trailers"]
    return [*options, f"--data={file}", f"http://{server.grpc}{INFER_METHOD}"]


def cpu_per_request(server: Server, arguments: list[str], count: int) -> float:
    """h2load does not read a gRPC call's status, so the server's own count shows that all were run."""

    def totals() -> tuple[int, float]:
        return sum(session.requests for session in server.status()[0].sessions), harness.cpu_seconds(server.pid)

    run_before, cpu_before = totals()
    command = ["h2load", f"--requests={count}", *arguments]
    output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=_LONGEST_ROUND_S).stdout
    run, cpu = totals()
    if run - run_before != count or f" {count} succeeded" not in output:
        raise RuntimeError(f"{run - run_before} of {count} requests were run:\n{output}\n{server.log()}")
    return (cpu - cpu_before) / count


def measure(folder: Path, precision: str, rounds: int, count: int) -> dict[str, Any]:
    name = folder.name
    request = harness.make_requests(name, 1)[0]
    harness.write_warmup(folder, harness.make_requests(name, 200, seed=1))
    with harness.scratch() as work, launch(folder, "--device=cpu", overrides=[f"precision={precision}"]) as server:
        harness.await_loader_exit(server.pid)
        both = http_arguments(server, name, request, work / "http"), grpc_arguments(server, name, request, work / "rpc")
        _, *measured = [[cpu_per_request(server, one, count) for one in both] for _ in range(1 + rounds)]
    return {
        "workload": name,
        "precision": precision,
        "http_us": harness.median([http for http, _ in measured]) * 1e6,
        "grpc_us": harness.median([grpc for _, grpc in measured]) * 1e6,
        "ratio": harness.median(ratios := [http / grpc for http, grpc in measured]),
        "spread": harness.spread(ratios),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("points", nargs="*", default=["rank:fp32", "rank:int8"], help="WORKLOAD:PRECISION")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms the server up")
    parser.add_argument("--requests", type=int, default=4000, help="over each protocol in each round")
    arguments, rows = parser.parse_args(), []
    if arguments.rounds < 1 or arguments.requests < IN_FLIGHT:
        parser.error(f"--rounds must be at least 1, and --requests at least {IN_FLIGHT}")
    if not shutil.which("h2load"):
        raise SystemExit("this needs h2load, which Debian's package nghttp2-client has")
    with harness.scratch() as root:
        for point in arguments.points:
            harness.progress(point)
            name, precision = point.split(":")
            folder = root / name if (root / name).exists() else harness.write_workload(name, root)
            rows.append(measure(folder, precision, arguments.rounds, arguments.requests))
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
