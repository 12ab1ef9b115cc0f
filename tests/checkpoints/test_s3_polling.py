"""What a server's repeated listings of a bucket cost, and what they notice."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from freshrank import Publisher
from freshrank.checkpoints.publishing.compaction import compact
from freshrank.checkpoints.reading.polling import FULL_EVERY_POLLS, IncrementalLister
from tests.checkpoints.models import opened
from tests.support.s3_proxy import proxied


@pytest.fixture
def bucket(s3_server, s3_url):
    return s3_server.client(s3_url)


@pytest.fixture
def proxy(s3_server, s3_url, monkeypatch):
    with proxied(s3_server, monkeypatch) as proxy:
        yield proxy


@pytest.fixture
def lister(s3_url, proxy):
    return IncrementalLister(opened(s3_url))


def put(bucket, *names):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: bucket.put(name if isinstance(name, str) else f"{name}.safetensors", b""), names))


def test_one_short_listing_shows_new_versions_and_settings(bucket, proxy, lister):
    put(bucket, 11, 12)
    lister.list()
    proxy.requests.clear()
    put(bucket, 13, "14/model.onnx", "config.yaml")
    listing = lister.list()
    assert (listing.versions, bool(listing.file_stamp("config.yaml"))) == ([11, 12, 13, 14], True)
    bucket.delete("config.yaml")
    listing = lister.list()
    assert (listing.versions, listing.file_stamp("config.yaml")) == ([11, 12, 13, 14], None)
    assert [one.path.rpartition("%2F")[2] for one in proxy.requests if "start-after" in one.path] == ["1-", "1-"]
    assert len(proxy.requests) == 2


@pytest.mark.parametrize(("first", "later"), [(9, [10]), (98, [99, 100, 101]), (7, [8, 9, "10/model.onnx"])])
def test_a_version_with_one_more_digit_is_seen_at_once(bucket, lister, first, later):
    put(bucket, first)
    lister.list()
    put(bucket, *later)
    assert lister.list().versions == list(range(first, first + len(later) + 1))


def test_what_sorts_earlier_is_seen_by_the_full_listing(bucket, lister):
    put(bucket, 70)
    lister.list()
    put(bucket, "200/model.onnx")
    assert [lister.list().versions for _ in range(FULL_EVERY_POLLS)][-2:] == [[70], [70, 200]]


def test_deletions_are_seen_at_once(s3_url, bucket, lister, export):
    (publisher := Publisher(s3_url)).publish(export)
    for _ in range(3):
        publisher.update({"user": ([0], [[1, 2, 3, 4]])})
    lister.list()
    bucket.delete(["2.safetensors", "3.safetensors", "4.safetensors"])
    assert lister.list().versions == [1]
    Publisher(s3_url).update({"user": ([0], [[1, 2, 3, 4]])})
    assert lister.list().versions == [1, 2]
    compact(opened(s3_url), keep=1)
    assert lister.list().versions == [2]


@pytest.mark.full
def test_other_files_in_the_folder_cost_nothing_while_no_version_comes(bucket, proxy, lister):
    put(bucket, 1, *(f"logs/{number}" for number in range(2500)))
    lister.list()
    proxy.requests.clear()
    assert (lister.list().versions, len(proxy.requests)) == ([1], 1)
    put(bucket, 2, "warmup.json")
    listing = lister.list()
    assert (listing.versions, bool(listing.file_stamp("warmup.json"))) == ([1, 2], True)
