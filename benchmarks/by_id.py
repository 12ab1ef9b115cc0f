"""`rank` by id, where the server holds the catalogue: CPU for a request, the lag of a change, and memory.

cpu      Server CPU for each gRPC request at 16 in flight, over that of bare ONNX Runtime on the whole request, and over
         that of the same server on the whole request. Callers send the user and 128 keys. With the item store `on` and
         `off`, an item's popularity is about inverse to its rank; for `missed`, keys are uniform and the store is tiny.
changes  From the end of the call that writes 10,000 changed items until a caller gets an answer from them.
memory   What a million items add to the server, against their raw size and the index of their keys.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, traffic
from benchmarks.cpu import server_cpu
from freshrank import FeaturePublisher
from freshrank.loadgen import workloads
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.launch import Server, launch
from freshrank_client import Client
from session_group.tables.keys import key_map_bytes
from session_group.tensors import Array

NAME, KEY, ROWS = "rank", "item_0", DEFAULT_ROWS
STORES = {"on": (), "off": ("item_store_bytes=0",), "missed": ("item_store_bytes=1MiB",)}
DEFAULT_POINTS = ["fp32:on", "int8:on", "fp32:off", "fp32:missed", "changes", "memory"]
_REQUESTS, _CHANGED, _MANY = 4096, 10_000, 1_000_000


def catalogue(random: np.random.Generator, count: int = ROWS) -> dict[str, Array]:
    """Every input of an item but its key, in the order of the keys."""
    ids = {name: random.integers(ROWS, size=count) for name in workloads.workload(NAME).item_inputs if name != KEY}
    return ids | {"dense": random.standard_normal((count, workloads.DENSE_FEATURES), np.float32)}


def requests_by_id(count: int, seed: int = 0, uniform: bool = False) -> list[harness.Arrays]:
    random, requests = np.random.default_rng(seed), []
    for whole in harness.make_requests(NAME, count, seed):
        popular = (ROWS ** random.random(len(whole[KEY]))).astype(np.int64) - 1
        user = {name: whole[name] for name in workloads.workload(NAME).user_inputs}
        requests.append(user | {KEY: whole[KEY] if uniform else popular})
    return requests


def with_features(request: harness.Arrays, columns: harness.Arrays) -> harness.Arrays:
    return request | {name: values[request[KEY]] for name, values in columns.items()}


def measure_cpu(folder: Path, columns: harness.Arrays, point: str, arguments: argparse.Namespace) -> dict[str, Any]:
    precision, store = point.split(":")
    requests, seconds = requests_by_id(_REQUESTS, uniform=store == "missed"), arguments.seconds
    whole = [with_features(request, columns) for request in requests[:512]]
    tiled = [{name: np.repeat(a, len(one[KEY]), 0) if len(a) == 1 else a for name, a in one.items()} for one in whole]
    by_id, sent = traffic.serialise(NAME, requests), traffic.serialise(NAME, whole)
    session, times = harness.bare_session(folder / "1" / "model.onnx"), []
    with launch(folder, "--device=cpu", overrides=[f"precision={precision}", *STORES[store], *arguments.set]) as server:
        harness.await_loader_exit(server.pid)
        with Client(server.grpc) as client:
            error = np.abs(client.predict(NAME, requests[0])["score"] - session.run(None, tiled[0])[0]).max()
        traffic.closed_loop(server.grpc, by_id, arguments.warmup).checked()
        counts = np.zeros(2)
        for _ in range(arguments.rounds):
            bare = harness.cpu_per_call(lambda n: session.run(None, tiled[n % len(tiled)]), seconds / 2)
            of_whole, before = server_cpu(server.pid, server.grpc, sent, seconds)[0], _store_counts(server)
            # Each round starts at other requests, so that rare items are not all seen again.
            by_id = by_id[_REQUESTS // 3 + 1 :] + by_id[: _REQUESTS // 3 + 1]
            times.append((bare, of_whole, server_cpu(server.pid, server.grpc, by_id, seconds)[0]))
            counts += _store_counts(server) - before
    bare_s, whole_s, by_id_s = np.array(times).T
    return {
        "precision": precision,
        "item_store": store,
        "bare_us": harness.median(bare_s) * 1e6,
        "whole_us": harness.median(whole_s) * 1e6,
        "by_id_us": harness.median(by_id_s) * 1e6,
        "over_bare": harness.median(by_id_s / bare_s),
        "spread": harness.spread(by_id_s / bare_s),
        "over_whole": harness.median(by_id_s / whole_s),
        "hit_rate": float(counts[0] / max(counts.sum(), 1)),
        "largest_error": float(error),
    }


def _store_counts(server: Server) -> Array:
    store = server.status()[0].item_store
    return np.array([store.hits, store.misses] if store else [0, 0])


def measure_changes(folder: Path, count: int) -> dict[str, Any]:
    random, probe, lags, calls = np.random.default_rng(2), requests_by_id(1)[0], [], []
    probe[KEY] = probe[KEY][:1]
    with (
        launch(folder, "--device=cpu") as server,
        Client(server.grpc) as client,
        FeaturePublisher(folder, KEY) as items,
    ):
        harness.await_loader_exit(server.pid)
        items.update([])  # the first call reads the set's keys
        for _ in range(count):
            keys, columns, called = random.choice(ROWS, _CHANGED, False), catalogue(random, _CHANGED), time.monotonic()
            version, written = items.update(keys, columns), time.monotonic()
            while client.predict(NAME, probe).feature_versions[KEY] < version:
                if time.monotonic() > written + 30:
                    raise SystemExit(f"version {version} was not served: {server.status()[0].features}")
                time.sleep(0.001)
            lags.append(time.monotonic() - written)
            calls.append(written - called)
    return {
        "items": _CHANGED,
        "write_ms": harness.median(calls) * 1e3,
        "written_to_served_ms": harness.median(lags) * 1e3,
        "spread": harness.spread([lag * 1e3 for lag in lags]),
    }


def measure_memory(root: Path) -> dict[str, Any]:
    folder, used = harness.write_workload(NAME, root, 100), []
    for count in (100, _MANY):
        columns = catalogue(np.random.default_rng(0), count)
        with FeaturePublisher(folder, KEY) as items:
            items.replace(range(count), columns)
        with launch(folder, "--device=cpu") as server:
            harness.await_loader_exit(server.pid)
            used.append(harness.memory_bytes(server.pid, "Pss_Anon"))
    raw, index = 8 * _MANY + sum(values.nbytes for values in columns.values()), key_map_bytes(_MANY)
    return {
        "raw_mb": raw / 1e6,
        "key_index_mb": index / 1e6,
        "growth_mb": (used[1] - used[0]) / 1e6,
        "without_index_over_raw": (used[1] - used[0] - index) / raw,
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("points", nargs="*", default=DEFAULT_POINTS, help="PRECISION:on|off|missed, changes or memory")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of load in each round")
    parser.add_argument("--warmup", type=float, default=5, help="seconds of load by id before the rounds")
    parser.add_argument("--changes", type=int, default=20, help="how many to time")
    parser.add_argument("--set", action="append", default=[], help="a model setting, as KEY=VALUE")
    arguments, tables = parser.parse_args(), dict[str, list[dict[str, Any]]]()
    with harness.scratch() as root:
        folder, columns = harness.write_workload(NAME, root), catalogue(np.random.default_rng(0))
        harness.write_warmup(folder, requests_by_id(200, seed=1))
        for point in arguments.points:
            harness.progress(point)
            with FeaturePublisher(folder, KEY) as items:
                items.replace(range(ROWS), columns)
            if point == "changes":
                tables[point] = [measure_changes(folder, arguments.changes)]
            elif point == "memory":
                tables[point] = [measure_memory(root / "memory")]
            else:
                tables.setdefault("cpu", []).append(measure_cpu(folder, columns, point, arguments))
    harness.report_tables(tables, arguments.json)


if __name__ == "__main__":
    main()
