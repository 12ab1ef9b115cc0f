"""Every reader succeeds, whichever of its reads a compaction comes before."""

import itertools
import shutil

import numpy as np
import pytest

from freshrank import FreshrankError, Publisher
from freshrank.checkpoints.publishing import compaction
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.history import read_history
from freshrank.checkpoints.storage import local
from session_group.stored import Stored
from tests.checkpoints.models import compact, kind, opened, ranker, ranker_weights

KEYS = {"user_id": [10, 11, 12]}
READS = [(local.LocalStore, "read"), (local.LocalStore, "blocks"), (local._LocalView, "names"), (Stored, "read")]


@pytest.fixture
def export(tmp_path):
    """Its table `user` is large enough to lie in a file of its own."""
    return ranker(tmp_path / "first.onnx", ranker_weights(users=300))


@pytest.fixture
def history(tmp_path, export):
    """Version N has N in the row of key 10."""
    publisher = Publisher(tmp_path / "history")
    publisher.publish(export, keys=KEYS)
    for version in range(2, 6):
        publisher.update({"user": ([10], [[version] * 4])})
    return tmp_path / "history"


def resume(folder, _):
    assert Publisher(folder).resume() == 5


def update(folder, _):
    assert opened(folder).read_commit(Publisher(folder).update()).parent == 5


def publish(folder, export):
    assert kind(folder, Publisher(folder).publish(export, keys=KEYS)) == "delta"


def publish_without_keys(folder, export):
    with pytest.raises(FreshrankError, match="give its keys"):
        Publisher(folder).publish(export)


def evict(folder, _):
    assert Publisher(folder).evict(norm_below=9)["user_id"].tolist() == [11, 12]


def roll_back(folder, _):
    assert Writer(folder, None).rollback(4) == 6


def list_history(folder, _):
    entries = read_history(opened(folder))
    assert [entry.version for entry in entries] in ([1, 2, 3, 4, 5], [4, 5])
    assert not any(entry.problem for entry in entries)


def compact_more(folder, _):
    compact(opened(folder), 1)
    assert (opened(folder).list().versions, len(list(folder.glob("snapshots/*")))) == ([5], 1)


def compact_less(folder, _):
    compact(opened(folder), 3)
    versions = opened(folder).list().versions
    assert (versions[-2:], len(list(folder.glob("snapshots/*")))) == ([4, 5], 1)


@pytest.mark.parametrize(
    "reader",
    [resume, update, publish, publish_without_keys, evict, roll_back, list_history, compact_more, compact_less],
)
def test_a_reader_outlives_a_compaction(history, folder, export, reader, monkeypatch):
    countdown = [-1]

    def interrupted(read):
        def wrapper(*arguments):
            countdown[0] -= 1
            if countdown[0] == 0:
                compact(opened(folder), 2)
            return read(*arguments)

        return wrapper

    for owner, name in READS:
        monkeypatch.setattr(owner, name, interrupted(getattr(owner, name)))
    for step in itertools.count(1):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(history, folder)
        countdown[0] = step
        reader(folder, export)
        if countdown[0] > 0:
            break
    assert step > 4


def test_an_overtaken_compaction_does_not_chase_the_newer_versions(history, monkeypatch):
    """Whenever it is about to write a snapshot, the trainer and another compaction get ahead of it."""
    publisher, staging, overtaken = Publisher(history), compaction.staging, []

    def overtake(store):
        assert not overtaken
        with monkeypatch.context() as patch:
            patch.setattr(compaction, "staging", staging)
            overtaken.extend(publisher.update({"user": ([10], np.full((1, 4), len(overtaken)))}) for _ in range(3))
            compact(opened(history), 3)
        return staging(store)

    monkeypatch.setattr(compaction, "staging", overtake)
    assert compact(opened(history), 1) == compaction.Compaction()
    assert opened(history).list().versions == overtaken == [6, 7, 8]
