import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from freshrank import ConflictError, Publisher
from freshrank.checkpoints.errors import CheckpointError, MissingError, StoreError
from freshrank.checkpoints.publishing.compaction import compact
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.history import read_history
from freshrank.checkpoints.reading.repository import export_id, find_models
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.store import BLOCK_BYTES
from session_group.errors import CapacityError, SettingsError
from session_group.graph.export import read_export
from tests.checkpoints.models import assert_holds, kind, opened, ranker, ranker_weights, state

ROW = [1, 2, 3, 4]


@pytest.fixture
def url(s3_url):
    return f"{s3_url}/ctr"


@pytest.fixture
def bucket(s3_server, url):
    return s3_server.client(url)


def test_a_whole_history_lives_in_a_bucket(url, bucket, tmp_path):
    weights = ranker_weights(users=BLOCK_BYTES // 16 + 100)  # uploaded and downloaded in several parts
    publisher = Publisher(url + "/")
    publisher.publish(ranker(tmp_path / "a.onnx", weights), keys={"item_id": ["a"]})
    weights["user"][-1] = 7
    assert kind(url, publisher.publish(ranker(tmp_path / "b.onnx", weights), keys={"item_id": ["a"]})) == "delta"
    publisher.update({"item": (["b"], [ROW])})
    assert state(url)[1] == {"item_id": {"a": 0, "b": 8}}
    assert Writer(url, None).rollback(2) == 4
    assert compact(opened(url), keep=1).pruned == [1, 3]
    assert_holds(url, weights)
    assert len({entry["path"].split("/")[1] for entry in bucket.list("snapshots").collect()}) == 1
    assert [(entry.version, entry.problem) for entry in read_history(opened(url))] == [(2, None), (4, None)]


def test_hand_dropped_versions_and_models_are_found(url, bucket, weights, tmp_path):
    path = ranker(tmp_path / "m.onnx", weights, save_as_external_data=True, location="w.bin", size_threshold=0)
    for name in ("m.onnx", "w.bin"):
        bucket.put(f"9/{name}", tmp_path / name)
    bucket.put(".DS_Store", b"x")
    assert {name: str(store) for name, store in find_models(open_store(url.removesuffix("/ctr"))).items()} == {
        "ctr": url
    }
    assert list(find_models(open_store(url))) == ["ctr"]
    assert Publisher(url).update({"user": ([0], [ROW])}) == 10
    assert opened(url).read_commit(10).parent_id == export_id(read_export(path))
    weights["user"][0] = ROW
    assert_holds(url, weights)


def test_the_newest_version_is_found_on_the_second_page(url, bucket):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda version: bucket.put(f"{version}.safetensors", b""), [*range(1000, 2000), 9, 10, 9999]))
    assert opened(url).list().versions == [9, 10, *range(1000, 2000), 9999]
    with pytest.raises(CheckpointError, match="damaged"):
        opened(url).chain(opened(url).list(), 9999)


def test_a_name_is_created_once(url, export):
    store = open_store(url)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.create("race", [bytes([number])]), range(8)))
    assert sum(won) == 1
    assert store.read("race") == bytes([won.index(True)])
    Publisher(url).publish(export)
    first, second = Publisher(url), Publisher(url)
    first.update()
    with pytest.raises(ConflictError):
        second.update(weights={"dense": np.ones(12)})


def test_a_snapshot_counts_only_with_its_manifest(url, bucket, export):
    Publisher(url).publish(export)
    folder = opened(url)
    before = folder.list()
    stamp = before.stamp(1)
    bucket.delete(f"snapshots/{next(iter(before.snapshots))}/manifest.json")
    assert not folder.list().snapshots
    assert folder.list().stamp(1) != stamp


def test_a_download_needs_free_space(url, export, monkeypatch):
    Publisher(url).publish(export)
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CapacityError, match=r"needs \d+ bytes.*10 are free"):
        opened(url).open_base(opened(url).list(), 1).__enter__()


def test_failures_of_the_store_are_told_apart(url, monkeypatch):
    for limit in (None, 10):
        with pytest.raises(MissingError):
            open_store(url).read("absent", limit)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StoreError, match=r"SignatureDoesNotMatch; check AWS_SECRET_ACCESS_KEY[^<]*$") as caught:
        opened(url).list()
    assert not isinstance(caught.value, MissingError)


def test_without_credentials_no_client_is_made(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FRESHRANK_S3"))]:
        monkeypatch.delenv(name)
    with pytest.raises(SettingsError, match="AWS_ACCESS_KEY_ID"):
        open_store("s3://bucket/models")


@pytest.mark.parametrize("location", ["gs://bucket/models", "s3:///models", "s3://bucket/../other"])
def test_other_urls_are_not_taken_for_folders(location):
    with pytest.raises(SettingsError, match="s3://"):
        open_store(location)
