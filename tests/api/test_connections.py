"""Limits on connections, slow senders, headers, strings and depth, on a server where each is set low."""

import contextlib
import http.client
import json
import socket
import threading

import grpc
import numpy as np
import psutil
import pytest
from onnx import TensorProto

from freshrank.api.http.connection import MAX_HEADER_BYTES
from freshrank_client._codec import INFER_METHOD
from tests.api import calls, models
from tests.api.calls import TIMEOUT_S, get, infer, post, tensor, wait_until

CONNECTIONS = 8
HEAD = b"POST /v2/models/words/infer HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module", params=[0, 1], ids=["direct", "gateways"])
def strict(request, start, tmp_path_factory):
    words = models.echo(id=(TensorProto.INT64,), word=(TensorProto.STRING,))
    folder = models.write_repository(tmp_path_factory.mktemp("models"), words=words)
    limits = [f"--max-connections={CONNECTIONS}", "--transfer-timeout-s=1.5", "--max-string-bytes=1000"]
    with start(
        folder, f"--gateways={request.param}", *limits, "--max-json-depth=6", "--grpc-compression=GZIP"
    ) as server:
        yield server
        assert "Traceback" not in server.log()


def open_socket(address, sending=b""):
    opened = socket.create_connection(tuple(address.split(":")), TIMEOUT_S)
    opened.sendall(sending)
    return opened


def reply_on(opened):
    with contextlib.closing(http.client.HTTPResponse(opened)) as response:
        response.begin()
        return response.status, json.loads(response.read()).get("error")


def test_a_string_at_the_limit_is_served_and_a_longer_one_is_named(strict, transport):
    def ask(length):
        return infer(strict, transport, "words", {"id": [1, 2], "word": np.array(["x" * 1000, "y" * length], object)})

    assert len(ask(1000).outputs["word_out"][1]) == 1000
    assert ask(1001)[:2] == (
        "RESOURCE_EXHAUSTED",
        'input "word" has a string of 1001 bytes; --max-string-bytes is 1000',
    )


def test_the_depth_of_json_is_a_setting(strict):
    def ask(data):
        return post(
            strict, "words", {"inputs": [tensor("id", "INT64", [1], data), tensor("word", "BYTES", [1], ["[" * 9])]}
        )

    assert ask([[[1]]]).status == 200
    assert "--max-json-depth is 6" in ask([[[[1]]]]).json()["error"]


@pytest.mark.parametrize("port", ["http", "admin"])
def test_oversize_headers_and_bytes_that_are_not_http_are_refused(strict, port):
    padding = b"X-Padding: " + b"x" * MAX_HEADER_BYTES
    for sent, status in ((HEAD + padding, 431), (HEAD + padding + b"\r\n\r\n", 431), (b"\x16\x03\x01 hello", 400)):
        with open_socket(getattr(strict, port), sent) as opened:
            assert reply_on(opened)[0] == status


def test_slow_senders_are_cut_off_on_every_port_but_idle_connections_are_kept(strict):
    release = threading.Event()

    def never():
        release.wait(TIMEOUT_S)
        yield b""

    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        idle = stack.enter_context(open_socket(strict.http, probe := b"GET /v2/health/live HTTP/1.1\r\n\r\n"))
        assert reply_on(idle)[0] == 200
        starts = (b"", HEAD, HEAD + b"Content-Length: 100\r\n\r\n{")
        slow = [stack.enter_context(open_socket(to, sent)) for to in (strict.http, strict.admin) for sent in starts]
        silent = stack.enter_context(open_socket(strict.grpc))
        call = stack.enter_context(calls.channel(strict)).stream_unary(INFER_METHOD).future(never())
        assert set(map(reply_on, slow)) == {(408, "the request did not arrive within 1.5 s; see --transfer-timeout-s")}
        assert "--transfer-timeout-s" in call.exception(TIMEOUT_S).details()
        with contextlib.suppress(ConnectionResetError):
            while silent.recv(4096):
                pass
        idle.sendall(probe)
        assert reply_on(idle)[0] == 200


@pytest.mark.full
def test_a_caller_that_never_reads_its_reply_is_cut_off(strict):
    def held():
        process = (calls.gateways_of(strict) or [psutil.Process(strict.pid)])[0]
        return opened.getsockname() in [connection.raddr for connection in process.net_connections()]

    inputs = [tensor("id", "INT64", [16_000], [0] * 16_000), tensor("word", "BYTES", [1], ["x" * 1000])]
    body = json.dumps({"inputs": inputs}).encode()
    with open_socket(strict.http, HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body) as opened:
        assert opened.recv(12) == b"HTTP/1.1 200"
        assert held()
        wait_until(lambda: not held())


@pytest.mark.parametrize("port", ["http", "admin"])
def test_connections_beyond_the_limit_are_told_so_until_one_closes(strict, port):
    address, replies = getattr(strict, port), []
    with contextlib.ExitStack() as stack:
        for _ in range(CONNECTIONS + 1):
            replies.append(reply_on(stack.enter_context(open_socket(address, b"GET /v2/health/live HTTP/1.1\r\n\r\n"))))
    assert replies[0][0] == 200
    assert (replies[-1][0], "--max-connections" in replies[-1][1]) == (503, True)
    wait_until(lambda: get(address, "/v2/health/live").status == 200)


def test_grpc_connections_beyond_the_limit_are_unavailable_until_one_closes(strict):
    def status(stack):
        try:
            return calls.check_health(stack.enter_context(calls.channel(strict)), "")
        except grpc.RpcError as error:
            return error.code().name

    with contextlib.ExitStack() as stack:
        statuses = [status(stack) for _ in range(CONNECTIONS + 2)]
    assert (statuses[0], statuses[-1]) == ("SERVING", "UNAVAILABLE")
    with contextlib.ExitStack() as stack:
        wait_until(lambda: status(stack) == "SERVING")
