"""Tables four times the RAM budget, on disk, against the same tables in RAM, under Zipf ids.

"Cold" asks the kernel to page out the server's table files first, which touches no other file's cache.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, traffic
from benchmarks.cpu import server_cpu
from freshrank import Publisher
from freshrank.loadgen import workloads
from freshrank.loadgen.requests.generate import draw_ids
from freshrank.runtime.launch import Server, launch
from freshrank_client import Client

_SHAPE = workloads.workload("rank")
_INPUTS = _SHAPE.user_inputs + _SHAPE.item_inputs


def zipf_requests(rows: int, count: int, seed: int) -> list[bytes]:
    random, requests = np.random.default_rng(seed), harness.make_requests("rank", count, seed, rows=rows)
    for request in requests:
        request.update((name, draw_ids(random, np.array(rows), request[name].shape, 1.05)) for name in _INPUTS)
    return traffic.serialise("rank", requests)


def evict(server: Server, state: Path) -> None:
    """Pages that a process has mapped stay cached, so this comes before the first request."""
    for link in Path(f"/proc/{server.pid}/fd").iterdir():
        if link.exists() and str(link.readlink()).startswith(str(state)):
            with link.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def figures(label: str, server: Server, bodies: list[bytes], seconds: float, floor: int) -> dict[str, Any]:
    read = Path(f"/proc/{server.pid}/io").read_text
    before = int(read().split("read_bytes:")[1].split()[0])
    cpu, outcome = server_cpu(server.pid, server.grpc, bodies, seconds)
    return {
        "tables": label,
        "requests_a_second": outcome.rate,
        "cpu_us": cpu * 1e6,
        "p99_ms": outcome.percentile_ms(99),
        "read_from_disk_mb": (int(read().split("read_bytes:")[1].split()[0]) - before) / 1e6,
        "own_memory_mb": harness.memory_bytes(server.pid, "Pss_Anon") / 1e6,
        "above_a_tiny_model_mb": (harness.memory_bytes(server.pid, "Pss_Anon") - floor) / 1e6,
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=400_000, help="in each of the 40 tables")
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    budget, seconds = arguments.rows * len(_INPUTS) * _SHAPE.width, arguments.seconds  # a quarter of their bytes
    bodies = zipf_requests(arguments.rows, 4000, 0)
    with harness.scratch() as root:
        with launch(harness.write_workload("rank", root / "tiny", 100), "--device=cpu") as server:
            traffic.closed_loop(server.grpc, zipf_requests(100, 64, 0), 1)
            harness.await_loader_exit(server.pid)
            floor = harness.memory_bytes(server.pid, "Pss_Anon")
        folder, state = harness.write_workload("rank", root, arguments.rows), root / "state"
        with launch(folder, "--device=cpu") as server:
            harness.await_loader_exit(server.pid)
            rows = [figures("RAM", server, bodies, seconds, floor)]
        settings = [f"memory_budget_bytes={budget}", "max_queue_s=30"]
        with launch(folder, "--device=cpu", f"--state-dir={state}", overrides=settings) as server:
            harness.await_loader_exit(server.pid)
            evict(server, state)
            rows.append(figures("disk, cold", server, bodies, seconds, floor))
            traffic.closed_loop(server.grpc, bodies, 4 * seconds)
            rows.append(figures("disk, warm", server, bodies, seconds, floor))
            publisher, random = Publisher(folder), np.random.default_rng(0)
            for name in _INPUTS * 2:
                ids = random.choice(arguments.rows, 10_000, replace=False)
                version = publisher.update(
                    rows={f"emb.{name}.weight": (ids, random.normal(0, 0.3, (len(ids), _SHAPE.width)))}
                )
            with Client(server.grpc) as client:
                client.wait_for_version("rank", version, timeout_s=300)
            rows.append(figures("disk, after 80 deltas", server, bodies, seconds, floor))
    harness.report([row | {"budget_mb": budget / 1e6} for row in rows[1:]] + rows[:1], arguments.json)


if __name__ == "__main__":
    main()
