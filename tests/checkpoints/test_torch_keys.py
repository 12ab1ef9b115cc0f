"""A trainer that keeps its own vocabulary pays for what changed, and publishes what a whole comparison would."""

import numpy as np
import pytest

from freshrank import FreshrankError, TorchPublisher
from freshrank.checkpoints.publishing.writer import Writer
from tests.checkpoints.models import kind, opened, state

torch = pytest.importorskip("torch", reason="PyTorch is absent; install the torch-test extra")
pytestmark = pytest.mark.full
ROWS = 3000


class Items(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.genre = torch.nn.Embedding(ROWS, 2), torch.nn.Embedding(3, 2)
        self.register_buffer("genre_of", torch.arange(ROWS) % 3)

    def forward(self, item_id, seen_id):
        return ((self.item(item_id) + self.genre(self.genre_of[item_id])) * self.item(seen_id)).sum(1)


def publisher_of(folder, model):
    return TorchPublisher(folder, model, {"item_id": torch.arange(2), "seen_id": torch.arange(2)}, dynamo=False)


def in_row_order(truth):
    by_row = {row: key for key, row in truth.items()}
    return [by_row.get(row) for row in range(max(by_row) + 1)]


FORMS = {
    "list": in_row_order,
    "tuple": lambda truth: tuple(in_row_order(truth)),
    "array": lambda truth: np.array(in_row_order(truth), object),
    "the same dict": lambda truth: truth,
    "arrays": lambda truth: (np.array(list(truth)), torch.tensor(list(truth.values()))),
    "lists": lambda truth: (list(truth), list(truth.values())),
}


@pytest.mark.parametrize("key", [int, str])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_changed_keys_are_published_without_reading_the_last_version(folder, monkeypatch, form, key):
    publisher, truth = publisher_of(folder, model := Items()), {key(7 * row): row for row in range(2500)}
    publisher.publish(keys={"item_id": form(truth)}, spare_rows={"item_id": range(2500, ROWS)})
    monkeypatch.delattr(Writer, "publish")
    for gone, come in [([], {}), ([], {1: 2500}), ([7], {}), ([14, 21], {14: 3, 21: 2}), ([7 * 2000], {2: 2000})]:
        for each in gone:
            del truth[key(each)]
        truth.update((key(each), row) for each, row in come.items())
        model.item.weight.data[5] += 1
        spare = sorted(set(range(ROWS)).difference(truth.values()))
        arguments = {"keys": {"item_id": form(truth)}, "spare_rows": {"item_id": spare}}
        delta = opened(folder).read_commit(publisher.publish(touched={"item.weight": [5]}, **arguments)).delta
        assert (delta.rows["item.weight"].ids.tolist(), bool(delta.keys)) == ([5], bool(gone or come))
        assert state(folder)[1] == {"item_id": truth}


def test_keys_that_are_edited_in_place_are_noticed(folder):
    publisher, keys = publisher_of(folder, Items()), {"item_id": np.arange(ROWS)}
    publisher.publish(keys=keys)
    for key in (-1, 17):
        keys["item_id"][17] = key
        assert state(folder, publisher.publish(keys=keys))[1]["item_id"][key] == 17


def test_a_change_that_no_delta_can_hold_is_refused_or_full_as_from_an_export(folder):
    publisher = publisher_of(folder, Items())
    publisher.publish(keys={"item_id": ["a", "b"], "seen_id": ["a", "b"]})
    for item_id, seen_id, cause in [
        (["a", "b", "a"], ["a", "b", "a"], "more than once"),
        (["a", "b", "c"], ["a", "b"], "different keys"),
        (["a", 1.5], ["a", 1.5], "all integers or all strings"),
        (["a", *[None] * ROWS, "b"], ["a", *[None] * ROWS, "b"], "outside table"),
    ]:
        with pytest.raises(FreshrankError, match=cause):
            publisher.publish(keys={"item_id": item_id, "seen_id": seen_id})
    assert kind(folder, publisher.publish(keys={"item_id": ["a"], "seen_id": ["a"]})) == "full"
    assert kind(folder, publisher.publish(keys={"item_id": [4], "seen_id": [4]})) == "full"
    assert state(folder)[1] == {"item_id": {4: 0}}
