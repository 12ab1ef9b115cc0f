"""The bound on what the HTTP port holds for callers who stall, on a server whose memory is capped."""

import http.client
import json
import resource
import select
import socket
from contextlib import ExitStack, closing, suppress

import numpy as np
import psutil
import pytest
from onnx import TensorProto

from freshrank.api.http.bytes_in_flight import RESERVE_BYTES, SMALL_REQUEST_BYTES
from tests.api import models
from tests.api.calls import TIMEOUT_S, get, post, rank_body, tensor, wait_until

MIB = 2**20
LIMIT = 32 * MIB
SPARE_BYTES = 200 * MIB
LARGE_BODY = json.dumps(rank_body(1)).encode().ljust(15 * MIB)


@pytest.fixture(scope="module")
def capped(start, tmp_path_factory):
    wide = models.echo(x=(TensorProto.FLOAT, models.WIDTH))
    folder = models.write_repository(tmp_path_factory.mktemp("models"), ranker=models.ranker(), wide=wide)
    limits = f"--max-request-bytes={16 * MIB}", f"--max-bytes-in-flight={LIMIT}"
    with start(folder, "--gateways=0", "--drain-delay-s=0", *limits) as server:
        process = psutil.Process(server.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES,) * 2)
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def send(capped):
    """Sends the start of a request on a new connection, which stays open until the test ends."""

    def send(path, body, length, headers=""):
        opened = stack.enter_context(socket.create_connection(tuple(capped.http.split(":")), TIMEOUT_S))
        opened.sendall(f"POST {path} HTTP/1.1\r\nContent-Length: {length}\r\n{headers}\r\n".encode() + body)
        return opened

    with ExitStack() as stack:
        yield send
    wait_until(lambda: post(capped, "ranker", LARGE_BODY).status == 200)  # all that they held has been given back


def await_refusals(connections, count):
    def answered():
        return select.select(connections, [], [], 0)[0]

    wait_until(lambda: len(answered()) >= count)
    for opened in answered():
        with closing(http.client.HTTPResponse(opened)) as reply:
            reply.begin()
            assert (reply.status, reply.headers["retry-after"]) == (503, "1")
            assert "--max-bytes-in-flight" in json.loads(reply.read())["error"]
    return answered()


def assert_small_requests_pass(server):
    assert get(server.http, "/v2/health/ready").status == 200
    assert post(server, "ranker", rank_body(1)).status == 200
    assert post(server, "ranker", LARGE_BODY[: SMALL_REQUEST_BYTES // 2]).status == 200


@pytest.mark.parametrize("path", ["/v2/models/ranker/infer", "/api/predict/ranker"])
def test_large_uploads_beyond_the_limit_are_refused_while_small_requests_pass(capped, send, path):
    stalled = [send(path, LARGE_BODY, len(LARGE_BODY) + 1) for _ in range(30)]
    await_refusals(stalled, len(stalled) - LIMIT // len(LARGE_BODY))
    assert_small_requests_pass(capped)


def test_small_uploads_that_stall_are_cut_off_to_make_room(capped, send):
    body = LARGE_BODY[: SMALL_REQUEST_BYTES - 1]
    stalled = [send("/v2/models/ranker/infer", body, len(body) + 1) for _ in range(100)]
    await_refusals(stalled, len(stalled) - (LIMIT + RESERVE_BYTES) // len(body))
    assert_small_requests_pass(capped)
    assert select.select([stalled[-1]], [], [], 0)[0] == []


def test_replies_that_nobody_reads_count_too(capped, send):
    values = np.zeros((15 * MIB // 4 // models.WIDTH, models.WIDTH), np.float32)
    described = tensor("x", "FP32", values.shape, None) | {"parameters": {"binary_data_size": values.nbytes}}
    text = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
    body, header = text + values.tobytes(), f"Inference-Header-Content-Length: {len(text)}\r\n"
    statuses = [send("/v2/models/wide/infer", body, len(body), header).recv(12)[9:] for _ in range(20)]
    assert (statuses[0], statuses[-1]) == (b"200", b"503")
    assert_small_requests_pass(capped)


def test_pipelined_requests_are_read_no_faster_than_they_are_answered(capped, send):
    opened = send("/v2/repository/index", b"", 0)
    opened.settimeout(1)
    with suppress(TimeoutError):
        opened.sendall(b"GET /docs/start.js HTTP/1.1\r\n\r\n" * MIB)
    assert_small_requests_pass(capped)
