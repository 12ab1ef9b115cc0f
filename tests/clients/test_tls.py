"""TLS and mutual TLS, against real servers."""

import grpc
import numpy as np
import pytest

from tests.clients import toolchains, vectors
from tests.support.calls import until
from tests.support.models import save

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries

PREDICT = {"op": "predict", "model": "ranker", "inputs": {"user_id": np.array([2]), "item_id": np.array([1])}}


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """A folder with two authorities, and a server's and a client's certificate from the first."""
    toolchains.need("openssl")
    folder = tmp_path_factory.mktemp("pem")
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name=name\n[name]\n")
    names = "subjectAltName=IP:127.0.0.1,DNS:ranker.invalid,DNS:localhost"
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", names]
    authority = ["-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign"]
    for name, flags in {"ca": authority, "other-ca": authority, "server": signed, "client": signed}.items():
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        certificate = ["-x509", "-config", "empty.cnf", "-days", "2", "-subj", f"/CN={name}", "-out", f"{name}.pem"]
        toolchains.run("openssl", "req", *key, *certificate, *flags, cwd=folder)
    return folder


def serve_tls(start, pem, *flags):
    model = save(vectors.ranker(), pem / f"{len(flags)}/ranker.onnx")
    identity = [f"--tls-cert={pem / 'server.pem'}", f"--tls-key={pem / 'server.key'}"]
    return start(model, *identity, *flags, "--drain-delay-s=0")


@pytest.fixture(scope="session")
def tls_server(start, pem):
    with serve_tls(start, pem) as server:
        yield server


@pytest.fixture(scope="session")
def mutual_server(start, pem):
    with serve_tls(start, pem, f"--tls-client-ca={pem / 'ca.pem'}") as server:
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
        pytest.skip("the Python client leaves a name with one address to gRPC's resolver, which a test cannot replace")
    (hosts := tmp_path / "hosts").write_text('{"ranker.invalid": ["127.0.0.1"], "other.invalid": ["127.0.0.1"]}')
    port = tls_server.grpc.rpartition(":")[2]
    driver.connect(f"ranker.invalid:{port}", ca=pem / "ca.pem", hosts_file=hosts)
    assert_serves(driver)
    driver.connect(f"other.invalid:{port}", ca=pem / "ca.pem", hosts_file=hosts, max_attempts=1)
    assert driver.call(**PREDICT).get("error") == "unavailable"


def test_each_address_behind_a_name_is_checked_against_the_name(driver, stand_in, pem, tmp_path):
    identity = grpc.ssl_server_credentials([((pem / "server.key").read_bytes(), (pem / "server.pem").read_bytes())])
    first = stand_in("127.0.0.2:0", identity)
    second = stand_in(f"127.0.0.3:{first.port}", identity)
    (hosts := tmp_path / "hosts").write_text('{"localhost": ["127.0.0.2", "127.0.0.3"]}')
    driver.connect(f"localhost:{first.port}", ca=pem / "ca.pem", hosts_file=hosts)
    until(lambda: driver.call(**PREDICT) and first.calls and second.calls)
