"""What to measure. The fields are the flags of `freshrank bench`, and are checked when a spec is made."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np
from msgspec import Struct

from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.tensors import quote

Scenario: TypeAlias = Literal["single-stream", "multi-stream", "server", "offline"]
Protocol: TypeAlias = Literal["grpc", "http", "http-json", "in-process"]
Ids: TypeAlias = Literal["uniform", "zipf"]

DEFAULT_ROWS = 100_000
MAX_QUERIES = 2 * 10**7  # LoadGen lays out a whole run in memory before it starts
MAX_CANDIDATES = 2**20

_CHOICES = {"scenario": get_args(Scenario), "protocol": get_args(Protocol), "ids": get_args(Ids)}
BOUNDS = {
    "qps": (0.1, 10**6),
    "latency_ms": (0.001, 600_000),
    "duration_s": (0.1, 86_400),
    "warmup_s": (0, 3600),
    "timeout_s": (0.01, 6000),
    "reset_s": (0.1, 86_400),
    "concurrency": (1, 4096),
    "processes": (1, 64),
    "samples": (1, 2**20),
    "length": (0, 2**16),
    "table_rows": (1, 2**31),
    "zipf_exponent": (0.01, 10),
    "accuracy_target": (0, 1),
    "tolerance": (0, 10**9),
    "updates_per_second": (0, 1000),
    "update_rows": (1, 10**7),
    "gateways": (0, 256),
    "seed": (0, 2**32 - 1),
}
_COUNTS = re.compile(r"(\d{1,9})(?:\s*(?:-|\.\.)\s*(\d{1,9})(?:\s*:\s*(\d{1,9}(?:\.\d*)?))?)?", re.ASCII)
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[A-Za-z0-9_.-]+"), re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Counts:
    """How many candidates a request has: from `least` to `most`, uniformly unless a `mean` skews them."""

    least: int
    most: int
    mean: float | None = None

    def draw(self, rng: np.random.Generator) -> int:
        if self.mean is None or self.least == self.most:
            return int(rng.integers(self.least, self.most + 1))
        share = (self.mean - self.least) / (self.most - self.least)
        return self.least + round(float(rng.beta(4 * share, 4 * (1 - share))) * (self.most - self.least))


class Spec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    target: str  # a model's path, a workload's name, or the URL of a running server
    model: str | None = None  # its name, on a running server or in a repository
    protocol: Protocol | None = None  # by default the URL's, and otherwise gRPC
    admin: str | None = None  # `host:port` of a running Freshrank's admin port, for time per stage
    reference: str | None = None  # the model that a running server holds, for requests and FP32 answers

    scenario: Scenario = "server"
    qps: float | None = None  # None searches for the highest valid rate
    latency_ms: float | None = None  # by default the workload's, or else 100 in the Server scenario
    duration_s: float = 10
    warmup_s: float = 1
    timeout_s: float | None = None  # when an answer counts as lost; by default ten bounds, and at least 5 s
    reset_s: float | None = None  # how often the running average starts again
    concurrency: int = 64  # requests in flight in the Offline scenario
    processes: int | None = None  # that send; by default as many as the rate needs
    seed: int = 0

    requests: str | None = None  # a file; by default requests are generated
    label: str | None = None
    group_by: str | None = None
    samples: int | None = None
    candidates: str | None = None  # `128`, `100-700`, or `100-700:270` with a mean
    ids: Ids = "uniform"
    zipf_exponent: float = 1.05
    id_ranges: dict[str, int] = {}  # by glob of input names: ids are below this
    shared_inputs: tuple[str, ...] = ()  # globs of the user's inputs, where the model does not say
    length: int | None = None  # of free axes other than the first
    tile: bool = False  # repeat one-row inputs for each candidate
    table_rows: int = DEFAULT_ROWS  # of a workload

    accuracy: bool = False
    accuracy_target: float = 0.99
    score: str | None = None  # the output that is compared with labels
    audit: bool = False
    tolerance: float = 1e-3
    updates_per_second: float = 0
    update_rows: int = 1000

    overrides: tuple[str, ...] = ()  # the `--set` texts of the server that is started
    gateways: int | None = None
    device: str | None = None
    parameters: dict[str, bool | int | str] = {}  # of every request
    headers: dict[str, str] = {}  # HTTP headers, or gRPC metadata
    logs: str | None = None  # the folder for LoadGen's logs and result.json

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (word := getattr(self, name)) is not None and word not in choices:
                raise SettingsError(f"there is no {name} {quote(str(word))}; {nearest(str(word), choices)}")
        for name, (least, most) in BOUNDS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise SettingsError(f"{name} is {value}; it must be from {least} to {most}")
        if self.qps and self.scenario != "server":
            raise SettingsError(f"qps is for the server scenario; {self.scenario} sends as fast as it is answered")
        if self.latency_ms and self.scenario == "offline":
            raise SettingsError("the offline scenario has no latency bound; leave latency_ms out")
        if self.qps and self.qps * self.duration_s > MAX_QUERIES:
            raise SettingsError(f"qps times duration_s is over the limit of {MAX_QUERIES} requests; shorten the run")
        if self.updates_per_second and (self.audit or self.accuracy):
            raise SettingsError("updates change the answers, so they cannot go with an audit or accuracy mode")
        if self.audit and self.accuracy:
            raise SettingsError("an audit checks a timed run, so it cannot go with accuracy mode; run them in turn")
        if (self.label or self.group_by) and not self.requests:
            raise SettingsError("label and group_by name columns of a file; give one with --requests")
        self._check_mappings()
        self.counts()

    def counts(self) -> Counts | None:
        if self.candidates is None:
            return None
        if match := _COUNTS.fullmatch(self.candidates.strip()):
            counts = Counts(int(match[1]), int(match[2] or match[1]), float(match[3]) if match[3] else None)
            inside = counts.mean is None or counts.least < counts.mean < counts.most
            if 1 <= counts.least <= counts.most <= MAX_CANDIDATES and inside:
                return counts
        raise SettingsError(
            f"candidates is {quote(self.candidates)}; write a count from 1 to {MAX_CANDIDATES}, "
            "a range such as 100-700, or a range with a mean inside it, such as 100-700:270"
        )

    def _check_mappings(self) -> None:
        for pattern, count in self.id_ranges.items():
            if not 1 <= count < 2**63:
                raise SettingsError(f"the id range of {quote(pattern)} is {count}; it must be from 1 to 2^63-1")
        for name, value in self.parameters.items():
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise SettingsError(f"parameter {quote(name)} is {value}, which does not fit in 64 bits")
        for name, text in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(text):
                raise SettingsError(f"header {quote(name)} needs a plain name and a value of printable ASCII")
