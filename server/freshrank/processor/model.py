"""One model as callers see it: the versions that they can ask for, and what to report about it."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from freshrank.config.model import ModelSettings
from freshrank.config.triton.group import TritonGroup
from freshrank.prediction_log.model_log import ModelLog
from freshrank.processor.item_status import item_status, lasting_counts
from freshrank.processor.ranking import prepare_ranking
from freshrank.processor.remote_status import remote_status
from freshrank.processor.versions import Retained, Versions
from freshrank.service.context import KeepInputs
from freshrank.service.interface import Statistics
from freshrank.service.status import (
    FeatureStatus,
    ItemStatus,
    ModelMetadata,
    ModelStatus,
    Refusal,
    RemoteStatus,
    Served,
    SessionStatus,
    TableStatus,
    TensorMetadata,
)
from freshrank.service.top_k import EXCLUDE
from freshrank.telemetry.statistics import ModelTotals
from session_group.errors import MissingRowsError, NotFoundError, UnavailableError
from session_group.execution.session import request_failure
from session_group.group import SessionGroup
from session_group.options import FEATURE_TABLES
from session_group.plan import Port
from session_group.request import Request
from session_group.tensors import Tensor, quote

if TYPE_CHECKING:
    from session_group.features.sets import FeatureSets, FeatureVersion

_log = logging.getLogger(__name__)
_KEPT_REFUSALS = 16
_KEPT_HISTORY = 32
_REMEMBERED_REFUSED = 1024  # only the newest versions are ever tried again


class Model:
    """Any thread may read it and submit to it. Only the model's update thread changes it.

    Other threads touch a group only under the lock, which `switch` takes too. So once `switch` has it, no request can
    still pick an old version, and the update thread is the last to hold an old group, and the one to free it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.settled = False  # it has been served, or its first load has ended
        self.problem = ""  # with the repository or the settings, not with one version
        self.log = ModelLog(name)
        self.totals = ModelTotals()
        self.max_batch_size = 0  # these two are the newest version's, from its config.pbtxt
        self.labels: Mapping[str, Sequence[str]] = {}
        self._lock = threading.Lock()
        self._versions = Versions()
        self.newest_version: int | None = None
        self.retained: frozenset[int] = frozenset()
        self._settings = ModelSettings.of({})
        self._known_inputs: dict[int, frozenset[str]] = {}  # by version; emptied whenever the metadata may change
        self.features: FeatureSets | None = None
        self.feature_statuses: tuple[Callable[[], FeatureStatus], ...] = ()  # one for each set that is followed
        self._updates = 0
        self._history: tuple[Served, ...] = ()
        self._refusals: tuple[Refusal, ...] = ()
        self._refusal_counts: Counter[str] = Counter()
        self._refused: deque[int] = deque(maxlen=_REMEMBERED_REFUSED)
        self._refused_versions = 0
        self._unknown_ids: Counter[str] = Counter()  # as counted by groups that have closed
        self._items = ItemStatus()  # likewise
        self._closing: frozenset[SessionGroup] = frozenset()  # they still count, until they have closed

    @property
    def serving(self) -> bool:
        return self.newest_version is not None

    def is_busy(self) -> bool:
        """Whether a request would have to wait for a session."""
        with self._lock:
            return any(map(_is_busy, self._versions.groups))

    def submit(self, request: Request, keep_inputs: KeepInputs | None = None) -> None:
        """A route gives `keep_inputs`. It is applied here, so that it goes by the very version that will answer."""
        with self._lock:
            entry, sink = self._find(request.version), request.sink
            if keep_inputs:
                names = self._input_names(entry)
                request.layout_key, request.data = keep_inputs(names, request.layout_key, request.data)
            if request.top is not None:
                prepare_ranking(request, request.top, entry.group, self.features)
            if self.features and request.catalogue is None:
                try:
                    entry.group.join(request, request.fetched.sets if request.fetched else self.features)
                except MissingRowsError as missing:
                    request.sink, request.fetched, request.defer = sink, missing.rows, None
                    again = partial(self._submit_again, request, keep_inputs)
                    missing.rows.source.in_background(partial(missing.rows.fetch, request.deadline), again)
                    del entry
                    return
            entry.group.submit(request, entry.version)
            del entry  # before the lock is released

    def submit_all(self, requests: list[Request]) -> list[Request]:
        """For requests to the newest version, whose `top` has no candidates or weights.

        Returns those that are left for `submit`.
        """
        with self._lock:
            if self.features or not self._versions.newest:
                return requests
            if self._versions.newest.group.options.top_k_weights and any(request.top for request in requests):
                return requests
            return self._versions.newest.group.submit_all(requests, self._versions.newest.version)

    def metadata(self, version: int | None) -> ModelMetadata:
        with self._lock:
            return ModelMetadata(
                self.name,
                tuple(map(str, self._versions.by_number)),
                "onnxruntime_onnx",
                self._inputs(group := self._find(version).group),
                _tensors(group.outputs),
                self._settings.version_labels,
                self._settings.signature_names,
            )

    def check_layout(self, version: int | None, layout_key: bytes, keep_inputs: KeepInputs | None = None) -> None:
        with self._lock:
            if keep_inputs:
                layout_key, _ = keep_inputs(self._input_names(self._find(version)), layout_key, b"")
            group = self._find(version).group
            (group.joiner(self.features) if self.features else group).check_layout(layout_key)
            del group  # before the lock is released

    def example(self) -> tuple[Tensor, ...]:
        with self._lock:
            arrays = self._find(None).group.example_request() or {}
        return tuple(Tensor.of(name, array) for name, array in arrays.items())

    def why_not_serving(self) -> str:
        if not self.settled:
            return "it is loading"
        refusal = max(self._refusals, key=lambda refusal: refusal.version, default=None)
        return self.problem or (f"version {refusal.version}: {refusal.reason}" if refusal else "it has no version")

    def why_not_live(self) -> str | None:
        with self._lock:
            return next(filter(None, [group.why_not_live() for group in self._versions.groups]), None)

    def status(self) -> ModelStatus:
        with self._lock:
            return self._status(self._versions)

    def statistics(self) -> tuple[Statistics, ...]:
        with self._lock:
            return self.totals.read({number: one.group for number, one in self._versions.by_number.items()})

    def switch(self, versions: Versions, settings: ModelSettings | None = None) -> None:
        """The one place where what is served changes. The groups must be started; those left out are closed here."""
        if settings:
            self.log.follow(settings, {number: one.group for number, one in versions.by_number.items()})
        with self._lock:
            if versions.newest:
                group = versions.newest.group
                triton = (group.max_batch_size, group.labels) if isinstance(group, TritonGroup) else (0, {})
                self.max_batch_size, self.labels = triton
                self.totals.follow({n: one.group for n, one in versions.by_number.items()}, self.max_batch_size > 0)
            before, self._versions, self._closing = self._versions, versions, self._versions.groups - versions.groups
            self.retained, self._known_inputs = frozenset(versions.by_number), {}
            self._settings = settings or self._settings
            self.newest_version, self.settled = versions.newest.number if versions.newest else None, True
            if versions.newest:
                self._updates += not before.newest or before.newest.number != versions.newest.number
                self._history = _history_after(self._history, versions, time.time())
        for group in self._closing:
            group.close()
        with self._lock:
            self._unknown_ids = sum((group.unknown_ids() for group in self._closing), self._unknown_ids)
            self._items = lasting_counts(self._closing, self._items)
            self._closing = frozenset()

    def close(self) -> None:
        self.switch(Versions())
        self.log.close()

    def switch_features(self, version: "FeatureVersion") -> None:
        """Serves another version of one feature set. Each set's own thread calls it."""
        from session_group.features.sets import FeatureSets

        with self._lock:
            before, self._known_inputs = self.features, {}
            self.features = FeatureSets(
                ((before.by_key if before else {}) | {version.schema.key: version}).values(), before
            )

    def refuse(self, version: int, cause: str, reason: str) -> None:
        """Says nothing new if the version was last refused for the same reason."""
        reason = reason.encode(errors="replace").decode()  # it may hold a path that is not UTF-8
        if version not in self._refused:
            self._refused.append(version)
            self._refused_versions += 1
        if not any((refusal.version, refusal.reason) == (version, reason) for refusal in self._refusals):
            _log.error("model %s: version %d is refused: %s", quote(self.name), version, reason)
            latest = deque(self._refusals, _KEPT_REFUSALS)
            latest.append(Refusal(version, cause, reason, time.time()))
            self._refusals, self._refusal_counts = tuple(latest), self._refusal_counts + Counter([cause])

    def report(self, problem: str) -> None:
        problem = problem.encode(errors="replace").decode()  # it may hold a path that is not UTF-8
        if problem and problem != self.problem:
            _log.error("model %s: %s", quote(self.name), problem)
        self.problem = problem

    def _submit_again(self, request: Request, keep_inputs: KeepInputs | None, failure: Exception | None) -> None:
        """On the thread that has fetched some of its features from a remote store."""
        try:
            if failure:
                raise failure
            self.submit(request, keep_inputs)
            return
        except Exception as error:
            request.error = request_failure(error)
        request.sink([request])

    def _remote_parts(self, newest: Retained) -> tuple[RemoteStatus, ...]:
        sets = self.features.by_key if self.features else {}
        parts = {"tables": newest.version.remote} | {FEATURE_TABLES + key: one.remote for key, one in sets.items()}
        return tuple(remote_status(part, version) for part, version in parts.items() if version)

    def _input_names(self, entry: Retained) -> frozenset[str]:
        if (names := self._known_inputs.get(entry.number)) is None:
            names = frozenset([EXCLUDE, *(tensor.name for tensor in self._inputs(entry.group))])
            self._known_inputs[entry.number] = names
        return names

    def _find(self, number: int | None) -> Retained:
        versions = self._versions
        if entry := (versions.newest if number is None else versions.by_number.get(number)):
            return entry
        if not versions.newest:
            raise UnavailableError(f"model {quote(self.name)} is not ready: {self.why_not_serving()}")
        retained = ", ".join(map(str, versions.by_number))
        raise NotFoundError(
            f"Request for unknown model: {quote(self.name)} has no version {number}; it retains {retained}"
        )

    def _inputs(self, group: SessionGroup) -> tuple[TensorMetadata, ...]:
        optional = group.optional_inputs
        if not self.features:
            return _tensors(group.inputs, optional)
        joiner = group.joiner(self.features)
        return _tensors(
            (*group.inputs, *joiner.extra_inputs.values()), {*optional, *joiner.fills, *joiner.extra_inputs}
        )

    def _status(self, versions: Versions) -> ModelStatus:
        refusals, counts = self._refusals, dict(self._refusal_counts)
        if not versions.newest:
            return ModelStatus(
                self.name,
                "failed" if self.settled else "loading",
                self.why_not_serving(),
                refusals=refusals,
                refusal_counts=counts,
                refused_versions=self._refused_versions,
                features=tuple(status() for status in self.feature_statuses),
            )
        newest = versions.newest.group
        return ModelStatus(
            self.name,
            "ready",
            self.problem,
            version=versions.newest.number,
            retained=tuple(versions.by_number),
            served_at=self._history[-1].time,
            update_lag_s=self._history[-1].lag_s,
            updates=self._updates,
            history=self._history,
            refusals=refusals,
            refusal_counts=counts,
            refused_versions=self._refused_versions,
            inputs=self._inputs(newest),
            outputs=_tensors(newest.outputs),
            shared_inputs=tuple(newest.plan.shared_inputs()),
            features=tuple(status() for status in self.feature_statuses),
            item_store=item_status(newest, versions.groups | self._closing, self._items) if self.features else None,
            keyed_inputs=tuple(newest.plan.keyed_tables),
            prediction_log=self.log.status(),
            remote=self._remote_parts(versions.newest),
            unknown_ids=dict(sum((g.unknown_ids() for g in versions.groups | self._closing), self._unknown_ids)),
            queued_requests=sum(group.queued_requests for group in versions.groups),
            table_bytes=sum(group.table_bytes for group in versions.groups),
            sessions=tuple(
                SessionStatus(
                    s.device,
                    s.placement.cpus,
                    s.placement.threads,
                    s.batches,
                    s.requests,
                    s.rows,
                    s.busy_s,
                    newest.device_bytes(s.number),
                    s.exact_rows,
                )
                for s in newest.working_sessions
            ),
            tables=tuple(
                TableStatus(name, *size, newest.tables[name].home.tier) for name, size in newest.table_sizes().items()
            ),
        )


def _history_after(history: tuple[Served, ...], versions: Versions, now: float) -> tuple[Served, ...]:
    """The same version under changed settings is no update, and one that was found at the start has no lag."""
    newest, known = max(versions.by_number), {served.version: served for served in history}
    if newest in known:
        known[newest] = replace(known[newest], reloaded_at=now)
    for number in versions.by_number.keys() - known.keys():
        written = versions.by_number[number].written
        is_update = history and number > history[-1].version
        known[number] = Served(number, now, max(0.0, now - written) if is_update else None, written)
    return tuple(known[number] for number in sorted(known)[-max(_KEPT_HISTORY, len(versions.by_number)) :])


def _is_busy(group: SessionGroup) -> bool:
    return group.queued_requests > 0 or all(session.running for session in group.sessions)


def _tensors(ports: tuple[Port, ...], optional: Collection[str] = ()) -> tuple[TensorMetadata, ...]:
    return tuple(
        TensorMetadata(port.name, port.datatype, (-1,) if port.shape is None else port.shape, port.name in optional)
        for port in ports
    )
