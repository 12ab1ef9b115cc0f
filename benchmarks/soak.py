"""A server with gateways under steady gRPC and HTTP traffic, while its models change and gateways are killed.

One model is batched and shared. The others have rules about the whole list, so each request to them must run alone.
Every answer is compared with a reference for the version that it names, and may be no older than one already seen.
A request may be lost only on a connection that a killed gateway held. Any violation makes the exit status 1.
"""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import psutil

from benchmarks import harness
from benchmarks.soak_connections import Answer, Failure, GrpcConnection, HttpConnection
from benchmarks.soak_lists import RULES, ListTrainer
from benchmarks.soak_trainer import ITEMS, MODEL, USERS, Trainer
from freshrank.runtime.launch import Server, launch
from session_group.tensors import Array

Connection = GrpcConnection | HttpConnection

_CALLERS_A_TRANSPORT = 4
_TOLERANCE = 1e-4
_BAD_SHARE = 0.05
_LIST_SHARE = 0.4  # of the requests
_LONG_SHARE, _LONG_ROWS = 0.02, 1500  # more than a batch holds
_BAD = {"unknown id": "invalid", "missing input": "invalid", "cut short": "invalid", "unknown model": "not_found"}
_SHOWN_VIOLATIONS = 20
_SAMPLES = 20


class Soak:
    def __init__(self, server: Server, trainer: Trainer, lists: list[ListTrainer]) -> None:
        self.server, self.trainer, self.lists = server, trainer, lists
        self.stopping = threading.Event()
        self.counts = {"grpc": Counter[str](), "http": Counter[str]()}
        names = [trainer.name, *(one.name for one in lists)]
        self.versions = {name: set[int]() for name in names}  # those that gave a right answer
        self.right = Counter[str]()
        self.violations = self.kills = 0
        self._newest_seen = Counter[str]()
        self._severed: dict[int, float] = {}  # by a caller's port: when the gateway that held it was killed
        self._lock = threading.RLock()

    def violate(self, text: str) -> str:
        with self._lock:
            self.violations += 1
            if self.violations <= _SHOWN_VIOLATIONS:
                harness.progress(f"violation: {text}")
        return "violations"

    def repeat(self, work: Callable[[], object], interval_s: float) -> None:
        while not self.stopping.wait(interval_s):
            work()

    def call(self, connect: Callable[[], Connection], rate: float, seed: int) -> None:
        random, due = np.random.default_rng(seed), time.monotonic()
        while not self.stopping.is_set():
            with closing(connect()) as connection:
                while not self.stopping.wait(max(0, due - time.monotonic())) and not self._is_severed(connection):
                    due = max(due + random.exponential(1 / rate), time.monotonic() - 1)
                    if not self._request(connection, random):
                        break

    def kill_gateway(self) -> None:
        """It is stopped first, so that the list of its connections is exact."""
        gateways = [one for one in psutil.Process(self.server.pid).children() if _is_gateway(one)]
        held = [one for one in gateways if _callers_of(one)]
        if not held:
            return
        victim = held[self.kills % len(held)]
        victim.suspend()
        try:
            time.sleep(0.05)  # also lets requests arrive that will be in flight
            self._severed |= dict.fromkeys(_callers_of(victim), time.monotonic())
        finally:
            victim.kill()
        self.kills += 1

    def sample(self, seconds: float) -> dict[str, Any]:
        processor = psutil.Process(self.server.pid)
        row = {"seconds": round(seconds), "version": self._newest_seen[MODEL]}
        row |= {"processes": 0, "descriptors": 0, "threads": 0}
        for process in [processor, *processor.children()]:
            with suppress(psutil.Error):
                row["descriptors"] += process.num_fds()
                row["threads"] += process.num_threads()
                row["processes"] += 1
        return row | {
            "memory_mb": harness.memory_bytes(processor.pid) / 1e6,
            "processor_mb": processor.memory_info().rss / 1e6,
            "processor_descriptors": processor.num_fds(),
            "processor_threads": processor.num_threads(),
        }

    def _is_severed(self, connection: Connection) -> bool:
        return self._severed.get(connection.port, 0) > connection.opened_at

    def _request(self, connection: Connection, random: np.random.Generator) -> bool:
        """Sends one and accounts for it. Returns whether the connection is still whole."""
        model = self.lists[random.integers(len(self.lists))] if random.random() < _LIST_SHARE else self.trainer
        rows = _LONG_ROWS if random.random() < _LONG_SHARE else random.integers(1, 129)
        user, items = int(random.integers(USERS)), random.integers(ITEMS, size=rows)
        flaw = str(random.choice(list(_BAD))) if random.random() < _BAD_SHARE else None
        inputs = model.inputs(USERS + user if flaw == "unknown id" else user, items)
        if flaw == "missing input":
            del inputs["item"]
        with self._lock:
            counts, floor = self.counts[connection.transport], self._newest_seen[model.name]
            counts["sent"] += 1
        reply = connection.send("absent" if flaw == "unknown model" else model.name, inputs, flaw == "cut short")
        if isinstance(reply, Failure):
            outcome = self._judge_failure(reply, connection, flaw)
        elif flaw:
            outcome = self.violate(f"a bad request ({flaw}) was answered on {connection.transport}")
        else:
            outcome = self._judge_answer(model, reply, user, items, floor)
        with self._lock:
            counts[outcome] += 1
        return isinstance(reply, Answer) or reply.kind not in ("broken", "unanswered")

    def _judge_failure(self, failure: Failure, connection: Connection, flaw: str | None) -> str:
        if flaw and failure.kind == _BAD[flaw]:
            return "bad_and_refused"
        if failure.kind == "broken" and self._is_severed(connection):
            return "lost_on_a_killed_gateway"
        if failure.kind == "overload":
            return "refused_for_overload"
        return self.violate(f"a request ({flaw or 'good'}) failed on {connection.transport}: {failure}")

    def _judge_answer(self, model: Trainer | ListTrainer, answer: Answer, user: int, items: Array, floor: int) -> str:
        state, version = model.references.get(answer.version), f"version {answer.version} of {model.name}"
        if state is None:
            return self.violate(f"{version} answered, which is bad, unpublished or long past")
        if answer.version < floor:
            return self.violate(f"{version} answered a request sent after {floor} had answered")
        expected = state.scores(user, items)
        if answer.scores.shape != expected.shape:
            return self.violate(f"scores of {version} have shape {answer.scores.shape} in place of {expected.shape}")
        if not (error := np.abs(answer.scores - expected).max(initial=0)) <= _TOLERANCE:
            return self.violate(f"scores of {version} are off by {error:.3g}")
        with self._lock:
            self._newest_seen[model.name] = max(self._newest_seen[model.name], answer.version)
            self.versions[model.name].add(answer.version)
            self.right[model.name] += 1
        return "right"


def _is_gateway(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "freshrank.gateway" in process.cmdline()
    return False


def _callers_of(gateway: psutil.Process) -> list[int]:
    with suppress(psutil.NoSuchProcess):
        return [one.raddr.port for one in gateway.net_connections("tcp") if one.raddr]
    return []


def run(soak: Soak, seconds: float, rate: float, version_interval_s: float, kill_interval_s: float) -> list[Any]:
    """Returns the samples of what the server uses."""
    server, samples, started = soak.server, [soak.sample(0)], time.monotonic()

    def observe() -> None:
        samples.append(soak.sample(time.monotonic() - started))
        harness.progress(f"{samples[-1]['seconds']} s: version {samples[-1]['version']}, {soak.violations} violations")

    def guarded(job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            soak.violate(f"the soak could not go on: {error!r}")
            soak.stopping.set()

    connects: list[Callable[[], Connection]] = [
        partial(GrpcConnection, server.grpc),
        partial(HttpConnection, server.http),
    ] * _CALLERS_A_TRANSPORT
    jobs = [
        *(partial(soak.call, connect, rate / len(connects), seed) for seed, connect in enumerate(connects)),
        partial(soak.repeat, partial(soak.trainer.step, server), version_interval_s),
        *(partial(soak.repeat, one.step, version_interval_s * len(soak.lists)) for one in soak.lists),
        partial(soak.repeat, soak.kill_gateway, kill_interval_s),
        partial(soak.repeat, observe, seconds / _SAMPLES),
    ]
    with ThreadPoolExecutor(len(jobs)) as threads:
        try:
            threads.map(guarded, jobs)
            soak.stopping.wait(seconds)
        finally:
            soak.stopping.set()
    guarded(partial(soak.trainer.finish, server))
    for one in soak.lists:
        guarded(one.close)
    guarded(observe)
    if unheard := soak.versions.keys() - soak.right.keys():
        soak.violate(f"no right answer came from {', '.join(sorted(unheard))}")
    for transport, counts in soak.counts.items():
        if counts.total() != 2 * counts["sent"] or not counts["right"]:
            soak.violate(f"on {transport}, requests are unaccounted for or none was right: {dict(counts)}")
    return samples


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=100, help="requests a second, over both transports")
    parser.add_argument("--gateways", type=int, default=2)
    parser.add_argument("--version-interval-s", type=float, default=0.5)
    parser.add_argument("--kill-interval-s", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the model and its changes")
    arguments = parser.parse_args()
    pace = arguments.minutes * 60, arguments.rate, arguments.version_interval_s, arguments.kill_interval_s
    if min(*pace, arguments.gateways) <= 0:
        parser.error("the minutes, rate, gateways and intervals must be above 0")
    with harness.scratch() as root:
        trainer = Trainer(repository := root / "models", arguments.seed)
        lists = [ListTrainer(repository, rule, arguments.seed) for rule in RULES]
        flags = "--device=cpu", f"--gateways={arguments.gateways}", f"--cache-dir={root / 'cache'}"
        with launch(repository, *flags) as server:
            samples = run(soak := Soak(server, trainer, lists), *pace)
            if soak.violations:
                harness.progress(f"the end of the server's log:\n{server.log()[-3000:]}")
        if server.process.returncode:
            soak.violate(f"the server exited with status {server.process.returncode}")
    outcomes = "sent", "right", "bad_and_refused", "refused_for_overload", "lost_on_a_killed_gateway", "violations"
    requests = [{"transport": name} | {one: counts[one] for one in outcomes} for name, counts in soak.counts.items()]
    events = {f"{kind}_versions": count for kind, count in trainer.published.items()}
    events |= {"gateways_killed": soak.kills, "violations": soak.violations}
    models = [{"model": n, "right": soak.right[n], "versions_checked": len(seen)} for n, seen in soak.versions.items()]
    tables = {"over_time": samples, "requests": requests, "models": models, "events": [events]}
    harness.report_tables(tables, arguments.json)
    sys.exit(bool(soak.violations))


if __name__ == "__main__":
    main()
