"""A real S3 server behind a proxy that throttles, loses replies, ignores conditions and slows the link."""

import itertools
import threading
import time
from xml.sax.saxutils import escape

import numpy as np
import pytest

from freshrank import Publisher
from freshrank.checkpoints.errors import StoreError
from freshrank.checkpoints.reading.repository import find_models
from freshrank.checkpoints.storage import s3, s3_bucket
from freshrank.checkpoints.storage.location import open_store
from session_group.errors import SettingsError
from tests.checkpoints.models import opened
from tests.support.s3_proxy import proxied

UPDATE = {"user": ([0], [[1, 2, 3, 4]])}


@pytest.fixture
def url(s3_url):
    return f"{s3_url}/ctr"


@pytest.fixture
def bucket(s3_server, url):
    return s3_server.client(url)


@pytest.fixture
def proxy(s3_server, url, monkeypatch):
    with proxied(s3_server, monkeypatch) as proxy:
        yield proxy


@pytest.fixture
def publisher(url, proxy, export):
    (publisher := Publisher(url)).publish(export)
    return publisher


def on_first_puts(count, fault, name="2.safetensors"):
    puts = itertools.count()
    return lambda one: one.command == "PUT" and one.path.endswith(name) and next(puts) < count and fault(one)


def stored_and(answer):
    return lambda one: one.forward() and answer(one)


WRITE_FAULTS = {
    "throttled": lambda one: one.refuse(503, "SlowDown"),
    "too many": lambda one: one.refuse(429, "TooManyRequests"),
    "conflict": lambda one: one.refuse(409, "ConditionalRequestConflict"),
    "idle": lambda one: one.refuse(400, "RequestTimeout"),
    "lost request": lambda one: one.hang_up(),
    "lost reply": stored_and(lambda one: one.hang_up()),
    "garbled reply": stored_and(lambda one: one.wfile.write(b"not HTTP\r\n\r\n")),
    "stored but 500": stored_and(lambda one: one.refuse(500, "InternalError")),
}


@pytest.mark.parametrize("fault", WRITE_FAULTS)
def test_a_failed_write_is_settled_and_the_publisher_goes_on(url, proxy, publisher, fault):
    proxy.fault = on_first_puts(2, WRITE_FAULTS[fault])
    assert [publisher.update(UPDATE), publisher.update(UPDATE)] == [2, 3]
    assert opened(url).list().versions == [1, 2, 3]


def test_a_second_of_throttling_is_waited_out_with_few_requests(proxy, publisher):
    until, refused = time.monotonic() + 1, []
    proxy.fault = lambda one: time.monotonic() < until and not refused.append(one) and one.refuse(503, "SlowDown")
    assert publisher.update(UPDATE) == 2
    assert len(refused) <= 11


@pytest.mark.parametrize("fault", ["conflict", "lost request"])
def test_another_writers_object_is_not_taken_for_ours(url, proxy, bucket, fault):
    proxy.fault = on_first_puts(1, lambda one: bucket.put("name", b"ours?") and WRITE_FAULTS[fault](one), "name")
    assert not open_store(url).create("name", [b"ours"])
    assert open_store(url).read("name") == b"ours?"


def test_a_name_that_was_taken_and_pruned_is_not_written(url, proxy):
    proxy.fault = on_first_puts(1, lambda one: one.refuse(412, "PreconditionFailed"), "name")
    assert not open_store(url).create("name", [b"ours"])
    assert open_store(url).view().names() == []


@pytest.mark.parametrize(
    ("methods", "status", "code", "words"),
    [
        ("PUT", 403, "AccessDenied", "AccessDenied; check what these credentials"),
        ("PUT", 409, "OperationAborted", "OperationAborted; it was not there afterwards"),
        ("PUT GET", 503, "SlowDown", "SlowDown; it may have been stored"),
    ],
)
def test_a_lasting_failure_says_what_is_known(url, proxy, monkeypatch, methods, status, code, words):
    monkeypatch.setattr(s3_bucket, "RETRY_S", 0.05)
    proxy.fault = lambda one: one.command in methods and one.path.endswith("name") and one.refuse(status, code)
    with pytest.raises(StoreError, match=words):
        open_store(url).create("name", [b"x"])


@pytest.mark.parametrize("kind", ["ignores", "refuses"])
def test_a_store_without_conditional_writes_is_refused(url, proxy, publisher, bucket, export, monkeypatch, kind):
    def unconditional(one):
        if "If-None-Match" not in one.headers:
            return False
        if kind == "refuses":
            return one.refuse(501, "NotImplemented")
        # The header is signed, so the write is made again with the tests' own client.
        return one.reply(200, {"ETag": bucket.put(one.path.partition("/ctr/")[2], one.body)["e_tag"]}, b"")

    monkeypatch.setattr(s3_bucket, "RETRY_S", 0.05)
    proxy.fault, before = unconditional, bucket.list().collect()
    for write in (lambda new: new.update(UPDATE), lambda new: new.publish(export, full=True)):
        with pytest.raises(SettingsError, match="lacks conditional writes"):
            write(Publisher(url))
    assert bucket.list().collect() == before
    assert opened(url).list().versions == [1]  # it can still be read


def test_the_store_is_probed_once_and_needs_no_right_to_delete(url, proxy, export):
    proxy.fault = lambda one: one.command in ("DELETE", "POST") and one.refuse(403, "AccessDenied")
    (publisher := Publisher(url)).publish(export)
    proxy.requests.clear()
    assert publisher.update(UPDATE) == 2
    assert [one.path.rpartition("/")[2] for one in proxy.requests if one.command != "GET"] == ["2.safetensors"]


def listing_also(url, keys):
    """SeaweedFS would tidy such keys, so the proxy adds them to each listing."""
    prefix = url.split("/", 3)[3]
    entries = "".join(
        f"<Contents><Key>{prefix}/{escape(key)}</Key><LastModified>2024-01-01T00:00:00Z</LastModified>"
        "<Size>1</Size></Contents>"
        for key in keys
    )

    def add_keys(one):
        status, headers, body = one.forward()
        return one.reply(status, headers, body.replace(b"<Contents>", f"{entries}<Contents>".encode(), 1))

    return lambda one: one.is_listing and add_keys(one)


@pytest.mark.parametrize(
    "keys", [["/x"], ["logs//x"], ["2//"], ["/x", "snapshots//y", "./z", "a/../b"], ["line\nbreak"]], ids=repr
)
@pytest.mark.full
def test_keys_that_are_no_paths_are_passed_over(url, proxy, publisher, keys, caplog):
    plain = opened(url).list().view.objects
    proxy.fault = listing_also(url, keys)
    assert opened(url).list().view.objects == plain
    assert "passed over" in caplog.text
    assert publisher.update(UPDATE) == 2
    assert list(find_models(open_store(url.removesuffix("/ctr")))) == ["ctr"]


@pytest.mark.parametrize(
    ("variable", "value", "config"),
    [
        ("AWS_PROFILE", "absent", ""),
        ("AWS_DEFAULTS_MODE", "auto", ""),  # which would ask the metadata address for the machine's region
        ("AWS_PROFILE", "default", "[default]\ndefaults_mode = auto"),
        ("AWS_PROFILE", "default", "not a configuration"),
    ],
)
@pytest.mark.full
def test_such_keys_bring_in_no_aws_profile_and_no_metadata_request(
    url, proxy, bucket, monkeypatch, tmp_path, variable, value, config
):
    bucket.put("1.safetensors", b"")
    (tmp_path / "config").write_text(config)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv(variable, value)
    proxy.fault = listing_also(url, ["logs//x"])
    assert opened(url).list().versions == [1]
    assert [one.path for one in proxy.requests if not one.is_listing] == []


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (s3, s3_bucket):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1000)


def test_a_large_file_is_read_in_parallel_ranges_and_only_a_failed_one_again(url, proxy, bucket, small_blocks):
    bucket.put("large", data := np.random.default_rng(0).bytes(7500))
    together, failures = threading.Barrier(4, timeout=20), [None]

    def fault(one):
        if one.headers["Range"] == "bytes=5000-5999" and failures:
            failures.pop()
            return one.refuse(503, "SlowDown")
        if one.headers["Range"]:
            together.wait()
        return False

    proxy.fault = fault
    assert open_store(url).read("large") == data
    assert sum("Range" in one.headers for one in proxy.requests) == 9
    proxy.fault = lambda _: False
    assert open_store(url).read("large", 2500) == data[:2500]


def test_the_time_limit_grows_with_the_size(url, proxy, small_blocks, monkeypatch):
    (store := open_store(url)).create("probed", [b"x"])
    for name, value in (("REQUEST_S", 0.1), ("RETRY_S", 0.05), ("SLOWEST_BYTES_PER_S", 100)):
        monkeypatch.setattr(s3_bucket, name, value)
    proxy.fault = lambda one: (one.command == "PUT" or "Range" in one.headers) and time.sleep(0.3)
    assert store.create("large", [bytes(3000)])
    assert store.read("large") == bytes(3000)
    with pytest.raises(StoreError):
        open_store(url).read("large", 10)


def test_an_empty_object_is_read(url, bucket):
    bucket.put("empty", b"")
    assert open_store(url).read("empty") == open_store(url).read("empty", 10) == b""
