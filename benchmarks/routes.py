"""What a route adds to the server's CPU for each gRPC request, at 16 in flight.

One server answers the same requests by a model's name and by a route's, in turns. The route's arms are two copies of
the model, and it splits by an input. With `extra`, requests also carry an input that must be left out for the model.
Most turns differ by more than a route costs, so `dispatch_us` also times the route's own work with no model behind it.
"""

import asyncio
import shutil
import time
from typing import Any, cast

import numpy as np

from benchmarks import harness, traffic
from benchmarks.cpu import server_cpu
from freshrank.config.route import RouteSettings
from freshrank.processor.routing.dispatch import Routing
from freshrank.processor.routing.route import Route
from freshrank.runtime.launch import launch
from freshrank.service.context import Context
from freshrank.service.interface import Call
from session_group.request import Request
from session_group.tensors import Tensor, pack

SPLIT = {"rank": 95, "next": 5}


class _ReadyModel:
    newest_version = 1


async def dispatch_cpu(inputs: harness.Arrays, names: frozenset[str], split_by: str) -> float:
    """Choosing an arm, leaving inputs out and counting the answer, in batches of one."""
    route, model = Route("route", lambda _: cast(Any, model)), _ReadyModel()
    route.adopt(RouteSettings.model_validate({"split": SPLIT, "split_by": split_by}))
    routing = Routing(lambda _: route, lambda _: print, lambda _: False, lambda: False)
    layout, data = pack(inputs)
    request, rows = Request(layout.key, data, print), max(map(len, inputs.values()))
    request.results = [Tensor("score", "FP32", (rows,), np.random.default_rng(0).random(rows, np.float32).tobytes())]
    call = Call("route", None, (), layout.key, data, 0, time.monotonic())

    def once(_: int) -> None:
        request.context = context = Context(call, None, call.model)
        routing.choose(route, context)
        assert context.keep_inputs
        context.keep_inputs(names, layout.key, data)
        routing.answered([request], call.received)

    return harness.cpu_per_call(once, 0.5)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=2, help="of load in each turn")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "int8"])
    arguments, requests = parser.parse_args(), harness.make_requests("rank", 512)
    split_by = next(name for name in requests[0] if name.startswith("user_"))
    sent = {"route": requests, "extra": [request | {"unused": np.zeros(128, np.float32)} for request in requests]}
    bodies = {"model": traffic.serialise("rank", requests)} | {
        k: traffic.serialise("route", v) for k, v in sent.items()
    }
    used: dict[str, list[float]] = {kind: [] for kind in bodies}
    with harness.scratch() as root:
        harness.write_warmup(folder := harness.write_workload("rank", root), harness.make_requests("rank", 200, seed=1))
        shutil.copytree(folder, root / "next")
        (root / "route").mkdir()
        (root / "route" / "config.yaml").write_text(f"split: {SPLIT}\nsplit_by: {split_by}\n")
        with launch(root, "--device=cpu", overrides=[f"precision={arguments.precision}"]) as server:
            harness.await_loader_exit(server.pid)
            traffic.closed_loop(server.grpc, bodies["extra"], 1).checked()
            for number in range(arguments.rounds):
                for kind in list(bodies)[:: -1 if number % 2 else 1]:
                    used[kind].append(server_cpu(server.pid, server.grpc, bodies[kind], arguments.seconds)[0])
    rows = []
    for kind, inputs in sent.items():
        added = [100 * (routed / direct - 1) for routed, direct in zip(used[kind], used["model"], strict=True)]
        own_s = asyncio.run(dispatch_cpu(inputs[0], frozenset(requests[0]), split_by))
        rows.append(
            {
                "requests": kind,
                "model_us": harness.median(used["model"]) * 1e6,
                "route_us": harness.median(used[kind]) * 1e6,
                "added_percent": harness.median(added),
                "spread": harness.spread(added),
                "dispatch_us": own_s * 1e6,
            }
        )
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
