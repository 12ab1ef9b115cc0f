"""CPU time of `TorchPublisher.publish` for 100 rows, with and without keys, on the usual table and ten times it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.many_keys import random_keys
from freshrank import TorchPublisher

_WIDTH, _TOUCHED = 8, 100
_FORMS: dict[str, Callable[[int], Any]] = {
    "none": lambda rows: None,
    "int64 array": lambda rows: random_keys(rows, "int64"),
    "tuple of strings": lambda rows: tuple(random_keys(rows, "string")),
    "list of strings": lambda rows: random_keys(rows, "string").tolist(),
    "dict of strings": lambda rows: {key: row for row, key in enumerate(random_keys(rows, "string"))},
}


def publish_seconds(folder: Path, rows: int, keys: Any, rounds: int) -> float:
    model, given = torch.nn.Embedding(rows, _WIDTH), None if keys is None else {"input": keys}
    publisher = TorchPublisher(folder, model, {"input": torch.arange(2)}, dynamo=False, keep_versions=None)
    publisher.publish(keys=given)
    seconds = []
    for _ in range(rounds):
        model.weight.data[touched := torch.randint(rows, (_TOUCHED,))] += 1
        started = time.process_time()
        publisher.publish(touched={"weight": touched}, keys=given)
        seconds.append(time.process_time() - started)
    return harness.median(seconds)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="in the usual table")
    parser.add_argument("--rounds", type=int, default=9, help="the median is reported")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = []
    for name, make_keys in _FORMS.items():
        with harness.scratch() as root:
            usual, large = (
                publish_seconds(root / str(rows), rows, make_keys(rows), arguments.rounds)
                for rows in (arguments.rows, 10 * arguments.rows)
            )
        results.append({"keys": name, "usual_ms": usual * 1e3, "ten_times_ms": large * 1e3, "ratio": large / usual})
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
