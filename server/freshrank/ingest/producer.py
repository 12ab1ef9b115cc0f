"""The trainer's side of a topic."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from freshrank.checkpoints.publishing.arrays import as_array, as_keys
from freshrank.ingest import messages
from freshrank.ingest.client import TopicError, connect, library
from freshrank.ingest.messages import MAX_STEP_BYTES, PART_HEADER, Features, Place, TableRows, Update
from session_group.delta import count_bad_values
from session_group.errors import DeltaError
from session_group.tensors import quote

_DEFAULTS = {"message.max.bytes": 1_000_000, "message.timeout.ms": 60_000, "linger.ms": 0}
_ENVELOPE_BYTES = 512  # of a message's limit, for Kafka's own framing and the header


class KafkaProducer:
    """Sends updates to a topic that `freshrank ingest` reads. Calls from several threads take turns.

    Each call returns once the brokers have all that it sent. An update is published whole or not at all, and is sent
    in parts if it is larger than a message may be.

    Args:
        brokers: HOST:PORT, or several with commas between them.
        topic: One model's topic.
        partition: Where all messages go, which keeps them in order.
        properties: librdkafka's, such as those for TLS and SASL. `message.max.bytes` must be within the topic's limit.
    """

    def __init__(
        self, brokers: str, topic: str, *, partition: int = 0, properties: Mapping[str, Any] | None = None
    ) -> None:
        self._topic, self._partition, self._lock, self._trouble = topic, partition, threading.Lock(), ""
        chosen = {**_DEFAULTS, **(properties or {}), "enable.idempotence": True, "error_cb": self._note}
        self._client = connect(library().Producer, brokers, chosen)
        self._limit = int(str(chosen["message.max.bytes"])) - _ENVELOPE_BYTES

    def update(
        self,
        rows: Mapping[str, tuple[Any, Any]] | None = None,
        *,
        removed: Mapping[str, Any] | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> None:
        """Sends a change to the model. The arguments are those of `Publisher.update`."""
        self._send_whole(_encoded(_model_update(rows or {}, removed or {}, weights or {})))

    def update_features(self, key: str, keys: Any, columns: Mapping[str, Any] | None = None, removed: Any = ()) -> None:
        """Sends a change to the features of the input `key`. The rest is as for `FeaturePublisher.update`."""
        cells = {name: _column(name, given) for name, given in ({} if columns is None else columns).items()}
        features = Features(key, _keys("keys", keys), cells, _keys("removed", removed))
        value = _encoded(Update(features=features))
        for name, column in cells.items():
            if _count(column) != _count(features.keys):
                raise DeltaError(f"column {quote(name)} has {_count(column)} values for {_count(features.keys)} keys")
        messages.decode(value)  # raises for a cell that `ingest` could not read
        self._send_whole(value)

    def stage(
        self,
        rows: Mapping[str, tuple[Any, Any]] | None = None,
        *,
        removed: Mapping[str, Any] | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> list[Place]:
        """Sends a change that counts only once `end_step` is given the result, by this producer or another."""
        return self._send_parts(_encoded(_model_update(rows or {}, removed or {}, weights or {})))

    def end_step(self, staged: Iterable[Sequence[Place]]) -> None:
        """Ends a training step: these results of `stage` go into one version, in this order."""
        try:
            messages.decode(value := _encoded(Update(step_end=[list(places) for places in staged])))
        except (DeltaError, TypeError) as error:
            raise DeltaError("end_step takes a list of what `stage` returned") from error
        self._send([value], [])

    def close(self) -> None:
        """Drops the connections. Nothing is left to send."""
        with self._lock:
            self._client = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_whole(self, value: bytes) -> None:
        if len(value) <= self._limit:
            self._send([value], [])
        else:
            self.end_step([self._send_parts(value)])

    def _send_parts(self, value: bytes) -> list[Place]:
        parts = (value[start : start + self._limit] for start in range(0, len(value), self._limit))
        return self._send(parts, [(PART_HEADER, b"")])

    def _send(self, values: Iterable[bytes], headers: list[tuple[str, bytes]]) -> list[Place]:
        places: list[Place] = []
        failures = []

        def delivered(error: Any, message: Any) -> None:
            if error:
                failures.append(error)
            else:
                places.append((message.partition(), message.offset()))

        with self._lock:
            if (client := self._client) is None:
                raise TopicError("the producer is closed")
            self._trouble = ""
            try:
                for count, value in enumerate(values, 1):
                    client.produce(
                        self._topic, value, partition=self._partition, headers=headers, on_delivery=delivered
                    )
                    if not count % 64:  # which bounds the client's queue
                        client.flush()
                    if failures:
                        break
            except library().KafkaException as error:
                failures.append(error.args[0])
            client.flush()
            for failure in failures[:1]:
                too_large = failure.code() == library().KafkaError.MSG_SIZE_TOO_LARGE
                hint = "set the property message.max.bytes to the topic's limit" if too_large else self._trouble
                where = f"topic {quote(self._topic)}, partition {self._partition}"
                raise TopicError(f"Kafka did not confirm an update to {where}: {failure.str()}{hint and '; '}{hint}")
        return sorted(places)

    def _note(self, error: Any) -> None:
        if error.code() != library().KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error.str()


def _encoded(update: Update) -> bytes:
    try:
        value = messages.encode(update)
    except (TypeError, OverflowError, UnicodeError) as error:
        raise DeltaError(f"the update holds something other than numbers, strings and lists: {error}") from error
    if len(value) > MAX_STEP_BYTES:
        raise DeltaError(f"the update has {len(value)} bytes; the limit is {MAX_STEP_BYTES}: publish a whole export")
    return value


def _model_update(rows: Mapping[str, Any], removed: Mapping[str, Any], weights: Mapping[str, Any]) -> Update:
    tables = {}
    for name, pair in rows.items():
        what = f"table {quote(name)}"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DeltaError(f"{what}: rows are given as a pair (ids, values), not as {type(pair).__name__}")
        tables[name] = TableRows(_keys(what, pair[0]), _values(what, pair[1]))
    return Update(
        tables,
        {name: _keys(f"the removed keys of {quote(name)}", keys) for name, keys in removed.items()},
        {name: _values(f"weight {quote(name)}", values) for name, values in weights.items()},
    )


def _keys(what: str, given: Any) -> messages.Keys:
    keys = as_keys(what, given)
    return keys.tolist() if keys.dtype == object else messages.pack(keys)


def _values(what: str, given: Any) -> messages.Packed:
    """What would stop `ingest`, and can be seen without the model, is refused here."""
    if (array := as_array(what, given)).dtype.kind not in "biuf":
        raise DeltaError(f"{what}: the values are {array.dtype}, not numbers")
    if count := count_bad_values(array):
        raise DeltaError(f"{what}: {count} values are not finite or are too large")
    return messages.pack(array)


def _column(name: str, given: Any) -> list[Any] | messages.Packed:
    if not isinstance(given, list | tuple):
        if not (given := as_array(f"column {quote(name)}", given)).ndim:
            raise DeltaError(f"column {quote(name)} is a single value; give one for each key")
        if given.dtype.kind in "biuf":
            return messages.pack(given)
    return [_cell(cell) for cell in given]


def _count(given: list[Any] | messages.Packed) -> int:
    return len(given) if isinstance(given, list) else given.shape[0]


def _cell(given: Any) -> Any:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, list | tuple):
        return [_cell(item) for item in given]
    return given.decode() if isinstance(given, bytes) else given
