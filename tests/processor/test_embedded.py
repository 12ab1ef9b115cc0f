import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from freshrank import EmbeddedProcessor, FreshrankError, Publisher
from freshrank_client import TensorMetadata
from tests.api import models
from tests.support.calls import until

EXAMPLE = Path(__file__).parents[2] / "examples/load_deeprec_tables.py"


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


def test_the_example_serves_deeprec_arrays_by_their_raw_keys(tmp_path):
    export = models.ranker()
    export.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.full((1, 4), 0.25, np.float32), "items"))
    onnx.save(export, tmp_path / "model.onnx")
    keys = np.array([2**62 + 1, -5, 0, 900_000_000_017, 3])
    values = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    arrays = {"emb/part_0/Adagrad-keys": keys[:2], "emb/part_0/Adagrad-values": values[:2] + 1}
    for part, rows in enumerate([slice(0, 2), slice(2, 5)]):
        arrays |= {f"emb/part_{part}-keys": keys[rows], f"emb/part_{part}-values": values[rows]}
    np.savez(tmp_path / "tables.npz", **arrays)
    command = [sys.executable, EXAMPLE, "model.onnx", "tables.npz", "ctr", "--table", "item_id", "items"]

    wrong = subprocess.run([*command, "embedding"], cwd=tmp_path, capture_output=True, text=True)
    assert (wrong.returncode, "emb/part_1" in wrong.stderr, (tmp_path / "ctr").exists()) == (1, True, False)
    wrong = subprocess.run([*command[:-1], "item", "emb"], cwd=tmp_path, capture_output=True, text=True)
    assert ('did you mean "items"' in wrong.stderr, (tmp_path / "ctr").exists()) == (True, False)

    assert subprocess.check_output([*command, "emb"], cwd=tmp_path, text=True) == "version 2 holds all 5 rows\n"
    with EmbeddedProcessor(tmp_path / "ctr", {"unknown_ids": "default"}) as processor:
        scores = processor.predict("ctr", {"item_id": [*keys, 2**62]})["score"]
    np.testing.assert_allclose(scores[:, 0], [*values.sum(axis=1), 1], atol=1e-6)
