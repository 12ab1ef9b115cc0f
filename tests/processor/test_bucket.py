"""Against a real S3 server, through a proxy that counts requests and can fail them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from freshrank import Publisher
from freshrank.checkpoints.reading import polling
from freshrank.checkpoints.storage import s3_bucket
from freshrank_client import Client, UnavailableError
from session_group.errors import NotFoundError
from tests.processor.serving import compact, filled, roll_back, rows, traffic
from tests.support.calls import until
from tests.support.models import echo
from tests.support.s3_proxy import proxied


@pytest.fixture
def url(s3_url):
    return f"{s3_url}/m"


@pytest.fixture
def writer(url, export):
    (publisher := Publisher(url)).publish(export(echo()))
    return publisher


@pytest.fixture
def proxy(s3_server, writer, monkeypatch):
    with proxied(s3_server, monkeypatch) as proxy:
        yield proxy


def test_deltas_full_versions_rollback_and_compaction_are_followed(serve, url, writer, export):
    live = serve(url.rpartition("/")[0])
    live.reach(writer.update(rows({0: 2})))
    live.reach(writer.publish(export(filled(3)), full=True))
    live.reach(writer.update(rows({0: 4})))
    live.reach(roll_back(url, 2))
    compact(url, 1)
    for served in (live, serve(url)):
        assert (served.values(0, 1), served.status().version, served.status().refusals) == ([2, 4], 5, ())


@pytest.mark.parametrize("failing", ["list-type", "2.safetensors"])
def test_an_outage_refuses_and_unloads_nothing(serve, url, writer, proxy, failing, monkeypatch):
    monkeypatch.setattr(s3_bucket, "RETRY_S", 0.05)
    served = serve(url)
    with traffic(lambda: served.values(0)):
        proxy.fault = lambda one: failing in one.path and one.refuse(503, "SlowDown")
        writer.update(rows({0: 2}))
        until(lambda: "cannot be read" in served.status().reason)
        assert served.processor.why_not_ready() is None
        proxy.fault = lambda _: False
        served.reach(2)
    until(lambda: served.status().reason == "")
    assert served.status().refusals == ()


def test_the_newest_version_is_found_on_a_later_page(serve, s3_server, url, export):
    bucket = s3_server.client(url)
    for version in (9, 10, 11, 90):
        bucket.put(f"{version}/model.onnx", filled(version).SerializeToString())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: bucket.put(f"10/notes/{number}", b"x"), range(1001)))
    assert serve(url).status().retained == (11, 90)


@pytest.mark.parametrize("gateways", [1, pytest.param(8, marks=pytest.mark.full)])
@pytest.mark.full
def test_an_idle_server_lists_once_an_interval_however_many_gateways_it_has(start, url, proxy, gateways):
    with start(url, f"--gateways={gateways}", "--poll-interval-s=0.1"):
        started, before = time.monotonic(), len(proxy.requests)
        until(lambda: len(proxy.requests) >= before + 15)
        calls, elapsed_s = proxy.requests[before:], time.monotonic() - started
    assert all(call.is_listing for call in calls)
    assert len(calls) <= elapsed_s / 0.1 + 2


def test_a_request_for_a_newer_version_has_the_bucket_listed_but_cannot_drive_it(start, url, writer, proxy):
    with start(url, "--poll-interval-s=3600") as server, Client(server.grpc, retries=20) as client:
        for value in (2, 3):
            version = writer.update(rows({0: value}))
            assert client.predict("m", {"id": [0]}, min_version=version)["rows"][0, 0] == value
        before = len(proxy.requests)
        with pytest.raises(UnavailableError, match="below min_version"):
            client.predict("m", {"id": [0]}, min_version=99, timeout_s=2)
        assert len(proxy.requests) - before <= 2


def test_a_repository_is_polled_with_short_listings_and_searched_when_a_model_is_missed(
    serve, s3_url, export, proxy, monkeypatch
):
    monkeypatch.setattr(polling, "FULL_EVERY_POLLS", 10**6)
    monkeypatch.setattr(polling, "FULL_EVERY_S", 10**6)
    processor = serve(s3_url).processor
    proxy.requests.clear()
    until(lambda: len(proxy.requests) >= 10)
    assert all("start-after" in one.path for one in proxy.requests)
    Publisher(f"{s3_url}/other").publish(export(echo()))
    with pytest.raises(NotFoundError):
        processor.metadata("other")
    until(lambda: processor.has_model("other"))
