"""Reads one topic from given offsets. It joins no consumer group and commits nothing to Kafka."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from freshrank.ingest.client import TopicError, connect, library
from freshrank.ingest.messages import MAX_STEP_BYTES, PART_HEADER, Place
from session_group.errors import DeltaError
from session_group.tensors import quote

kafka = library()
RESET_HINT = "publish a whole export if updates were lost, then run once with --reset-to earliest or latest"
_CHECK_INTERVAL_S = 5  # between looks for new partitions, or for a new topic of the same name
_KEPT_PART_BYTES = 128 * 2**20
_PART_OVERHEAD_BYTES = 256
_POLL_S = 0.1
_REQUEST_TIMEOUT_S = 5
_WARNING_INTERVAL_S = 30
_Code = kafka.KafkaError
_REFUSALS = {_Code._AUTHENTICATION, _Code.TOPIC_AUTHORIZATION_FAILED, _Code.TOPIC_EXCEPTION}
_DEFAULTS = {
    "group.id": "freshrank-ingest",  # the library wants one
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "reconnect.backoff.max.ms": 2000,
}
_FIXED = {"enable.auto.commit": False, "auto.offset.reset": "error", "enable.partition.eof": True, "check.crcs": True}
_log = logging.getLogger("freshrank.ingest")


class StoppedError(Exception):
    """A stop was asked for during a wait."""


class Message(NamedTuple):
    partition: int
    offset: int
    value: bytes


class Topic:
    """For one thread. While no broker answers it warns and waits, until `stopping` returns true."""

    def __init__(self, brokers: str, name: str, properties: Mapping[str, str], stopping: Callable[[], bool]) -> None:
        self.name, self.id, self._stopping = name, "", stopping
        self.position: dict[int, int] = {}  # for each partition, the offset after all that `poll` has passed
        self._partitions: set[int] = set()
        self._ended: set[int] = set()
        self._parts: dict[Place, bytes] = {}  # as read, oldest first
        self._part_bytes = 0
        self._errors: list[Any] = []
        self._warned = self._checked = -math.inf
        self._check: Future[Any] | None = None
        shared = {**properties, "error_cb": self._errors.append}
        self._admin = connect(kafka.admin.AdminClient, brokers, shared)
        self._consumer = connect(kafka.Consumer, brokers, _DEFAULTS | shared | _FIXED)
        # A step's end is what commits its parts, so another producer's open transaction need not hide them.
        for_parts = _DEFAULTS | shared | _FIXED | {"isolation.level": "read_uncommitted", "fetch.wait.max.ms": 10}
        self._connect_for_parts = partial(connect, kafka.Consumer, brokers, for_parts)
        self._part_reader: Any = None

    @property
    def at_end(self) -> bool:
        """Whether every partition has been read to its end at some time."""
        return self._ended >= self._partitions

    def look_up(self) -> None:
        description = self._ask(self._describe)
        self.id, self._partitions = str(description.topic_id), {each.id for each in description.partitions}

    def bounds(self, latest: bool) -> dict[int, int]:
        """Each partition's first offset, or the one after its last."""
        wanted = kafka.admin.OffsetSpec.latest() if latest else kafka.admin.OffsetSpec.earliest()

        def ask(partition: int) -> int:
            request = {kafka.TopicPartition(self.name, partition): wanted}
            answer = self._ask(lambda: _only(self._admin.list_offsets(request, request_timeout=_REQUEST_TIMEOUT_S)))
            return int(answer.offset)

        return {partition: ask(partition) for partition in sorted(self._partitions)}

    def start(self, offsets: Mapping[int, int]) -> None:
        self.position = dict.fromkeys(self._partitions, 0) | dict(offsets)
        self._consumer.assign([kafka.TopicPartition(self.name, *place) for place in self.position.items()])

    def poll(self, timeout_s: float) -> Message | None:
        """The next message that is not a part, if one comes in time."""
        self._watch()
        if (event := self._consumer.poll(timeout_s)) is None:
            return None
        partition, offset = event.partition(), event.offset()
        if error := event.error():
            if error.code() == _Code._PARTITION_EOF:
                self._ended.add(partition)
                # Transactions leave offsets that no message has.
                self.position[partition] = max(self.position[partition], offset)
            elif error.code() == _Code._AUTO_OFFSET_RESET:
                raise self._lost(partition)
            else:
                self._errors.append(error)
            return None
        if offset < self.position[partition]:  # the brokers lost messages that were read, and reused their offsets
            raise self._lost(partition)
        self.position[partition], value = offset + 1, event.value() or b""
        if not _is_part(event):
            return Message(partition, offset, value)
        self._parts[partition, offset] = value
        self._part_bytes += len(value) + _PART_OVERHEAD_BYTES
        while self._part_bytes > _KEPT_PART_BYTES:
            self._take(next(iter(self._parts)))
        return None

    def join_parts(self, updates: Sequence[Sequence[Place]]) -> list[bytes]:
        """The values of a step's updates. Parts that `poll` has not reached, or no longer keeps, are fetched."""
        wanted, size = sorted(place for places in updates for place in places), 0
        if len(set(wanted)) < len(wanted):
            raise DeltaError("the step names a part twice")
        parts: dict[Place, bytes] = {}
        reading: Place | None = None
        try:
            for place in wanted:
                if place in self._parts:
                    parts[place] = self._take(place)
                else:
                    parts[place], reading = self._fetch(place, reading), place
                if (size := size + len(parts[place])) > MAX_STEP_BYTES:
                    raise DeltaError(f"the step has over {MAX_STEP_BYTES} bytes; publish a whole export")
        finally:
            if self._part_reader is not None:
                self._part_reader.unassign()
        return [b"".join(parts.pop(place) for place in places) for places in updates]

    def close(self) -> None:
        for consumer in (self._consumer, self._part_reader):
            if consumer is not None:
                consumer.close()

    def _take(self, place: Place) -> bytes:
        self._part_bytes -= len(value := self._parts.pop(place)) + _PART_OVERHEAD_BYTES
        return value

    def _fetch(self, place: Place, last: Place | None) -> bytes:
        """`last` is the part that was fetched just before, if any."""
        partition, offset = place
        missing = DeltaError(f"the step names offset {offset} of partition {partition}, where the topic has no part")
        if partition not in self._partitions and partition not in (
            each.id for each in self._ask(self._describe).partitions
        ):
            raise missing
        if self._part_reader is None:
            self._part_reader = self._connect_for_parts()
        if last != (partition, offset - 1):
            self._part_reader.assign([kafka.TopicPartition(self.name, partition, offset)])
        while True:
            if (event := self._part_reader.poll(_POLL_S)) is None:
                self._go_on_waiting()
            elif not (error := event.error()):
                if event.offset() != offset or not _is_part(event):
                    raise missing
                return bytes(event.value() or b"")
            elif error.code() in (_Code._PARTITION_EOF, _Code._AUTO_OFFSET_RESET):
                raise missing
            else:
                self._errors.append(error)

    def _lost(self, partition: int) -> TopicError:
        self._require_same(self._ask(self._describe))
        first, end = self.bounds(latest=False)[partition], self.bounds(latest=True)[partition]
        offset = self.position[partition]
        cause = "retention has deleted" if offset < first else "the brokers have lost"
        return TopicError(
            f"topic {quote(self.name)}, partition {partition}: offset {offset} is next, but {cause} messages, and the "
            f"partition now starts at {first} and ends at {end}; {RESET_HINT}"
        )

    def _watch(self) -> None:
        """Never waits."""
        self._report()
        if self._check is None:
            if time.monotonic() > self._checked + _CHECK_INTERVAL_S:
                self._check = self._describe()
        elif self._check.done():
            check, self._check, self._checked = self._check, None, time.monotonic()
            self._admin.poll(0)
            try:
                self._require_same(description := check.result())
            except kafka.KafkaException as error:
                self._errors.append(error.args[0])
                return
            for partition in {each.id for each in description.partitions} - self._partitions:
                self._partitions.add(partition)
                if partition not in self.position:
                    self.position[partition] = 0
                    self._consumer.incremental_assign([kafka.TopicPartition(self.name, partition, 0)])

    def _require_same(self, description: Any) -> None:
        if str(description.topic_id) != self.id:
            raise TopicError(f"topic {quote(self.name)} was deleted and created again; {RESET_HINT}")

    def _describe(self) -> Future[Any]:
        topics = kafka.TopicCollection([self.name])
        return _only(self._admin.describe_topics(topics, request_timeout=_REQUEST_TIMEOUT_S))

    def _ask(self, request: Callable[[], Future[Any]]) -> Any:
        while True:
            answer, again = request(), time.monotonic() + 1
            while not wait([answer], _POLL_S).done:
                self._go_on_waiting()
            try:
                return answer.result()
            except kafka.KafkaException as error:
                if error.args[0].code() == _Code.UNKNOWN_TOPIC_OR_PART and not self.id:
                    raise TopicError(f"Kafka has no topic {quote(self.name)}; create it first") from None
                self._errors.append(error.args[0])
            while time.monotonic() < again:
                self._go_on_waiting()
                time.sleep(_POLL_S)

    def _go_on_waiting(self) -> None:
        self._admin.poll(0)
        self._report()
        if self._stopping():
            raise StoppedError

    def _report(self) -> None:
        while self._errors:
            error = self._errors.pop(0)
            if error.fatal() or error.code() in _REFUSALS:
                raise TopicError(f"Kafka refuses to serve topic {quote(self.name)}: {error.str()}")
            if time.monotonic() > self._warned + _WARNING_INTERVAL_S:
                self._warned = time.monotonic()
                _log.warning("trouble with Kafka, so trying again: %s", error.str())


def _only(futures: Mapping[Any, Future[Any]]) -> Future[Any]:
    return next(iter(futures.values()))


def _is_part(event: Any) -> bool:
    return any(name == PART_HEADER for name, _ in event.headers() or ())
