"""A topic of three partitions with the model that it feeds, and ways to run `ingest` on them."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import onnx
from confluent_kafka import Producer
from onnx import numpy_helper

from freshrank import KafkaProducer
from freshrank.ingest.ingester import Ingester, Options
from freshrank.ingest.topic import Topic
from tests.checkpoints.models import opened, restore, state
from tests.support.calls import until

PASSWORD = "correct=horse#1"


def user_row(row, value):
    return {"rows": {"user": {"ids": [row], "values": [[value] * 4]}}}


def prices(keys, values):
    return {"features": {"key": "user_id", "keys": keys, "columns": {"price": values}}}


def features(folder):
    """The newest version of the features of `user_id`, by key and column."""
    with tempfile.TemporaryDirectory() as scratch:
        base = restore(f"{folder}/features/user_id", None, scratch)
        tables = {each.name: numpy_helper.to_array(each) for each in onnx.load(base.path).graph.initializer}
    vocabulary = base.vocabularies["user_id"]
    return {
        key: {name.removeprefix("column/"): table[row].ravel().tolist() for name, table in tables.items()}
        for key, row in zip(vocabulary.keys.tolist(), vocabulary.rows.tolist(), strict=True)
    }


def newest(folder):
    """The header of the newest commit."""
    model = opened(folder)
    return model.read(lambda listing: model.header(listing, max(listing.commits)))


class Feed(ExitStack):
    def __init__(self, broker, folder):
        super().__init__()
        self.broker, self.folder, self.topic = broker, folder, broker.create_topic(3)
        self._raw = None

    def send(self, *messages, partition=0):
        """As a program in another language would."""
        self._raw = self._raw or Producer({"bootstrap.servers": self.broker.address, "log_level": 2, "linger.ms": 0})
        for message in messages:
            value = json.dumps(message).encode() if isinstance(message, dict) else message
            self._raw.produce(self.topic, value, partition=partition)
        assert self._raw.flush(60) == 0

    def reconnect(self):
        self._raw = None

    def producer(self, **options):
        return self.enter_context(KafkaProducer(self.broker.address, self.topic, **options))

    def ingester(self, stopping=lambda: False, interval_s=60, max_bytes=2**25, **options):
        topic = self.enter_context(closing(Topic(self.broker.address, self.topic, {}, stopping)))
        ingester = Ingester(str(self.folder), topic, Options(interval_s, max_bytes, **options), stopping)
        return self.enter_context(closing(ingester))

    def drain(self, **options):
        """Reads the topic to its end, as a new process would, and returns the counts."""
        (ingester := self.ingester(**options)).run(until_end=True)
        return ingester.counts

    def spawn(self, *flags, address=None):
        """The command. Its `log()` gives what it has written so far."""
        command = [sys.executable, "-m", "freshrank", "ingest", self.folder, f"--topic={self.topic}", *flags]
        log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        process = subprocess.Popen([*command, f"--brokers={address or self.broker.address}"], stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        process.log = lambda: Path(log.name).read_text()
        return process

    def start(self, *flags, **options):
        process = self.spawn(*flags, **options)
        until(lambda: "reading topic" in process.log() or process.poll() is not None)
        assert process.poll() is None, process.log()
        return process

    def await_offset(self, offset, partition=0):
        until(lambda: newest(self.folder).ingest.offsets.get(partition, 0) >= offset)

    def users(self, version=None):
        return state(self.folder, version)[0]["user"][:, 0].tolist()
