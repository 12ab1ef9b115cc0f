"""Requests that send keys, against ONNX Runtime's answers for the whole request."""

import json

import numpy as np
import pytest

from freshrank import FeaturePublisher, Publisher
from session_group.errors import InvalidRequestError, UnknownIdError
from tests.processor.serving import compact, roll_back, traffic, zero_tail
from tests.support.calls import until
from tests.support.catalogues import ITEMS, by_id, catalogue, catalogue_ranker, whole
from tests.support.models import Net, assert_close, reference, save, weights_of, with_weights

MODEL = catalogue_ranker()


def features_of(served, key="item_id"):
    return next((one for one in served.status().features if one.key == key), None)


def reach(served, version, key="item_id"):
    until(lambda: (found := features_of(served, key)) and found.version == version, 20)


def check(served, request, columns, model=MODEL):
    assert_close(dict(served.ask(request)), reference(model, whole(request, columns)))


@pytest.fixture
def items(folder):
    """It has published `catalogue()` as version 1, beside the model."""
    save(MODEL, folder / "1" / "model.onnx")
    with FeaturePublisher(folder, "item_id", keep_versions=None) as publisher:
        assert publisher.update(range(ITEMS), catalogue()) == 1
        yield publisher


def test_a_request_by_id_gets_the_scores_of_the_whole_request(items, folder, serve):
    served, columns = serve(folder), catalogue()
    for request in (by_id(5), by_id(7, 0, 39, 7), by_id(1, 2, history=(9, 8, 7, 6))):
        check(served, request, columns)
    check(served, whole(by_id(1, 2), catalogue(1)), columns)
    check(served, by_id(1, 2) | {"price": np.array([[7], [8]], np.float32)}, columns)
    wanted = served.ask(by_id(7, 8))["score"]
    for keys in (np.array([7, 8], np.int32), np.array([[7], [8]]), np.array([7.0, 8.0]), np.array([7, 8], np.uint8)):
        np.testing.assert_array_equal(served.ask(by_id() | {"item_id": keys})["score"], wanted)
    assert served.ask(by_id() | {"item_id": np.empty(0, np.int64)})["score"].shape[0] == 0
    optional = {one.name for one in served.processor.metadata("m").inputs if one.optional}
    assert optional == {"genre", "tags", "price", "vector", "history_genre"}
    with pytest.raises(InvalidRequestError, match='no input "prices"; did you mean "price"'):
        served.ask(by_id(1) | {"prices": np.ones(1)})
    with pytest.raises(InvalidRequestError, match='lacks input "item_id"'):
        served.ask({name: value for name, value in by_id(1).items() if name != "item_id"})


def test_changes_removals_a_rollback_and_compaction_are_served(items, folder, serve):
    served, columns, place = serve(folder), catalogue(), folder / "features" / "item_id"
    reach(served, items.update([3, 5], {"price": [9.5, 8]}, removed=[6, 999]))
    columns["price"][[3, 5], 0] = 9.5, 8
    check(served, by_id(3, 4, 5), columns)
    with pytest.raises(UnknownIdError, match='key 6 is not in version 2 of the features of "item_id"'):
        served.ask(by_id(5, 6))
    assert (features_of(served).keys, features_of(served).unknown_keys) == (ITEMS - 1, 1)
    reach(served, roll_back(place, 1))
    check(served, by_id(3, 6), catalogue())
    reach(served, items.update([6], {"tags": [[4]]}))  # it goes on from the rollback
    columns = catalogue()
    columns["tags"][6] = 4, 0, 0
    assert compact(place, 1, newest=True).pruned == [1, 2, 3]
    for server in (served, serve(folder)):
        check(server, by_id(3, 6), columns)


def test_a_warm_up_file_may_hold_requests_by_id(items, folder, serve):
    lines = [{name: array.tolist() for name, array in by_id(1, 2, last).items()} for last in (3, 39)]
    (folder / "warmup.jsonl").write_text("\n".join(map(json.dumps, lines)))
    served = serve(folder)
    check(served, by_id(4, 5), catalogue())
    assert set(served.status().shared_inputs) == {"user_id", "age", "history_item_id", "history_genre"}


def test_a_damaged_change_is_refused_until_it_is_mended(items, folder, serve):
    items.update([1], {"price": [5]})
    path = folder / "features" / "item_id" / f"{items.update([1], {'vector': [[6, 7]]})}.safetensors"
    data, columns = zero_tail(path), catalogue()
    served, columns["price"][1] = serve(folder), 5
    assert [(one.version, one.cause) for one in features_of(served).refusals] == [(3, "checkpoint")]
    check(served, by_id(1, 2), columns)
    path.write_bytes(data)
    reach(served, 3)


def test_a_model_that_needs_a_new_column_says_so_until_it_is_published(items, folder, serve):
    served, columns, model = serve(folder), catalogue(), catalogue_ranker(brand=True)
    save(model, folder / "new" / "model.onnx").parent.rename(folder / "2")
    served.reach(2)
    check(served, by_id(1, 2) | {"brand": np.array([3, 4])}, columns, model)
    with pytest.raises(InvalidRequestError, match='features of "item_id" have no column "brand"'):
        served.ask(by_id(1, 2))
    columns["brand"] = np.arange(ITEMS) % 5
    reach(served, items.update(range(ITEMS), {"brand": columns["brand"]}))
    check(served, by_id(1, 2), columns, model)


def test_a_users_stored_history_is_expanded_and_its_padding_is_no_item(items, folder, serve):
    served, columns = serve(folder), catalogue()
    reach(served, items.update([], removed=[0]))
    FeaturePublisher(folder, "user_id").update([2, 3], {"age": [0.25, 0.5], "history_item_id": [[7], [8, 9]]})
    reach(served, 1, "user_id")
    columns["genre"][0] = 0
    sent = by_id(1, 2, history=(7, 0)) | {"age": np.array([[0.25]], np.float32)}
    got = served.ask({name: sent[name] for name in ("user_id", "item_id")})
    assert_close(dict(got), reference(MODEL, whole(sent, columns)))


@pytest.mark.parametrize("rule", ["default", "zeros"])
def test_unknown_keys_and_stored_ids_follow_unknown_ids(items, folder, serve, rule):
    items.update([4], {"genre": [77]}, removed=[5])
    served, columns = serve(folder, f"unknown_ids={rule}", "default_row=2"), catalogue()
    weights = weights_of(MODEL)
    more = {name: np.concatenate([weights[name], np.zeros((1, 4), np.float32)]) for name in ("genre_table", "tag")}
    genre, tag = (2, 2) if rule == "default" else (-1, -1)
    columns["genre"][[4, 5]], columns["tags"][5], columns["price"][5], columns["vector"][5] = genre, tag, 0, 0
    check(served, by_id(4, 5, 6), columns, with_weights(MODEL, **more))


def test_strings_pass_through_the_models_keys_under_a_key_that_it_does_not_take(folder, export, serve):
    net = Net()
    table = net.constant(np.arange(12).reshape(3, 4), np.float32, "table")
    shown = {
        name: net.Gather(table, net.input(name, np.int64, "batch", *shape)) for name, shape in (("a", ()), ("b", (2,)))
    }
    Publisher(folder).publish(export(net.model(rows=shown["a"], lists=shown["b"])), keys={"a": ["", "é", "long " * 9]})
    (folder / "config.yaml").write_text("feature_inputs: {b: {key: sku, column: a, by: seen}}")
    publisher = FeaturePublisher(folder, "sku")
    publisher.update(["x", "y"], {"a": ["é", ""]})
    served = serve(folder)
    reach(served, publisher.update(["ünï"], {"a": ["long " * 9]}), "sku")  # the column gets wider
    got = served.ask({"sku": np.array(["ünï", "y", "x"], object), "seen": np.array([["x", ""]], object)})
    assert got["rows"][:, 0].tolist() == [8, 0, 4]
    assert got["lists"][0, :, 0].tolist() == [4, 0]
    with pytest.raises(UnknownIdError, match='input "sku": key "z" is not in version 2'):
        served.ask({"sku": np.array(["x", "z"], object), "seen": np.array([["x", ""]], object)})


def test_values_stored_before_the_model_are_converted_to_its_types(folder, serve):
    FeaturePublisher(folder, "id").update(
        [1, 2], {"a": [3, 2**40], "b": [0.1, 2], "c": np.array([5, 6], np.int32), "d": [7, 8]}
    )
    net, types = Net(), {"a": np.int32, "b": np.float32, "c": np.int64, "d": np.float32}
    save(
        net.model(**{f"{n}_out": net.Cast(net.input(n, t, "batch"), to=1) for n, t in types.items()}),
        folder / "1" / "model.onnx",
    )
    served = serve(folder)
    got = served.ask({"id": np.array([1])})
    assert [got[f"{name}_out"].item() for name in types] == [3, np.float32(0.1), 5, 7]
    with pytest.raises(InvalidRequestError, match=f'input "a": its stored value {2**40}'):
        served.ask({"id": np.array([2])})


def test_a_request_never_mixes_two_versions(folder, serve):
    net, keys = Net(), np.arange(3000)
    save(
        net.model(both=net.Concat(*(net.input(n, np.float32, "batch", 8) for n in "ab"), axis=1)),
        folder / "1" / "model.onnx",
    )
    publisher = FeaturePublisher(folder, "id", keep_versions=None)

    def publish(version):
        assert publisher.update(keys, dict.fromkeys("ab", np.full((len(keys), 8), version))) == version

    publish(1)
    served = serve(folder)
    with traffic(lambda: np.unique(served.ask({"id": keys})["both"]).tolist()) as seen:
        for version in range(2, 20):
            publish(version)
        reach(served, 19, "id")
    assert all(len(values) == 1 for values in seen)
    assert seen[-1] == [19]


def test_features_are_followed_in_a_bucket(s3_url, export, serve):
    url, columns = f"{s3_url}/m", catalogue()
    Publisher(url).publish(export(MODEL))
    publisher = FeaturePublisher(url, "item_id")
    publisher.update(range(ITEMS), columns)
    served = serve(url)
    check(served, by_id(1, 2), columns)
    reach(served, publisher.update([2], {"price": [4]}))
    columns["price"][2] = 4
    check(served, by_id(1, 2), columns)
