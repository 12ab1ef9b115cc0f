"""Every client ranks by id, and ranks a whole catalogue."""

import numpy as np
import pytest

from freshrank import FeaturePublisher
from tests.support.models import ranker, ranking_request, reference, save

KEYS = np.arange(80)
PRICES = np.random.default_rng(0).random((80, 1), np.float32)


@pytest.fixture(scope="module")
def server(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "ranker"
    save(ranker(), folder / "1" / "model.onnx")
    FeaturePublisher(folder, key="item_id").update(KEYS, {"price": PRICES})
    with start(folder, "--gateways=0", "--drain-delay-s=0") as running:
        yield running


def test_it_excludes_filters_and_weighs(driver, server):
    user = {name: ranking_request()[name] for name in ("user_id", "history")}
    scores = -2 * reference(ranker(), user | {"item_id": KEYS, "price": PRICES})["logit"][:, 0]
    order = [key for key in np.argsort(-scores) if PRICES[key] <= 0.5]
    driver.connect(server.grpc)
    asked = {"exclude": {"keys": np.array(order[:2])}, "where": '{"price": {"max": 0.5}}', "weights": {"logit": -2}}
    answer = driver.call(op="recommend", model="ranker", user=user, set="item_id", top_k=5, **asked)
    assert answer["feature_versions"] == {"item_id": 1}
    assert answer["found"]["keys"].tolist() == order[2:7]
    np.testing.assert_allclose(answer["outputs"]["top_k_scores"], scores[order[2:7]], atol=1e-5)


def test_it_ranks_by_id_and_tells_what_is_filled(driver, server):
    user, items = {name: ranking_request()[name] for name in ("user_id", "history")}, {"item_id": KEYS[:4]}
    wanted = reference(ranker(), user | items | {"price": PRICES[:4]})["logit"]
    driver.connect(server.grpc)
    assert driver.call(op="metadata", model="ranker")["optional_inputs"] == ["price"]
    answer = driver.call(op="predict", model="ranker", inputs=user | items)
    np.testing.assert_allclose(answer["outputs"]["logit"], wanted, atol=1e-5)
    assert answer["feature_versions"] == {"item_id": 1}
    answer = driver.call(op="rank", model="ranker", user=user, candidates=items, top_k=1, by="logit")
    assert (answer["positions"], answer["feature_versions"]) == ([wanted.argmax()], {"item_id": 1})
    assert not driver.call(op="predict", model="ranker", inputs=ranking_request())["feature_versions"]
