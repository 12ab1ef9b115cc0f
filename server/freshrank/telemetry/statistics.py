"""A model's totals as Triton defines them. Triton counts by version; here versions that differ by deltas are one.

A count that began again at each delta would be too short-lived to take a rate from.
"""

import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from freshrank.service.interface import Statistics
from session_group.group import SessionGroup
from session_group.request import Request

MAX_BATCH_SIZES = 1024  # that are listed one by one
FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
_REASONS = {"overloaded": "REJECTED", "deadline": "REJECTED", "abandoned": "CANCELED", "internal": "BACKEND"}


class Totals:
    """One thread records; any thread may read."""

    def __init__(self, loaded_as: int) -> None:
        self.loaded_as = loaded_as
        self.counts_first_axis = False  # the model runs each request alone, yet is declared to take batches
        self._answered = self._rows = 0
        self._executions = self._total_s = self._queue_s = self._compute_s = self._failed_s = self._last = 0.0
        self._failures = dict.fromkeys(FAILURE_REASONS, 0)
        self._batches: dict[int, list[float]] = {}  # by rows: executions, and their seconds

    def answered(self, batch: list[Request], now: float) -> None:
        """The requests are all or part of one batch, and count as their share of one execution."""
        first, rows, total_s, queue_s = batch[0], 0, self._total_s, self._queue_s
        for request in batch:
            rows += request.binding.rows
            total_s += now - request.context.call.received
            queue_s += request.queue_s
        self._total_s, self._queue_s = total_s, queue_s
        size = first.batch_rows
        if self.counts_first_axis:
            rows = size = max((shape[0] for shape in first.binding.shapes if shape), default=1)
        share = rows / size if size else 1
        self._answered += len(batch)
        self._rows += rows
        self._executions += share
        self._compute_s += first.compute_s * len(batch)
        self._last = now
        if sized := self._batches.get(size):
            sized[0] += share
            sized[1] += share * first.compute_s
        elif len(self._batches) < MAX_BATCH_SIZES:
            self._batches[size] = [share, share * first.compute_s]

    def failed(self, cause: str, seconds: float) -> None:
        self._failures[_REASONS.get(cause, "OTHER")] += 1
        self._failed_s += seconds

    def read(self, versions: tuple[int, ...], waiting: int) -> Statistics:
        return Statistics(
            versions,
            self.loaded_as,
            answered=self._answered,
            rows=self._rows,
            executions=round(self._executions),
            stage_s=(self._total_s, self._queue_s, self._compute_s),
            last_answer=self._last and time.time() - (time.monotonic() - self._last),
            failures=dict(self._failures),
            failed_s=self._failed_s,
            waiting=waiting,
            batches=tuple(sorted((rows, round(count), s) for rows, (count, s) in self._batches.copy().items())),
        )


class ModelTotals:
    def __init__(self) -> None:
        self._by_group: WeakKeyDictionary[SessionGroup, Totals] = WeakKeyDictionary()
        self._by_version: dict[int | None, Totals] = {}  # replaced whole; the newest is also under None
        self._nowhere = Totals(0)

    def follow(self, groups: Mapping[int, SessionGroup], declares_batches: bool) -> None:
        """Takes the versions that are about to serve, oldest first. Loading one again does not reset its totals."""
        by_version: dict[int | None, Totals] = {}
        for number, group in groups.items():
            totals = self._by_group.get(group) or self._by_version.get(number) or Totals(number)
            totals.counts_first_axis = declares_batches and bool(group.plan.unbatched)
            by_version[number] = by_version[None] = self._by_group[group] = totals
        self._by_version = by_version

    def of(self, version: int | None) -> Totals:
        """A version that is no longer retained counts with the newest."""
        by_version = self._by_version
        return by_version.get(version) or by_version.get(None) or self._nowhere

    def read(self, groups: Mapping[int, SessionGroup]) -> tuple[Statistics, ...]:
        """Newest first."""
        versions: dict[Totals, list[int]] = {}
        for number in groups:
            versions.setdefault(self.of(number), []).append(number)
        return tuple(
            totals.read(tuple(numbers), sum(group.queued_requests for group in {groups[n] for n in numbers}))
            for totals, numbers in reversed(versions.items())
        )
