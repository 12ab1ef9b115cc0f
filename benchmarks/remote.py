"""`rank` with its tables in Valkey: Zipf ids, and a cache of a tenth of the tables at their usual size.

For the CPU of a request, a replica on Valkey and one with its tables in RAM take turns. No request comes twice.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cpu, freshness, harness, traffic
from benchmarks.valkey_server import MISSING, ValkeyServer, cluster, find_valkey
from freshrank.loadgen import workloads
from freshrank.loadgen.requests.generate import draw_ids
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.launch import Server, launch

Row = dict[str, Any]
_SHAPE = workloads.workload("rank")
_TABLES = _SHAPE.user_features + _SHAPE.item_features
_CACHE_BYTES = _TABLES * DEFAULT_ROWS * _SHAPE.width * 4 // 10
_MOST_A_SECOND = 1500  # requests, for each core


class Stored:
    """A model's folder, and the servers that hold its tables."""

    def __init__(self, folder: Path, nodes: list[ValkeyServer], arguments: argparse.Namespace) -> None:
        self.folder, self.nodes, self._zipf = folder, nodes, arguments.zipf
        self.sync = [sys.executable, "-m", "freshrank", "sync", str(folder), "--to", nodes[0].url]
        self.settings = ["table_tiers=remote", f"remote_store={nodes[0].url}", f"hot_rows_bytes={_CACHE_BYTES}"]
        self._random = np.random.default_rng(0)

    def bodies(self, count: int, rows: int) -> list[bytes]:
        requests = harness.make_requests("rank", count)
        for request in requests:
            for name in _SHAPE.user_inputs + _SHAPE.item_inputs:
                request[name] = draw_ids(self._random, np.array(rows), request[name].shape, self._zipf)
        return traffic.serialise("rank", requests)

    def cpu_seconds(self) -> float:
        return sum(harness.cpu_seconds(node.process.pid) for node in self.nodes)


@contextmanager
def stored(rows: int, arguments: argparse.Namespace) -> Iterator[tuple[Stored, Row]]:
    with harness.scratch() as root, ExitStack() as stack:
        if (program := find_valkey()) is None:
            raise SystemExit(MISSING)
        if arguments.shards > 1:
            nodes = list(stack.enter_context(cluster(program, root / "valkey", arguments.shards)))
        else:
            nodes = [stack.enter_context(ValkeyServer(program, root / "valkey"))]
        model, started = Stored(harness.write_workload("rank", root, rows), nodes, arguments), time.monotonic()
        subprocess.run(model.sync, check=True, stdout=subprocess.DEVNULL)
        used = sum(node.client.info("memory")["used_memory"] for node in nodes)
        rate = _TABLES * rows / (time.monotonic() - started)
        yield model, {"table_rows": rows, "sync_rows_a_second": rate, "store_bytes_a_row": used / _TABLES / rows}


def start(model: Stored, rows: int, arguments: argparse.Namespace) -> Row:
    """Each start plans the model afresh, as it must while the base moves. Memory is read after some load."""
    times = []
    for _ in range(arguments.rounds):
        with harness.scratch() as cache:
            started = time.monotonic()
            with launch(model.folder, "--device=cpu", f"--cache-dir={cache}", overrides=model.settings) as server:
                times.append(time.monotonic() - started)
                if len(times) == arguments.rounds:
                    _warm(server, model, rows)
                    memory = harness.memory_bytes(server.pid)
    return {"ready_s": harness.median(times), "memory_mb": memory / 1e6}


def _warm(server: Server, model: Stored, rows: int) -> None:
    """Until the cache is nearly full."""
    harness.await_loader_exit(server.pid)
    while (cache := server.status()[0].remote[0]).cached_bytes < 0.9 * cache.limit_bytes:
        traffic.closed_loop(server.grpc, model.bodies(2 * _MOST_A_SECOND, rows), 2).checked()


def requests(model: Stored, precision: str, arguments: argparse.Namespace) -> Row:
    setting, found = f"precision={precision}", []
    with (
        launch(model.folder, "--device=cpu", overrides=[setting]) as near,
        launch(model.folder, "--device=cpu", overrides=[setting, *model.settings]) as far,
    ):
        _warm(far, model, DEFAULT_ROWS)
        before = far.status()[0].remote[0]
        for _ in range(arguments.rounds):
            bodies = model.bodies(int(arguments.seconds * _MOST_A_SECOND), DEFAULT_ROWS)
            in_ram, _ = cpu.server_cpu(near.pid, near.grpc, bodies, arguments.seconds)
            store = model.cpu_seconds()
            remote, outcome = cpu.server_cpu(far.pid, far.grpc, bodies, arguments.seconds)
            if len(outcome.latencies) > len(bodies):
                raise RuntimeError("requests were repeated, which flatters the cache")
            found.append((in_ram, remote, (model.cpu_seconds() - store) / len(outcome.latencies), remote / in_ram))
        after = far.status()[0].remote[0]
    in_ram, remote, store, ratio = np.median(found, axis=0).tolist()
    hits, misses = after.hits - before.hits, after.misses - before.misses
    return {
        "precision": precision,
        "in_ram_us": in_ram * 1e6,
        "remote_us": remote * 1e6,
        "ratio": ratio,
        "spread": harness.spread([one[3] for one in found]),
        "store_us": store * 1e6,
        "hit_rate": hits / (hits + misses),
    }


def deltas(model: Stored, arguments: argparse.Namespace) -> Row:
    """Ten a second of 10,000 rows, at half of the replica's capacity, while `sync` follows."""
    seconds = arguments.rounds * arguments.seconds
    with (
        launch(model.folder, "--device=cpu", overrides=model.settings) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer,
        subprocess.Popen([*model.sync, "--follow"], stdout=subprocess.DEVNULL) as sync,
    ):
        try:
            _warm(server, model, DEFAULT_ROWS)
            job = freshness.Job(model.folder, server.grpc, DEFAULT_ROWS, int(10 * seconds), 10)
            bodies = model.bodies(int(seconds * _MOST_A_SECOND / 2), DEFAULT_ROWS)
            rate = traffic.closed_loop(server.grpc, model.bodies(2 * _MOST_A_SECOND, DEFAULT_ROWS), 2).rate / 2
            trainer.submit(freshness.publish, job._replace(deltas=40)).result()
            lags = trainer.submit(freshness.publish, job)
            traffic.open_loop(server.grpc, bodies, seconds, rate).checked()
            served = {"requests_a_second": rate, "served_after_ms": harness.median(lags.result()) * 1000}
            status = server.status()[0]
            return served | {"base_behind": (status.version or 0) - status.remote[0].base}
        finally:
            sync.terminate()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=["requests", "sizes", "deltas"], help="of these, which to run")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--shards", type=int, default=1, help="more than 1 makes a cluster")
    parser.add_argument("--zipf", type=float, default=1.05, help="the exponent")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of load in each round")
    arguments, tables = parser.parse_args(), dict[str, list[Row]]()
    with stored(DEFAULT_ROWS, arguments) as (model, filled):
        tables["sizes"] = [filled | (start(model, DEFAULT_ROWS, arguments) if "sizes" in arguments.parts else {})]
        if "requests" in arguments.parts:
            tables["requests"] = [requests(model, precision, arguments) for precision in arguments.precisions]
        if "deltas" in arguments.parts:
            tables["deltas"] = [deltas(model, arguments)]
    if "sizes" in arguments.parts:
        harness.progress("tables ten times larger, which need 9 GB of memory")
        with stored(10 * DEFAULT_ROWS, arguments) as (model, filled):
            tables["sizes"].append(filled | start(model, 10 * DEFAULT_ROWS, arguments))
    harness.report_tables(tables, arguments.json)


if __name__ == "__main__":
    main()
