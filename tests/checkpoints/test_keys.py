import time

import numpy as np
import pytest
import xxhash
from onnx import helper

from freshrank import Publisher
from freshrank.checkpoints.publishing import assignment
from session_group.errors import DeltaError, ModelError
from tests.checkpoints.models import compact, kind, opened, ranker, restore, save, state

ROW = [1.0, 2.0, 3.0, 4.0]
ITEMS = [None, "a", "b", "ç", "d"]  # row 0 is padding, and rows 5 to 7 have no key either


@pytest.fixture
def keyed(folder, export):
    with Publisher(folder) as publisher:
        publisher.publish(export, keys={"item_id": ITEMS, "user_id": {2**62: 1, -5: 0}})
        yield publisher


def item(folder, key):
    weights, keys = state(folder)
    row = keys["item_id"][key]
    return row, [*weights["item"][row], *weights["item_bias"][row]]


def test_inputs_that_share_a_table_share_a_vocabulary(keyed, folder, tmp_path):
    found = restore(folder, 1, tmp_path / "out").vocabularies
    assert {name: (each.inputs, each.kind) for name, each in found.items()} == {
        "item_id": (("item_id", "seen_id"), "string"),
        "user_id": (("user_id",), "int64"),
    }
    assert state(folder)[1] == {"item_id": {"a": 1, "b": 2, "ç": 3, "d": 4}, "user_id": {-5: 0, 2**62: 1}}


@pytest.mark.parametrize(
    "keys", [[7, 9], (7, 9), np.array([7, 9], np.uint16), {9: 1, 7: 0}, ([9, 7], np.array([1, 0])), [7, 9, None]]
)
def test_keys_are_taken_in_several_forms(folder, export, keys):
    Publisher(folder).publish(export, keys={"user_id": keys})
    assert state(folder)[1] == {"user_id": {7: 0, 9: 1}}


def test_an_empty_vocabulary_takes_its_kind_from_its_type(folder, export):
    publisher = Publisher(folder)
    publisher.publish(export, keys={"user_id": [], "item_id": np.array([], str)}, spare_rows={"seen_id": range(1, 8)})
    publisher.update({"user": ([70], [ROW]), "item": (np.array([b"x"]), [ROW])})
    assert state(folder)[1] == {"user_id": {70: 6}, "item_id": {"x": 1}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": {"user_id": [1, 2, 1]}}, "key 1 is given more than once"),
        ({"keys": {"user_id": range(7)}}, r"row 6, outside table \"user\" \(0-5\)"),
        ({"keys": {"user_id": [1, "2"]}}, "not int and str"),
        ({"keys": {"user_id": "abc"}}, "must be a sequence"),
        ({"keys": {"user_id": {1: 0, 2: 0}}}, "share a row"),
        ({"keys": {"item_id": [1], "seen_id": [2]}}, "share a table"),
        ({"keys": {"item_id": [1]}, "spare_rows": {"item_id": [0]}}, "row 0 has a key"),
        ({"keys": {"item_id": [1]}, "spare_rows": {"user_id": [0]}}, "not a keyed input"),
        ({"keys": {"item": [1]}}, "the model's inputs are"),
    ],
)
def test_bad_keys_are_refused(folder, export, options, cause):
    with pytest.raises((DeltaError, ModelError), match=cause):
        Publisher(folder).publish(export, **options)
    assert not folder.exists()


def test_an_input_that_goes_through_arithmetic_cannot_be_keyed(folder, weights, tmp_path):
    nodes = [helper.make_node("Mod", ["user_id", "n"], ["id"]), helper.make_node("Gather", ["user", "id"], ["score"])]
    path = save(tmp_path / "mod.onnx", nodes, ["user_id"], {"user": weights["user"], "n": np.array(6)})
    with pytest.raises(ModelError, match="id arithmetic"):
        Publisher(folder).publish(path, keys={"user_id": [1]})


def test_new_keys_grow_every_table_and_leave_keyless_rows_alone(keyed, folder, weights):
    keyed.update({"item": (["new", "a"], [ROW, ROW])})
    assert item(folder, "new") == (8, [*ROW, 0])
    assert item(folder, "a") == (1, [*ROW, weights["item_bias"][1, 0]])
    np.testing.assert_array_equal(state(folder)[0]["item"][[0, 5, 6, 7]], weights["item"][[0, 5, 6, 7]])


@pytest.mark.parametrize("between", ["nothing", "restart", "compaction"])
def test_a_reused_row_shows_nothing_of_its_last_key(keyed, folder, between):
    keyed.update(removed={"seen_id": ["b", "never there"]})
    if between == "compaction":
        compact(opened(folder), keep=1)
    (keyed if between == "nothing" else Publisher(folder)).update({"item_bias": (["new"], [5])})
    assert item(folder, "new") == (2, [0, 0, 0, 0, 5])
    assert "b" not in state(folder)[1]["item_id"]


def test_a_key_removed_and_given_at_once_starts_afresh(keyed, folder):
    keyed.update({"item": (["a"], [ROW])}, removed={"item": ["a"]})
    assert item(folder, "a") == (1, [*ROW, 0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rows": {"item": (["x", "x"], [ROW, ROW])}}, "key 'x' is given more than once"),
        ({"rows": {"item": ([1], [ROW])}}, "holds string keys"),
        ({"rows": {"item": (["\ud800"], [ROW])}}, "not valid UTF-8"),
        ({"rows": {"item": (["x"], [ROW]), "user": ([1], [[np.inf] * 4])}, "removed": {"item": ["a"]}}, "not finite"),
        ({"weights": {"item": np.ones((8, 4))}}, "is keyed"),
    ],
)
def test_a_refused_update_takes_no_row_and_removes_no_key(keyed, folder, change, cause):
    with pytest.raises(DeltaError, match=cause):
        keyed.update(**change)
    keyed.update({"item": (["y"], [ROW])})
    assert state(folder)[1]["item_id"] == {"a": 1, "b": 2, "ç": 3, "d": 4, "y": 8}


@pytest.mark.parametrize("keys", [["apple"], ["xa", "xb"]])
def test_string_keys_with_one_hash_are_refused(folder, export, monkeypatch, keys):
    monkeypatch.setattr(xxhash, "xxh3_64_intdigest", lambda text: text[0])
    publisher = Publisher(folder)
    publisher.publish(export, keys={"item_id": ITEMS})
    with pytest.raises(DeltaError, match="same 64-bit hash"):
        publisher.update({"item": (keys, [ROW] * len(keys))})


def test_a_key_is_held_back_until_it_has_been_seen_enough(keyed, folder):
    publisher = Publisher(folder, admit_after=3)
    change = {"item": (["rare", "hot", "a"], [ROW] * 3), "item_bias": (["rare"], [1])}
    publisher.update(change, counts={"item": [1, 3, 1]})
    publisher.update(change)
    assert state(folder)[1]["item_id"].keys() == {*ITEMS[1:], "hot"}
    assert item(folder, "a")[1][:4] == ROW
    publisher.update(change)
    assert item(folder, "rare") == (9, [*ROW, 1])


def test_the_keys_that_wait_are_bounded(keyed, folder, monkeypatch):
    monkeypatch.setattr(assignment, "MAX_WAITING_KEYS", 2)
    publisher = Publisher(folder, admit_after=2)
    for key in (1, 2, 3, 2, 1):
        publisher.update({"user": ([key], [ROW])})
    assert state(folder)[1]["user_id"].keys() == {-5, 2**62, 2}


def test_eviction_by_age_survives_compaction_and_restart(keyed, folder, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 1000)
    keyed.update({"item_bias": (["b", "new"], [1, 1])})
    compact(opened(folder), keep=1)
    restarted = Publisher(folder)
    assert restarted.evict(older_than_s=5000) == {}
    assert restarted.version == 2
    assert restarted.evict("item_id", older_than_s=500)["item_id"].tolist() == ["a", "ç", "d"]
    assert state(folder)[1] == {"item_id": {"b": 2, "new": 8}, "user_id": {-5: 0, 2**62: 1}}


def test_eviction_by_norm_looks_at_all_of_a_keys_tables(keyed, folder):
    keyed.update({"item": (["a", "b"], np.full((2, 4), 0.001)), "item_bias": (["a", "b"], [0.001, 3])})
    assert {name: keys.tolist() for name, keys in keyed.evict(norm_below=0.01).items()} == {"item_id": ["a"]}
    assert "a" not in state(folder)[1]["item_id"]


def test_a_later_export_must_say_what_its_keys_are(keyed, folder, export):
    with pytest.raises(DeltaError, match="give its keys"):
        keyed.publish(export)
    keyed.publish(export, keys={})
    assert state(folder)[1] == {}


def test_a_later_export_moves_and_adds_keys_in_a_delta(keyed, folder, weights, tmp_path):
    weights["item"] += 1
    keys = {"seen_id": [None, "b", "a", "ç", "e", "f"], "user_id": [-5, None]}
    path = ranker(tmp_path / "next.onnx", weights)
    assert kind(folder, keyed.publish(path, keys=keys, spare_rows={"user_id": [1]})) == "delta"
    assert state(folder)[1] == {"item_id": {"b": 1, "a": 2, "ç": 3, "e": 4, "f": 5}, "user_id": {-5: 0}}


def test_a_row_that_a_later_export_leaves_keyless_is_not_given_out(keyed, folder, export):
    keyed.publish(export, keys={"item_id": [None, None, "b"], "user_id": [-5, 2**62]})
    keyed.update({"item": (["new"], [ROW])})
    assert item(folder, "new")[0] == 8
