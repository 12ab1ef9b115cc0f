"""A small ranker whose item has features of every kind, and a catalogue for it."""

import numpy as np

from tests.support.models import Net

ITEMS, GENRES, TAGS = 40, 6, 9


def catalogue_ranker(seed=0, brand=False):
    """A user (user_id, age and a history with its genres), and an item (item_id, genre, tags, price and vector)."""
    net = Net(seed)
    item, genre, axis = net.weight("item", ITEMS, 4), net.weight("genre_table", GENRES, 4), net.constant([1])

    def ids(name, *shape):
        return net.input(name, np.int64, "batch", *shape)

    def summed(table, name, length):
        return net.ReduceSum(net.Gather(table, ids(name, length)), axis, keepdims=0)

    parts = [
        net.Gather(net.weight("user", 10, 4), ids("user_id")),
        summed(item, "history_item_id", "length"),
        summed(genre, "history_genre", "length"),
        net.Gather(item, ids("item_id")),
        net.Gather(genre, ids("genre")),
        summed(net.weight("tag", TAGS, 4), "tags", 3),
        *(net.input(name, np.float32, "batch", width) for name, width in (("age", 1), ("price", 1), ("vector", 2))),
        *([net.Gather(net.weight("brand_table", 5, 4), ids("brand"))] if brand else []),
    ]
    hidden = net.Relu(net.linear("hidden", net.Concat(*parts, axis=1), 28 + 4 * brand, 16))
    return net.model(score=net.linear("head", hidden, 16, 1))


def catalogue(seed=0, count=ITEMS):
    random = np.random.default_rng(seed)
    return {
        "genre": random.integers(1, GENRES, size=count),
        "tags": random.integers(TAGS, size=(count, 3)),
        "price": random.random((count, 1), np.float32),
        "vector": random.random((count, 2), np.float32),
    }


def by_id(*items, history=(3, 4)):
    user = {"user_id": np.array([2]), "age": np.array([[0.5]], np.float32), "history_item_id": np.array([history])}
    return user | {"item_id": np.array(items)}


def whole(request, columns):
    """The request with its features, from columns whose rows are in the order of their keys."""
    filled = {name: values[request["item_id"]] for name, values in columns.items()}
    return filled | {"history_genre": columns["genre"][request["history_item_id"]]} | request
