"""What a comparison found, as it is saved in JSON, and the judgements that are drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct, field

from benchmarks import harness
from freshrank.loadgen.report.result import DISCLAIMER, Trial

BARE = "onnxruntime"
LABELS = {
    "freshrank": "Freshrank",
    "freshrank-int8": "Freshrank, INT8",
    "freshrank-repeated": "Freshrank, user repeated",
    BARE: "ONNX Runtime, no server",
    "triton": "Triton, Python backend",
    "triton-url": "Triton, the user's own",
    "mlserver": "MLServer",
}
_NEARLY = 0.9


@dataclass(frozen=True)
class Metric:
    title: str
    higher_is_better: bool = False


METRICS = {
    "cpu_us": Metric("CPU µs a request"),
    "peak_qps": Metric("peak valid rate", higher_is_better=True),
    "p99_ms": Metric("p99 ms at equal load"),
    "memory_mib": Metric("memory MiB"),
    "first_ready_s": Metric("first start s"),
    "ready_s": Metric("later start s"),
}


class Try(Struct, frozen=True):
    """One choice of a peer's settings, under the closed loop."""

    settings: dict[str, int | str]
    qps: float
    cpu_us: float | None


class Entry(Struct):
    """One peer on one workload."""

    peer: str
    about: str = ""
    settings: dict[str, int | str] = {}
    tries: list[Try] = []
    score_difference: float | None = None  # the largest, from ONNX Runtime on the original graph
    rounds: dict[str, list[float]] = {}  # by metric
    searches: list[list[Trial]] = []
    notes: list[str] = []
    failure: str | None = None

    @property
    def ours(self) -> bool:
        return self.peer.startswith("freshrank")

    def add(self, metric: str, value: float | None) -> None:
        if value is not None:
            self.rounds.setdefault(metric, []).append(round(value, 3))

    def add_start(self, seconds: float | None) -> None:
        self.add("ready_s" if "first_ready_s" in self.rounds else "first_ready_s", seconds)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def median(self, metric: str) -> float | None:
        return harness.median(values) if (values := self.rounds.get(metric)) else None


class WorkloadResult(Struct):
    """All peers on one workload."""

    workload: str
    candidates: int
    bound_ms: float
    entries: list[Entry]
    equal_qps: float | None = None
    rounds: int = 0


class Comparison(Struct):
    hardware: str
    command: str
    workloads: list[WorkloadResult] = field(name="contests")  # as in results that were saved earlier
    disclaimer: str = DISCLAIMER


def best_try(tries: Sequence[Try]) -> Try:
    """The cheapest of those that are nearly the fastest, since both the rate and the CPU are compared."""
    fastest = max(one.qps for one in tries)
    return min((one for one in tries if one.qps >= _NEARLY * fastest), key=lambda one: one.cpu_us or 0)


def beaten_by(workload: WorkloadResult, entry: Entry, metric: str) -> list[str]:
    """The peers whose median is better than that of one of Freshrank's entries."""
    if not entry.ours or (ours := entry.median(metric)) is None:
        return []
    sign = -1 if METRICS[metric].higher_is_better else 1
    medians = {other.peer: other.median(metric) for other in workload.entries if not other.ours}
    return [peer for peer, theirs in medians.items() if theirs is not None and sign * theirs < sign * ours]
