import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from freshrank import EmbeddedProcessor, FreshrankError, Publisher
from freshrank_client import TensorMetadata
from tests.api import models
from tests.support.calls import until


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("FRESHRANK_DEVICE", "cpu")


@pytest.fixture
def repository(tmp_path):
    return models.write_repository(tmp_path / "models", ranker=models.ranker(), types=models.every_type())


def test_it_predicts_and_describes_models_with_no_network(repository):
    before = set(psutil.Process().net_connections())
    with EmbeddedProcessor(repository) as processor:
        assert processor.models() == ["ranker", "types"]
        metadata = processor.metadata("ranker")
        assert (metadata.versions, metadata.outputs) == ((1,), (TensorMetadata("score", "FP32", (-1, 1)),))
        inputs = models.every_type_inputs()
        result = processor.predict("types", inputs | {"INT32": inputs["INT32"].astype(">i4")})
        for name, array in inputs.items():
            np.testing.assert_array_equal(result[f"{name}_out"], array, strict=True)
        assert result["FP32_out"].flags.writeable
        assert list(processor.predict("types", inputs, outputs="BOOL_out")) == ["BOOL_out"]
        assert set(psutil.Process().net_connections()) <= before


def test_threads_get_whole_versions_while_updates_arrive(repository):
    def ask(number):
        result = processor.predict("ranker", {"item_id": [7] * (1 + number % 5)})
        expected = models.scores([7])[0, 0] if result.version == 1 else 4 * result.version
        np.testing.assert_allclose(result["score"], np.full((1 + number % 5, 1), expected), rtol=1e-6)

    settings = {"sessions": 2, "selection": "by_connection"}
    with EmbeddedProcessor(repository / "ranker", settings) as processor, Publisher(repository / "ranker") as publisher:
        for version in range(2, 6):
            with ThreadPoolExecutor(4) as pool:
                answers = pool.map(ask, range(100))
                publisher.update(rows={"items": ([7], np.full((1, 4), version))})
                assert processor.wait_for_version("ranker", version) == version
                list(answers)
        assert processor.predict("ranker", {"item_id": [7]})["score"] == 20
        assert processor.predict("ranker", {"item_id": [7]}, version=4)["score"] == 16
        with pytest.raises(FreshrankError, match="it serves version 5"):
            processor.wait_for_version("ranker", 6, timeout_s=0.05)


def test_bad_requests_are_named_and_closing_leaves_no_thread(repository):
    before = set(threading.enumerate())
    with EmbeddedProcessor(repository / "ranker/1/model.onnx") as processor:
        for value in [1j], [[1], [2, 3]], [None], [2**70], [5000], ["a"]:
            with pytest.raises(FreshrankError, match="item_id") as caught:
                processor.predict("model", {"item_id": value})
            assert caught.value.kind == "invalid"
        with pytest.raises(FreshrankError, match="no model"):
            processor.predict("absent", {"item_id": [1]})
    processor.close()
    with pytest.raises(FreshrankError, match="closed"):
        processor.predict("model", {"item_id": [1]})
    until(lambda: set(threading.enumerate()) <= before)


def test_opening_fails_with_the_cause(tmp_path):
    with pytest.raises(FreshrankError, match="no model in"):
        EmbeddedProcessor(tmp_path)
    with pytest.raises(FreshrankError, match="no file or folder"):
        EmbeddedProcessor(tmp_path / "absent")
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    with pytest.raises(FreshrankError, match="sessions"):
        EmbeddedProcessor(tmp_path / "broken.onnx", {"sesions": 2})
    with pytest.raises(FreshrankError, match="broken") as caught:
        EmbeddedProcessor(tmp_path / "broken.onnx")
    assert caught.value.kind == "unavailable"
