"""Ranking a whole catalogue and blending heads, through a real server with a gateway."""

import csv
import io
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from freshrank import FeaturePublisher
from freshrank.cli import app
from freshrank_client import Client, InvalidRequestError
from tests.api import calls
from tests.session_group.items import shops
from tests.support.calls import until
from tests.support.models import reference, save

RANDOM = np.random.default_rng(0)
KEYS = np.array([f"é{number}" for number in range(shops.ITEMS)], object)
COLUMNS = {
    "item_id": np.arange(shops.ITEMS),
    "genre": RANDOM.integers(shops.GENRES, size=shops.ITEMS),
    "tags": RANDOM.integers(shops.GENRES, size=(shops.ITEMS, 3)),
    "price": RANDOM.random((shops.ITEMS, 1), np.float32),
}
COLOURS = RANDOM.choice(["red", "green", "blue"], shops.ITEMS)
SOLD = np.arange(shops.ITEMS) % 2


def best(k, user=3, click=1, buy=2, allowed=True):
    heads = reference(shops.joint(), {"user_id": np.array([user]), **COLUMNS})
    scores = np.where(allowed, click * heads["click"][:, 0] + buy * heads["buy"][:, 1], -np.inf)
    order = np.argsort(-scores)[:k]
    return KEYS[order].tolist(), scores[order]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Items are stored under `sku`, which the model does not take."""
    root = tmp_path_factory.mktemp("models")
    save(shops.joint(), root / "shop" / "1" / "model.onnx")
    settings = f"top_k_weights: {{click: 1, buy: 2}}\nprediction_log: {tmp_path_factory.mktemp('log')}\n"
    (root / "shop" / "config.yaml").write_text(settings)
    (root / "home").mkdir()
    (root / "home" / "config.yaml").write_text("split: {shop: 1}\n")
    return root / "shop"


@pytest.fixture(scope="module")
def server(start, folder):
    with start(folder.parent, "--gateways=1") as running:
        with Client(running.grpc) as client, pytest.raises(InvalidRequestError, match='no features of "sku"'):
            client.recommend("shop", {"user_id": 3}, "sku", 5)
        FeaturePublisher(folder, key="sku").update(KEYS, COLUMNS | {"colour": COLOURS, "sold": SOLD[:, None]})
        until(lambda: any(model.item_store and model.item_store.limit_bytes for model in running.status()))
        yield running
        assert "Traceback" not in running.log()


@pytest.mark.parametrize("model", ["shop", "home"])
def test_the_python_client_recommends_from_a_model_or_a_route(client, model):
    seen = set(best(2)[0])
    found = client.recommend(model, {"user_id": 3}, "sku", 5, exclude=seen, where={"colour": {"red", "blue"}})
    keys, scores = best(5, allowed=(COLOURS != "green") & ~np.isin(KEYS, list(seen)))
    assert [key.decode() for key in found.item_keys] == keys
    np.testing.assert_allclose(found.scores, scores, atol=1e-5)
    assert list(found) == ["click", "buy", "top_k_scores"]


def test_zero_is_not_padding_in_a_column_of_one_value(client):
    found = client.recommend("shop", {"user_id": 3}, "sku", 5, where={"sold": 0})
    assert [key.decode() for key in found.item_keys] == best(5, allowed=SOLD == 0)[0]


def test_http_takes_objects_as_parameters_and_a_long_list_of_exclusions(server):
    seen = [best(1, buy=-1)[0][0], *(f"gone{number}" for number in range(30_000))]
    body = {
        "parameters": {"candidates": "sku", "top_k": 4, "top_k_weights": {"buy": -1}, "candidates_filter": {}},
        "inputs": [
            {"name": "user_id", "datatype": "INT64", "shape": [1], "data": [3]},
            {"name": "candidates_exclude", "datatype": "BYTES", "shape": [len(seen)], "data": seen},
        ],
        "outputs": [{"name": "click"}],
    }
    reply = calls.post(server, "shop", body)
    assert list(reply.outputs()) == ["click", "top_k_scores", "top_k_keys"]
    assert reply.outputs()["top_k_keys"] == best(5, buy=-1)[0][1:]
    assert any("sku" in name for name in reply.json()["parameters"])


def test_a_list_of_candidates_is_ranked_by_the_blend_and_fills_the_store(server, client):
    for weights, buy in ((None, 2), ({"buy": np.float32(0.5)}, 0.5)):
        ranking = client.rank("shop", {"user_id": 3}, {"sku": KEYS}, 6, weights=weights, outputs=["click"])
        assert KEYS[ranking.positions].tolist() == best(6, buy=buy)[0]
        np.testing.assert_allclose(ranking.scores, best(6, buy=buy)[1], atol=1e-5)
    given = {"top_k": 6, "top_k_weights": {"buy": 0.5}}
    reply = client.predict("shop", {"user_id": [3], "sku": KEYS}, parameters=given)
    assert KEYS[reply["top_k_positions"]].tolist() == best(6, buy=0.5)[0]
    by_click = client.rank("shop", {"user_id": 3}, {"sku": KEYS}, 6, by="click")
    assert (KEYS[by_click.positions].tolist(), list(by_click)) == (best(6, buy=0)[0], ["click", "buy"])
    lines = calls.get(server.admin, "/metrics").body.decode().splitlines()
    values = {line.split("{")[0]: float(line.split()[-1]) for line in lines if line.startswith("freshrank_item_store")}
    assert values["freshrank_item_store_hits_total"] >= 2 * shops.ITEMS
    assert values["freshrank_item_store_bytes"] == shops.ITEMS * (32 * 4 + 9)


@pytest.mark.parametrize(
    ("parameters", "text"),
    [
        ({"candidates": "sku"}, "candidates needs the parameter top_k"),
        ({"top_k": 1, "candidates": "skus"}, 'did you mean "sku"'),
        ({"top_k": 1, "candidates_filter": '{"genre": 1}'}, "needs the parameter candidates"),
        ({"top_k": 1, "candidates": "sku", "candidates_filter": "genre = 1"}, "is not a JSON object"),
        ({"top_k": 1, "candidates": "sku", "candidates_filter": '{"genre": {"above": 1}}'}, "or a range"),
        ({"top_k": 1, "candidates": "sku", "top_k_weights": '{"buy": "much"}'}, "not a finite number"),
        ({"top_k": 1, "top_k_weights": '{"buy": 1}', "top_k_output": "buy"}, "leave out top_k_output"),
    ],
)
def test_wrong_parameters_are_named(client, parameters, text):
    with pytest.raises(InvalidRequestError, match=text):
        client.predict("shop", {"user_id": [3]}, parameters=parameters)


def test_predict_recommends_for_each_user_in_a_file(server, tmp_path):
    first, second = best(2, buy=0, allowed=COLOURS == "red")[0]
    (tmp_path / "users.csv").write_text(f'User ID,name,candidates_exclude\n3,a,"[""{second}"", ""x""]"\n4,b,[]\n')
    flags = ["--target", server.grpc, "--candidates", "sku", "--top-k", "2", "--where", '{"colour": "red"}']
    flags += ["--weights", '{"buy": 0}', "--exclude", first]
    result = CliRunner().invoke(app, ["predict", "shop", str(tmp_path / "users.csv"), *flags])
    assert result.exit_code == 0, result.output
    allowed = (COLOURS == "red") & (first != KEYS)
    wanted = best(3, 3, buy=0, allowed=allowed)[0][1:] + best(2, 4, buy=0, allowed=allowed)[0]
    assert [row["top_k_keys"] for row in csv.DictReader(io.StringIO(result.stdout))] == wanted


def predicted(server, path, text, *flags):
    path.write_text(text)
    arguments = ["predict", "shop", str(path), "--target", server.grpc, *flags]
    return list(csv.DictReader(io.StringIO(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)))


def test_predict_reads_exclusions_that_only_later_users_have(server, tmp_path):
    first, second = best(2)[0]
    text = '{"user_id": 3}\n' + json.dumps({"user_id": 3, "candidates_exclude": [first]})
    rows = predicted(server, tmp_path / "users", text, "--candidates", "sku", "--top-k", "1")
    assert [row["top_k_keys"] for row in rows] == [first, second]


@pytest.mark.parametrize(
    ("text", "price"),
    [
        ("Today\nuser_id,sku\n3,é1\n3,é2\n", COLUMNS["price"][2, 0]),
        ('{"user_id": 3, "sku": ["é1", "é2"]}', COLUMNS["price"][2, 0]),
        ('{"user_id": 3, "sku": "é1"}\n{"user_id": 3, "sku": "é2", "price": [9]}', 9),
    ],
    ids=["table", "request", "one sends a price"],
)
def test_predict_leaves_out_the_inputs_that_the_server_fills(server, tmp_path, text, price):
    items = {name: values[[1, 2]] for name, values in COLUMNS.items()}
    items["price"][1] = price
    wanted = reference(shops.joint(), {"user_id": np.array([3]), **items})["click"][:, 0]
    rows = predicted(server, tmp_path / "items", text)
    np.testing.assert_allclose([float(row["click"]) for row in rows], wanted, atol=1e-5)


def test_inspect_says_what_is_kept(server, folder):
    result = CliRunner().invoke(app, ["inspect", str(folder)])
    assert "Kept for each item, by sku: floats of shape [32], from genre, item_id, price, tags" in result.stdout
    result = CliRunner().invoke(app, ["inspect", str(folder), "--json", "--set", "item_store_bytes=0"])
    assert json.loads(result.stdout)["items"]["why_off"] == "item_store_bytes is 0"
