import json

import numpy as np
import pytest

from freshrank import Publisher
from session_group.errors import InvalidRequestError, UnknownIdError
from tests.processor.serving import rows
from tests.support.models import assert_close, echo, ranker, ranking_request, reference, save

KINDS = {"INT64": lambda number: 2**62 + number * (-1) ** number, "BYTES": lambda number: f"clé {number}"}


@pytest.fixture(params=KINDS)
def datatype(request):
    return request.param


@pytest.fixture
def key(datatype):
    return KINDS[datatype]


@pytest.fixture
def keyed(folder, export, key):
    publisher = Publisher(folder)
    publisher.publish(export(echo()), keys={"id": [key(row) for row in range(16)]})
    return publisher


def test_keys_are_added_removed_and_added_again(serve, folder, keyed, key, datatype):
    live = serve(folder, "retained_versions=4")
    assert [tensor.datatype for tensor in live.processor.metadata("m").inputs] == [datatype]
    keyed.update(rows({key(50): 1, key(2): 2}))
    keyed.update(rows({key(51): 3}), removed={"id": [key(50), key(3)]})
    live.reach(keyed.update(rows({key(50): 4})))
    for served in (live, serve(folder, "retained_versions=4")):
        assert served.values(key(2), key(3), version=1) == [8, 12]
        assert served.values(key(2), key(3), key(50), version=2) == [2, 12, 1]
        assert served.values(key(2), key(50), key(51)) == [2, 4, 3]
        for version, number in ((1, 50), (2, 51), (3, 50), (3, 3), (4, 3)):
            with pytest.raises(UnknownIdError, match=str(key(number))):
                served.look_up(key(0), key(number), version=version)


def test_a_hand_dropped_export_cannot_follow_a_keyed_version(serve, folder, keyed, key):
    live = serve(folder)
    save(echo(), folder / "2" / "model.onnx")
    for served in (live, serve(folder)):
        assert "has no keys" in served.refusal(2).reason
        assert served.values(key(2)) == [8]


def test_a_keyed_table_grows_to_many_times_its_size(serve, folder, keyed, key):
    served, numbers = serve(folder), range(16, 70_016)
    for start in range(0, len(numbers), 10_000):
        served.reach(keyed.update(rows({key(number): number for number in numbers[start : start + 10_000]})))
    assert served.values(*map(key, numbers)) == list(numbers)
    assert served.values(key(1)) == [4]


@pytest.mark.parametrize(
    ("settings", "value"),
    [([], None), (["unknown_ids=zeros"], 0), (["unknown_ids.id=default", "default_row=2"], 8)],
    ids=["error", "zeros", "default"],
)
def test_an_unknown_key_follows_the_inputs_policy_and_is_counted(serve, folder, keyed, key, export, settings, value):
    served = serve(folder, "retained_versions=1", *settings)
    for count in (2, 4):
        if value is None:
            with pytest.raises(UnknownIdError, match='input "id"'):
                served.look_up(key(1), key(98), key(99))
        else:
            assert served.values(key(1), key(98), key(99)) == [4, value, value]
        assert served.status().unknown_ids == {"id": count}
        served.reach(keyed.publish(export(echo()), keys={"id": [key(row) for row in range(16)]}, full=True))


@pytest.mark.parametrize(("policy", "value"), [("zeros", 0), ("default", 12)])
def test_an_id_outside_a_plain_table_follows_the_policy_too(serve, folder, publisher, policy, value):
    served = serve(folder, f"unknown_ids={policy}", "default_row=3")
    assert served.values(1, 16, -17) == [4, value, value]
    assert served.status().unknown_ids == {"id": 2}


def test_a_key_of_the_other_kind_is_refused(serve, folder, keyed, datatype):
    with pytest.raises(InvalidRequestError, match=datatype):
        serve(folder).look_up("1" if datatype == "INT64" else 1)


@pytest.mark.parametrize("id_type", [np.int32, np.int64])
def test_keyed_inputs_give_the_exports_scores_and_warm_up_with_keys(serve, folder, export, key, datatype, id_type):
    model, by_row = ranker(id_type=id_type), ranking_request()
    items = [key(row) for row in range(80)]
    (publisher := Publisher(folder)).publish(export(model), keys={"item_id": items, "history": items})
    known = np.array(items, object if datatype == "BYTES" else np.int64)
    by_row = {name: array.astype(id_type) if name != "price" else array for name, array in by_row.items()}
    by_key = by_row | {name: known[by_row[name]] for name in ("item_id", "history")}
    warmup = {name: array.tolist() for name, array in by_key.items()}
    warmup["item_id"][0] = key(999)
    (folder / "warmup.json").write_text(json.dumps(warmup))
    served = serve(folder)
    types = {tensor.name: tensor.datatype for tensor in served.processor.metadata("m").inputs}
    assert (types["item_id"], types["history"], types["user_id"]) == (datatype, datatype, id_type.__name__.upper())
    assert_close(served.ask(by_key), reference(model, by_row))
    served.reach(publisher.update(removed={"item_id": warmup["item_id"][1:2]}))
    assert not any(served.status().unknown_ids.values())
