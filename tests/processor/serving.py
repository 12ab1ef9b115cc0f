"""What the tests of updates have in common. The model is `m`, and is `echo` unless a test says otherwise."""

import threading
import time
from contextlib import contextmanager
from functools import partial

import numpy as np

from freshrank.checkpoints.format.commit import commit_name, encode_delta
from freshrank.checkpoints.publishing import compaction
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.location import open_store
from session_group.delta import Delta, Rows
from tests.support.calls import call, until
from tests.support.models import Net, echo, weights_of, with_weights

FIRST = weights_of(echo())["table"]


class Served:
    def __init__(self, processor):
        self.processor = processor

    def status(self, model="m"):
        return next((status for status in self.processor.status() if status.name == model), None)

    def settle(self):
        until(lambda: (found := self.processor.status()) and all(status.state != "loading" for status in found))

    def reach(self, version, model="m"):
        try:
            until(lambda: (status := self.status(model)) and status.version == version, 30)
        except AssertionError:
            raise AssertionError(f"version {version} is not served: {self.status(model)}") from None

    def refusal(self, version, model="m"):
        return until(lambda: [found for found in self.status(model).refusals if found.version == version], 20)[-1]

    def ask(self, inputs, model="m", **options):
        return call(partial(self.processor.submit, model), inputs, **options)

    def look_up(self, *ids, **options):
        return self.ask({"id": np.array(ids, object if isinstance(ids[0], str) else np.int64)}, **options)

    def values(self, *ids, **options):
        """The first column of some rows."""
        return self.look_up(*ids, **options)["rows"][:, 0].tolist()


def rows(values):
    """For `Publisher.update`: fills the row of each id or key with one number."""
    return {"table": (list(values), np.repeat(np.array([*values.values()], np.float32)[:, None], 4, 1))}


def filled(value, rows=16):
    return with_weights(echo(rows), table=np.full((rows, 4), value, np.float32))


def logarithm():
    """Finite only while the table and `gain` are positive."""
    net = Net()
    looked_up = net.Gather(net.constant(np.ones((64, 4)), np.float32, "table"), net.input("id", np.int64, "batch"))
    return net.model(rows=net.Log(net.Mul(looked_up, net.constant(np.ones(4), np.float32, "gain"))))


def shifted():
    """Looks up id + `offset`, a constant that becomes part of the plan."""
    net = Net()
    ids = net.Add(net.input("id", np.int64, "batch"), net.constant([0], name="offset"))
    return net.model(rows=net.Gather(net.constant(FIRST, np.float32, "table"), ids))


def gain(value):
    return {"gain": np.full(4, value, np.float32)}


def roll_back(folder, version):
    return Writer(folder, None).rollback(version)


def compact(folder, keep, newest=False, guards=False):
    return compaction.compact(ModelFolder(open_store(folder)), keep, newest=newest, guards=guards)


def row_delta(ids, values, table="table", size=16):
    return Delta({table: Rows(np.array(ids, np.int64), np.array(values, np.float32), size)})


def craft(folder, version, parent, delta, parent_id=None):
    """Writes a commit with sound checksums and none of the Publisher's checks."""
    opened = ModelFolder(open_store(folder))
    parent_id = parent_id or opened.content_id(opened.list(), parent)
    assert opened.store.create(commit_name(version), encode_delta(version, parent, parent_id, time.time(), delta)[1])


def zero_tail(path):
    """Returns what the file held."""
    data = path.read_bytes()
    path.write_bytes(data[:-16] + bytes(16))
    return data


def snapshot_of(folder, version):
    opened = ModelFolder(open_store(folder))
    return folder / "snapshots" / opened.content_id(opened.list(), version)


@contextmanager
def traffic(*calls):
    """Repeats each call on a thread of its own, and yields their results. Any failure fails the block."""
    results, errors, stop = [], [], threading.Event()

    def repeat(one):
        try:
            results.append(one())
            while not stop.wait(0.001):
                results.append(one())
            results.append(one())
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=(one,), name="caller") for one in calls]
    for thread in threads:
        thread.start()
    try:
        until(lambda: results or errors)
        yield results
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
