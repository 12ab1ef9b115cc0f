"""The measurements of one running server on one form of the requests."""

from collections.abc import Callable, Sequence

import numpy as np

from benchmarks import harness, traffic
from benchmarks.cpu import server_cpu
from benchmarks.harness import Arrays
from benchmarks.peers import wire
from benchmarks.peers.processes import PeerError
from benchmarks.peers.servers import Running
from freshrank.loadgen.benchmark import run_benchmark
from freshrank.loadgen.report.result import Result, Trial
from freshrank.loadgen.scenarios.run import LEAST_QUERIES
from freshrank.loadgen.scenarios.search import next_rate
from freshrank.loadgen.spec import Spec
from session_group.tensors import Array

LEAST_QPS = LEAST_QUERIES["server"] / 10  # a slower trial would last over ten seconds
_WARM_S = 0.5


class Load:
    def __init__(self, server: Running, model: str, requests: Sequence[Arrays], seconds: float) -> None:
        ranks = {tensor.name: len(tensor.shape) for tensor in wire.metadata(server.address, model).inputs}
        self._server, self._model, self._seconds = server, model, seconds
        self._requests = wire.fitted(requests, ranks)
        self._bodies = traffic.serialise(model, self._requests)

    def scores(self, count: int) -> list[Array]:
        return wire.scores(self._server.address, self._bodies[:count])

    def closed_loop(self) -> tuple[float, float | None]:
        """The rate at 16 in flight, and the server's CPU for each request in microseconds."""
        address, pid = self._server.address, self._server.pid
        traffic.closed_loop(address, self._bodies, _WARM_S).checked()
        if pid is None:
            return traffic.closed_loop(address, self._bodies, self._seconds).checked().rate, None
        cpu_s, outcome = server_cpu(pid, address, self._bodies, self._seconds)
        return outcome.rate, cpu_s * 1e6

    def loadgen(self, qps: float, bound_ms: float, seed: int) -> Result:
        """One run of the Server scenario. Every peer meets the same arrivals in a round."""
        with harness.scratch() as logs:
            spec = Spec(
                target=f"grpc://{self._server.address}/{self._model}",
                qps=qps,
                latency_ms=bound_ms,
                duration_s=self._seconds,
                warmup_s=0.1,
                seed=seed,
                logs=str(logs),
            )
            return run_benchmark(spec, requests=self._requests)


def search(attempt: Callable[[float], Trial], capacity: float, count: int) -> list[Trial]:
    """`freshrank bench`'s search for the peak, begun from the closed loop's rate and cut short at `count` trials."""
    trials: list[Trial] = []
    while len(trials) < count and (rate := next_rate(trials, capacity, LEAST_QPS, max(LEAST_QPS, 2 * capacity))):
        trials.append(attempt(rate))
    return trials


def score_difference(scores: Sequence[Array], expected: Sequence[Array], tolerance: float) -> float:
    for given, wanted in zip(scores, expected, strict=True):
        if given.shape != wanted.shape:
            raise PeerError(f"its scores have shape {given.shape}, not {wanted.shape}")
    difference = float(np.abs(np.concatenate(scores) - np.concatenate(expected)).max())
    if not difference <= tolerance:
        raise PeerError(f"its scores differ from the original graph's by {difference:.3g}, over {tolerance:g}")
    return difference
