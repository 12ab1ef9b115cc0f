"""Tokens, TLS and who may start admin actions."""

import asyncio
import codecs
import http.client
import json
import socket
import ssl
from contextlib import closing, suppress

import grpc
import httpx
import psutil
import pytest
import trustme
from starlette.responses import PlainTextResponse

from freshrank.admin.guard import AdminGuard
from freshrank.api.grpc.choice import choose_transport
from freshrank.config.access import Token, read_tls, read_token
from freshrank.config.server import ServerSettings
from freshrank_client import _messages as messages
from freshrank_client._targets import channel_options
from session_group.errors import SettingsError
from tests.api import calls
from tests.api.calls import gateways_of, infer_message, rank_body

TOKEN, ADMIN_TOKEN = "predict-7f3a9c", "admin-51be02"
TIMELINE = "/timeline?timeout_s=0.01"


class Certificates:
    def __init__(self, folder):
        self.authority = trustme.CA()
        self.caller, own = self.authority.issue_cert("caller.example"), self.authority.issue_cert("127.0.0.1")
        self.stranger = trustme.CA().issue_cert("caller.example")
        self.cert, self.key, self.ca = folder / "cert.pem", folder / "key.pem", folder / "ca.pem"
        # As a Windows editor would save it.
        self.cert.write_bytes(codecs.BOM_UTF8 + own.cert_chain_pems[0].bytes().replace(b"\n", b"\r\n"))
        self.key.write_bytes(own.private_key_pem.bytes())
        self.ca.write_bytes(self.authority.cert_pem.bytes())

    def http(self, address, method, path, token=None, body=None, *, caller="caller"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        if caller:
            getattr(self, caller).configure_cert(context)
        with closing(http.client.HTTPSConnection(address, timeout=calls.TIMEOUT_S, context=context)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {token}"} if token else {})
            return calls.read_reply(connection)

    def grpc(self, address, method, token=None, *, caller="caller"):
        """The status of one call."""
        leaf = getattr(self, caller) if caller else None
        pair = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()) if leaf else ()
        credentials = grpc.ssl_channel_credentials(self.authority.cert_pem.bytes(), *pair)
        message = infer_message("ranker", {"item_id": [1]})
        if not method.endswith("Infer"):
            message = messages.ModelReadyRequest(name="ranker").SerializeToString()
        with grpc.secure_channel(address, credentials, channel_options(address)) as channel:
            metadata = [("authorization", f"Bearer {token}")] if token else []
            call = channel.stream_stream(f"/{messages.SERVICE}/{method}")(iter([message]), calls.TIMEOUT_S, metadata)
            try:
                assert len(list(call)) == 1
            except grpc.RpcError as error:
                return error.code().name
            return "OK"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module", params=[0, 1], ids=["direct", "gateways"])
def guarded(request, start, one_model, tls, tmp_path_factory):
    file = tmp_path_factory.mktemp("secrets") / "admin"
    file.write_bytes(f"{ADMIN_TOKEN}\r\n".encode("utf-16"))
    flags = [f"--tls-cert={tls.cert}", f"--tls-key={tls.key}", f"--tls-client-ca={tls.ca}", "--log-level=DEBUG"]
    # Under mutual TLS the native transport serves only when it is named.
    flags += "--log-format=json", f"--grpc-transport={choose_transport(ServerSettings().grpc_transport)}"
    env = start.keywords["env"] | {"FRESHRANK_TOKEN": TOKEN}
    with start(one_model, f"--gateways={request.param}", f"--admin-token-file={file}", *flags, env=env) as server:
        assert server.status()[0].state == "ready"
        yield server
        assert [line for line in server.log().splitlines() if not line.startswith("{")] == []
        processes = [psutil.Process(server.pid), *gateways_of(server)]
        visible = server.log() + " ".join(word for process in processes for word in process.cmdline())
        assert [text for text in (TOKEN, ADMIN_TOKEN, "PRIVATE KEY", "Traceback") if text in visible] == []


def test_predicting_and_reading_models_need_the_predict_token(guarded, tls):
    routes = [("POST", "/v2/models/ranker/infer", json.dumps(rank_body(1))), ("POST", "/v2/repository/index", None)]
    routes += [("GET", f"/v2{path}", None) for path in ("", "/models/ranker", "/models/ranker/config", "/models/stats")]
    for action in ("load", "unload"):  # they are off, which only a caller with the token is told
        path = f"/v2/repository/models/ranker/{action}"
        assert [tls.http(guarded.http, "POST", path, token, None).status for token in (None, TOKEN)] == [401, 400]
    for method, path, body in routes:
        replies = [
            tls.http(guarded.http, method, path, token, body) for token in (None, ADMIN_TOKEN, TOKEN[:-1], TOKEN)
        ]
        assert [reply.status for reply in replies] == [401, 401, 401, 200]
        assert (replies[0].headers["www-authenticate"], "Bearer" in replies[0].json()["error"]) == ("Bearer", True)
    methods = messages.ModelInferRequest.DESCRIPTOR.file.services_by_name["GRPCInferenceService"].methods_by_name
    for method in set(methods) - {"ServerLive", "ServerReady", "ModelReady"}:
        statuses = [tls.grpc(guarded.grpc, method, token) for token in (None, ADMIN_TOKEN, TOKEN)]
        is_off = method in ("RepositoryModelLoad", "RepositoryModelUnload")
        assert statuses == ["UNAUTHENTICATED", "UNAUTHENTICATED", "INVALID_ARGUMENT" if is_off else "OK"], method


def test_probes_and_metrics_need_no_token(guarded, tls):
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/ranker/ready"):
        assert tls.http(guarded.http, "GET", path).status == 200
    for path in ("/v2/health/live", "/v2/health/ready", "/metrics"):
        assert tls.http(guarded.admin, "GET", path).status == 200
    assert {tls.grpc(guarded.grpc, method) for method in ("ServerLive", "ServerReady", "ModelReady")} == {"OK"}


def test_admin_actions_need_the_admin_token(guarded, tls):
    assert [tls.http(guarded.admin, "POST", TIMELINE, one).status for one in (None, TOKEN, ADMIN_TOKEN)] == [
        401,
        401,
        200,
    ]
    assert tls.http(guarded.admin, "DELETE", "/a/route/of/the/future").status == 401


def test_every_port_refuses_plain_text_and_callers_without_a_trusted_certificate(guarded, tls):
    for address in (guarded.http, guarded.admin):
        with pytest.raises((OSError, http.client.HTTPException)):
            calls.get(address, "/v2/health/live")
        for caller in (None, "stranger"):
            with pytest.raises(OSError):
                tls.http(address, "GET", "/v2/health/live", caller=caller)
    assert calls.grpc_refusal(guarded, b"")[0] == "UNAVAILABLE"
    assert {tls.grpc(guarded.grpc, "ServerLive", caller=caller) for caller in (None, "stranger")} == {"UNAVAILABLE"}


def test_tls_alone_asks_for_no_certificate_and_launch_leaves_out_our_own_tokens(start, one_model, tls, monkeypatch):
    monkeypatch.setenv("FRESHRANK_TOKEN", TOKEN)
    with start(one_model, f"--tls-cert={tls.cert}", f"--tls-key={tls.key}", "--transfer-timeout-s=2") as server:
        with socket.create_connection(tuple(server.http.split(":")), 30) as silent, suppress(ConnectionResetError):
            assert silent.recv(1) == b""  # a handshake that never begins is cut off
        assert tls.http(server.http, "GET", "/v2/models/ranker", caller=None).status == 200
        assert tls.http(server.admin, "POST", TIMELINE, caller=None).status == 200
        assert tls.grpc(server.grpc, "ModelInfer", caller=None) == "OK"


def test_on_loopback_only_its_own_pages_and_plain_clients_may_act(server):
    port = server.admin.rpartition(":")[2]

    def status(**headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return calls.request(server.admin, "POST", TIMELINE, headers=named).status

    assert status() == status(origin=f"http://{server.admin}", sec_fetch_site="same-origin") == 200
    assert status(host=f"LocalHost:{port}", origin=f"http://localhost:{port}") == status(host="[::1]:9") == 200
    for origin in ("http://pages.example", "null", f"http://{server.http}"):
        assert status(origin=origin) == 403
    assert status(sec_fetch_site="cross-site") == 403
    for name in ("pages.example", "localhost.pages.example", "127.0.0.1.pages.example"):  # as after DNS rebinding
        assert status(host=f"{name}:{port}", origin=f"http://{name}:{port}", sec_fetch_site="same-origin") == 403


@pytest.mark.parametrize(("token", "statuses"), [(None, [200, 403, 403]), (Token(b"t"), [200, 401, 200])])
def test_off_loopback_actions_need_a_token_even_from_this_machine(token, statuses):
    async def scenario():
        app = httpx.ASGITransport(AdminGuard(PlainTextResponse("done"), token, "0.0.0.0"))
        async with httpx.AsyncClient(transport=app, base_url="http://127.0.0.1", trust_env=False) as client:
            with_token = {"authorization": "bearer  t"}
            return [await client.get("/"), await client.post("/"), await client.post("/", headers=with_token)]

    assert [reply.status_code for reply in asyncio.run(scenario())] == statuses


@pytest.mark.parametrize("text", ["", " \n", "two\nlines", "größe", "x" * 5000])
def test_an_unusable_token_stops_the_start_and_is_not_shown(monkeypatch, text):
    monkeypatch.setenv("FRESHRANK_TOKEN", text)
    with pytest.raises(SettingsError, match=r"^FRESHRANK_TOKEN must hold one token, [\w ]+$"):
        read_token("token", None)


def test_unusable_tls_files_are_named(tls, tmp_path):
    (other_key := tmp_path / "other.pem").write_bytes(tls.stranger.private_key_pem.bytes())
    for files, text in [
        ((tls.cert, None, None), "needs both"),
        ((None, None, tls.ca), "needs both"),
        ((tls.key, tls.cert, None), "--tls-cert: .* holds no certificate"),
        ((tls.cert, other_key, None), "is not the key of"),
        ((tls.cert, tls.key, tmp_path / "absent"), "--tls-client-ca: cannot read"),
    ]:
        with pytest.raises(SettingsError, match=text):
            read_tls(*files)
