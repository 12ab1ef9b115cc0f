"""Signals, crashes and ports, with real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import pytest

from freshrank.config.server import ServerSettings
from freshrank.runtime.launch import LaunchError
from freshrank.runtime.ports import claim_ports
from freshrank_client import Client
from freshrank_client._codec import INFER_METHOD, decode_reply, encode_request
from session_group.errors import SettingsError
from tests.api import calls, models
from tests.api.calls import Scrape, gateways_of, get, has_ended, post, rank_body, wait_until


def port_of(address):
    return int(address.rpartition(":")[2])


def refuses_connections(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port_of(address))) != 0


@contextmanager
def calls_in_flight(server):
    """One call on each port, begun but not fully sent. Yields the two functions that finish them and give the score."""
    body, release = json.dumps(rank_body(7)).encode(), threading.Event()

    def late_message():
        release.wait(calls.TIMEOUT_S)
        yield encode_request("ranker", {"item_id": [7]})

    def finish_http():
        connection.send(body[10:])
        return calls.read_reply(connection).outputs()["score"][0]

    def finish_grpc():
        release.set()
        return decode_reply(future.result())["score"].item()

    with calls.connect(server.http) as connection, calls.channel(server) as channel:
        # A whole call on each connection first, so that both are known to have been accepted.
        connection.request("GET", "/v2")
        calls.read_reply(connection)
        connection.request("POST", "/v2/models/ranker/infer", body[:10], {"Content-Length": len(body)})
        future = channel.stream_unary(INFER_METHOD).future(late_message(), timeout=calls.TIMEOUT_S)
        channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"", timeout=calls.TIMEOUT_S)
        try:
            yield finish_http, finish_grpc
        finally:
            release.set()


@pytest.mark.parametrize(("gateways", "to"), [(0, "group"), (2, "processor"), (2, "every process")])
def test_sigterm_turns_unready_answers_what_was_sent_and_exits_cleanly(start, one_model, gateways, to):
    with (
        start(one_model, f"--gateways={gateways}", "--drain-delay-s=2") as server,
        Client(server.grpc) as client,
        calls_in_flight(server) as finishers,
    ):
        children = gateways_of(server)
        (os.killpg if to == "group" else os.kill)(server.pid, signal.SIGTERM)
        for child in children if to == "every process" else []:
            child.terminate()
        wait_until(lambda: get(server.http, "/v2/health/ready").status == 503)
        assert not client.is_ready()
        assert client.predict("ranker", {"item_id": [1]}).version == 1
        assert post(server, "ranker", rank_body(1)).status == 200
        wait_until(lambda: refuses_connections(server.http))
        np.testing.assert_allclose([finish() for finish in finishers], models.scores([7, 7]).ravel(), rtol=1e-6)
        assert server.process.wait(calls.TIMEOUT_S) == 0
        assert all(map(has_ended, children))
        assert "Traceback" not in server.log()


def test_the_admin_port_is_not_ready_until_the_gateways_listen(start, one_model, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    hold = f"import sys\nif 'freshrank.gateway' in sys.orig_argv: open({str(gate)!r}).close()"
    (tmp_path / "sitecustomize.py").write_text(hold)
    with socket.create_server(("127.0.0.1", 0)) as free:
        admin = f"127.0.0.1:{free.getsockname()[1]}"

    def probe_while_held():
        try:
            wait_until(lambda: not refuses_connections(admin))
            wait_until(lambda: [model["state"] for model in get(admin, "/models").json()] == ["ready"])
            return [get(admin, f"/v2/health/{probe}").status for probe in ("live", "ready")]
        finally:
            held.append(os.open(gate, os.O_RDWR))

    held, env = [], start.keywords["env"] | {"PYTHONPATH": str(tmp_path)}
    with ThreadPoolExecutor(1) as pool:
        probing = pool.submit(probe_while_held)
        with start(one_model, "--gateways=1", f"--admin-port={port_of(admin)}", env=env):
            os.close(held[0])
            assert probing.result() == [200, 503]
            assert get(admin, "/v2/health/ready").status == 200


def test_a_gateway_killed_mid_request_fails_only_its_own_calls_and_is_replaced(start, one_model):
    with start(one_model, "--gateways=1") as server, Client(server.grpc) as client:
        (gateway,) = gateways_of(server)
        with calls_in_flight(server) as (finish_http, finish_grpc):
            gateway.kill()
            wait_until(lambda: Scrape(server).total("freshrank_gateway_restarts_total") == 1)
            with pytest.raises(ConnectionError):
                finish_http()
            with pytest.raises(grpc.RpcError):
                finish_grpc()
        assert post(server, "ranker", rank_body(1)).status == 200  # it waits for the replacement
        client.wait_for_version("ranker", 1)
        assert client.predict("ranker", {"item_id": [1]}).version == 1
        assert f"(pid {gateway.pid}) was killed by signal 9" in server.log()


@pytest.mark.full
def test_a_killed_processor_leaves_no_process_or_file_and_its_ports_serve_again(start, one_model, tmp_path):
    env = start.keywords["env"] | {"TMPDIR": str(tmp_path)}
    with start(one_model, "--gateways=2", env=env) as server, calls_in_flight(server):
        assert len(gateways_of(server)) == 2
        children = psutil.Process(server.pid).children(recursive=True)
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)))
    assert list(tmp_path.iterdir()) == []
    ports = [f"--{name}-port={port_of(getattr(server, name))}" for name in ("http", "grpc", "admin")]
    with start(one_model, "--gateways=0", *ports) as again, Client(server.grpc) as client:
        assert again.http == server.http
        assert client.predict("ranker", {"item_id": [1]}).version == 1


@pytest.mark.parametrize("name", ["http", "grpc", "admin"])
def test_a_port_that_a_server_uses_cannot_be_claimed(server, name):
    ports = {"http_port": 0, "grpc_port": 0, "admin_port": 0, f"{name}_port": port_of(getattr(server, name))}
    with (
        pytest.raises(SettingsError, match=f"address in use; change --{name}-port"),
        claim_ports(ServerSettings(**ports), 2),
    ):
        pass


def test_the_grpc_port_is_held_while_no_gateway_listens():
    with claim_ports(ServerSettings(http_port=0, grpc_port=0, admin_port=0), 1) as ports:
        second = ServerSettings(http_port=0, grpc_port=port_of(ports.addresses["grpc"]), admin_port=0)
        with pytest.raises(SettingsError, match="address in use"), claim_ports(second, 1):
            pass


def test_a_second_server_on_the_same_port_exits(server, start, one_model):
    second = start(one_model, f"--grpc-port={port_of(server.grpc)}")
    with pytest.raises(LaunchError, match=r"exited with status 1\. Its log:\nerror: .*address in use"), second:
        pass


def test_the_log_gives_the_real_ports(server):
    assert f"listening: http={server.http} grpc={server.grpc} admin={server.admin}" in server.log()


def test_a_bad_flag_is_named(start, one_model):
    with pytest.raises(LaunchError, match=r"setting drain_delay_s: .*'soon'"), start(one_model, "--drain-delay-s=soon"):
        pass


def test_a_corrupt_model_leaves_the_server_live_but_not_ready_and_fails_a_launch(start, tmp_path):
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    with start(tmp_path / "broken.onnx", "--gateways=1", wait_ready=False) as server:
        with pytest.raises(LaunchError, match=r"could load no model \(broken: "):
            server.wait_until_ready(calls.TIMEOUT_S)
        assert get(server.http, "/v2/health/live").status == 200
        assert get(server.http, "/v2/health/ready").status == 503
        assert get(server.http, "/v2/models/broken/ready").status == 503
        assert post(server, "broken", rank_body(1)).status == 503
        assert calls.grpc_refusal(server, encode_request("broken", {"item_id": [1]}))[0] == "UNAVAILABLE"
    assert server.process.returncode == 0


def test_a_launched_server_goes_when_its_launcher_is_killed(start, one_model):
    code = (
        "import sys; from freshrank.runtime.launch import launch\n"
        "with launch(sys.argv[1], '--gateways=1') as server: print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | start.keywords["env"]}
    with subprocess.Popen([sys.executable, "-c", code, one_model], **pipes) as launcher:
        launcher.stdout.readline()
        children = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    assert len(children) >= 2
    wait_until(lambda: all(map(has_ended, children)))


def test_connections_take_sessions_in_turn_and_keep_them(start, one_model):
    with start(one_model, "--gateways=2", overrides=["sessions=2", "selection=by_connection"]) as server:

        def served():
            return np.array([session.requests for session in server.status()[0].sessions])

        before = served()
        with calls.channel(server) as channel, calls.connect(server.http) as connection:
            for _ in range(3):
                channel.unary_unary(INFER_METHOD)(encode_request("ranker", {"item_id": [1]}))
            for _ in range(5):
                connection.request("POST", "/v2/models/ranker/infer", json.dumps(rank_body(1)))
                calls.read_reply(connection)
        wait_until(lambda: (served() - before).sum() == 8)
        assert sorted(served() - before) == [3, 5]
