"""`freshrank bench` against a server behind mutual TLS and a token."""

import json
import os
import subprocess
import sys

import pytest
import trustme

from freshrank.loadgen.benchmark import run_benchmark
from freshrank.loadgen.security import Security
from freshrank.loadgen.spec import Spec
from freshrank.runtime.launch import launch
from session_group.errors import FreshrankError
from tests.support import models

TOKEN = "a-token-41c7"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secured"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "stranger.pem")
    for name, subject in ("server", "127.0.0.1"), ("client", "caller.test"):
        leaf = authority.issue_cert(subject)
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    for path in folder / "ca.pem", folder / "client.pem":  # as Notepad saves them
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "token").write_text(TOKEN + "\r\n")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    files = {"tls-cert": "server.pem", "tls-key": "server.key", "tls-client-ca": "ca.pem", "token-file": "token"}
    flags = [f"--{flag}={folder / name}" for flag, name in files.items()]
    with launch(models.save(models.ranker(), folder / "ctr.onnx"), "--drain-delay-s=0", *flags) as running:
        yield running


@pytest.mark.parametrize("scheme", ["grpc", "https"])
@pytest.mark.full
def test_the_flags_of_predict_reach_it_and_no_secret_is_kept(server, folder, scheme):
    address, token = (server.grpc, ["--token-file=token"]) if scheme == "grpc" else (server.http, [])
    command = [sys.executable, "-m", "freshrank", "bench", f"{scheme}://{address}/ctr", "--json", *token]
    command += ["--tls-ca=ca.pem", "--tls-cert=client.pem", "--tls-key=client.key", f"--admin=https://{server.admin}"]
    command += ["--scenario=offline", "--duration=0.3", "--concurrency=4", "--samples=16", "--processes=2"]
    env = os.environ | {"FRESHRANK_TOKEN": "another" if token else TOKEN}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    result = json.loads(done.stdout or pytest.fail(done.stderr))
    assert result["requests"]["answered"] == result["requests"]["issued"] > 0
    assert result["stages_ms"]["compute"] > 0
    assert "requests went over TLS" in result["notes"]
    assert TOKEN not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("grpcs", {"tls_ca": "stranger.pem"}, "certificate is not trusted"),
        ("https", {"tls_ca": "stranger.pem"}, "CERTIFICATE_VERIFY_FAILED"),
        ("grpcs", {"token_file": None}, "needs a token"),
        ("grpcs", {"tls_key": None}, "needs both --tls-cert and --tls-key"),
        ("grpcs", {"tls_key": "server.key"}, "--tls-key cannot be used"),
        ("https", {"tls_ca": "token"}, "is not PEM"),
        ("https", {"tls_ca": "missing.pem"}, "No such file"),
    ],
)
def test_a_wrong_file_is_explained(server, folder, monkeypatch, scheme, changes, message):
    monkeypatch.delenv("FRESHRANK_TOKEN", raising=False)
    names = {"token_file": "token", "tls_ca": "ca.pem", "tls_cert": "client.pem", "tls_key": "client.key"} | changes
    spec = Spec(target=f"{scheme}://{server.grpc if scheme == 'grpcs' else server.http}/ctr")
    with pytest.raises(FreshrankError, match=message):
        run_benchmark(spec, security=Security(**{flag: name and folder / name for flag, name in names.items()}))
