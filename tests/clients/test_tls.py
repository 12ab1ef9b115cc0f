"""TLS and mutual TLS, against real servers."""

import numpy as np
import pytest

from tests.clients import toolchains, vectors
from tests.support.models import save

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries

PREDICT = {"op": "predict", "model": "ranker", "inputs": {"user_id": np.array([2]), "item_id": np.array([1])}}


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """A folder with two authorities, and a server's and a client's certificate from the first."""
    toolchains.need("openssl")
    folder = tmp_path_factory.mktemp("pem")
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name=name\n[name]\n")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1,DNS:ranker.invalid"]
    authority = ["-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign"]
    for name, flags in {"ca": authority, "other-ca": authority, "server": signed, "client": signed}.items():
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        certificate = ["-x509", "-config", "empty.cnf", "-days", "2", "-subj", f"/CN={name}", "-out", f"{name}.pem"]
        toolchains.run("openssl", "req", *key, *certificate, *flags, cwd=folder)
    return folder


def serve_tls(start_server, pem, *flags):
    model = save(vectors.ranker(), pem / f"{len(flags)}/ranker.onnx")
    identity = [f"--tls-cert={pem / 'server.pem'}", f"--tls-key={pem / 'server.key'}"]
    return start_server(model, *identity, *flags, "--drain-delay-s=0")


@pytest.fixture(scope="session")
def tls_server(start_server, pem):
    with serve_tls(start_server, pem) as server:
        yield server


@pytest.fixture(scope="session")
def mutual_server(start_server, pem):
    with serve_tls(start_server, pem, f"--tls-client-ca={pem / 'ca.pem'}") as server:
        yield server


def assert_serves(driver):
    assert driver.call(op="ready") == {"ready": True}
    assert driver.call(**PREDICT)["outputs"]["score"].tolist() == [3.5]


def test_tls_needs_the_servers_authority(driver, tls_server, pem):
    driver.connect(tls_server.grpc, ca=pem / "ca.pem")
    assert_serves(driver)
    for ca in (pem / "other-ca.pem", None):
        driver.connect(tls_server.grpc, ca=ca, max_attempts=1)
        assert driver.call(**PREDICT).get("error") == "unavailable"


def test_mutual_tls_needs_the_clients_certificate(driver, mutual_server, pem):
    driver.connect(mutual_server.grpc, ca=pem / "ca.pem", cert=pem / "client.pem", key=pem / "client.key")
    assert_serves(driver)
    driver.connect(mutual_server.grpc, ca=pem / "ca.pem", max_attempts=1)
    assert driver.call(**PREDICT).get("error") == "unavailable"


def test_the_certificate_must_carry_the_name_that_was_looked_up(driver, tls_server, pem, tmp_path):
    if driver.sdk not in ("go", "java"):
        pytest.skip("the Python client leaves names to gRPC's resolver, which a test cannot replace")
    (hosts := tmp_path / "hosts").write_text('{"ranker.invalid": ["127.0.0.1"], "other.invalid": ["127.0.0.1"]}')
    port = tls_server.grpc.rpartition(":")[2]
    driver.connect(f"ranker.invalid:{port}", ca=pem / "ca.pem", hosts_file=hosts)
    assert_serves(driver)
    driver.connect(f"other.invalid:{port}", ca=pem / "ca.pem", hosts_file=hosts, max_attempts=1)
    assert driver.call(**PREDICT).get("error") == "unavailable"
