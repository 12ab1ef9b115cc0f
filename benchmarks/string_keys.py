"""Server CPU for each gRPC request with string keys, over that with row numbers.

The model is `rank`, with six of each candidate's ids keyed. The two servers take turns, round by round.
"""

import shutil
from typing import Any

import numpy as np

from benchmarks import harness, traffic
from benchmarks.cpu import server_cpu
from freshrank import Publisher
from freshrank.loadgen import workloads
from freshrank.runtime.launch import Server, launch
from session_group.tensors import Array

_KEYED = workloads.workload("rank").item_inputs[:6]
_ROWS = 100_000
_KEYS: Array = np.array([f"sku-{row:08}" for row in range(_ROWS)], object)


def measure(by_row: Server, by_key: Server, candidates: int, rounds: int, seconds: float) -> dict[str, Any]:
    numbered = harness.make_requests("rank", 32, rows=_ROWS, candidates=candidates)
    keyed = [request | {name: _KEYS[request[name]] for name in _KEYED} for request in numbered]
    loads = (by_row, traffic.serialise("rank", numbered)), (by_key, traffic.serialise("rank", keyed))
    _, *turns = (
        [server_cpu(server.pid, server.grpc, bodies, seconds)[0] for server, bodies in loads] for _ in range(rounds + 1)
    )
    ratios = [keys / rows for rows, keys in turns]
    return {
        "candidates": candidates,
        "row_numbers_us": harness.median([rows for rows, _ in turns]) * 1e6,
        "string_keys_us": harness.median([keys for _, keys in turns]) * 1e6,
        "ratio": harness.median(ratios),
        "spread": harness.spread(ratios),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--candidates", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of load on each server in each round")
    arguments = parser.parse_args()
    with harness.scratch() as root:
        numbered, keyed = harness.write_workload("rank", root / "rows", _ROWS), root / "keys" / "rank"
        with Publisher(keyed) as publisher:
            publisher.publish(numbered / "1" / "model.onnx", keys=dict.fromkeys(_KEYED, _KEYS))
        shutil.copy(numbered / "config.yaml", keyed)
        patient = ["max_queue_s=30"]
        with (
            launch(numbered, "--device=cpu", overrides=patient) as by_row,
            launch(keyed, "--device=cpu", overrides=patient) as by_key,
        ):
            for server in (by_row, by_key):
                harness.await_loader_exit(server.pid)
            rows = [measure(by_row, by_key, n, arguments.rounds, arguments.seconds) for n in arguments.candidates]
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
