"""The item's side: what the planner keeps, and that keeping it never changes an answer."""

import numpy as np
import pytest

from session_group.errors import UnknownIdError
from tests.session_group.items import shops
from tests.session_group.items.shops import GENRES, ITEMS, USERS, Shop
from tests.support.models import Net, assert_close

ENTRY_BYTES = 32 * 4 + 9
KEYS = list(range(1000, 1040))


@pytest.mark.parametrize("name", ["joint", "crossed", "towers"])
def test_the_items_part_of_the_first_layer_is_all_that_is_kept(shop_plan, name):
    side = shop_plan(name)[1].items
    assert (list(side.kept.values()), side.inputs) == ([(32,)], shops.STORED)
    assert side.multiplies == (3 * shops.WIDTH + 1) * 32
    assert (side.one_user is not None) == (name == "towers")


def test_a_model_without_features_has_no_items_side(shop_plan):
    plan = shop_plan("joint", item_key="", item_inputs=())[1]
    assert (plan.items, plan.why_no_items, plan.shared) == (None, "", ())


def test_nothing_is_kept_of_a_model_that_mixes_rows(tmp_path):
    net = Net()
    item = net.Gather(net.weight("item", ITEMS, 4), net.input("item_id", np.int64, "batch"))
    plan = shops.plan_for(net.model(score=net.Softmax(net.linear("head", item, 4, 1), axis=0)), tmp_path)[1]
    assert plan.items is None
    assert "not batchable" in plan.why_no_items


def test_only_a_change_to_an_items_side_computes_it_again(shop_plan):
    with Shop(shop_plan("joint")) as shop:

        def misses(**sent):
            before = shop.group.item_counts().misses
            assert_close(shop.by_id(3, KEYS, **sent).result(), shop.expected(3, KEYS, **sent))
            return shop.group.item_counts().misses - before

        assert [misses(), misses()] == [40, 0]
        assert shop.group.item_counts() == (40, 40, 40, 40 * ENTRY_BYTES)
        shop.train(rows={"user": [3]}, weights=["second.weight"])
        assert misses() == 0
        shop.stock({1001: shop.record(), 1002: shop.records[1002] | {"in_stock": 7}})
        assert misses() == 1
        counts = shop.group.item_counts()
        misses(price=np.full((40, 1), 0.5, np.float32))
        assert shop.group.item_counts() == counts
        shop.train(weights=["first.weight"])
        assert misses() == 40


@pytest.mark.parametrize("name", ["joint", "crossed", "towers"])
def test_int8_scores_do_not_depend_on_the_store_or_on_batch_mates(shop_plan, name):
    planned = shop_plan(name, precision="int8", max_score_error=0.05)
    assert any(level == "int8 by row" for level in planned[1].lowering.layers.values())
    assert planned[1].items.item.fusion
    with Shop(planned, sessions=1) as shop, Shop(planned, item_store_bytes=0) as without:
        wanted = without.by_id(3, KEYS).result()
        assert_close(wanted, shop.expected(3, KEYS), 0.05)
        singly = [shop.by_id(3, [key]).result() for key in KEYS[::2]]
        assert_close(
            {n: np.concatenate([one[n] for one in singly]) for n in wanted}, {n: a[::2] for n, a in wanted.items()}, 0
        )
        for future in [shop.by_id(user, KEYS) for user in (3, 4, 3, 5, 3)][::2]:
            assert_close(future.result(), wanted, 0)
        assert shop.group.item_counts().hits
        assert without.group.item_counts() is None
        for _ in range(2):
            shop.assert_best(shop.recommend(3, 5).result(), 3, KEYS, 5, tolerance=0.05)


@pytest.mark.parametrize(
    ("name", "slots", "seed"), [("joint", 100, 0), ("crossed", 7, 1), ("towers", 100, 2), ("towers", 20, 3)]
)
def test_answers_equal_onnx_runtimes_through_any_history_of_changes(shop_plan, name, slots, seed):
    random = np.random.default_rng(seed)

    def some(values, most=3):
        return random.choice(list(values), min(len(values), random.integers(1, most + 1)), replace=False).tolist()

    with Shop(shop_plan(name), seed, item_store_bytes=slots * ENTRY_BYTES, sessions=3, max_batch_rows=8) as shop:
        known = range(1000, 1050)
        changes = [
            lambda parent: shop.train(parent, rows={"item": some(range(ITEMS), 20)}),
            lambda parent: shop.train(parent, rows={"genres": some(range(GENRES + 1))}),
            lambda parent: shop.train(parent, rows={"user": some(range(USERS))}),
            lambda parent: shop.train(parent, weights=some(["first.weight", "first.bias", "second.weight"], 1)),
            lambda parent: shop.train(parent, keys={key: int(random.integers(ITEMS)) for key in some(known, 6)}),
            lambda parent: shop.train(parent, forgotten=some(shop.states[parent][1])),
            lambda _: shop.stock({key: shop.record() for key in some(known, 6)}),
            lambda _: shop.stock({key: shop.record(genre=GENRES) for key in some(known, 1)}),
            lambda _: shop.stock({}, some(shop.records)),
            lambda _: None,
        ]
        for _ in range(40):
            changes[random.integers(len(changes))](some(shop.states, 1)[0])
            asked = [(int(random.integers(USERS)), some(shop.records, 20), some(shop.states, 1)[0]) for _ in range(3)]
            answers = [(shop.by_id(*one), shop.recommend(one[0], 50, one[2])) for one in asked]
            for (user, keys, version), (scores, best) in zip(asked, answers, strict=True):
                usable = [key for key in shop.records if shop.can_score(key, version)]
                shop.assert_best(best.result(), user, usable, 50, version)
                if set(keys) <= set(usable):
                    assert_close(scores.result(), shop.expected(user, keys, version))
                else:
                    assert isinstance(scores.exception(), UnknownIdError)
        counts = shop.group.item_counts()
        assert counts.hits > 100
        assert 0 < counts.size_bytes <= slots * ENTRY_BYTES
