"""One workload's rounds. Peers take turns, and only one runs at a time."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.peers.environments import PINS, environment
from benchmarks.peers.load import LEAST_QPS, Load, score_difference, search
from benchmarks.peers.processes import PeerError, child
from benchmarks.peers.results import BARE, Entry, Try, WorkloadResult, best_try
from benchmarks.peers.servers import HOSTED, Running, Server, export
from freshrank.loadgen.report.result import Trial
from freshrank.loadgen.scenarios.search import best_rate
from freshrank.loadgen.workloads import workload

_REQUESTS = 512
_CHECKED = 16
_FP32_TOLERANCE = 1e-5
_INT8_TOLERANCE = 0.1  # it catches wrong answers; accuracy is for the server's own gate to judge
_EQUAL_SHARE = 0.5  # of the slowest peer's closed-loop rate


@dataclass(frozen=True)
class Effort:
    seconds: float
    trials: int
    tries: int
    loadgen_rounds: int


class Rounds:
    def __init__(self, name: str, root: Path, peers: Sequence[str], servers: Mapping[str, Server], effort: Effort):
        shape = workload(name)
        self.result = WorkloadResult(name, shape.candidates.most, shape.latency_ms, [Entry(peer) for peer in peers])
        self._name, self._servers, self._effort = name, servers, effort
        self._round_s = self._loadgen_s = 0.0  # of the last round, and LoadGen's part of it
        self._folder = harness.write_workload(name, root)
        harness.write_warmup(self._folder, harness.make_requests(name, 200, seed=1))
        self._compact = harness.make_requests(name, _REQUESTS)
        self._repeated = harness.make_requests(name, _REQUESTS, tiled=True)
        session = harness.bare_session(export(self._folder))
        self._expected = [session.run(None, request)[0] for request in self._repeated[:_CHECKED]]

    def tune(self) -> None:
        """Chooses each peer's settings, and from their rates the load that all are compared at."""
        rates = []
        for entry in self._not_failed():
            if entry.ours:
                entry.settings = dict(self._servers[entry.peer].choices(self._name)[0])
            elif entry.peer != BARE:
                with self._recording([entry], "tuning"):
                    best = self._tune(entry)
                    entry.settings = best.settings
                    rates.append(best.qps)
        if rates:
            self.result.equal_qps = _equal_load(min(rates))

    def next_round_s(self) -> float:
        """An estimate from the last round; 0 before the first."""
        return self._round_s if self._with_loadgen() else self._round_s - self._loadgen_s

    def run_round(self) -> None:
        """Entries that differ only in the form of their requests share a start of their server."""
        turns: dict[Server | None, list[Entry]] = {}
        for entry in self._not_failed():
            turns.setdefault(self._servers.get(entry.peer), []).append(entry)
        order, started, self._loadgen_s = list(turns.items()), time.monotonic(), 0
        for server, entries in order[::-1] if self.result.rounds % 2 else order:
            with self._recording(entries, f"round {self.result.rounds + 1}"):
                if server is None:
                    self._measure_bare(entries[0])
                    continue
                with server.start(self._folder, entries[0].settings) as running:
                    for entry in entries:
                        self._measure(entry, running)
        self.result.rounds += 1
        self._round_s = time.monotonic() - started

    def _with_loadgen(self) -> bool:
        return self.result.rounds < self._effort.loadgen_rounds

    def _tune(self, entry: Entry) -> Try:
        server, failure = self._servers[entry.peer], ""
        for settings in server.choices(self._name)[: self._effort.tries]:
            try:
                with server.start(self._folder, settings) as running:
                    entry.tries.append(Try(dict(settings), *self._checked_load(entry, running).closed_loop()))
            except (PeerError, RuntimeError) as error:
                failure = str(error)
                entry.note(f"the settings {dict(settings)} failed: {failure.splitlines()[0]}")
        if not entry.tries:
            raise PeerError(failure)
        return best_try(entry.tries)

    def _checked_load(self, entry: Entry, running: Running) -> Load:
        compact = entry.ours and entry.peer != "freshrank-repeated"
        load = Load(running, self._name, self._compact if compact else self._repeated, self._effort.seconds)
        int8 = entry.settings.get("precision") == "int8"
        tolerance = _INT8_TOLERANCE if int8 else _FP32_TOLERANCE
        difference = score_difference(load.scores(_CHECKED), self._expected, tolerance)
        if int8 and difference <= _FP32_TOLERANCE:
            entry.note("its scores are those of FP32, so the server declined INT8")
        entry.about, entry.score_difference = running.about, max(difference, entry.score_difference or 0)
        return load

    def _measure(self, entry: Entry, running: Running) -> None:
        load = self._checked_load(entry, running)
        capacity, cpu_us = load.closed_loop()
        entry.add_start(running.ready_s)
        entry.add("cpu_us", cpu_us)
        entry.add("memory_mib", harness.memory_bytes(running.pid) / 2**20 if running.pid else None)
        if self._with_loadgen():
            started = time.monotonic()
            self._run_loadgen(entry, load, capacity)
            self._loadgen_s += time.monotonic() - started

    def _run_loadgen(self, entry: Entry, load: Load, capacity: float) -> None:
        found = self.result

        def attempt(qps: float) -> Trial:
            result = load.loadgen(qps, found.bound_ms, found.rounds)
            if result.generator.limited:
                entry.note("the load generator was the limit in some trials")
            if qps == found.equal_qps and result.requests.answered < result.requests.issued:
                entry.note("some requests failed at equal load")
            return Trial(qps, result.valid, result.latency_ms.p99)

        found.equal_qps = found.equal_qps or _equal_load(capacity)
        equal = attempt(found.equal_qps)
        entry.add("p99_ms", equal.p99_ms)
        entry.searches.append(trials := [equal, *search(attempt, capacity, self._effort.trials)])
        entry.add("peak_qps", best_rate(trials) or 0)

    def _measure_bare(self, entry: Entry) -> None:
        python = environment(BARE) / "bin" / "python"
        with harness.scratch() as work:
            stacked = {name: np.stack([request[name] for request in self._repeated]) for name in self._repeated[0]}
            np.savez(work / "requests.npz", allow_pickle=False, **stacked)
            arguments = str(export(self._folder)), "requests.npz", str(self._effort.seconds)
            with child([python, "-P", HOSTED / "bare.py", *arguments], work) as bare:
                ready_s = bare.wait_for((work / "loaded").exists, "loaded")
                bare.wait_for((work / "done").exists, "done")
                memory = harness.memory_bytes(bare.process.pid) - sum(array.nbytes for array in stacked.values())
            result = dict(np.load(work / "result.npz"))
        entry.score_difference = score_difference(list(result["scores"][:_CHECKED]), self._expected, _FP32_TOLERANCE)
        entry.about, entry.settings = f"{PINS[BARE][0]}, called in a loop", {"threads": 1}
        entry.add_start(ready_s)
        entry.add("cpu_us", float(result["cpu_s"]) * 1e6)
        entry.add("memory_mib", memory / 2**20)

    def _not_failed(self) -> list[Entry]:
        return [entry for entry in self.result.entries if entry.failure is None]

    @contextmanager
    def _recording(self, entries: Sequence[Entry], step: str) -> Iterator[None]:
        """A peer that fails, in any way, keeps the rounds that it finished and is left out of the rest."""
        harness.progress(f"{self._name}, {step}: {', '.join(entry.peer for entry in entries)}")
        try:
            yield
        except Exception as error:
            harness.progress(f"  failed: {error}")
            for entry in entries:
                entry.failure = str(error) or repr(error)


def _equal_load(capacity: float) -> float:
    return round(max(LEAST_QPS, _EQUAL_SHARE * capacity))
