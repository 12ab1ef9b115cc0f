"""Each kind of client against one real server behind mutual TLS and a token."""

import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trustme
from onnx import TensorProto, helper

import freshrank_client as fc
from freshrank import Publisher
from freshrank_client._causes import plain_cause
from tests.api import models
from tests.api.client_peers import connector

PACKAGE = Path(__file__).parents[2] / "clients/python"
TOKEN = "a-token"


def ctr():
    """`score` is item_id modulo user_id."""
    model = models.echo(user_id=(TensorProto.INT64,), item_id=(TensorProto.INT64,))
    model.graph.node.append(helper.make_node("Mod", ["item_id", "user_id"], ["rest"]))
    model.graph.node.append(helper.make_node("Cast", ["rest"], ["score"], to=TensorProto.FLOAT))
    model.graph.output.append(helper.make_tensor_value_info("score", TensorProto.FLOAT, ["rows"]))
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secured"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, subjects in ("server", ["127.0.0.1", "ranker.test"]), ("client", ["caller.test"]):
        leaf = authority.issue_cert(*subjects)
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "token").write_text(TOKEN + "\r\n")
    pairs = models.echo(x=(TensorProto.FLOAT, 2))
    models.write_repository(folder / "models", ctr=ctr(), ranker=models.ranker(), pairs=pairs)
    return folder


@pytest.fixture(scope="module")
def secured(start, folder):
    files = {"tls-cert": "server.pem", "tls-key": "server.key", "tls-client-ca": "ca.pem", "token-file": "token"}
    flags = [f"--{flag}={folder / name}" for flag, name in files.items()]
    with start(folder / "models", "--gateways=0", "--max-request-bytes=65536", *flags) as running:
        yield running


@pytest.fixture(scope="module")
def tls(folder):
    return fc.Tls(folder / "ca.pem", folder / "client.pem", folder / "client.key")


@pytest.fixture(params=["blocking", "asyncio", "streams"])
def connect(request, secured, tls):
    with connector(request.param) as connect:
        yield lambda **options: connect(secured.grpc, **{"tls": tls, "token": TOKEN, "connections": 1} | options)


def test_ranking_gives_the_best_first_with_their_positions(connect):
    client, items = connect(), {"item_id": [11, 12, 13, 14]}
    for user in 7, [7], [[7]]:
        best = client.rank("ctr", {"user_id": user}, items, 2)
        assert (best.positions.tolist(), best.scores.tolist(), best["item_id_out"].tolist()) == (
            [2, 1],
            [6, 5],
            [13, 12],
        )
    assert client.rank("ctr", {"user_id": 7}, items).positions.tolist() == [2, 1, 0, 3]
    assert client.rank("ctr", {"user_id": 7}, items, 1, by="item_id_out", outputs="score").scores.tolist() == [14]
    assert client.rank("ctr", {"user_id": 7}, {"item_id": []}).scores.shape == (0,)
    pairs = {"x": [[1, 20], [2, 10]]}
    assert [client.rank("pairs", {}, pairs, column=at).scores.tolist() for at in (None, 0)] == [[20, 10], [2, 1]]
    for user, candidates, top_k, cause in (
        ({}, items, 0, "top_k"),
        (items, items, 1, "both"),
        (items, {}, 1, "no input"),
    ):
        with pytest.raises(fc.InvalidRequestError, match=cause):
            client.rank("ctr", user, candidates, top_k)


def test_a_new_version_can_be_waited_for_and_demanded(connect, folder):
    client = connect(retries=1)
    assert client.is_ready("ranker")
    old = client.predict("ranker", {"item_id": [0]}, priority=1).version
    with pytest.raises(fc.UnavailableError, match="min_version"):
        client.predict("ranker", {"item_id": [0]}, min_version=old + 1)
    with Publisher(folder / "models/ranker") as publisher:
        new = publisher.update(rows={"items": ([0], np.full((1, 4), old))})
    assert client.wait_for_version("ranker", new) == client.metadata("ranker").versions[-1] == new
    assert client.predict("ranker", {"item_id": [0]}, min_version=new)["score"] == 4 * old


def test_bad_and_oversize_requests_harm_no_others(connect):
    def ask(number):
        if number % 10 == 0:
            with pytest.raises(fc.TooLargeError if number % 20 else fc.InvalidRequestError):
                client.predict("pairs", {"x": np.zeros((10_000, 2) if number % 20 else (1, 3), np.float32)})
        return client.predict("pairs", {"x": [[number, 0]]})["x_out"][0, 0]

    client = connect()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(100))) == list(range(100))


def test_the_token_and_both_certificates_are_needed(connect, tls):
    inputs, stranger = {"item_id": [1]}, trustme.CA().cert_pem.bytes()
    for token in None, "another":
        with pytest.raises(fc.AuthenticationError):
            connect(token=token).predict("ranker", inputs)
    misnamed = fc.Tls(tls.ca, tls.cert, tls.key, "other.test")
    for wrong, cause in (
        (False, "want TLS"),
        (fc.Tls(tls.ca), None),  # which error arrives first is a race
        (fc.Tls(stranger, tls.cert, tls.key), "certificate is not trusted"),
        (misnamed, "certificate is for another name"),
    ):
        with pytest.raises(fc.UnavailableError, match=cause):
            connect(tls=wrong, retries=0).predict("ranker", inputs)
    named = fc.Tls(tls.ca.read_bytes(), tls.cert.read_bytes(), tls.key.read_bytes(), "ranker.test")
    assert "score" in connect(tls=named, token=f"{TOKEN}\n").predict("ranker", inputs)


@pytest.mark.parametrize("kind", ["blocking", "asyncio"])
def test_a_failure_to_connect_has_a_plain_cause(kind, start, folder):
    with (
        start(folder / "models/pairs", "--drain-delay-s=0") as server,
        socket.socket() as closed,
        socket.create_server(("127.0.0.1", 0)) as silent,
        connector(kind) as connect,
    ):
        closed.bind(("127.0.0.1", 0))
        nobody, mute = (f"127.0.0.1:{one.getsockname()[1]}" for one in (closed, silent))
        for address, secure, cause in (
            (nobody, False, "nothing is listening there"),
            (server.http, False, "it speaks HTTP/1.1"),
            (server.grpc, True, "it does not use TLS"),
        ):
            with pytest.raises(fc.UnavailableError, match=f"^cannot connect to {address}: {cause}"):
                connect(address, tls=secure, retries=0).metadata("pairs")
        with pytest.raises(fc.DeadlineExceededError, match=f"^{mute} did not answer before the deadline$"):
            connect(mute, timeout_s=0.2).metadata("pairs")


def test_a_servers_own_text_and_an_unknown_cause_are_kept():
    assert plain_cause("the bucket timed out", "a:1") == "the bucket timed out"
    assert plain_cause("failed to connect to all addresses; last error: odd", "a:1") == "cannot connect to a:1: odd"
    refused = "failed to connect to all addresses; last error: ipv6:%5B::1%5D:1: Connection refused"
    assert "both ends agree on TLS" in plain_cause(refused, "localhost:1")
    assert "could not be looked up" in plain_cause("errors resolving a:1: [field:hostname lookup]", "a:1")


def test_the_shell_command_takes_the_same_files(secured, folder):
    command = [sys.executable, "-m", "freshrank", "predict", "ctr", "-", f"--target={secured.grpc}", "--output=score"]
    command += ["--tls-ca=ca.pem", "--tls-cert=client.pem", "--tls-key=client.key", "--token-file=token"]
    printed = subprocess.check_output(command, cwd=folder, input="user_id,item_id\n7,13\n", text=True)
    assert printed == "row,request,version,score\n1,1,1,6.0\n"


def run_example(python, start, folder):
    with start(folder / "models/ctr") as server:
        printed = subprocess.check_output([python, "-I", PACKAGE / "examples/rank.py", server.grpc], text=True)
    best = {7: "13 12", 8: "14 13", 9: "14 13"}
    assert printed.splitlines() == [f"user {user}: items [{items}], version 1" for user, items in best.items()]


def test_the_example_runs(start, folder):
    run_example(sys.executable, start, folder)


@pytest.mark.full
def test_the_client_installs_alone_and_runs_the_example(start, folder, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    subprocess.run([tmp_path / "bin/pip", "install", "--quiet", "--no-compile", PACKAGE], check=True)
    frozen = subprocess.check_output([tmp_path / "bin/pip", "list", "--format=freeze"], text=True)
    others = {line.partition("=")[0] for line in frozen.split()} - {"pip", "setuptools", "typing_extensions"}
    assert others == {"freshrank-client", "grpcio", "numpy", "protobuf"}
    run_example(tmp_path / "bin/python", start, folder)


def test_streams_lose_no_request_when_a_replica_stops(start, folder):
    async def main(first, second):
        async def caller(number):
            while first.process.poll() is None:
                assert (await client.predict("pairs", {"x": [[number, 0]]}))["x_out"][0, 0] == number
                answers.append(number)
                if len(answers) == 100:
                    first.process.terminate()

        answers = []
        async with fc.AsyncClient([first.grpc, second.grpc], streams=1) as client:
            await asyncio.gather(*map(caller, range(8)))
        return len(answers)

    with start(folder / "models/pairs", "--drain-delay-s=0") as first, start(folder / "models/pairs") as second:
        assert asyncio.run(main(first, second)) > 100
        assert first.process.returncode == 0


def test_a_key_given_as_the_authority_is_named():
    with pytest.raises(fc.ConfigurationError, match="TLS ca holds no certificate"):
        fc.Client("127.0.0.1:1", tls=fc.Tls(b"-----BEGIN PRIVATE KEY-----"))
