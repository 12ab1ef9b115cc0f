import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from freshrank import ConflictError, Publisher
from freshrank.checkpoints.publishing import compaction
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.storage.local import LocalStore
from tests.checkpoints.models import assert_holds, compact, opened, ranker, ranker_weights, state, zero_tail


def advance(publisher, count):
    """Each version writes its own number into row 0."""
    for _ in range(count):
        publisher.update({"user": ([0], [[publisher.version + 1] * 4])})


def marks(folder):
    return {version: state(folder, version)[0]["user"][0, 0] for version in opened(folder).list().versions}


def test_the_last_32_versions_stay_restorable(publisher, folder):
    advance(publisher, 49)
    result = compact(opened(folder))
    assert (result.snapshots, result.pruned) == ([19], list(range(1, 19)))
    assert marks(folder) == {version: version for version in range(19, 51)}
    assert len(list(folder.glob("snapshots/*"))) == 1
    assert compact(opened(folder)) == compaction.Compaction()
    assert publisher.update() == 51


def test_a_snapshot_of_the_newest_version_leaves_the_longer_way_open(publisher, folder):
    advance(publisher, 4)
    model = opened(folder)
    stamp = model.list().stamp(5)
    assert compact(model, newest=True).snapshots == [5]
    assert model.list().stamp(5) == stamp
    nearest, longest = (model.chain(model.list(), 5, longest=longest) for longest in (False, True))
    assert (nearest.base, nearest.deltas, longest.base, longest.deltas) == (5, [], 1, [2, 3, 4, 5])


def test_the_target_of_a_kept_rollback_stays(publisher, folder):
    advance(publisher, 9)
    Writer(folder, None).rollback(3)
    advance(Publisher(folder), 1)
    compact(opened(folder), keep=4)
    assert marks(folder) == {3: 3, 9: 9, 10: 10, 11: 3, 12: 12}
    advance(Publisher(folder), 2)
    compact(opened(folder), keep=2)
    assert marks(folder) == {13: 13, 14: 14}
    assert len(list(folder.glob("snapshots/*"))) == 1


def test_a_rollback_that_arrives_during_a_compaction_keeps_its_target(publisher, folder, monkeypatch):
    advance(publisher, 9)
    put, pending = compaction.put_snapshot, [3]

    def put_after_a_rollback(*arguments):
        if pending:
            Writer(folder, None).rollback(pending.pop())
        return put(*arguments)

    monkeypatch.setattr(compaction, "put_snapshot", put_after_a_rollback)
    compact(opened(folder), keep=2)
    assert marks(folder) == {3: 3, 9: 9, 10: 10, 11: 3}


def test_hand_dropped_folders_and_other_files_are_never_deleted(folder):
    ranker(folder / "1" / "model.onnx")
    (folder / "config.yaml").touch()
    advance(Publisher(folder), 5)
    compact(opened(folder), keep=1)
    assert sorted(path.name for path in folder.iterdir()) == ["1", "6.safetensors", "config.yaml", "snapshots"]
    assert_holds(folder, ranker_weights(), 1)


def test_the_last_sound_version_is_kept_behind_damaged_ones(publisher, folder):
    advance(publisher, 9)
    zero_tail(folder / "6.safetensors")
    assert compact(opened(folder), keep=2, newest=True).pruned == [1, 2, 3, 4]
    assert state(folder, 5)[0]["user"][0, 0] == 5


def test_a_damaged_snapshot_is_written_again_before_its_history_goes(publisher, folder):
    advance(publisher, 4)
    compact(opened(folder), newest=True)
    zero_tail(folder / "snapshots" / opened(folder).read_commit(5).content_id / "model.onnx")
    compact(opened(folder), keep=1)
    assert marks(folder) == {5: 5}


def test_only_old_leftovers_of_killed_writers_are_swept(publisher, folder):
    old = [folder / ".freshrank-a", folder / "snapshots" / ("a" * 32) / "model.onnx"]
    young = [folder / ".freshrank-b", folder / "snapshots" / ("b" * 32) / "model.onnx"]
    for path in old + young:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for path in {*folder.rglob("*")}.difference(young):
        os.utime(path, (0, 0))
    compact(opened(folder))
    assert [path.exists() for path in old + young] == [False, False, True, True]
    assert_holds(folder, ranker_weights())


def test_a_snapshot_can_be_deleted_while_another_compaction_writes_it_again(tmp_path, monkeypatch):
    store, remove = LocalStore(tmp_path), os.rmdir

    def write(text):
        (source := tmp_path / "staged").mkdir()
        (source / "manifest.json").write_text(text)
        store.put_folder("snapshots/a", source, "manifest.json")

    write("first")
    monkeypatch.setattr(os, "rmdir", lambda *arguments, **named: (write("second"), remove(*arguments, **named)))
    store.delete(["snapshots/a"])
    assert (store.view().names(), store.read("snapshots/a/manifest.json")) == (["snapshots"], b"second")


def test_a_stale_publisher_cannot_take_a_pruned_number(publisher, folder):
    advance(Publisher(folder), 5)
    compact(opened(folder), keep=1)
    with pytest.raises(ConflictError):
        publisher.update()


@pytest.mark.parametrize(("keep", "oldest"), [(8, 57), (None, 1)])
def test_the_publisher_compacts_by_policy_behind_the_kept_versions(folder, export, monkeypatch, keep, oldest):
    monkeypatch.setattr(compaction, "_MIN_COMMITS", 40)
    with Publisher(folder, keep_versions=keep, compaction_guards=False) as publisher:
        publisher.publish(export)
        advance(publisher, 31)
        publisher.close()
        assert opened(folder).list().versions[0] == 1
        advance(publisher, 32)
    model = opened(folder)
    assert model.list().versions == list(range(oldest, 65))
    assert model.chain(model.list(), 64).base == oldest


def test_compactions_are_safe_beside_a_publisher_and_a_reader(publisher, folder):
    advance(publisher, 1)
    done = threading.Event()

    def compact_often(keep):
        while not done.is_set():
            compact(opened(folder), keep)

    def read():
        while not done.is_set():
            newest = opened(folder).list().versions[-1]
            assert Publisher(folder).resume() >= newest

    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(compact_often, 3), pool.submit(compact_often, 6), pool.submit(read)]
        try:
            advance(publisher, 200)
        finally:
            done.set()
        for other in others:
            other.result()
    assert [state(folder, version)[0]["user"][0, 0] for version in (200, 201, 202)] == [200, 201, 202]
    assert opened(folder).list().versions[0] > 1
