import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from onnx import helper

from freshrank import ConflictError, Publisher
from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.storage.local import LocalStore
from session_group.errors import CapacityError, DeltaError, SettingsError
from tests.checkpoints.models import assert_holds, opened, ranker, ranker_weights, run, save, scores, state, zero_tail

ROW = [1.0, 2.0, 3.0, 4.0]


def test_a_cold_reader_gets_the_scores_of_the_trainers_own_export(publisher, folder, weights, tmp_path):
    weights["item"][[4, 1]] = ROW
    assert publisher.update(rows={"item": ([4, 1], [ROW, ROW])}) == 2
    weights["dense"] *= 2
    weights["item"][1] = -1
    assert Publisher(folder).update({"item": ([1], -np.ones((1, 4)))}, weights={"dense": weights["dense"]}) == 3
    np.testing.assert_equal(scores(folder), run(ranker(tmp_path / "own.onnx", weights)))


@pytest.mark.parametrize(
    "ids", [[3, 1], (3, 1), range(3, 0, -2), np.array([3, 1], np.uint8), np.array([[3], [1]], ">i4"), [np.int32(3), 1]]
)
def test_ids_and_values_are_taken_as_they_come(publisher, folder, weights, ids):
    values = np.arange(8.0).reshape(4, 2).T
    publisher.update({"item": (ids, values), "item_bias": (ids, [5, 6]), "user": ([], [])})
    weights["item"][[3, 1]], weights["item_bias"][[3, 1], 0] = values, [5, 6]
    assert_holds(folder, weights)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rows": {"item": ([1, 2, 3], [ROW, ROW])}}, "3 ids come with 2 rows"),
        ({"rows": {"item": ([1, 1], [ROW, ROW])}}, "id 1 is given more than once"),
        ({"rows": {"item": ([1], [[np.nan] * 4])}}, "not finite"),
        ({"rows": {"item": ([1], [[1e38] * 4])}}, "1e\\+38"),
        ({"rows": {"item": ([1], [[1e300] * 4])}}, "not finite"),
        ({"rows": {"item": ([1], [[1, 2, 3]])}}, r"\[1, 3\], but \[1, 4\]"),
        ({"rows": {"item": ([1, 2], [ROW, [1]])}}, "not a rectangular array"),
        ({"rows": {"itme": ([1], [ROW])}}, 'did you mean "item"'),
        ({"rows": {"item": ([-1], [ROW])}}, "id -1 is outside"),
        ({"rows": {"item": ([1.5], [ROW])}}, "not float"),
        ({"rows": {"item": ([True], [ROW])}}, "not bool"),
        ({"rows": {"item": (["a"], [ROW])}}, "row numbers are needed"),
        ({"rows": {"item": ([2**63], [ROW])}}, "does not fit int64"),
        ({"rows": {"item": ([2**63 - 1], [ROW])}}, "cannot grow"),
        ({"rows": {"item": np.ones((2, 4))}}, r"a pair \(ids, values\)"),
        ({"rows": {"dense": ([12], [[1]])}}, "cannot grow.*not looked up"),
        ({"weights": {"dense": np.ones((1, 12))}}, r"\[12, 1\] is needed"),
        ({"removed": {"item": [1]}}, "not a keyed input or table"),
    ],
)
def test_a_bad_update_is_refused_whole_and_never_appears(publisher, folder, weights, change, cause):
    with pytest.raises(DeltaError, match=cause):
        publisher.update(**change | {"rows": {"user": ([0], [ROW])} | change.get("rows", {})})
    assert publisher.update({"item": ([7], [ROW])}) == 2
    weights["item"][7] = ROW
    assert_holds(folder, weights)


def test_a_plain_table_grows_and_skipped_rows_are_zeros(publisher, folder, weights):
    publisher.update({"user": ([8], [ROW])})
    np.testing.assert_array_equal(state(folder)[0]["user"], [*weights["user"], [0] * 4, [0] * 4, ROW])


def test_an_update_reads_neither_the_model_nor_its_history_again(publisher, monkeypatch):
    for _ in range(5):
        publisher.update({"user": ([0], [ROW])})
    read, names = LocalStore.read, []
    monkeypatch.setattr(LocalStore, "read", lambda self, name, *rest: names.append(name) or read(self, name, *rest))
    publisher.update({"user": ([0], [ROW])})
    assert names == ["6.safetensors"]


def tied(path, table, copy):
    nodes = [helper.make_node("Gather", ["table", "user_id"], ["rows"])]
    if table.shape == copy.shape:
        nodes.append(helper.make_node("Gather", ["copy", "item_id"], ["others"]))
    nodes.append(
        helper.make_node(*(("Add", ["rows", "others"]) if nodes[1:] else ("MatMul", ["rows", "copy"])), ["score"])
    )
    return save(path, nodes, ["user_id", "item_id"], {"table": table, "copy": copy})


@pytest.mark.parametrize("form", [np.asarray, np.transpose])
def test_an_update_reaches_every_copy_of_a_tied_table(folder, weights, tmp_path, form):
    table = weights["item"]
    publisher = Publisher(folder)
    publisher.publish(tied(tmp_path / "tied.onnx", table, form(table)))
    for row, restart in ((1, False), (2, False), (3, True)):
        publisher = Publisher(folder) if restart else publisher
        publisher.update({"table": ([row], [ROW])})
        table[row] = ROW
        assert_holds(folder, {"table": table, "copy": form(table)})
    publisher.update(weights={"copy": form(table * 2)})
    assert_holds(folder, {"table": table * 2, "copy": form(table * 2)})


def test_updates_that_cannot_reach_a_transposed_copy_are_refused(folder, weights, tmp_path):
    publisher = Publisher(folder)
    publisher.publish(tied(tmp_path / "tied.onnx", weights["item"], weights["item"].T))
    with pytest.raises(DeltaError, match=r"cannot grow.*transposed copy"):
        publisher.update({"table": ([8], [ROW])})
    with pytest.raises(DeltaError, match='transposed copy of table "table"'):
        publisher.update({"copy": ([0], np.ones((1, 8)))})


def test_equal_tables_part_only_when_declared_untied(folder, weights, tmp_path):
    Publisher(folder).publish(tied(tmp_path / "tied.onnx", weights["item"], weights["item"]))
    change = {"table": ([1], [ROW]), "copy": ([2], [ROW])}
    with pytest.raises(DeltaError, match="untied="):
        Publisher(folder).update(change)
    with pytest.raises(SettingsError, match='did you mean "copy"'):
        Publisher(folder, untied=["cpy"]).update(change)
    Publisher(folder, untied=["copy"]).update(change)
    found = state(folder)[0]
    assert (found["table"] != found["copy"]).any(axis=1).nonzero()[0].tolist() == [1, 2]


def test_tables_that_start_at_zero_are_not_taken_for_copies(folder, tmp_path):
    zeros = np.zeros((8, 4), np.float32)
    publisher = Publisher(folder)
    publisher.publish(tied(tmp_path / "zeros.onnx", zeros, zeros))
    publisher.update({"table": ([1], [ROW])})
    assert not state(folder)[0]["copy"].any()


def test_of_publishers_that_race_for_a_number_one_wins_and_the_rest_are_told(publisher, folder, weights, monkeypatch):
    barrier, create = Barrier(4), LocalStore.create
    monkeypatch.setattr(LocalStore, "create", lambda *arguments: (barrier.wait(30), create(*arguments))[1])
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(Publisher(folder).update, {"user": ([row], [ROW])}) for row in range(4)]
    (winner,) = (row for row, attempt in enumerate(attempts) if attempt.exception() is None)
    assert sum(isinstance(attempt.exception(), ConflictError) for attempt in attempts) == 3
    weights["user"][winner] = ROW
    assert_holds(folder, weights, 2)


@pytest.mark.parametrize("call", ["update({'user': ([0], [[9] * 4])})", "publish(sys.argv[2], full=True)"])
def test_a_publisher_killed_mid_write_leaves_no_version(publisher, folder, export, weights, call):
    script = (
        "import os, signal, sys, freshrank; os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL);"
        f"freshrank.Publisher(sys.argv[1]).{call}"
    )
    assert subprocess.run([sys.executable, "-c", script, folder, export]).returncode == -9
    assert any(path.name.startswith(".") for path in folder.iterdir())
    assert opened(folder).list().versions == [1]
    assert publisher.update() == 2
    assert_holds(folder, weights)


def test_after_a_rollback_a_trainer_is_stopped_until_it_resumes(publisher, folder, weights):
    publisher.update({"user": ([0], [ROW])}, weights={"dense": np.ones(12)})
    assert Writer(folder, None).rollback(1) == 3
    assert_holds(folder, weights)
    with pytest.raises(ConflictError, match=r"is 3, and this publisher last saw 2.*resume"):
        publisher.update({"user": ([1], [ROW])})
    assert publisher.resume() == 3
    assert publisher.update({"user": ([1], [ROW])}) == 4
    weights["user"][1] = ROW
    assert_holds(folder, weights)


def test_a_refused_version_is_stepped_round_by_naming_its_parent(publisher, folder, weights):
    publisher.update({"user": ([0], [[1e14] * 4])})
    assert Publisher(folder, parent=1).update({"user": ([1], [ROW])}) == 3
    weights["user"][1] = ROW
    assert_holds(folder, weights)


def test_resume_steps_round_a_corrupt_commit_and_its_children(publisher, folder, weights):
    for row in range(4):
        publisher.update({"user": ([row], [ROW])})
    zero_tail(folder / "3.safetensors")
    restarted = Publisher(folder)
    with pytest.raises(CheckpointError, match=r"3\.safetensors is damaged.*resume"):
        restarted.update()
    assert restarted.resume() == 2
    assert restarted.update({"user": ([5], [ROW])}) == 6
    weights["user"][[0, 5]] = ROW
    assert_holds(folder, weights)


def test_a_history_that_was_replaced_is_not_continued(publisher, folder, tmp_path):
    publisher.update()
    shutil.rmtree(folder)
    other = Publisher(folder)
    other.publish(ranker(tmp_path / "other.onnx", ranker_weights(1)))
    other.update()
    with pytest.raises(ConflictError, match="has been replaced"):
        publisher.update()


def test_a_full_disk_is_reported_and_the_update_can_be_repeated(publisher, folder, monkeypatch):
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(folder)._replace(free=10)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(CapacityError, match=r"needs \d+ bytes.*10 are free"):
            publisher.update({"user": ([9], [ROW])})
    assert publisher.update({"user": ([0], [ROW])}) == 2
    assert len(state(folder)[0]["user"]) == 6
