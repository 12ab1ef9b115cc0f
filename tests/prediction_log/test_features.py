"""The log of a route whose arms have features, through requests by id, blends and rankings of the whole catalogue."""

import subprocess
import sys

import numpy as np
import pytest
from pyarrow import parquet

from freshrank import EmbeddedProcessor, FeaturePublisher, Publisher
from freshrank_client import Client
from tests.api.calls import wait_until
from tests.prediction_log.test_serving import EXAMPLE
from tests.support import models

USER = {"user_id": [7], "history": [[1, 2]]}
PRICES = np.linspace(0, 2, 80, dtype=np.float32)[:, None]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The shadow reads only the price, so it has no input `item_id`."""
    root, net = tmp_path_factory.mktemp("featured"), models.Net()
    logit = net.linear("head", net.input("price", np.float32, "batch", 1), 1, 1)
    for name, model in {"ctr": models.ranker(), "priced": net.model(score=net.Sigmoid(logit), logit=logit)}.items():
        Publisher(root / "models" / name).publish(models.save(model, root / f"{name}.onnx"))
        FeaturePublisher(root / "models" / name, key="item_id").update(np.arange(80), {"price": PRICES})
    (root / "models/home").mkdir()
    (root / "models/home/config.yaml").write_text("split: {ctr: 1}\nshadow: {priced: 100}")
    return root


@pytest.fixture(scope="module")
def served(start, root):
    """The replies, and then each model's rows in the same order."""
    overrides = [f"prediction_log={root}/log", "prediction_log_interval_s=0.1"]
    with start(root / "models", "--gateways=0", "--drain-delay-s=0", overrides=overrides) as server:
        with Client(server.grpc) as client:
            replies = [
                client.predict("home", USER | {"item_id": [3, 9, 5]}),
                client.rank("home", USER, {"item_id": [3, 9, 5]}, 2, weights={"score": 1, "logit": 2}),
                client.recommend("home", USER, "item_id", 4, exclude=[11]),
                client.recommend("home", USER, "item_id", 4, where={"price": {"min": 3}}),
            ]
        wait_until(lambda: [model.prediction_log.written_rows for model in server.status()] == [len(replies)] * 2)
    return replies, rows_of(root / "log/ctr"), rows_of(root / "log/priced")


def rows_of(folder):
    rows = [row for file in folder.rglob("*.parquet") for row in parquet.read_table(file).to_pylist()]
    return sorted(rows, key=lambda row: row["time"])


def test_a_row_has_the_joined_features_and_their_version(served):
    replies, (plain, blended, *_), _ = served
    assert (plain["price"], plain["feature_versions"]) == (PRICES[[3, 9, 5]].tolist(), [("item_id", 1)])
    assert (plain["route"], plain["shadow"], plain["top_k_scores"]) == ("home", False, None)
    assert blended["top_k_scores"] == replies[1].scores.tolist()


def test_a_ranking_of_the_catalogue_has_the_inputs_of_the_items_that_it_gave(served):
    replies, (_, _, best, nothing), _ = served
    keys = replies[2].item_keys.tolist()
    assert (best["item_id"], best["top_k_keys"], best["price"]) == (keys, keys, PRICES[keys].tolist())
    assert (best["feature_versions"], best["score"]) == ([("item_id", 1)], replies[2]["score"].tolist())
    assert nothing["item_id"] == nothing["score"] == []


def test_a_shadows_row_has_the_key_although_its_model_does_not_take_it(served):
    replies, rows, copies = served
    assert [row["request_id"] for row in rows] == [reply.request_id for reply in replies]
    assert [(row["request_id"], row["shadow"]) for row in copies] == [(row["request_id"], True) for row in rows]
    assert (copies[0]["item_id"], copies[0]["price"]) == ([3, 9, 5], rows[0]["price"])


@pytest.mark.full
def test_such_a_log_is_replayed_and_trained_on(served, root, tmp_path):
    replies, rows, _ = served
    for name in ("ctr", "priced"):
        settings = {"warmup_file": f"{root}/log/{name}"}
        with EmbeddedProcessor(root / "models" / name, settings, device="cpu") as processor:
            assert len(processor.predict(name, (USER if name == "ctr" else {}) | {"item_id": [3]})["score"]) == 1
    (tmp_path / "clicks.csv").write_text(f"request_id,item_id\n{rows[2]['request_id']},{replies[2].item_keys[0]}")
    command = [sys.executable, EXAMPLE, root / "log/ctr", tmp_path / "clicks.csv", tmp_path / "next.onnx"]
    assert "9 impressions with 1 clicks" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
