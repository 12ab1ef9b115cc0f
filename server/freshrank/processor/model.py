"""One model as callers see it: which session group answers for each version, and what to report."""

import logging
import time
from collections import Counter, deque
from collections.abc import Mapping

from freshrank.service.status import (
    ModelMetadata,
    ModelStatus,
    Refusal,
    Served,
    SessionStatus,
    TableStatus,
    TensorMetadata,
)
from session_group.errors import NotFoundError, UnavailableError
from session_group.group import SessionGroup
from session_group.plan import Port
from session_group.request import Request
from session_group.scheduling.batcher import ClosedError
from session_group.tensors import quote

_log = logging.getLogger(__name__)
_KEPT_REFUSALS = 16
_KEPT_HISTORY = 32


class Model:
    """Any thread may read it and submit to it. Only the model's follower changes it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.settled = False  # it has been served, or its first load has ended
        self.problem = ""  # with the repository or the settings, not with one version
        self._groups: Mapping[int | None, SessionGroup] = {}  # by version, and the newest under None
        self._served_at: float | None = None
        self._update_lag_s: float | None = None
        self._updates = 0
        self._history: tuple[Served, ...] = ()
        self._refusals: tuple[Refusal, ...] = ()
        self._refusal_counts: Counter[str] = Counter()
        # What closed groups counted, and the groups that still count: swapped as one, so the total never dips.
        self._unknown_ids: tuple[Counter[str], set[SessionGroup]] = Counter(), set()

    @property
    def serving(self) -> bool:
        return bool(self._groups)

    @property
    def newest_version(self) -> int | None:
        group = self._groups.get(None)
        return group.versions[-1] if group else None

    def submit(self, request: Request) -> None:
        while True:
            groups = self._groups
            try:
                return (groups.get(request.version) or self._group(request.version)).submit(request)
            except ClosedError:
                if groups is self._groups:
                    raise

    def metadata(self, version: int | None) -> ModelMetadata:
        group = self._group(version)
        versions = tuple(str(number) for number in self._groups if number is not None)
        return ModelMetadata(self.name, versions, "onnxruntime_onnx", _tensors(group.inputs), _tensors(group.outputs))

    def why_not_serving(self) -> str:
        if not self.settled:
            return "it is loading"
        refusal = max(self._refusals, key=lambda refusal: refusal.version, default=None)
        return self.problem or (f"version {refusal.version}: {refusal.reason}" if refusal else "it has no version")

    def why_not_live(self) -> str | None:
        return next(filter(None, (group.why_not_live() for group in set(self._groups.values()))), None)

    def status(self) -> ModelStatus:
        groups = self._groups
        refusals, counts = self._refusals, dict(self._refusal_counts)
        if not groups:
            state = "failed" if self.settled else "loading"
            return ModelStatus(self.name, state, self.why_not_serving(), refusals=refusals, refusal_counts=counts)  # type: ignore[arg-type]
        retained, distinct = tuple(number for number in groups if number is not None), set(groups.values())
        counted, counting = self._unknown_ids
        return ModelStatus(
            self.name,
            "ready",
            self.problem,
            version=retained[-1],
            retained=retained,
            served_at=self._served_at,
            update_lag_s=self._update_lag_s,
            updates=self._updates,
            history=self._history,
            refusals=refusals,
            refusal_counts=counts,
            unknown_ids=dict(sum((group.unknown_ids() for group in counting), counted)),
            queued_requests=sum(group.queued_requests for group in distinct),
            table_bytes=sum(group.table_bytes for group in distinct),
            sessions=tuple(
                SessionStatus(
                    s.device,
                    s.seat.cpus,
                    s.seat.threads,
                    s.batches,
                    s.requests,
                    s.rows,
                    s.busy_s,
                    groups[None].device_bytes(s.number),
                    s.exact_rows,
                )
                for s in groups[None].working_sessions
            ),
            tables=tuple(
                TableStatus(name, *size, groups[None].tables[name].home.tier)
                for name, size in groups[None].table_sizes().items()
            ),
        )

    def serve(self, groups: Mapping[int, SessionGroup], written: float) -> None:
        """Switches to started groups, given oldest first, and closes those left out. None stops serving."""
        before, (counted, counting) = self._groups, self._unknown_ids
        self._unknown_ids = counted, counting | set(groups.values())
        self._groups = {**groups, None: groups[max(groups)]} if groups else {}  # type: ignore[dict-item]
        if groups:
            self._served_at, self._updates = time.time(), self._updates + 1
            self._update_lag_s = max(0.0, self._served_at - written) if before else None
            served = Served(max(groups), self._served_at, self._update_lag_s)
            self._history = (*self._history, served)[-_KEPT_HISTORY:]
        self.settled = True
        for group in set(before.values()) - set(groups.values()):
            group.close()
            counted = counted + group.unknown_ids()
        self._unknown_ids = counted, set(groups.values())

    def refuse(self, version: int, cause: str, reason: str) -> None:
        """Says nothing new if the version was last refused for the same reason."""
        if not any((refusal.version, refusal.reason) == (version, reason) for refusal in self._refusals):
            _log.error("model %s: version %d is refused: %s", quote(self.name), version, reason)
            latest = deque(self._refusals, _KEPT_REFUSALS)
            latest.append(Refusal(version, cause, reason, time.time()))
            self._refusals, self._refusal_counts = tuple(latest), self._refusal_counts + Counter([cause])

    def report(self, problem: str) -> None:
        if problem and problem != self.problem:
            _log.error("model %s: %s", quote(self.name), problem)
        self.problem = problem

    def _group(self, version: int | None) -> SessionGroup:
        groups = self._groups
        if not groups:
            raise UnavailableError(f"model {quote(self.name)} is not ready: {self.why_not_serving()}")
        if version not in groups and version == groups[None].versions[-1]:
            return groups[None]  # a delta answers a moment before `serve` hears of it
        if version not in groups:
            retained = ", ".join(str(number) for number in groups if number is not None)
            raise NotFoundError(f"model {quote(self.name)} has no version {version}; it retains {retained}")
        return groups[version]


def _tensors(ports: tuple[Port, ...]) -> tuple[TensorMetadata, ...]:
    return tuple(
        TensorMetadata(port.name, port.datatype, (-1,) if port.shape is None else port.shape) for port in ports
    )
