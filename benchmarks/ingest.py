"""Updates to `rank` through Kafka: the time from sending one until a running server answers with it.

The broker, `freshrank ingest` and the server are processes on this machine, with their default settings. Each update
gives a probe's rows new values, and the probe is sent until its score changes.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, kafka_server
from freshrank import KafkaProducer
from freshrank.loadgen import workloads
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.launch import launch
from freshrank_client import Client

_SHAPE = workloads.workload("rank")
_INPUTS = _SHAPE.user_inputs + _SHAPE.item_inputs
_PROBE = {
    name: np.zeros_like(ids) if name in _INPUTS else ids
    for name, ids in harness.make_requests("rank", 1, candidates=1)[0].items()
}
_POLL_S = 0.004


@contextmanager
def ingesting(folder: Path, address: str, topic: str) -> Iterator[None]:
    command = [sys.executable, "-m", "freshrank", "ingest", str(folder), f"--brokers={address}", f"--topic={topic}"]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield
        finally:
            process.terminate()


def make_update(random: np.random.Generator, rows: int, first_id: int) -> dict[str, tuple[Any, Any]]:
    """Row 0 of each table is the probe's. It is among the rows only if `first_id` is 0."""
    each = max(1, rows // len(_INPUTS))
    ids = np.append(first_id, 2 + random.choice(DEFAULT_ROWS - 2, each - 1, replace=False))
    values = random.standard_normal((each, _SHAPE.width), np.float32) * np.float32(0.3)
    return {f"emb.{name}.weight": (ids, values) for name in _INPUTS}


def time_updates(producer: KafkaProducer, client: Client, count: int, rows: int) -> list[float]:
    def score() -> float:
        return float(next(iter(client.predict("rank", _PROBE).values())).flat[0])

    random, lags = np.random.default_rng(), []
    for _ in range(count):
        time.sleep(random.uniform(0.1, 0.2))  # so that updates fall at all points of the interval between versions
        update, before, sent = make_update(random, rows, first_id=0), score(), time.monotonic()
        producer.update(update)
        while score() == before:
            if time.monotonic() > sent + 120:
                raise TimeoutError("an update was not served")
            time.sleep(_POLL_S)
        lags.append(time.monotonic() - sent)
    return lags


def measure(address: str, topic: str, client: Client, count: int, rows: int, others_a_second: int) -> dict[str, Any]:
    random = np.random.default_rng()
    with KafkaProducer(address, topic) as producer, KafkaProducer(address, topic) as other:
        with ThreadPoolExecutor(1) as pool:
            timed = pool.submit(time_updates, producer, client, count, rows)
            while others_a_second and not timed.done():
                other.update(make_update(random, 400, first_id=1))
                time.sleep(1 / others_a_second)
        lags = np.array(timed.result()) * 1000
    return {
        "rows_an_update": rows,
        "other_updates_a_second": f"up to {others_a_second}" if others_a_second else 0,
        "served_after_ms": harness.median(lags.tolist()),
        "p95_ms": float(np.percentile(lags, 95)),
        "longest_ms": float(lags.max()),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--updates", type=int, default=40, help="timed in each case")
    arguments = parser.parse_args()
    if not kafka_server.is_installed():
        sys.exit(kafka_server.MISSING)
    with harness.scratch() as root, kafka_server.kafka(root) as broker:
        folder, topic = harness.write_workload("rank", root), broker.create_topic()
        with (
            launch(folder, "--device=cpu") as server,
            ingesting(folder, broker.address, topic),
            Client(server.grpc, retries=0) as client,
        ):
            measure(broker.address, topic, client, 10, 10_000, 0)
            harness.await_loader_exit(server.pid)
            cases = [(400, 0), (400, 50), (10_000, 0), (10_000, 50)]
            rows = [measure(broker.address, topic, client, arguments.updates, *case) for case in cases]
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
