import pytest

from freshrank import Publisher
from tests.checkpoints.models import ranker, ranker_weights


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "models" / "ctr"


@pytest.fixture
def weights():
    return ranker_weights()


@pytest.fixture
def export(tmp_path, weights):
    return ranker(tmp_path / "first.onnx", weights)


@pytest.fixture
def publisher(folder, export):
    """Has published `export` as version 1."""
    with Publisher(folder) as publisher:
        assert publisher.publish(export) == 1
        yield publisher
