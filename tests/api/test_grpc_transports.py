"""What the two gRPC transports must do alike, on one server of each that has a token and a low limit on bytes.

The other tests of the wire run on whichever transport FRESHRANK_GRPC_TRANSPORT chooses; `make test-grpcio` sets it.
"""

import contextlib
import json
import queue
import socket
import struct
import sys
from importlib.util import find_spec

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from onnx import TensorProto

from freshrank.api.grpc.choice import choose_transport, describe_transport
from freshrank_client._codec import INFER_METHOD
from freshrank_client._messages import SERVICE
from freshrank_client._targets import channel_options
from session_group.errors import SettingsError
from tests.api import calls, models
from tests.api.calls import STREAM_METHOD, TIMEOUT_S, infer_message, read_answer, read_streamed, wait_until
from tests.deploy.tools import run, tool

TOKEN = "predict-4c1d"
WITH_TOKEN = [("authorization", f"Bearer {TOKEN}")]
MIB = 2**20
STATUS = health_pb2.HealthCheckResponse.ServingStatus


@pytest.fixture(scope="module", params=["native", "grpcio"])
def kind(request):
    if request.param == "native" and find_spec("freshrank.api.grpc._native") is None:
        pytest.skip("the native transport was not built")
    return request.param


@pytest.fixture(scope="module")
def served(kind, start, tmp_path_factory):
    wide = models.echo(x=(TensorProto.FLOAT, models.WIDTH))
    home = tmp_path_factory.mktemp("transports")
    folder = models.write_repository(home / "models", ranker=models.ranker(), wide=wide, grow=models.grow(MIB))
    (home / "token").write_text(TOKEN)
    limits = f"--max-request-bytes={32 * MIB}", f"--max-bytes-in-flight={48 * MIB}", "--drain-delay-s=0"
    with start(folder, f"--grpc-transport={kind}", "--gateways=1", f"--token-file={home / 'token'}", *limits) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def channel(served):
    """With a fixed window, so that it takes in few replies that nobody has asked it for."""
    with grpc.insecure_channel(served.grpc, [*channel_options(served.grpc), ("grpc.http2.bdp_probe", 0)]) as opened:
        yield opened


def wide_request(mebibytes, **parameters):
    return infer_message("wide", {"x": np.zeros((256 * mebibytes, models.WIDTH), np.float32)}, **parameters)


def failure_of(channel, message, **options):
    """None if the request is answered."""
    return channel.unary_unary(INFER_METHOD).future(message, TIMEOUT_S, WITH_TOKEN, **options).exception()


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def call_headers(path):
    fields = {":method": "POST", ":scheme": "http", ":path": path, "content-type": "application/grpc"}
    pairs = (fields | dict(WITH_TOKEN)).items()
    return "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in pairs).encode()


GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(4, 1, 0)


def test_the_log_names_the_transport_and_the_native_one_loads_no_grpcio(served, kind):
    assert f"gRPC transport: {kind} (" in served.log()

    def has_grpcio(process):
        return any("cygrpc" in mapped.path for mapped in process.memory_maps())

    assert list(map(has_grpcio, [psutil.Process(served.pid), *calls.gateways_of(served)])) == [False, kind == "grpcio"]


def test_without_the_extension_grpcio_serves_and_the_native_transport_cannot_be_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "freshrank.api.grpc._native", None)
    assert choose_transport("auto") == "grpcio"
    assert "was not built; install Rust" in describe_transport("auto")
    with pytest.raises(SettingsError, match="was not built; install Rust"):
        choose_transport("native")


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_request_is_served_and_limited_by_its_real_size(channel, compression):
    assert failure_of(channel, wide_request(1), compression=compression) is None
    assert failure_of(channel, wide_request(33), compression=compression).code().name == "RESOURCE_EXHAUSTED"


def test_an_unknown_method_is_unimplemented(channel):
    assert channel.unary_unary(f"/{SERVICE}/Absent").future(b"", TIMEOUT_S).exception().code().name == "UNIMPLEMENTED"


def test_without_the_token_health_says_nothing_of_which_models_exist(channel):
    stub, absent = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest(service="absent")
    assert [calls.check_health(channel, name) for name in ("ranker", "absent")] == ["SERVING", "NOT_SERVING"]
    assert STATUS.Name(next(stub.Watch(absent, TIMEOUT_S)).status) == "NOT_SERVING"
    assert STATUS.Name(next(stub.Watch(absent, TIMEOUT_S, WITH_TOKEN)).status) == "SERVICE_UNKNOWN"
    assert stub.Check.future(absent, TIMEOUT_S, WITH_TOKEN).exception().code().name == "NOT_FOUND"
    listing = channel.unary_unary("/grpc.health.v1.Health/List")
    assert [b"ranker" in listing(b"", TIMEOUT_S, metadata) for metadata in (None, WITH_TOKEN)] == [False, True]


def test_grpcurl_finds_the_methods_and_calls_them(served):
    command = [tool("grpcurl"), "-plaintext", "-H", f"authorization: Bearer {TOKEN}"]

    def ask(method, request):
        return json.loads(run(*command, "-d", json.dumps(request), served.grpc, method, env={}))

    assert {SERVICE, "grpc.reflection.v1.ServerReflection"} < set(run(*command, served.grpc, "list", env={}).split())
    assert "ModelInferRequest" in run(*command, served.grpc, "describe", f"{SERVICE}.ModelInfer", env={})
    assert ask("grpc.health.v1.Health/List", {})["statuses"]["ranker"] == {"status": "SERVING"}
    item = {"name": "item_id", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [3]}}
    assert ask(f"{SERVICE}/ModelInfer", {"model_name": "ranker", "inputs": [item]})["outputs"][0]["name"] == "score"


def test_stream_requests_with_no_id_are_answered_in_order_and_hold_up_no_others(channel):
    late = infer_message("ranker", {"item_id": [1]}, min_version=2)  # waits for that version, and then fails
    requests = [late, b"\xff", *(infer_message("ranker", {"item_id": [item]}) for item in range(100))]
    requests.insert(2, infer_message("ranker", {"item_id": [1]}, "named"))
    replies = list(map(read_streamed, channel.stream_stream(STREAM_METHOD)(iter(requests), TIMEOUT_S, WITH_TOKEN)))
    assert [reply.id for reply in replies] == ["named"] + [""] * 102
    assert [reply.code for reply in replies[1:3]] == ["UNAVAILABLE", "INVALID_ARGUMENT"]
    scores = np.concatenate([reply.outputs["score"] for reply in replies[3:]])
    np.testing.assert_allclose(scores, models.scores(range(100)), rtol=1e-6)


def test_a_stream_whose_replies_are_not_read_is_held_back_and_freed_when_it_closes(served, channel):
    def answered():
        reply = channel.unary_unary(INFER_METHOD)(infer_message("ranker", {"item_id": [1]}), TIMEOUT_S, WITH_TOKEN)
        assert read_answer(reply).code == "OK"
        return next(model for model in served.status() if model.name == "grow").sessions

    outgoing = queue.Queue()
    for _ in range(600):
        outgoing.put(infer_message("grow", {"x": np.ones((1, 1), np.float32)}))
    replies = channel.stream_stream(STREAM_METHOD)(iter(outgoing.get, None), TIMEOUT_S, WITH_TOKEN)
    # Once the unread replies fill the stream's limit, they leave no room in the port's for a large request.
    wait_until(lambda: sum(session.requests for session in answered()) >= 48 and failure_of(channel, wide_request(8)))
    replies.cancel()
    outgoing.put(None)
    wait_until(lambda: failure_of(channel, wide_request(31)) is None)
    assert sum(session.requests for session in answered()) < 100


def test_whole_requests_beyond_the_limit_on_bytes_are_told_when_to_come_back(channel):
    waiting = wide_request(20, min_version=2)
    futures = [channel.unary_unary(INFER_METHOD).future(waiting, TIMEOUT_S, WITH_TOKEN) for _ in range(4)]
    told = {
        ("--max-bytes-in-flight" in error.details(), dict(error.trailing_metadata()).get("grpc-retry-pushback-ms"))
        for error in (future.exception() for future in futures)
    }
    assert told == {(True, "100"), (False, None)}  # the others were refused for the version, which is no overload


def read_until(caller, wanted):
    heard = b""
    while wanted not in heard:
        heard += caller.recv(MIB) or pytest.fail("the connection was closed")


def test_stalled_uploads_are_refused_at_the_limit_on_bytes_and_probes_still_pass(served, kind, channel):
    if kind == "grpcio":
        pytest.skip("grpcio does not say what it holds of a half-sent message")

    headers = call_headers(INFER_METHOD)
    with contextlib.closing(socket.create_connection(tuple(served.grpc.split(":")), TIMEOUT_S)) as caller:
        caller.sendall(GREETING)
        read_until(caller, frame(8, 0, 0, bytes(4))[:-4])  # until this WINDOW_UPDATE, only 64 KiB may be sent
        for stream in range(1, 2 * 49, 2):  # each sends one MiB of the 30 that it promises
            caller.sendall(frame(1, 4, stream, headers) + frame(0, 0, stream, struct.pack(">BI", 0, 30 * MIB)))
            caller.sendall(frame(0, 0, stream, bytes(MIB // 64)) * 64)
        caller.sendall(frame(6, 0, 0, b"all read"))  # a ping, which comes back after the rest has been read
        read_until(caller, b"all read")
        assert "--max-bytes-in-flight" in failure_of(channel, wide_request(2)).details()
        assert calls.check_health(channel, "") == "SERVING"
    wait_until(lambda: failure_of(channel, wide_request(31)) is None)


@pytest.mark.full
def test_a_watch_whose_caller_dies_while_the_server_is_busy_gives_its_place_back(kind, start, one_model):
    """The server then learns of the call and of its end at the same time."""
    watch = frame(1, 4, 1, call_headers("/grpc.health.v1.Health/Watch")) + frame(0, 1, 1, bytes(5))
    flags = f"--grpc-transport={kind}", "--gateways=0", "--max-connections=4", "--drain-delay-s=0"
    with start(one_model, *flags) as server, calls.channel(server) as opened:
        process = psutil.Process(server.pid)
        for _ in range(4):
            with contextlib.closing(socket.create_connection(tuple(server.grpc.split(":")), TIMEOUT_S)) as caller:
                caller.sendall(GREETING)
                assert caller.recv(MIB)
                process.suspend()
                wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
                caller.sendall(watch + frame(6, 0, 0, b"a ping.."))  # the answer to it finds that the caller has gone
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            process.resume()
            assert calls.check_health(opened, "") == "SERVING"
        news = health_pb2_grpc.HealthStub(opened).Watch(health_pb2.HealthCheckRequest(), TIMEOUT_S)
        assert STATUS.Name(next(news).status) == "SERVING"


@pytest.mark.parametrize("mutual", [False, True], ids=["server", "both"])
@pytest.mark.full
def test_certificates_as_openssl_makes_them_by_default_work_with_no_other_flag(start, tmp_path, mutual):
    """Before 3.2 it signs them as X.509 version 1."""

    def openssl(words):
        run(tool("openssl"), *words.split(), cwd=tmp_path)

    openssl("req -x509 -newkey rsa:2048 -nodes -subj /CN=authority -keyout ca.key -out ca.pem")
    openssl("req -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out request.pem")
    openssl("x509 -req -in request.pem -CA ca.pem -CAkey ca.key -set_serial 1 -out cert.pem")
    ca, key, cert = (tmp_path / f"{name}.pem" for name in ("ca", "key", "cert"))
    flags = [f"--tls-cert={cert}", f"--tls-key={key}", *[f"--tls-client-ca={ca}"] * mutual, "--drain-delay-s=0"]
    credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in (ca, key, cert)))
    folder = models.write_repository(tmp_path / "models", wide=models.echo(x=(TensorProto.FLOAT, models.WIDTH)))
    x = np.random.default_rng(0).random((4096, models.WIDTH), np.float32)  # more than any buffer or window holds
    with start(folder, *flags) as server:
        options = [*channel_options(server.grpc), ("grpc.ssl_target_name_override", "localhost")]
        with grpc.secure_channel(server.grpc, credentials, options) as opened:
            reply = opened.unary_unary(INFER_METHOD)(infer_message("wide", {"x": x}), TIMEOUT_S)
    np.testing.assert_array_equal(read_answer(reply).outputs["x_out"], x)
