"""Several updates in one version must give what they give one by one. No broker is needed."""

import json
import random
import shutil

import pytest

from freshrank import FeaturePublisher, Publisher
from freshrank.checkpoints.format.commit import Progress
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.storage.location import open_store
from freshrank.ingest.histories import ModelHistory, SetHistory
from freshrank.ingest.messages import decode
from session_group.errors import DeltaError
from tests.checkpoints.models import compact, ranker, state
from tests.ingest.feeds import features, newest, user_row

PROGRESS = Progress("updates", "id", 1, {0: 5}, {0: 5})


def publish(history, *messages):
    return history.publish([decode(json.dumps(message).encode()) for message in messages], PROGRESS)


def model_history(folder):
    return ModelHistory(Writer(folder, None), lambda: False)


def by_key(folder):
    weights, keys = state(folder)
    items = {key: [*weights["item"][row], *weights["item_bias"][row]] for key, row in keys["item_id"].items()}
    return items, weights["user"].tolist(), weights["dense"].tolist()


@pytest.mark.parametrize("seed", range(6))
def test_merged_updates_to_a_model_equal_the_same_in_turn(folder, tmp_path, seed):
    draw, messages = random.Random(seed), []
    one_by_one = Publisher(shutil.copytree(folder, tmp_path / "copy"))

    def values(count, width):
        return [[draw.random() for _ in range(width)] for _ in range(count)]

    for _ in range(12):
        rows = {
            "item": (draw.sample("abcde", 2), values(2, 4)),
            "item_bias": (draw.sample("abcde", 1), values(1, 1)),
            "user": (draw.sample(range(9), 2), values(2, 4)),
            "dense": (draw.sample(range(12), 1), values(1, 1)),
        }
        rows = {name: pair for name, pair in rows.items() if draw.random() < 0.5}
        removed = {draw.choice(["item_id", "item"]): draw.sample("abcde", draw.randrange(3))}
        weights = {"dense": values(12, 1)} if "dense" not in rows and draw.random() < 0.3 else {}
        one_by_one.update(rows, removed=removed, weights=weights)
        tables = {name: {"ids": ids, "values": given} for name, (ids, given) in rows.items()}
        messages.append({"rows": tables, "removed": removed, "weights": weights})
    assert publish(model_history(folder), *messages) == 2
    assert by_key(folder) == by_key(tmp_path / "copy")


@pytest.mark.parametrize("seed", range(4))
def test_merged_features_with_different_columns_equal_the_same_in_turn(folder, tmp_path, seed):
    draw, messages, present = random.Random(seed), [], {0, 1, 2, 3}
    FeaturePublisher(folder, "user_id").update([*present], {"price": [0.5] * 4, "tags": [[1, 2]] * 4})
    one_by_one = FeaturePublisher(shutil.copytree(folder, tmp_path / "copy"), "user_id")
    for _ in range(10):
        removed, keys = draw.sample(range(8), draw.randrange(2)), draw.sample(range(8), draw.randint(1, 2))
        present -= set(removed)
        columns = {"price": [draw.random() for _ in keys], "tags": [[draw.randrange(9)] for _ in keys]}
        if present.issuperset(keys):
            del columns[draw.choice(list(columns))]
        present |= set(keys)
        one_by_one.update(keys, columns, removed)
        messages.append({"features": {"key": "user_id", "keys": keys, "columns": columns, "removed": removed}})
    assert publish(SetHistory(open_store(folder), "user_id", None, lambda: False), *messages) == 2
    assert features(folder) == features(tmp_path / "copy")


def test_a_new_key_needs_every_column_even_if_other_keys_have_them(folder):
    FeaturePublisher(folder, "user_id").update([1], {"price": [0.5], "stock": [1]})
    stock = {"features": {"key": "user_id", "keys": [1], "columns": {"stock": [2]}}}
    price = {"features": {"key": "user_id", "keys": [2], "columns": {"price": [2.0]}}}
    with pytest.raises(DeltaError, match="key 2 is new"):
        publish(SetHistory(open_store(folder), "user_id", None, lambda: False), stock, price)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (b"", "empty"),
        (b"\xff\xfe", "not an update"),
        (b'{"row": {}}', "unknown field `row`"),
        (b'{"weights": {"dense": ' + b"[" * 100_000, "not an update"),
        (b'{"removed": {"item": ["a"]}, "step_end": []}', "not two"),
        (b'{"rows": {"usr": {"ids": [1], "values": [[1, 2, 3, 4]]}}}', 'did you mean "user"'),
        (b'{"rows": {"user": {"ids": [1.5], "values": [[1, 2, 3, 4]]}}}', "ids"),
        (b'{"rows": {"user": {"ids": [1], "values": [[1, 2, 3]]}}}', "shape"),
        (b'{"rows": {"user": {"ids": [1], "values": [[1, 2, 3, 1e30]]}}}', "not finite"),
        (b'{"rows": {"user": {"ids": [1], "values": [[1, 2, 3, null]]}}}', "not numbers"),
        (b'{"rows": {"user": {"ids": [-1], "values": [[1, 2, 3, 4]]}}}', "outside the table"),
        (b'{"rows": {"item": {"ids": [1], "values": [[1, 2, 3, 4]]}}}', "holds string keys"),
        (b'{"weights": {"dense": {"dtype": "float32", "shape": [12, 1], "data": "AAAA"}}}', "3 bytes are not"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_update_is_refused_though_a_good_one_overwrites_it(folder, value, words):
    with pytest.raises(DeltaError, match=words):
        model_history(folder).publish([decode(value), decode(json.dumps(user_row(1, 0)).encode())], PROGRESS)
    assert newest(folder).version == 1


def test_offsets_outlive_other_publishers_rollbacks_and_compaction(folder, tmp_path):
    publish(model_history(folder), user_row(1, 7))
    Publisher(folder).update({"user": ([2], [[1, 1, 1, 1]])})
    Writer(folder, None).rollback(1)
    Publisher(folder).publish(ranker(tmp_path / "next.onnx", last="Tanh"), keys={})
    assert 2 in compact(Writer(folder, None).folder, 1).pruned
    assert (newest(folder).kind, newest(folder).ingest) == ("full", PROGRESS)
