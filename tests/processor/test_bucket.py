"""Against a real S3 server, through a relay that counts requests and can fail them."""

import http.client
import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from freshrank import Publisher
from freshrank_client import Client, UnavailableError
from tests.processor.serving import compact, filled, roll_back, rows, traffic
from tests.support.calls import until
from tests.support.models import echo
from tests.support.s3 import s3_server, s3_url  # noqa: F401


class Relay(http.server.ThreadingHTTPServer):
    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), Forward)
        self.target, self.paths, self.fails = endpoint.removeprefix("http://"), [], lambda path: False
        self.endpoint = f"http://127.0.0.1:{self.server_port}"


class Forward(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.server.fails(self.path):
            self.send_error(503)
            return
        connection = http.client.HTTPConnection(self.server.target, timeout=60)
        connection.request(self.command, self.path, headers=dict(self.headers))
        response = connection.getresponse()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.read())
        connection.close()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def url(s3_url):  # noqa: F811
    return f"{s3_url}/m"


@pytest.fixture
def writer(url, export):
    (publisher := Publisher(url)).publish(export(echo()))
    return publisher


@pytest.fixture
def relay(s3_server, writer, monkeypatch):  # noqa: F811
    """Whatever opens the bucket from now on goes through it."""
    with Relay(s3_server.endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server
        server.shutdown()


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
def test_an_outage_refuses_and_unloads_nothing(serve, url, writer, relay, failing):
    served = serve(url)
    with traffic(lambda: served.values(0)):
        relay.fails = lambda path: failing in path
        writer.update(rows({0: 2}))
        until(lambda: "cannot be read" in served.status().reason)
        assert served.processor.why_not_ready() is None
        relay.fails = lambda path: False
        served.reach(2)
    until(lambda: served.status().reason == "")
    assert served.status().refusals == ()


def test_the_newest_version_is_found_on_a_later_page(serve, s3_server, url, export):  # noqa: F811
    bucket = s3_server.client(url)
    for version in (9, 10, 11, 90):
        bucket.put(f"{version}/model.onnx", filled(version).SerializeToString())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: bucket.put(f"10/notes/{number}", b"x"), range(1001)))
    assert serve(url).status().retained == (11, 90)


@pytest.mark.parametrize("gateways", [1, pytest.param(8, marks=pytest.mark.full)])
def test_an_idle_server_lists_once_an_interval_however_many_gateways_it_has(start, url, relay, gateways):
    with start(url, f"--gateways={gateways}", "--poll-interval-s=0.1"):
        started, before = time.monotonic(), len(relay.paths)
        until(lambda: len(relay.paths) >= before + 15)
        calls, elapsed_s = relay.paths[before:], time.monotonic() - started
    assert all("list-type" in path for path in calls)
    assert len(calls) <= elapsed_s / 0.1 + 2


def test_a_request_for_a_newer_version_has_the_bucket_listed_but_cannot_drive_it(start, url, writer, relay):
    with start(url, "--poll-interval-s=3600") as server, Client(server.grpc, retries=20) as client:
        for value in (2, 3):
            version = writer.update(rows({0: value}))
            assert client.predict("m", {"id": [0]}, min_version=version)["rows"][0, 0] == value
        before = len(relay.paths)
        with pytest.raises(UnavailableError, match="below min_version"):
            client.predict("m", {"id": [0]}, min_version=99, timeout_s=2)
        assert len(relay.paths) - before <= 2
