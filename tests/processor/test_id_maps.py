"""A keyed input may pick the ids of another table from a table of integers, as in `genre(genre_of[item_id])`."""

import numpy as np
import pytest

from freshrank import FreshrankError, Publisher
from tests.support.models import Net

ITEMS, GENRES = np.arange(4, dtype=np.float32)[:, None], np.array([[100], [200], [300]], np.float32)
KEYS = {"item_id": ["a", "b", "c"]}


def with_genres(look_up, rows=4, before=lambda net, ids: ids, seen=False):
    net = Net()
    item_id = net.input("item_id", np.int64, "batch")
    genre_of = net.constant(np.resize([2, 0, 1, 1], rows), name="genre_of")
    genre = net.constant(GENRES, np.float32, "genre")
    item = net.Gather(net.constant(np.resize(ITEMS, (rows, 1)), np.float32, "item"), item_id)
    score = net.Add(item, net.Gather(genre, look_up(net, genre_of, before(net, item_id))))
    if seen:
        score = net.Add(score, net.Gather(genre, look_up(net, genre_of, net.input("seen_id", np.int64, "batch"))))
        score = net.Add(score, net.Gather(genre, net.input("genre_id", np.int64, "batch")))
    return net.model(score=score)


def gather(net, table, ids):
    return net.Gather(table, ids)


def gather_nd(net, table, ids):
    return net.GatherND(table, net.Unsqueeze(ids, net.constant([-1])))


def then_arithmetic(net, table, ids):
    return net.Mod(net.Gather(table, ids), net.constant(3))


def scores(served, *keys, **others):
    return served.ask({"item_id": np.array(keys, object), **others})["score"].ravel().tolist()


@pytest.mark.parametrize(("look_up", "rows"), [(gather, 4), (gather_nd, 4), (then_arithmetic, 200_000)])
def test_the_keys_address_the_id_map_too(serve, folder, export, look_up, rows):
    publisher = Publisher(folder)
    publisher.publish(export(with_genres(look_up, rows)), keys=KEYS, spare_rows={"item_id": [3]})
    served = serve(folder)
    assert scores(served, "c", "a", "b") == [202, 300, 101]
    publisher.update({"item": (["d"], [[7]]), "genre_of": (["d"], [2]), "genre": ([1], [[250]])})
    served.reach(publisher.update({"item": (["e"], [[8]])}, removed={"item_id": ["a"]}))
    assert scores(served, "c", "d", "e") == [252, 307, 108]
    with pytest.raises(FreshrankError, match='"genre_of" cannot grow'):
        publisher.update({"item": (["f"], [[9]])})


def test_inputs_share_a_vocabulary_by_the_id_map_and_not_by_the_table_behind_it(serve, folder, export):
    Publisher(folder).publish(export(with_genres(gather, seen=True)), keys=KEYS | {"genre_id": ["x", "y", "z"]})
    others = {"seen_id": np.array(["a"], object), "genre_id": np.array(["y"], object)}
    assert scores(serve(folder), "b", **others) == [101 + 300 + 200]


@pytest.mark.parametrize(
    "change",
    [
        {"look_up": gather, "before": lambda net, ids: net.Mod(ids, net.constant(4))},
        {"look_up": lambda net, table, ids: net.Min(net.Gather(table, ids), ids)},
    ],
    ids=["before the map", "beside the map"],
)
def test_arithmetic_on_the_row_numbers_is_still_refused(folder, export, change):
    with pytest.raises(FreshrankError, match="cannot be keyed"):
        Publisher(folder).publish(export(with_genres(**change)), keys=KEYS)
