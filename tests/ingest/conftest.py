import pytest
import trustme
from cryptography.hazmat.primitives import serialization as forms

from benchmarks import kafka_server
from freshrank import Publisher
from tests.checkpoints.models import ranker
from tests.ingest.feeds import PASSWORD, Feed


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def broker(tmp_path_factory, authority):
    if not kafka_server.is_installed():
        pytest.skip(kafka_server.MISSING)
    home = tmp_path_factory.mktemp("kafka")
    certificate = authority.issue_cert("127.0.0.1")
    key = forms.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())  # as Java needs
    (home / "broker.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())
    login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_trainer="{PASSWORD}";'
    secured = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(home / "broker.pem"),
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.secured.plain.sasl.jaas.config": login,
    }
    with kafka_server.kafka(home, secured) as started:
        yield started


@pytest.fixture
def export(tmp_path):
    return ranker(tmp_path / "first.onnx")


@pytest.fixture
def folder(tmp_path, export):
    """Holds version 1, in which `item_id` is keyed and `user_id` is not."""
    Publisher(folder := tmp_path / "models" / "ctr").publish(export, keys={"item_id": [None, "a", "b"]})
    return folder


@pytest.fixture
def feed(broker, folder):
    with Feed(broker, folder) as made:
        yield made
