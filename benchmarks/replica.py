"""What a replica of `rank` costs.

s3: time to ready with an empty and a warm plan cache, catching up over deltas, and calls to the store.
local: a second start from a local folder, and the memory (PSS) that it then holds beside its tables.
cores: requests a second in process, with 1 and 2 sessions pinned to as many cores.

The store is a SeaweedFS on loopback unless --endpoint and --bucket name your own. That one takes its keys from
AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; the model goes under a new prefix, which is deleted afterwards.
"""

import os
import queue
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import harness
from benchmarks.s3_relay import counting_relay
from benchmarks.s3_server import BUCKET, MISSING, S3Server, find_weed, seaweedfs
from freshrank import Publisher
from freshrank.loadgen import workloads
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.launch import Server, launch
from session_group.graph.export import read_export
from session_group.group import SessionGroup, Source
from session_group.options import GroupOptions
from session_group.plan import Brief
from session_group.planning.planner import make_plan
from session_group.request import Request
from session_group.tensors import pack

DELTA_ROWS = 10_000
_SHAPE = workloads.workload("rank")
_TABLES = [f"emb.{name}.weight" for name in _SHAPE.user_inputs + _SHAPE.item_inputs]
_COUNTED_DELTAS = 5
_IDLE_S = 5
_PATIENCE_S = 300

Row = dict[str, Any]


@contextmanager
def started(path: str | Path, cache: Path, env: dict[str, str] | None = None) -> Iterator[tuple[Server, float]]:
    """A ready server, and the seconds since its process was created."""
    began, flags = time.monotonic(), ("--device=cpu", "--drain-delay-s=0", f"--cache-dir={cache}")
    with launch(path, *flags, overrides=["shared_inputs=user_*"], env=env) as server:
        yield server, time.monotonic() - began


def time_to_ready(path: str | Path, cache: Path, version: int = 1) -> float:
    with started(path, cache) as (server, seconds):
        if (serving := server.status()[0].version) != version:
            raise RuntimeError(f"the replica was ready at version {serving}, though {version} is the newest")
        return seconds


def await_version(server: Server, version: int) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while server.status()[0].version != version:
        if time.monotonic() > deadline:
            raise TimeoutError(f"version {version} was not served: {server.status()[0]}")
        time.sleep(0.01)


def publish_delta(publisher: Publisher, table_rows: int) -> int:
    random, each = np.random.default_rng(publisher.version), DELTA_ROWS // len(_TABLES)
    values = random.standard_normal((each, _SHAPE.width), np.float32) * np.float32(0.3)
    return publisher.update({name: (random.choice(table_rows, each, replace=False), values) for name in _TABLES})


def measure_s3(store: S3Server, url: str, export: Path, cache: Path, table_rows: int, deltas: int) -> list[Row]:
    with Publisher(url, keep_versions=None) as publisher:
        version = publisher.publish(export)
        found = {"ready_cold_s": time_to_ready(url, cache)}
        with started(url, cache) as (server, found["ready_warm_s"]):
            found["tables_mb"] = sum(table.bytes for table in server.status()[0].tables) / 1e6
            found["memory_mb"] = harness.memory_bytes(server.pid) / 1e6
            (process := psutil.Process(server.pid)).suspend()
            try:
                for _ in range(deltas):
                    version = publish_delta(publisher, table_rows)
            finally:
                began, cpu = time.monotonic(), harness.cpu_seconds(server.pid)
                process.resume()
            await_version(server, version)
            seconds = found[f"catch_up_{deltas}_deltas_s"] = time.monotonic() - began
            found["catch_up_rows_a_second"] = deltas * DELTA_ROWS / seconds
            found["cpu_ms_a_delta"] = (harness.cpu_seconds(server.pid) - cpu) * 1000 / deltas
        found[f"ready_warm_behind_{deltas}_deltas_s"] = time_to_ready(url, cache, version)
        rows = [{"figure": name, "value": value} for name, value in found.items()]
        if not store.endpoint.startswith("http://"):
            harness.progress("calls to the store are counted only on an http:// endpoint")
            return rows
        return rows + count_calls(store, url, cache, publisher, table_rows)


def count_calls(store: S3Server, url: str, cache: Path, publisher: Publisher, table_rows: int) -> list[Row]:
    """In a start of its own, so that the relay slows nothing that is timed."""
    with (
        counting_relay(store.endpoint) as (endpoint, calls),
        started(url, cache, {"AWS_ENDPOINT_URL": endpoint}) as (server, _),
    ):

        def take(figure: str, divisor: float) -> Row:
            kinds = Counter(calls.pop() for _ in range(len(calls)))
            return {"figure": figure, "value": kinds.total() / divisor} | {k: n / divisor for k, n in kinds.items()}

        rows = [take("calls_to_start_behind_those_deltas", 1)]
        time.sleep(_IDLE_S)
        rows.append(take("calls_a_second_when_idle", _IDLE_S))
        for _ in range(_COUNTED_DELTAS):
            await_version(server, publish_delta(publisher, table_rows))
        return [*rows, take("calls_a_delta_with_its_poll", _COUNTED_DELTAS)]


@contextmanager
def bucket(endpoint: str | None, name: str | None) -> Iterator[tuple[S3Server, str]]:
    """The store, and a model's URL in it. This process and its children get no other `AWS_*` variables."""
    with ExitStack() as stack:
        if endpoint:
            keys = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
            store = S3Server(endpoint, *keys, os.getenv("AWS_REGION", "us-east-1"))
        elif weed := find_weed():
            store = stack.enter_context(seaweedfs(weed, stack.enter_context(harness.scratch())))
        else:
            raise SystemExit(MISSING)
        for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
            del os.environ[variable]
        os.environ.update(store.environment)
        url = f"s3://{name or BUCKET}/freshrank-benchmark-{secrets.token_hex(8)}/rank"
        try:
            yield store, url
        finally:
            client = store.client(url)
            for page in client.list():
                client.delete([entry["path"] for entry in page])


def measure_local(folder: Path, cache: Path, rounds: int) -> list[Row]:
    first, later = time_to_ready(folder, cache), []
    for _ in range(rounds):
        with started(folder, cache) as (server, seconds):
            tables = sum(table.bytes for table in server.status()[0].tables)
            memory = [(harness.memory_bytes(server.pid, field) - tables) / 2**20 for field in ("Pss", "Pss_Anon")]
            later.append((seconds, harness.cpu_seconds(server.pid), *memory))
    names = "second_start_s", "its_cpu_s", "beside_tables_mib", "of_that_anonymous_mib"
    columns = dict(zip(names, zip(*later, strict=True), strict=True))
    medians = {name: harness.median(values) for name, values in columns.items()}
    return [{"first_start_s": first, **medians, "spread": harness.spread(columns["second_start_s"])}]


def rate_of(group: SessionGroup, packed: list[Any], cpus: list[int], seconds: float) -> float:
    """Keeps 16 requests in flight from this thread, which shares the sessions' cores."""
    answers, allowed = queue.SimpleQueue[list[Request]](), os.sched_getaffinity(0)
    sent = answered = 0
    os.sched_setaffinity(0, cpus)
    try:
        began = time.monotonic()
        while (sending := time.monotonic() < began + seconds) or answered < sent:
            while sending and sent - answered < 16:
                layout, data = packed[sent % len(packed)]
                group.submit(Request(layout.key, data, answers.put))
                sent += 1
            for request in answers.get(timeout=_PATIENCE_S):
                if request.error:
                    raise request.error
                answered += 1
        return answered / (time.monotonic() - began)
    finally:
        os.sched_setaffinity(0, allowed)


def measure_cores(export: Path, table_rows: int, rounds: int, seconds: float) -> list[Row]:
    cpus = sorted(os.sched_getaffinity(0))[:2]
    source = Source(1, make_plan(export, Brief(shared_inputs=("user_*",))), read_export(export).tensors)
    packed = [pack(request) for request in harness.make_requests("rank", 512, rows=table_rows)]
    with ExitStack() as stack:
        groups = {}
        for count in range(1, len(cpus) + 1):
            options = GroupOptions(sessions=count, threads=1, cpusets=tuple((cpu,) for cpu in cpus[:count]))
            groups[count] = stack.enter_context(closing(SessionGroup(source, options)))
            groups[count].start()
            rate_of(groups[count], packed, cpus[:count], 0.3)
        rates = [{n: rate_of(group, packed, cpus[:n], seconds) for n, group in groups.items()} for _ in range(rounds)]
    return [
        {
            "sessions_and_cores": count,
            "requests_a_second": harness.median([one[count] for one in rates]),
            "ratio": harness.median(ratios := [one[count] / one[1] for one in rates]),
            "spread": harness.spread(ratios),
        }
        for count in groups
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=["s3", "local", "cores"], choices=["s3", "local", "cores"])
    parser.add_argument("--rows", type=int, default=DEFAULT_ROWS, help="in each of the 40 tables")
    parser.add_argument("--deltas", type=int, default=100, help=f"to catch up over, of {DELTA_ROWS:,} rows each")
    parser.add_argument("--rounds", type=int, default=3, help="of second starts, and of load")
    parser.add_argument("--seconds", type=float, default=1.5, help="of load in each round")
    parser.add_argument("--endpoint", help="the URL of your own S3 store")
    parser.add_argument("--bucket", help="a bucket that it has")
    arguments, tables = parser.parse_args(), {}
    if arguments.rows < DELTA_ROWS // len(_TABLES) or min(arguments.deltas, arguments.rounds, arguments.seconds) <= 0:
        parser.error(f"--rows must be at least {DELTA_ROWS // len(_TABLES)}, and the other numbers above 0")
    own = arguments.endpoint, arguments.bucket
    if any(own) and not all([*own, os.getenv("AWS_ACCESS_KEY_ID"), os.getenv("AWS_SECRET_ACCESS_KEY")]):
        parser.error("your own store needs --endpoint, --bucket, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    with harness.scratch() as root:
        folder = harness.write_workload("rank", root, arguments.rows)
        export = folder / "1" / "model.onnx"
        for part in arguments.parts:
            harness.progress(part)
            if part == "s3":
                with bucket(*own) as (store, url):
                    tables[part] = measure_s3(store, url, export, root / "s3-plans", arguments.rows, arguments.deltas)
            elif part == "local":
                tables[part] = measure_local(folder, root / "local-plans", arguments.rounds)
            else:
                tables[part] = measure_cores(export, arguments.rows, arguments.rounds, arguments.seconds)
    harness.report_tables(tables, arguments.json)


if __name__ == "__main__":
    main()
