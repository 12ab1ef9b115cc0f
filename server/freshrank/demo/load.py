"""The demo's LoadGen run: the replayed requests again, while training goes on."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from freshrank.demo.progress import Steps
from freshrank.demo.replay import FRESH, Replay
from freshrank.demo.schedule import Schedule
from freshrank.loadgen.benchmark import run_benchmark
from freshrank.loadgen.report.result import Progress
from freshrank.loadgen.spec import Spec
from freshrank.runtime.launch import Server

LATENCY_BOUND_MS = 50
RATE_SHARE = 0.25  # of a saturated server's rate: arrivals come in bursts, and the trainer needs the cores too
_DURATION_S = 5
_TRIAL_S = 1
_TRIAL_IN_FLIGHT = 16
_LEAST_QPS = 20
_MAX_REQUESTS = 4096


@dataclass(frozen=True)
class Load:
    valid: bool
    reasons: tuple[str, ...]
    qps: float
    target_qps: float
    trial_qps: float
    latency_ms: dict[str, float]
    latency_bound_ms: float
    mean_candidates: float
    deltas: int  # published during the run
    disclaimer: str


def measure_load(server: Server, replay: Replay, schedule: Schedule, logs: Path, steps: Steps) -> Load:
    requests = [request.inputs() for request in schedule.requests[:_MAX_REQUESTS]]
    spec = Spec(target=f"grpc://{server.grpc}/{FRESH}", warmup_s=0.5, logs=str(logs))
    with steps.step("5/6 Measuring latency with MLCommons LoadGen, after a short trial to choose the rate") as step:
        saturating = replace(spec, scenario="offline", duration_s=_TRIAL_S, concurrency=_TRIAL_IN_FLIGHT)
        trial = run_benchmark(saturating, requests=requests)
        step.outcome = f"the trial reached {trial.qps:,.0f} requests a second"

    rate = max(_LEAST_QPS, round(RATE_SHARE * trial.qps))
    rounds, deltas = itertools.cycle(schedule.rounds), 0
    with steps.step(f"    LoadGen at {rate:,} requests a second, while training goes on") as step:

        def tick(progress: Progress) -> None:
            nonlocal deltas
            if (window := progress.average) and progress.elapsed_s < _DURATION_S:
                replay.update(next(rounds))
                deltas += 1
                step.advance(0, lambda: f"{progress.answered:,} answered, median {window.p50_ms:.1f} ms")

        paced = replace(spec, qps=rate, latency_ms=LATENCY_BOUND_MS, duration_s=_DURATION_S)
        result = run_benchmark(paced, requests=requests, progress=tick)
    replay.score(FRESH, schedule.requests[0])  # the deltas under load must have left it equal to the trainer too
    return Load(
        result.valid,
        result.reasons,
        result.qps,
        rate,
        trial.qps,
        {name: getattr(result.latency_ms, name) for name in ("p50", "p90", "p99")},
        LATENCY_BOUND_MS,
        result.samples.mean_candidates,
        deltas,
        result.disclaimer,
    )
