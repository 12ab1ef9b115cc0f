"""Deltas on `rank` at half of the server's capacity: how soon they are served, and what they cost.

A trainer process publishes to a local folder and asks the server, as a caller, until the new version answers.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import harness, traffic
from freshrank import Publisher
from freshrank.loadgen import workloads
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.launch import launch
from freshrank_client import Client

Row = dict[str, Any]
DELTA_ROWS = 10_000
_SHAPE = workloads.workload("rank")
_TABLES = [f"emb.{name}.weight" for name in _SHAPE.user_inputs + _SHAPE.item_inputs]
_POLL_S = 0.004


class Job(NamedTuple):
    folder: Path
    target: str
    table_rows: int
    deltas: int
    per_second: float
    delta_rows: int = DELTA_ROWS
    timed: bool = True  # whether to wait for each version


_publishers: dict[Path, Publisher] = {}


def publish(job: Job) -> list[float]:
    """In the trainer's process. Returns the seconds from each delta being written until it answers a request."""
    publisher = _publishers.get(job.folder) or _publishers.setdefault(job.folder, Publisher(job.folder))
    random, each, lags = np.random.default_rng(), job.delta_rows // len(_TABLES), []
    values = random.standard_normal((each, _SHAPE.width), np.float32) * np.float32(0.3)
    offsets = random.choice(job.table_rows, each, replace=False)
    probe, started = harness.make_requests("rank", 1, rows=job.table_rows, candidates=1)[0], time.monotonic()
    with Client(job.target, retries=0) as client:
        for number in range(job.deltas):
            time.sleep(max(0, started + number / job.per_second - time.monotonic()))
            shifts = random.integers(job.table_rows, size=len(_TABLES))
            rows = {
                name: ((offsets + shift) % job.table_rows, values) for name, shift in zip(_TABLES, shifts, strict=True)
            }
            version = publisher.update(rows=rows)
            written = time.monotonic()
            if job.timed or number == job.deltas - 1:
                while client.predict("rank", probe).version < version:
                    if time.monotonic() > written + 120:
                        raise TimeoutError(f"version {version} was not served")
                    time.sleep(_POLL_S)
                lags.append(time.monotonic() - written)
    return lags


def measure(
    trainer: ProcessPoolExecutor, table_rows: int, seconds: float, rest: Callable[..., Row] | None = None
) -> Row:
    with harness.scratch() as root:
        folder = harness.write_workload("rank", root, table_rows)
        with launch(folder, "--device=cpu") as server:
            job = Job(folder, server.grpc, table_rows, int(10 * seconds), 10)
            bodies = traffic.serialise("rank", harness.make_requests("rank", 1024, rows=table_rows))
            trainer.submit(publish, job._replace(deltas=10)).result()
            harness.await_loader_exit(server.pid)
            before = harness.cpu_seconds(server.pid)
            trainer.submit(publish, job._replace(deltas=100, per_second=25, timed=False)).result()
            found = {"table_rows": table_rows, "server_cpu_ms_a_delta": (harness.cpu_seconds(server.pid) - before) * 10}

            rate = traffic.closed_loop(server.grpc, bodies, 3).checked().rate / 2
            lags = trainer.submit(publish, job)
            traffic.open_loop(server.grpc, bodies, seconds, rate).checked()
            found |= {"requests_a_second": rate, "served_after_ms": harness.median(lags.result()) * 1000}
            return found | (rest(trainer, job, bodies, rate, seconds) if rest else {})


def tail_latency(trainer: ProcessPoolExecutor, job: Job, bodies: list[bytes], rate: float, seconds: float) -> Row:
    # A real trainer has its own machine. This one shares the cores, so it takes only what is left of them.
    trainer.submit(os.nice, 19).result()
    quiet, busy = [], []
    for seed in range(5):
        os.sync()  # or the quiet round would pay for writing back the files of the one before
        quiet.append(traffic.open_loop(job.target, bodies, seconds, rate, seed=seed).checked().percentile_ms(99))
        deltas = trainer.submit(publish, job._replace(timed=False))
        busy.append(traffic.open_loop(job.target, bodies, seconds, rate, seed=seed).checked().percentile_ms(99))
        deltas.result()
    ratios = [with_deltas / without for with_deltas, without in zip(busy, quiet, strict=True)]
    return {
        "quiet_p99_ms": harness.median(quiet),
        "p99_ratio": harness.median(ratios),
        "spread": harness.spread(ratios),
    }


def million_rows(trainer: ProcessPoolExecutor, job: Job, bodies: list[bytes], rate: float, seconds: float) -> Row:
    lags = trainer.submit(publish, job._replace(deltas=3, per_second=3 / seconds, delta_rows=10**6))
    traffic.open_loop(job.target, bodies, seconds, rate)
    return {"rows_applied_a_second": 10**6 / harness.median(lags.result())}


def measure_memory(trainer: ProcessPoolExecutor, deltas: int) -> Row:
    with harness.scratch() as root, launch(folder := harness.write_workload("rank", root), "--device=cpu") as server:
        used = []
        for _ in range(10):
            trainer.submit(publish, Job(folder, server.grpc, DEFAULT_ROWS, deltas // 10, 100, timed=False)).result()
            used.append(harness.memory_bytes(server.pid, "Pss_Anon") / 1e6)
        trainer.shutdown()  # its compaction must end before the folder goes
    return {
        "deltas": deltas,
        "memory_after_a_tenth_mb": used[0],
        "memory_at_the_end_mb": used[-1],
        "range": harness.spread(used),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of load in each round")
    parser.add_argument("--deltas", type=int, default=5000, help="for the memory figure")
    parser.add_argument(
        "--parts",
        nargs="+",
        default=["usual", "million", "large", "memory"],
        choices=["usual", "million", "large", "memory"],
    )
    arguments = parser.parse_args()
    parts: dict[str, Callable[[ProcessPoolExecutor], Row]] = {
        "usual": lambda trainer: measure(trainer, DEFAULT_ROWS, arguments.seconds, tail_latency),
        "million": lambda trainer: measure(trainer, DEFAULT_ROWS, arguments.seconds, million_rows),
        "large": lambda trainer: measure(trainer, 10 * DEFAULT_ROWS, arguments.seconds),
        "memory": lambda trainer: measure_memory(trainer, arguments.deltas),
    }
    rows = []
    for part in arguments.parts:
        harness.progress(part)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
            rows.append(parts[part](trainer))
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
