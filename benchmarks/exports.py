"""Real exports at 512 candidates: CPU for each request in the engine and through the server, over bare ONNX Runtime's.

FOLDER has a folder for each export, with `model.onnx`, `inputs.npz` (and `inputs.json` for strings) and an
`about.json` that names its `user_inputs`, its `user_columns` and the offsets of its `ragged` inputs.
"""

import json
import os
import queue
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, traffic
from benchmarks.cpu import server_cpu
from benchmarks.harness import Arrays
from freshrank.runtime.launch import launch
from session_group.graph.export import read_export
from session_group.group import SessionGroup, Source
from session_group.options import GroupOptions
from session_group.plan import Brief, Plan
from session_group.planning.planner import make_plan
from session_group.request import Request
from session_group.tensors import pack

_ROUNDS = 25  # short turns, so that a change in the machine's speed falls on all three alike
_SERVER_ROUNDS = 7


def make_request(folder: Path, about: dict[str, Any], candidates: int, seed: int, tiled: bool) -> Arrays:
    """One of the example rows as the user, and others at random as the candidates."""
    examples = dict(np.load(folder / "inputs.npz"))
    if (strings := folder / "inputs.json").exists():
        examples |= {name: np.array(values, object) for name, values in json.loads(strings.read_text()).items()}
    ragged, random = about.get("ragged", {}), np.random.default_rng(seed)
    count = min(len(array) for name, array in examples.items() if name not in ragged)
    items, user = random.integers(count, size=candidates), np.full(candidates if tiled else 1, random.integers(count))
    plain = {name: array for name, array in examples.items() if name not in ragged}
    request = {name: array[user if name in about["user_inputs"] else items] for name, array in plain.items()}
    for name, columns in about.get("user_columns", {}).items():
        request[name][:, columns] = examples[name][user[0], columns]
    for ids, offsets in ragged.items():
        bags = np.split(examples[ids], examples[offsets][1:])
        chosen = [bags[row] for row in (user if ids in about["user_inputs"] else items)]
        request[ids], request[offsets] = np.concatenate(chosen), np.cumsum([0, *map(len, chosen[:-1])])
    return request


@contextmanager
def engine(path: Path, plan: Plan, requests: list[Arrays]) -> Iterator[Callable[[int], None]]:
    """Gives a function that sends one of the requests through a session group and waits for it."""
    group = SessionGroup(Source(1, plan, read_export(path).tensors), GroupOptions())
    packed, answers = list(map(pack, requests)), queue.SimpleQueue[list[Request]]()

    def ask(number: int) -> None:
        layout, data = packed[number % len(packed)]
        group.submit(Request(layout.key, data, answers.put))
        if error := answers.get()[0].error:
            raise error

    group.start()
    with closing(group):
        yield ask


@contextmanager
def one_cpu() -> Iterator[None]:
    """Waking a session costs far more on another core, and where each one lands would be chance."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def measure(folder: Path, candidates: int, seconds: float, through_server: bool) -> dict[str, Any]:
    about, path = json.loads((folder / "about.json").read_text()), folder / "model.onnx"
    columns = [f"{name}[:, {chosen}]" for name, chosen in about.get("user_columns", {}).items()]
    plan = make_plan(path, Brief(shared_inputs=(shared := (*about["user_inputs"], *columns))))
    unrewritten = make_plan(path, Brief(generate=False))  # with no sample to check them on, no rewrite is made
    repeat = bool(plan.unbatched) or set(about["user_inputs"]) == {port.name for port in plan.inputs}
    tiled, given = ([make_request(folder, about, candidates, n, tile) for n in range(16)] for tile in (True, repeat))
    session = harness.bare_session(path)
    with one_cpu(), engine(path, plan, given) as ask, engine(path, unrewritten, tiled) as ask_plainly:
        runs = (lambda n: session.run(None, tiled[n % len(tiled)]), ask, ask_plainly)
        rounds = [[harness.cpu_per_call(run, seconds / _ROUNDS) for run in runs] for _ in range(_ROUNDS)]
    floor, ours, _ = map(harness.median, zip(*rounds, strict=True))
    row = {"export": folder.name, "bare_us": floor * 1e6, "engine_us": ours * 1e6}
    row["over_bare"] = harness.median([engine / bare for bare, engine, _ in rounds])
    row["over_unrewritten"] = harness.median([engine / plain for _, engine, plain in rounds])
    if through_server:
        with harness.scratch() as root:
            for file in read_export(path).files:
                shutil.copy(file, root)
            with launch(root / path.name, "--device=cpu", overrides=[f"shared_inputs={json.dumps(shared)}"]) as server:
                harness.await_loader_exit(server.pid)
                bodies = traffic.serialise(path.stem, given)
                traffic.closed_loop(server.grpc, bodies, seconds)
                turns = [
                    (
                        harness.cpu_per_call(runs[0], seconds / 4),
                        server_cpu(server.pid, server.grpc, bodies, seconds)[0],
                    )
                    for _ in range(_SERVER_ROUNDS)
                ]
        ratios = [served / bare for bare, served in turns]
        row["server_us"] = harness.median([served for _, served in turns]) * 1e6
        row |= {"server_over_bare": harness.median(ratios), "spread": harness.spread(ratios)}
    return row


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", help="the exports to run")
    parser.add_argument("--server", nargs="*", default=[], help="the exports to run through a server too")
    parser.add_argument("--candidates", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_args()
    folders = [path.parent for path in sorted(arguments.folder.glob("*/model.onnx"))]
    chosen = [folder for folder in folders if not arguments.only or folder.name in arguments.only]
    rows = [measure(one, arguments.candidates, arguments.seconds, one.name in arguments.server) for one in chosen]
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
