"""Reads a topic and publishes its updates as versions, each exactly once.

A version and its offsets are one commit, so they are stored together or not at all. The model and each feature set
have offsets of their own, and pass over the messages before them. Each commit also says from where all of them can
resume, so that a history that seldom changes does not hold the start back.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from freshrank.checkpoints.errors import CheckpointError, ConflictError
from freshrank.checkpoints.format.commit import Progress
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.features import read_inputs, set_names
from freshrank.ingest.client import TopicError
from freshrank.ingest.histories import History, ModelHistory, SetHistory
from freshrank.ingest.messages import Update, decode
from freshrank.ingest.topic import RESET_HINT, Message, Topic
from session_group.delta import nearest
from session_group.errors import DeltaError, SettingsError
from session_group.tensors import quote

Offsets = dict[int, int]
_MARK = "ingest.txt"
_MARK_TEXT = b"`freshrank ingest` keeps offsets in this model's commits. This file tells it when they have been lost.\n"
_IDLE_POLL_S = 0.1
_MESSAGE_OVERHEAD_BYTES = 1024  # so that the limit on size also bounds a crowd of tiny messages
_log = logging.getLogger("freshrank.ingest")


@dataclass(frozen=True)
class Options:
    interval_s: float
    max_bytes: int
    skip_bad: bool = False
    keep_versions: int | None = None
    untied: Collection[str] = ()


@dataclass
class Counts:
    updates: int = 0  # a step is one
    versions: int = 0
    skipped: int = 0


class _Pending(NamedTuple):
    """A message, or a whole step, that is not yet published."""

    history: History
    updates: list[Update]
    partition: int
    offset: int
    position: Offsets  # of the reader, just after it


class BadMessageError(DeltaError):
    """A message is malformed or does not fit the model."""

    place = (0, 0)  # its partition and offset


class Ingester:
    def __init__(self, model_folder: str, topic: Topic, options: Options, stopping: Callable[[], bool]) -> None:
        self.counts, self._topic, self._options, self._stopping = Counts(), topic, options, stopping
        self._model = ModelHistory(Writer(model_folder, options.keep_versions, options.untied), stopping)
        self._store = self._model.writer.folder.store
        if self._model.writer.parent is None:
            raise CheckpointError(f"{self._store} holds no version to update; publish an export first")
        keys = map(unquote, set_names(self._store.view()))
        self._sets = {key: SetHistory(self._store, key, options.keep_versions, stopping) for key in keys}
        self._generation = max((progress.generation for progress in self._stored()), default=0)
        self._resume: Offsets = {}
        self._pending: list[_Pending] = []
        self._pending_bytes = 0

    def reset(self, latest: bool) -> None:
        """Stores the topic's first or last offsets, in a version of the model that changes nothing."""
        self._topic.look_up()
        offsets = self._topic.bounds(latest)
        self._generation += 1
        version = self._model.publish(
            [], Progress(self._topic.name, self._topic.id, self._generation, offsets, offsets)
        )
        self.counts.versions += 1
        _log.info("version %d of %s records the offsets to start from: %s", version, self._store, offsets)

    def run(self, until_end: bool = False) -> None:
        """Until a stop is asked for, or with `until_end` until the topic has no more."""
        self._start()
        interval, published, since = self._options.interval_s, -math.inf, 0.0
        if until_end:  # all of it is a backlog, though its partitions may arrive apart
            published = time.monotonic()
        while not self._stopping() and not (until_end and self._topic.at_end):
            wait = published + interval - time.monotonic() if self._pending else _IDLE_POLL_S
            if message := self._topic.poll(min(max(wait, 0), _IDLE_POLL_S)):
                since = since if self._pending else time.monotonic()
                self._take(message)
            # A version is due once the interval has passed. A backlog is first read for up to one more interval.
            due = (since if message else published) + interval <= time.monotonic()
            if self._pending and (due or self._pending_bytes >= self._options.max_bytes):
                published = time.monotonic()
                self._flush(dict(self._topic.position))
        self._flush(dict(self._topic.position))

    def close(self) -> None:
        """Waits for compactions in progress."""
        for history in (self._model, *self._sets.values()):
            history.writer.close()

    def _stored(self) -> list[Progress]:
        return [history.progress for history in (self._model, *self._sets.values()) if history.progress]

    def _start(self) -> None:
        if self._model.progress is not None:
            self._topic.look_up()
        elif self._store.view().stat(_MARK):
            raise CheckpointError(f"the commits that held the offsets are no longer in {self._store}; {RESET_HINT}")
        else:
            self.reset(latest=False)
        if not self._store.view().stat(_MARK):
            self._store.create(_MARK, [_MARK_TEXT])
        for progress in (progress for progress in self._stored() if progress.generation == self._generation):
            if progress.topic != self._topic.name:
                raise TopicError(f"{self._store} is fed from topic {quote(progress.topic)}; to change, {RESET_HINT}")
            if progress.topic_id != self._topic.id:
                raise TopicError(f"topic {quote(progress.topic)} was deleted and created again; {RESET_HINT}")
            self._resume = _furthest(self._resume, progress.resume)
        with suppress(ConflictError):  # publishing deals with that; this only reads the model before the first update
            self._model.writer.head()
        self._topic.start(self._resume)
        _log.info("reading topic %s into %s from offsets %s", quote(self._topic.name), self._store, self._resume)

    def _offsets(self, history: History) -> Offsets:
        progress = history.progress
        return progress.offsets if progress and progress.generation == self._generation else {}

    def _take(self, message: Message) -> None:
        partition, offset, value = message
        try:
            updates, size = [decode(value)], len(value)
            if (step := updates[0].step_end) is not None:
                values = self._topic.join_parts(step)
                updates, size = list(map(decode, values)), sum(map(len, values))
            history = self._history_of(updates)
        except DeltaError as error:
            if not self._options.skip_bad:
                self._flush(self._topic.position | {partition: offset})
            self._refuse(partition, offset, error)
            return
        if offset >= self._offsets(history).get(partition, 0):
            self._pending.append(_Pending(history, updates, partition, offset, dict(self._topic.position)))
            self._pending_bytes += size + _MESSAGE_OVERHEAD_BYTES

    def _history_of(self, updates: list[Update]) -> History:
        keys = {update.features.key if update.features else None for update in updates}
        if len(keys) > 1 or any(update.step_end is not None for update in updates):
            raise DeltaError("the parts of a step must all change the model, or all one feature set")
        if (key := next(iter(keys), None)) is None:
            return self._model
        if key not in self._sets:
            known = [*(read_inputs(self._store) or ()), *map(unquote, set_names(self._store.view()))]
            if key not in known:
                raise DeltaError(f"the model has no input or feature set {quote(key)}; {nearest(key, known)}")
            try:
                self._sets[key] = SetHistory(self._store, key, self._options.keep_versions, self._stopping)
            except SettingsError as error:
                raise DeltaError(str(error)) from error
        return self._sets[key]

    def _flush(self, position: Offsets) -> None:
        """Publishes all that is pending, which is all before `position`."""
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        # Features go first, so that a key's row never arrives before the features that were sent before it.
        histories = sorted({each.history: None for each in pending}, key=lambda history: history is self._model)
        failure: BadMessageError | None = None
        for history in histories:
            resume = position if history is histories[-1] and not failure else self._resume
            try:
                self._publish([each for each in pending if each.history is history], position, resume)
            except BadMessageError as error:
                # The other histories still get what came before it.
                failure, places = error, [(each.partition, each.offset) for each in pending]
                pending = pending[: places.index(error.place)]
                position = pending[-1].position if pending else position
        if failure:
            raise failure
        self._resume = position

    def _publish(self, pending: list[_Pending], position: Offsets, resume: Offsets) -> None:
        """As one version if that fits, and otherwise in halves, which finds the message at fault."""
        if not pending:
            return
        history, topic = pending[0].history, self._topic
        progress = Progress(topic.name, topic.id, self._generation, _furthest(self._offsets(history), position), resume)
        try:
            version = history.publish([update for each in pending for update in each.updates], progress)
        except DeltaError as error:
            if len(pending) == 1:
                self._refuse(pending[0].partition, pending[0].offset, error)
                return
        else:
            self.counts.updates += len(pending)
            self.counts.versions += 1
            _log.debug("version %d of %s has %d updates", version, history.writer.folder.store, len(pending))
            return
        half = len(pending) // 2
        self._publish(pending[:half], pending[half - 1].position, self._resume)
        self._publish(pending[half:], position, resume)

    def _refuse(self, partition: int, offset: int, error: DeltaError) -> None:
        where = f"topic {quote(self._topic.name)}, partition {partition}, offset {offset}"
        if not self._options.skip_bad:
            failure = BadMessageError(f"bad message at {where}: {error}; --skip-bad passes over such messages")
            failure.place = partition, offset
            raise failure from error
        self.counts.skipped += 1
        _log.warning("skipped the message at %s, which makes %d: %s", where, self.counts.skipped, error)


def _furthest(one: Mapping[int, int], other: Mapping[int, int]) -> Offsets:
    return {partition: max(one.get(partition, 0), other.get(partition, 0)) for partition in sorted({*one, *other})}
