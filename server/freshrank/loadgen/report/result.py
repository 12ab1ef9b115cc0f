"""What a benchmark reports. `msgspec.json.encode(result)` is the output of `freshrank bench --json`."""

from typing import Literal

from msgspec import Struct

from freshrank.loadgen.spec import Spec
from freshrank.service.status import SessionStatus
from session_group.errors import FreshrankError

DISCLAIMER = "Unverified LoadGen measurement, not an MLPerf result. Result not verified by MLCommons Association."


class BenchmarkError(FreshrankError):
    """The benchmark could not be run. A run that ends with a bad verdict is a result, not an error."""


class CancelledError(BenchmarkError):
    """The caller asked the benchmark to stop."""


class Reading(Struct, frozen=True):
    """A Freshrank server's counters for one model, at one moment."""

    requests: int
    seconds: dict[str, float]  # by stage, since the server started
    sessions: tuple[SessionStatus, ...]


class Latency(Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Requests(Struct, frozen=True):
    issued: int
    answered: int
    errors: int
    lost: int  # not answered within the timeout


class PerUnit(Struct, frozen=True):
    unit: Literal["core", "gpu"]
    count: int
    qps: float
    candidates_per_s: float


class GeneratorLoad(Struct, frozen=True):
    processes: int
    busy: float | None  # the share of one core that its busiest process used; None when it holds the model too
    limited: bool  # the generator set the figures, and the server may do better


class SampleFacts(Struct, frozen=True):
    source: str
    count: int
    distinct: int
    mean_candidates: float
    table_bytes_touched: int | None
    defeats_caches: bool | None  # None if the tables or the server's processor are not known


class Trial(Struct, frozen=True):
    qps: float
    valid: bool
    p99_ms: float


class Accuracy(Struct, frozen=True):
    output: str
    auc: float | None = None
    log_loss: float | None = None
    fp32_auc: float | None = None
    fp32_log_loss: float | None = None
    fp32_share: float | None = None  # of its AUC, on the requests that the original export can answer
    fp32_max_difference: float | None = None


class Audit(Struct, frozen=True):
    name: Literal["answers", "caching"]
    passed: bool
    detail: str


class Freshness(Struct, frozen=True):
    published: int
    served: int
    updates_per_second: float
    lag_ms: Latency | None  # from the start of publishing to the first answer that has the update


class LoadGenFacts(Struct, frozen=True):
    version: str
    seeds: dict[str, int]
    logs: str


class Hardware(Struct, frozen=True):
    """Of the machine that ran the benchmark."""

    cpu: str
    cores: int
    cache_bytes: int | None
    memory_bytes: int
    gpus: tuple[str, ...]
    platform: str


class ModelFacts(Struct, frozen=True):
    name: str
    checksum: str | None  # None for a running server with no reference


class Result(Struct, frozen=True, kw_only=True):
    valid: bool
    reasons: tuple[str, ...]  # why it is not valid
    notes: tuple[str, ...]
    scenario: str
    qps: float  # requests answered a second
    target_qps: float | None  # the rate asked for, or the peak found
    candidates_per_s: float
    per_unit: PerUnit | None
    latency_ms: Latency
    latency_bound_ms: float | None
    stages_ms: dict[str, float]  # means
    duration_s: float
    requests: Requests
    search: tuple[Trial, ...]
    accuracy: Accuracy | None
    audits: tuple[Audit, ...]
    freshness: Freshness | None
    generator: GeneratorLoad
    samples: SampleFacts
    model: ModelFacts
    loadgen: LoadGenFacts
    hardware: Hardware
    settings: Spec
    freshrank_version: str
    disclaimer: str = DISCLAIMER


class Window(Struct, frozen=True):
    seconds: float
    qps: float
    mean_ms: float
    p50_ms: float
    p99_ms: float


class Progress(Struct, frozen=True):
    """`current` and `average` are None outside a measured run. They leave out the warm-up."""

    phase: Literal["preparing", "warming", "searching", "auditing", "measuring"]
    target_qps: float | None = None
    elapsed_s: float = 0  # in this run
    planned_s: float | None = None  # how long this run is meant to take
    answered: int = 0
    failed: int = 0
    current: Window | None = None
    average: Window | None = None  # since the run began, or since the last reset
