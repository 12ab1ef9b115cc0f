"""Ranking every key of a feature set, and blending heads."""

import time

import numpy as np
import pytest

from freshrank.service.top_k import Condition
from session_group.errors import DeadlineError, InvalidRequestError, UnknownIdError
from session_group.execution.catalogue import ranking as catalogue
from session_group.execution.catalogue.best import Best
from tests.session_group.items import shops
from tests.session_group.items.shops import GENRES, USERS, Shop
from tests.support.models import Net

KEYS = list(range(1000, 1200))


@pytest.fixture(params=["joint", "towers"])
def shop(request, shop_plan):
    with Shop(shop_plan(request.param), items=len(KEYS), max_batch_rows=16, sessions=1) as served:
        yield served


@pytest.mark.parametrize("name", ["towers", "einsum", "matmul"])
def test_a_two_tower_model_is_ranked_from_the_store_without_joining_again(shop_plan, name, monkeypatch):
    joined, join = [], catalogue.CatalogueRanking._piece
    monkeypatch.setattr(catalogue.CatalogueRanking, "_piece", lambda s, rows: joined.extend(rows) or join(s, rows))
    with Shop(shop_plan(name), items=len(KEYS), max_batch_rows=16) as shop:
        for user, rows in ((1, len(KEYS)), (2, 16)):
            joined.clear()
            shop.assert_best(shop.recommend(user, 7).result(), user, KEYS, 7)
            assert len(joined) == rows


@pytest.mark.parametrize("store_bytes", [0, 1, 5000])
def test_the_answer_is_the_same_with_a_small_store_or_none(shop_plan, store_bytes):
    with Shop(shop_plan("towers"), items=len(KEYS), max_batch_rows=16, item_store_bytes=store_bytes) as shop:
        for user in (1, 2):
            shop.assert_best(shop.recommend(user, 7).result(), user, KEYS, 7)


def test_keys_can_be_excluded_and_columns_filtered(shop):
    seen = [*shop.recommend(1, 3).result()["top_k_keys"].tolist(), 5]
    shop.assert_best(shop.recommend(1, 9, exclude=seen).result(), 1, [key for key in KEYS if key not in seen], 9)
    price = shop.records[1007]["price"].item()
    for conditions, allows in [
        ([Condition("in_stock", (True,))], lambda r: r["in_stock"] == 1),
        (
            [Condition("genre", (2, 5)), Condition("price", None, 0.25, 0.75)],
            lambda r: r["genre"] in (2, 5) and 0.25 <= r["price"] <= 0.75,
        ),
        ([Condition("tags", (4,))], lambda r: 4 in r["tags"]),
        ([Condition("price", (float(f"{price:.9g}"),))], lambda r: r["price"] == price),
        ([Condition("genre", ())], lambda r: False),
    ]:
        answer = shop.recommend(1, 9, exclude=[], conditions=tuple(conditions)).result()
        shop.assert_best(answer, 1, [key for key in KEYS if allows(shop.records[key])], 9)


def test_an_item_that_cannot_be_looked_up_is_skipped_and_counted(shop):
    shop.stock({1003: shop.record(genre=GENRES), 1100: shop.record(tags=[0, 99, 1]), 7: shop.record()})
    for times in (1, 2):
        shop.assert_best(shop.recommend(1, 500).result(), 1, [key for key in KEYS if key not in (1003, 1100)], 500)
        assert shop.model.status().item_store.skipped == 3 * times
    with pytest.raises(UnknownIdError, match="user_id"):
        shop.recommend(USERS, 5).result()


def test_other_requests_run_between_its_turns_and_its_deadline_ends_it(shop, monkeypatch):
    monkeypatch.setattr(catalogue, "_TURN_S", -1)
    order, requests, turn = [], [], catalogue.CatalogueRanking.take_turn

    def watched(ranking, runner, request):
        order.append("turn")
        if order == ["turn"]:
            shop.by_id(1, [1000]).add_done_callback(lambda _: order.append("other"))
        elif order.count("turn") == 3:
            request.deadline = time.monotonic()
        return turn(ranking, runner, request)

    monkeypatch.setattr(catalogue.CatalogueRanking, "take_turn", watched)
    with pytest.raises(DeadlineError, match="after 48 items"):
        shop.recommend(1, 5, prepare=requests.append).result()
    assert order == ["turn", "other", "turn", "turn"]
    assert not shop.group.newest.pins


def test_it_stays_on_the_versions_that_it_began_with(shop, monkeypatch):
    monkeypatch.setattr(catalogue, "_TURN_S", -1)
    before, turn = dict(shop.records), catalogue.CatalogueRanking.take_turn

    def changing(ranking, runner, request):
        if ranking.scored == 16:
            shop.train(weights=["first.weight"])
            shop.stock({key: shop.record() for key in KEYS})
        return turn(ranking, runner, request)

    monkeypatch.setattr(catalogue.CatalogueRanking, "take_turn", changing)
    answer = shop.recommend(1, 20).result()
    assert (answer.version, max(shop.states)) == (1, 2)
    shop.records = before
    shop.assert_best(answer, 1, KEYS, 20, version=1)


def test_mistakes_are_named(shop):
    for ask, text in [
        (lambda: shop.recommend([1, 2], 5), '"user_id" has 2 rows'),
        (lambda: shop.recommend(1, 5, exclude=["a"]), '"candidates_exclude" is BYTES'),
        (lambda: shop.recommend(1, 5, conditions=(Condition("instock", (1,)),)), 'did you mean "in_stock"'),
        (lambda: shop.recommend(1, 5, conditions=(Condition("genre", ("drama",)),)), "compare it with numbers"),
        (lambda: shop.recommend(1, 5, weights=(("clik", 1.0),)), 'did you mean "click"'),
        (lambda: shop.recommend(1, 5, weights=(("click[4]", 1.0),)), "none is number 4"),
        (lambda: shop.recommend(1, 5, weights=(("click", 0.0),)), "every weight is 0"),
        (lambda: shop.recommend(1, 5, output="nothing"), "top_k_output"),
    ]:
        with pytest.raises(InvalidRequestError, match=text):
            ask().result()


def test_a_model_that_mixes_rows_is_refused(tmp_path):
    net = Net()
    item = net.Gather(net.weight("item", shops.ITEMS, 4), net.input("item_id", np.int64, "batch"))
    planned = shops.plan_for(net.model(score=net.Softmax(net.linear("head", item, 4, 1), axis=0)), tmp_path)
    with Shop(planned) as shop, pytest.raises(InvalidRequestError, match=r"cannot be ranked in pieces.*Softmax"):
        shop.recommend(1, 5)


@pytest.mark.parametrize("form", ["sum", "product"])
def test_heads_are_blended_by_the_models_weights_and_the_requests(shop_plan, form):
    with Shop(shop_plan("joint"), items=len(KEYS), top_k_weights={"click": 1, "buy[0]": 2}, top_k_blend=form) as shop:
        heads = shop.expected(1, KEYS)
        columns = np.stack([heads["click"][:, 0], *heads["buy"].T], 1).astype(np.float64)
        for asked, weights in (((), [1, 2, 0]), ((("click", 0.0), ("buy", -0.5)), [0, 2, -0.5])):
            scores = columns @ weights if form == "sum" else np.prod(columns**weights, 1)
            answer, best = shop.recommend(1, 5, weights=asked).result(), np.argsort(-scores)[:5]
            assert answer["top_k_keys"].tolist() == [KEYS[n] for n in best]
            np.testing.assert_allclose(answer["top_k_scores"], scores[best], rtol=1e-4)
        shop.assert_best(shop.recommend(1, 5, output="click").result(), 1, KEYS, 5)


@pytest.mark.parametrize("k", [1, 7, 150, 400])
def test_ties_go_by_key_and_nan_comes_last(k):
    random = np.random.default_rng(k)
    keys, scores = random.permutation(300), random.choice([0, 1, 2, np.inf, -np.inf, np.nan, np.nan], 300)
    best = Best(k, keys.take)
    for start in range(0, 300, 32):
        piece = scores[start : start + 32]
        places = best.contenders(piece)
        best.add(places + start, piece, {}, places)
    assert best.result()[0].tolist() == keys[np.lexsort((keys, -scores))][:k].tolist()
