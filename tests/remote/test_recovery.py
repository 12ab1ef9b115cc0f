"""What could leave a replica or `sync` stuck: named versions, lost leases and damage."""

import shutil
import threading
from contextlib import closing, contextmanager

import pytest

from freshrank import FeaturePublisher, Publisher
from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.reading.polling import IncrementalLister
from freshrank.remote.model_sync import ModelSync
from session_group.errors import RemoteError
from tests.processor.serving import FIRST, filled, roll_back, rows, snapshot_of, zero_tail
from tests.remote.stores import remote, sync, value_keys
from tests.support.calls import until
from tests.support.catalogues import ITEMS, catalogue, catalogue_ranker
from tests.support.models import save


def test_the_base_stays_where_the_versions_in_config_pbtxt_can_read_it(valkey, folder, publisher, serve):
    for value in range(2, 6):
        publisher.update(rows({0: value}))
    assert sync(folder, valkey) == 5
    (folder / "config.pbtxt").write_text("version_policy { specific { versions: [2, 4] } }")
    served = serve(folder, *remote(valkey))
    assert "holds no base for version 4" in served.status().reason
    assert sync(folder, valkey) == 2
    served.reach(4)
    assert (served.values(0), served.values(0, version=2)) == ([4], [2])


def test_a_replica_starts_on_older_features_while_the_newest_are_not_in_the_store(valkey, folder, serve):
    save(catalogue_ranker(), folder / "1" / "model.onnx")
    with FeaturePublisher(folder, "item_id") as items:
        items.update(range(ITEMS), catalogue())
        items.update([3], {"price": [9.5]})
    sync(folder, valkey)
    roll_back(folder / "features" / "item_id", 1)
    served = serve(folder, *remote(valkey))
    assert (served.status().state, served.status().features[0].version) == ("ready", 2)
    until(lambda: "holds no base for version 3" in served.status().features[0].reason)


def test_damaged_features_do_not_hold_up_the_tables(valkey, folder, publisher):
    with FeaturePublisher(folder, "id") as features:
        features.update([1], {"price": [9.5]})
    zero_tail(snapshot_of(folder / "features" / "id", 1) / "model.onnx")
    with pytest.raises(CheckpointError, match="features"):
        sync(folder, valkey)
    assert len(value_keys(valkey.client)) == len(FIRST)


def test_a_damaged_export_does_not_keep_the_serving_namespace_from_being_mended(valkey, folder, publisher, export):
    sync(folder, valkey)
    keys = value_keys(valkey.client)
    zero_tail(snapshot_of(folder, publisher.publish(export(filled(9)), full=True)) / "model.onnx")
    valkey.client.flushall()
    with pytest.raises(CheckpointError):
        sync(folder, valkey)
    assert value_keys(valkey.client) == keys


@pytest.mark.parametrize("trouble", ["flush", "outage"])
def test_replicas_get_time_to_renew_leases_that_the_store_has_lost(valkey, folder, publisher, monkeypatch, trouble):
    with closing(ModelSync(str(folder), valkey.url, 0)) as model:
        model.run()
        [namespace] = model._syncs[""]._namespaces.values()
        publisher.update(rows({1: 2}))
        if trouble == "flush":
            valkey.client.flushall()
        else:
            valkey.client.execute_command("ACL", "SETUSER", "default", "-get")
            with pytest.raises(RemoteError):
                model.run()
            valkey.client.execute_command("ACL", "SETUSER", "default", "+get")
            until(lambda: not model._valkey._down)
        monkeypatch.setattr("freshrank.remote.leases._wait_for_renewals", lambda: namespace.lease("replica", {1: ""}))
        assert model.run()[0] == 1
        namespace.lease("replica", {2: ""})
        assert model.run()[0] == 2


def test_a_copy_of_the_folder_cannot_take_the_rows_from_live_replicas(valkey, folder, publisher, serve, tmp_path):
    sync(folder, valkey)
    served, copy = serve(folder, *remote(valkey, "retained_versions=1", "hot_rows_bytes=0")), tmp_path / "copy"
    shutil.copytree(folder, copy)
    Publisher(copy).update(rows({1: 9}))
    served.reach(publisher.update(rows({0: 7})))
    until(lambda: any(b'"2":' in (valkey.client.get(key) or b"") for key in valkey.client.keys("*leases:*")))
    with pytest.raises(CheckpointError, match="if that folder is a copy"):
        sync(copy, valkey)
    shutil.rmtree(copy / "remote")
    assert sync(copy, valkey) == 2
    assert served.values(0, 1) == [7, 4]


def test_sync_warns_of_a_store_that_evicts(valkey, folder, publisher):
    with closing(ModelSync(str(folder), valkey.url, 0)) as model:
        valkey.client.config_set("maxmemory-policy", "allkeys-lru")
        assert model.run() and not model.warnings
        valkey.client.config_set("maxmemory", "1gb")
        assert model.run() and "noeviction" in model.warnings[0]


@contextmanager
def written_again_unseen(valkey, folder, bases):
    """Before the replica looks again, the store moves to these bases, is lost, and has every row stamped with them."""
    waiting, go_on, list_now = set(), threading.Event(), IncrementalLister.list

    def synced():
        with closing(ModelSync(str(folder), valkey.url, 0)) as model:
            return model.run()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(IncrementalLister, "list", lambda self: waiting.add(self) or (go_on.wait(60) and list_now(self)))
        until(lambda: len(waiting) == 1 + len(bases[1]))
        until(lambda: synced() == bases)
        valkey.client.delete(*value_keys(valkey.client), *valkey.client.keys("*}base"))
        assert synced() == bases
        yield
        go_on.set()


def test_a_delta_whose_guards_read_the_store_follows_a_base_that_was_written_again(valkey, folder, publisher, serve):
    sync(folder, valkey)
    served = serve(folder, *remote(valkey, "hot_rows_bytes=0", "retained_versions=1"))
    served.reach(publisher.update(rows({1: 2})))
    with written_again_unseen(valkey, folder, (2, {})):
        version = publisher.update(rows({2: 3}))
    served.reach(version)
    assert served.values(1, 2, 3) == [2, 3, 12]


def test_a_change_of_one_feature_follows_a_base_that_was_written_again(valkey, folder, serve):
    save(catalogue_ranker(), folder / "1" / "model.onnx")
    with FeaturePublisher(folder, "item_id") as items:
        items.update(range(ITEMS), catalogue())
        sync(folder, valkey)
        served = serve(folder, *remote(valkey, "hot_rows_bytes=0"))
        items.update([3], {"price": [9.5]})
        until(lambda: served.status().features[0].version == 2)
        with written_again_unseen(valkey, folder, (1, {"item_id": 2})):
            items.update([4], {"price": [8.5]})
    until(lambda: served.status().features[0].version == 3)
