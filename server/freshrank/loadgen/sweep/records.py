"""What a sweep finds. `msgspec.json.encode(sweep)` is the output of `freshrank sweep --json`."""

import statistics
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from freshrank.loadgen.report.result import DISCLAIMER, Result


class Record(Struct, frozen=True, kw_only=True):
    """One benchmark of one point."""

    point: dict[str, Any]
    study: int
    state: Literal["valid", "invalid", "failed"]
    error: str | None = None
    result: Result | None = None

    @property
    def rate(self) -> float:
        """Its best valid trial, in requests a second; 0 if it has none."""
        return (self.result.target_qps or self.result.qps) if self.result and self.result.valid else 0

    @property
    def why(self) -> str:
        return self.error or "; ".join(self.result.reasons if self.result else ())


class Standing(Struct, frozen=True):
    point: dict[str, Any]
    rates: tuple[float, ...]  # one for each study
    median: float


class Best(Struct, frozen=True, kw_only=True):
    point: dict[str, Any]
    median_qps: float
    config: str  # the file that was written
    confirmed: bool  # in a new run it was valid, and no slower than the defaults
    speedup: float | None  # in that run; None if the defaults had no valid rate
    chosen: Record
    defaults: Record


class Sweep(Struct, frozen=True, kw_only=True):
    target: str
    folder: str
    axes: dict[str, list[Any]]
    records: tuple[Record, ...]
    resumed: int  # how many of them an earlier run had left
    standings: tuple[Standing, ...]
    best: Best | None = None
    notes: tuple[str, ...] = ()
    disclaimer: str = DISCLAIMER


def standings_of(records: Sequence[Record]) -> list[Standing]:
    """The highest median first. Between equals, more studies win, and then the order of the grid."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(repr(record.point), []).append(record)
    rated = [(group[0].point, tuple(record.rate for record in group)) for group in groups.values()]
    standings = [Standing(point, rates, round(statistics.median(rates), 2)) for point, rates in rated]
    return sorted(standings, key=lambda standing: (-standing.median, -len(standing.rates)))
