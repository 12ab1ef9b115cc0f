"""The messages between the benchmark and its driver, the child process that runs LoadGen."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from freshrank.loadgen.spec import Scenario
from session_group.tensors import Array

if TYPE_CHECKING:  # a server that benchmarks itself imports this module, and has no use for a gRPC client
    from freshrank.loadgen.requests.payloads import Route


@dataclass(frozen=True)
class Start:
    route: "Route"
    payloads: Path
    processes: int


@dataclass(frozen=True)
class Warm:
    """Sends `indices` in turn, outside LoadGen, for `seconds` and at least once."""

    indices: tuple[int, ...]
    seconds: float = 0
    window: int = 1
    qps: float | None = None


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    indices: tuple[int, ...]  # the payload behind each of LoadGen's samples
    settings: dict[str, int | float]  # attributes of LoadGen's TestSettings
    logs: Path
    window: int | None = None  # the most requests in flight
    each_once: bool = False  # LoadGen's accuracy mode
    keep: frozenset[int] = frozenset()  # the payloads whose answers are wanted back


@dataclass(frozen=True)
class Read:
    """Asks for the counters of a processor in the driver."""


@dataclass(frozen=True)
class Tick:
    """The requests that ended since the last tick. A failure counts as the whole timeout."""

    elapsed_s: float
    latencies_s: Array
    failed: int


@dataclass
class Tally:
    """What became of the requests of one run."""

    issued: int = 0
    answered: int = 0
    errors: int = 0
    lost: int = 0  # not answered within the timeout
    overloaded: int = 0  # of the errors, refusals by a server with too much to do
    first_error: str = ""
    first_failed: int = 0  # its payload
    elapsed_s: float = 0  # until the last answer
    round_trip_s: float = 0  # summed over the answers
    slow_trips: int = 0  # answers that the server and the network alone made late
    slow_starts: int = 0  # requests that the generator alone made late
    answers: dict[int, int] = field(default_factory=dict)  # by payload
    kept: list[tuple[int, float, bytes]] = field(default_factory=list)  # payload, round trip and reply
    versions: dict[str, float] = field(default_factory=dict)  # when each first answered, on the monotonic clock
    busy: float | None = None  # the share of a core that the generator's busiest process used
    cores: float = 0  # what all of its processes used

    def with_retry(self, retry: "Tally") -> "Tally":
        """This run and a second one, of the requests that failed in it, as one run."""
        summed = ("answered", "elapsed_s", "round_trip_s", "kept")
        sums = {name: getattr(self, name) + getattr(retry, name) for name in summed}
        return replace(retry, issued=self.issued, answers=self.answers | retry.answers, **sums)


@dataclass(frozen=True)
class Failed:
    reason: str
