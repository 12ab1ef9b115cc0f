import pytest

from freshrank import Publisher
from tests.support import models


@pytest.fixture
def folder(tmp_path):
    """A model's folder with settings of the user's own."""
    with Publisher(tmp_path / "ctr") as publisher:
        publisher.publish(models.save(models.ranker(), tmp_path / "export.onnx"))
    (tmp_path / "ctr" / "config.yaml").write_text("# ours\nshared_inputs: [user_id, history]\nsessions: 3\n")
    return tmp_path / "ctr"
