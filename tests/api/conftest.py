import pytest
from onnx import TensorProto

from freshrank_client import Client
from tests.api import models
from tests.api.calls import TRANSPORTS


@pytest.fixture(scope="session")
def request_limit():
    return 8 * 2**20


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return models.write_repository(
        tmp_path_factory.mktemp("models"),
        echo=models.echo(id=(TensorProto.INT64, 1), x=(TensorProto.FLOAT, 2)),
        wide=models.echo(x=(TensorProto.FLOAT, models.WIDTH)),
        types=models.every_type(),
        typed=models.every_type("FP16"),
        divide=models.divide(),
        ranker=models.ranker(),
        history=models.with_history(),
    )


@pytest.fixture(scope="session")
def one_model(tmp_path_factory):
    return models.write_repository(tmp_path_factory.mktemp("models"), ranker=models.ranker())


@pytest.fixture(scope="session", params=[0, 2], ids=["direct", "gateways"])
def server(request, start, repository, request_limit):
    """Shared by tests that leave it as they found it."""
    with start(repository, f"--gateways={request.param}", f"--max-request-bytes={request_limit}") as running:
        assert [(model.name, model.reason) for model in running.status() if model.state != "ready"] == []
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def client(server):
    with Client(server.grpc) as connected:
        yield connected


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param
