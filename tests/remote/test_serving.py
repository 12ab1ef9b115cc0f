"""Models whose tables are in a real Valkey, against ONNX Runtime or the same model in RAM."""

import shutil
import signal
from functools import partial

import numpy as np
import pytest

from freshrank import FeaturePublisher, Publisher
from freshrank.service.top_k import TopK
from session_group.errors import RemoteError, UnknownIdError
from session_group.request import Request
from tests.processor.serving import FIRST, compact, filled, gain, logarithm, roll_back, rows
from tests.remote.stores import namespaces, remote, sync, value_keys
from tests.support.calls import call, send, until
from tests.support.catalogues import ITEMS, by_id, catalogue, catalogue_ranker, whole
from tests.support.models import assert_close, echo, ranker, ranking_request, reference, save, weights_of, with_weights
from tests.support.shared import NAMES, Case, needs_cases


def tiers(served):
    return {table.name: table.tier for table in served.status().tables}


def base_of(served, part=0):
    return served.status().remote[part].base


def answered(ask):
    """Waits until the store is back."""

    def attempt():
        try:
            return ask()
        except RemoteError:
            return None

    return until(attempt, 30)


def test_a_replica_starts_without_the_tables_and_follows_deltas(valkey, folder, export, serve):
    model, request = ranker(items=5000), ranking_request(candidates=40, items=5000)
    with Publisher(folder) as publisher:
        publisher.publish(export(model))
        publisher.update()  # it has now read the snapshot, which nobody else needs once the store is filled
        assert sync(folder, valkey, lag=1) == 1
        for snapshot in (folder / "snapshots").iterdir():
            (snapshot / "model.onnx.data").write_bytes(b"")
        served = serve(folder, *remote(valkey, "table_tiers.user=ram", "shared_inputs=user_id,history"))
        assert tiers(served) == {"user": "ram", "item": "remote"}
        assert_close(dict(served.ask(request)), reference(model, request))

        weights = weights_of(model)
        for step in range(4):
            ids = np.unique(request["item_id"][step::4])
            weights["item"][ids] += 1
            weights["user"][request["user_id"]] -= 1
            weights["head.bias"] += 1
            changed = {"item": (ids, weights["item"][ids]), "user": (range(50), weights["user"])}
            served.reach(publisher.update(changed, weights={"head.bias": weights["head.bias"]}))
            assert_close(dict(served.ask(request)), reference(with_weights(model, **weights), request))
    assert until(lambda: sync(folder, valkey) == 5)  # the replica retains 5 and 6
    until(lambda: base_of(served) == 5)
    for one in (served, serve(folder, *remote(valkey))):
        assert_close(dict(one.ask(request)), reference(with_weights(model, **weights), request))
    with pytest.raises(UnknownIdError, match='id 5000 is outside table "item"'):
        served.ask(request | {"item_id": np.full(40, 5000)})
    assert max(map(valkey.client.strlen, value_keys(valkey.client)[::50])) == 8 + 32


@pytest.mark.parametrize("keys", [[-(2**63), 7, 2**62], ["a", "ü", ""]])
def test_keys_come_and_go(valkey, folder, export, serve, keys):
    new = keys[1] * 2
    with Publisher(folder) as publisher:
        publisher.publish(export(echo(3)), keys={"id": keys})
        sync(folder, valkey)
        served = serve(folder, *remote(valkey, "retained_versions=1"))
        assert served.values(*keys) == [0, 4, 8]
        with pytest.raises(UnknownIdError):
            served.values(new)
        served.reach(publisher.update(rows({new: 5, keys[0]: 6}), removed={"id": [keys[1]]}))
    until(lambda: sync(folder, valkey) == 2 == base_of(served))
    assert served.status().remote[0].changed_bytes == 0
    for one in (served, serve(folder, *remote(valkey))):
        assert one.values(new, keys[0], keys[2]) == [5, 6, 8]
        with pytest.raises(UnknownIdError):
            one.values(keys[1])


@pytest.mark.parametrize("precision", ["int8", pytest.param("fp16", marks=pytest.mark.full)])
def test_stored_precisions_give_the_scores_of_a_replica_in_ram(valkey, folder, export, serve, precision):
    model, request = ranker(items=3000), ranking_request(candidates=200, items=3000)
    with Publisher(folder) as publisher:
        publisher.publish(export(model))
        publisher.update({"item": ([int(request["item_id"][0])], np.full((1, 8), 0.123))})
    sync(folder, valkey, lag=1)
    near, far = (serve(folder, f"table_precision={precision}", *more) for more in ((), remote(valkey)))
    assert [table.bytes for table in far.status().tables] == [table.bytes for table in near.status().tables]
    assert sum(table.bytes for table in far.status().tables) < 3050 * 8 * 4
    for _ in range(2):  # from the store, and from the cache
        np.testing.assert_array_equal(far.ask(request)["score"], near.ask(request)["score"])


@needs_cases
@pytest.mark.parametrize(
    "name", [n if n == "dlrm_bag_legacy" else pytest.param(n, marks=pytest.mark.full) for n in NAMES]
)
def test_real_exports(valkey, folder, serve, name):
    case = Case(name)
    shutil.copytree(case.path.parent, folder / "1")
    sync(folder, valkey)
    near, far = serve(folder), serve(folder, *remote(valkey))
    assert tiers(far) == dict.fromkeys(tiers(near), "remote")
    fetches = far.status().remote[0].fetches
    assert_close(dict(far.ask(case.inputs)), dict(near.ask(case.inputs)), 1e-4)
    assert far.status().remote[0].fetches <= fetches + 1


def test_features_are_joined_from_the_store(valkey, folder, serve):
    model, columns = catalogue_ranker(), catalogue()
    save(model, folder / "1" / "model.onnx")

    def check(served):
        for request in (by_id(5, 3, 7), by_id(*range(20, 40), history=(9, 3, 0))):
            assert_close(dict(served.ask(request)), reference(model, whole(request, columns)))

    with FeaturePublisher(folder, "item_id") as items:
        items.update(range(ITEMS), columns)
        sync(folder, valkey)
        served = serve(folder, *remote(valkey))
        assert [one.part for one in served.status().remote] == ["tables", "features/item_id"]
        assert sum(one.limit_bytes for one in served.status().remote) == 2**20
        check(served)
        items.update([3, 5], {"price": [9.5, 8]}, removed=[6])
        columns["price"][[3, 5], 0] = 9.5, 8
    until(lambda: served.status().features[0].version == 2)
    check(served)
    until(lambda: sync(folder, valkey) and base_of(served, 1) == 2)
    for one in (served, serve(folder, f"remote_store={valkey.url}", "table_tiers.features/*=remote")):
        check(one)
        with pytest.raises(UnknownIdError, match="key 6 is not in version 2"):
            one.ask(by_id(5, 6))
        assert (one.status().features[0].keys, one.status().features[0].unknown_keys) == (ITEMS - 1, 1)

    def best(request: Request):
        request.top = TopK(5, candidates="item_id")
        served.processor.submit("m", request)

    live = np.delete(np.arange(ITEMS), 6)
    scores = reference(model, whole(by_id(*live), columns))["score"].ravel()
    user = {name: values for name, values in by_id().items() if name != "item_id"}
    assert call(best, user)["top_k_keys"].tolist() == live[np.argsort(-scores)[:5]].tolist()
    roll_back(folder / "features" / "item_id", 1)
    sync(folder, valkey)
    until(lambda: served.status().features[0].version == 3)
    columns = catalogue()
    check(served)
    valkey.kill()
    with pytest.raises(RemoteError):
        served.ask(by_id(11, 12))


def test_cached_rows_are_served_while_the_store_hangs_and_all_recovers(valkey, folder, export, serve):
    with Publisher(folder) as publisher:
        publisher.publish(export(echo(50_000)))
    sync(folder, valkey)
    served = serve(folder, *remote(valkey, "sessions=1"))
    assert served.values(1, 2) == [4, 8]
    valkey.process.send_signal(signal.SIGSTOP)
    misses = served.status().remote[0].misses
    waiting = send(partial(served.processor.submit, "m"), {"id": np.array([30_001])})
    until(lambda: served.status().remote[0].misses > misses)
    assert served.values(2, 1) == [8, 4]  # on the only session
    with pytest.raises(RemoteError, match="did not answer within 1 s"):
        waiting.result(30)
    assert served.values(1) == [4]
    assert served.status().remote[0].failures == 1
    valkey.process.send_signal(signal.SIGCONT)
    assert answered(lambda: served.values(30_001)) == [120_004]


@pytest.mark.parametrize("damage", ["evict", "flush", "garble"])
def test_a_damaged_store_is_an_error_until_sync_mends_it(valkey, folder, publisher, serve, damage):
    sync(folder, valkey)
    served, key = serve(folder, *remote(valkey, "hot_rows_bytes=0", "unknown_ids=zeros")), value_keys(valkey.client)[3]
    {"evict": partial(valkey.client.delete, key), "flush": valkey.client.flushall}.get(
        damage, partial(valkey.client.set, key, "text")
    )()
    with pytest.raises(RemoteError, match=r"has lost rows|did not write"):
        served.values(3)
    if damage != "garble":
        assert answered(lambda: sync(folder, valkey) and served.values(3)) == [12]


def test_a_full_version_and_a_far_rollback_wait_for_a_new_namespace(valkey, folder, publisher, export, serve):
    served = serve(folder, *remote(valkey, "retained_versions=1"))
    assert "holds no base for version 1" in served.status().reason
    sync(folder, valkey)
    served.reach(1)
    served.reach(publisher.update(rows({0: 7})))
    until(lambda: sync(folder, valkey) == 2)
    for publish, first in (
        (partial(roll_back, folder, 1), 0),
        (partial(publisher.publish, export(filled(9)), full=True), 9),
    ):
        before, version = namespaces(valkey.client), publish()
        until(lambda: f"holds no base for version {version}" in served.status().reason)  # noqa: B023
        assert served.values(1) == [FIRST[1, 0]]
        sync(folder, valkey)
        served.reach(version)
        assert served.values(0) == [first]
        until(lambda: sync(folder, valkey) and len(now := namespaces(valkey.client)) == 1 and now != before)  # noqa: B023
        publisher.resume()
    assert not served.status().refusals
    assert len(list((folder / "remote").glob("*/"))) == 1


def test_the_base_stays_behind_a_refused_version_and_compaction_behind_the_base(valkey, folder, export, serve):
    with Publisher(folder, keep_versions=None) as publisher:
        publisher.publish(export(logarithm()))
        sync(folder, valkey)
        served = serve(folder, *remote(valkey, "retained_versions=1"))
        served.reach(publisher.update(rows({1: 2})))
        served.refusal(publisher.update(weights=gain(-1)))
        for value in range(3):
            publisher.update(rows({1: value + 3}))
    assert until(lambda: sync(folder, valkey) > 1) and sync(folder, valkey) == 2
    assert compact(folder, 1).pruned == [1]
    assert serve(folder, *remote(valkey)).values(1) == served.values(1) == [np.log(np.float32(2))]


def test_a_base_that_scores_nan_is_not_served(valkey, folder, export, serve):
    with Publisher(folder) as publisher:
        publisher.publish(export(logarithm()))
        publisher.update(weights=gain(-1))
    assert sync(folder, valkey) == 2
    served = serve(folder, *remote(valkey))
    assert "roll back to a good version" in served.status().reason
    roll_back(folder, 1)
    sync(folder, valkey)
    served.reach(3)


def test_a_serving_model_moves_to_the_store_once_that_is_filled(valkey, folder, publisher, serve):
    served = serve(folder)
    (folder / "config.yaml").write_text(f"table_tiers: remote\nremote_store: {valkey.url}\n")
    until(lambda: "holds no base" in served.status().reason)
    served.reach(publisher.update(rows({0: 7})))
    sync(folder, valkey)
    until(lambda: tiers(served) == {"table": "remote"})
    assert served.values(0, 1) == [7, 4]


def test_a_model_that_is_not_polled_keeps_its_version_while_the_store_changes(valkey, folder, publisher, serve):
    sync(folder, valkey)
    publisher.update(rows({0: 7}))
    served = serve(folder, *remote(valkey, "hot_rows_bytes=0", "retained_versions=1"), model_control_mode="none")
    publisher.update(rows({0: 8}))
    until(lambda: sync(folder, valkey) == 2 == base_of(served))
    before, _ = namespaces(valkey.client), roll_back(folder, 1)
    until(lambda: sync(folder, valkey, lag=32) == 1 and before.isdisjoint(namespaces(valkey.client)))
    assert (served.status().version, served.values(0, 1)) == (2, [7, 4])

    publisher.resume()
    publisher.update(rows({0: 9}))
    assert sync(folder, valkey) == 1  # its lease holds the base back
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("freshrank.remote.namespace.Namespace.leased", lambda _: set())
        assert sync(folder, valkey) == 5
    until(lambda: "no longer serves version 2; load the model again" in served.status().reason)
    assert served.status().version == 2
