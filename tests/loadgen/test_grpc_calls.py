"""The generator's own gRPC client, against grpcio's server."""

import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from freshrank.loadgen.driver import http2
from freshrank.loadgen.driver.answers import LOST
from freshrank.loadgen.driver.senders import NetworkSender
from freshrank.loadgen.requests.payloads import Route
from freshrank_client import _messages as messages
from tests.loadgen.peer import serving
from tests.support.calls import until


def echo(data, context):
    return messages.ModelInferResponse(outputs=[{"name": "x"}], raw_output_contents=[data]).SerializeToString()


@contextmanager
def grpc_server(infer=echo, address="127.0.0.1:0", **options):
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    chosen = [(f"grpc.{name}", value) for name, value in (options | {"max_receive_message_length": -1}).items()]
    handler = grpc.method_handlers_generic_handler(messages.SERVICE, methods)
    server = grpc.server(ThreadPoolExecutor(16), [handler], options=chosen)
    server.address = f"127.0.0.1:{server.add_insecure_port(address)}"
    server.start()
    try:
        yield server
    finally:
        server.stop(None).wait(30)


class Caller:
    def __init__(self, address, payloads, timeout_s=60, **route):
        self._answers = queue.SimpleQueue()
        route = Route("grpc", address, "m", timeout_s, **route)
        self._sender = NetworkSender(route, payloads, lambda answers: [self._answers.put(one) for one in answers])

    def send(self, *indices):
        self._sender.send(list(enumerate(indices)))

    def answers(self, count):
        return sorted(self._answers.get(timeout=60) for _ in range(count))

    def call(self, *indices):
        self.send(*indices)
        return self.answers(len(indices))


def echoed(answer):
    assert answer.error is None
    return messages.ModelInferResponse.FromString(answer.reply).raw_output_contents[0]


@pytest.mark.parametrize("options", [{}, {"http2.bdp_probe": 0, "http2.lookahead_bytes": 1024}])
def test_calls_of_every_size_get_their_own_replies_through_flow_control(options, monkeypatch):
    monkeypatch.setattr(http2, "_OWN_WINDOW", 2**22)  # so that it has to be refilled
    sizes = (0, 1, 2**14 - 5, 2**14 - 4, 65_535, 2**20 + 3)
    payloads = [(bytes(range(251)) * (size // 251 + 1))[:size] for size in sizes]
    with grpc_server(**options) as server:
        caller, indices = Caller(server.address, payloads), [*range(len(sizes))] * 10
        for _ in range(2):
            assert [echoed(answer) for answer in caller.call(*indices)] == [payloads[index] for index in indices]


def test_calls_beyond_the_servers_limit_on_streams_wait():
    # Its overload protection would also count the calls that it has answered and not yet freed.
    with grpc_server(max_concurrent_streams=2, **{"http.overload_protection": 0}) as server:
        assert [echoed(answer) for answer in Caller(server.address, [b"a"]).call(*[0] * 40)] == [b"a"] * 40


def test_long_headers_go_both_ways_and_a_status_keeps_its_text():
    def refuse(data, context):
        context.set_trailing_metadata([("long", dict(context.invocation_metadata())["long"])])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"100% full: café {data.decode()}")

    with grpc_server(refuse, max_metadata_size=2**16) as server:
        answers = Caller(server.address, [b"a", b"b"], headers={"long": "x" * 40_000}).call(0, 1, 0)
    assert [(one.error, one.overloaded) for one in answers] == [
        (f"RESOURCE_EXHAUSTED: 100% full: café {letter}", True) for letter in "aba"
    ]


def test_a_server_that_drains_answers_what_it_has_and_its_successor_is_found():
    entered, release = threading.Event(), threading.Event()

    def held(data, context):
        entered.set()
        release.wait(60)
        return echo(data, context)

    with grpc_server(held) as server:
        caller = Caller(server.address, [b"a"])
        caller.send(0)
        until(entered.is_set)
        stopped = server.stop(60)
        release.set()
        assert echoed(caller.answers(1)[0]) == b"a"
        assert stopped.wait(60)
    assert all(one.error.startswith("UNAVAILABLE: connection") for one in caller.call(0, 0))
    with grpc_server(address=server.address):
        assert echoed(caller.call(0)[0]) == b"a"


def test_a_server_that_says_nothing_loses_its_calls():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        answers = Caller(f"127.0.0.1:{silent.getsockname()[1]}", [b"a"], 0.2).call(0, 0)
        with silent.accept()[0] as connection:
            connection.settimeout(60)
            while connection.recv(2**16):  # until the caller hangs up
                pass
    assert [one.error for one in answers] == [LOST, LOST]


def test_a_reply_of_another_kind_is_named():
    with grpc_server(lambda data, context: data) as server:
        errors = [one.error for one in Caller(server.address, [b"\xff", b""]).call(0, 1)]
    assert errors == ["the reply is not a ModelInferResponse", "the reply has no outputs"]
    with serving() as peer:
        assert "is this the HTTP port?" in Caller(peer.http.split("/")[2], [b"a"]).call(0)[0].error
