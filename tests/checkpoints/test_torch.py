import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from freshrank import ConflictError, Publisher, TorchPublisher
from freshrank.checkpoints.publishing import torch_publisher
from freshrank.checkpoints.publishing.hold import release_hold
from freshrank.checkpoints.publishing.writer import Writer
from session_group.errors import DeltaError
from tests.checkpoints.models import kind, opened, scores, state

torch = pytest.importorskip("torch", reason="PyTorch is absent; install the torch-test extra")
pytestmark = pytest.mark.full


class Ranker(torch.nn.Module):
    """Has BatchNorm, dropout, two tables that start equal and, with `tied`, a table that is also used whole."""

    def __init__(self, sparse=False, tied=False):
        super().__init__()
        self.user, self.item = (torch.nn.Embedding(size, 8, sparse=sparse) for size in (50, 70))
        self.left, self.right = (torch.nn.Embedding(70, 1, sparse=sparse, _weight=torch.zeros(70, 1)) for _ in "lr")
        layers = torch.nn.Linear(16, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
        self.mlp = torch.nn.Sequential(*layers)
        self.scale = torch.nn.Parameter(torch.tensor(1.0))
        self.head = torch.nn.Linear(8, 70, bias=False) if tied else None
        if tied:
            self.head.weight = self.item.weight

    def forward(self, user_id, item_id, history):
        user = self.user(user_id) + self.item(history).mean(1)
        logit = self.mlp(torch.cat([user, self.item(item_id)], 1)) + self.left(item_id) - self.right(history).sum(1)
        if self.head is not None:
            logit = logit + self.head(user).tanh().mean(1, keepdim=True)
        return torch.sigmoid(self.scale * logit)


def batch(rows=8, length=3):
    sizes = {"user_id": (50, (rows,)), "item_id": (70, (rows,)), "history": (70, (rows, length))}
    return {name: torch.randint(*size) for name, size in sizes.items()}


def step(model, optimiser):
    inputs = batch()
    optimiser.zero_grad()
    (model(**inputs) - torch.rand(8, 1)).square().mean().backward()
    optimiser.step()
    return inputs


def assert_equal_to_trainer(folder, model, length=3):
    assert model.training
    inputs = batch(200, length)
    wanted = model.eval()(**inputs).detach().numpy()
    model.train()
    found = scores(folder, request={name: value.numpy() for name, value in inputs.items()})["score"]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_repository_stays_equal_to_the_trainer(folder, sparse, dynamo, monkeypatch):
    model = Ranker(sparse=sparse, tied=not sparse)
    parameters = model.parameters()
    optimiser = (
        torch.optim.Adagrad(parameters, 0.1) if sparse else torch.optim.Adam(parameters, 0.05, weight_decay=0.01)
    )
    publisher = TorchPublisher(folder, model, batch(), dynamic_axes={"history": [0, 1]}, dynamo=dynamo)
    assert publisher.publish() == 1
    assert_equal_to_trainer(folder, model)
    monkeypatch.delattr(torch_publisher, "export_graph")
    for _ in range(3):
        inputs = step(model, optimiser)
        rows = opened(folder).read_commit(publisher.publish()).delta.rows["user.weight"]
        assert rows.ids.tolist() == (sorted(set(inputs["user_id"].tolist())) if sparse else list(range(50)))
        assert_equal_to_trainer(folder, model, length=5)


def test_touched_rows_are_enough_for_a_sparse_optimiser(folder):
    model = Ranker(sparse=True)
    optimiser, publisher = (
        torch.optim.SGD(model.parameters(), 0.5),
        TorchPublisher(folder, model, batch(), dynamo=False),
    )
    publisher.publish()
    inputs = step(model, optimiser)
    publisher.publish(touched={"user.weight": inputs["user_id"], "right.weight": inputs["history"]})
    assert_equal_to_trainer(folder, model)
    with pytest.raises(DeltaError, match="id 50 is outside"):
        publisher.publish(touched={"user.weight": [50]})


def test_a_trainer_goes_on_after_a_refusal_a_rollback_a_restart_and_growth(folder):
    model = Ranker()
    optimiser, publisher = (
        torch.optim.SGD(model.parameters(), 0.5),
        TorchPublisher(folder, model, batch(), dynamo=False),
    )
    publisher.publish()
    step(model, optimiser)
    model.scale.data.fill_(torch.nan)
    with pytest.raises(DeltaError, match="scale"):
        publisher.publish()
    model.scale.data.fill_(1)
    publisher.publish()
    assert_equal_to_trainer(folder, model)
    Writer(folder, None).rollback(1)
    with pytest.raises(ConflictError):
        publisher.publish()
    publisher.resume()
    assert kind(folder, publisher.publish()) == "delta"
    assert_equal_to_trainer(folder, model)
    step(model, optimiser)
    publisher = TorchPublisher(folder, model, batch(), dynamo=False)
    assert kind(folder, publisher.publish()) == "delta"
    model.user = torch.nn.Embedding(60, 8)
    assert kind(folder, publisher.publish()) == "delta"
    assert_equal_to_trainer(folder, model)


def test_a_trainer_that_owns_its_vocabulary_publishes_it_with_the_rows(folder):
    publisher = TorchPublisher(folder, Ranker(), batch(), dynamo=False)
    publisher.publish(keys={"user_id": [None, "ann"]})
    assert kind(folder, publisher.publish(keys={"user_id": [None, "ann", "bo"]})) == "delta"
    assert state(folder)[1] == {"user_id": {"ann": 1, "bo": 2}}
    with pytest.raises(DeltaError, match="give its keys"):
        publisher.publish()


@pytest.mark.parametrize("keys", [None, {"user_id": [None, "ann"]}], ids=["grown", "keyed"])
def test_a_trainer_that_must_compare_whole_does_not_write_over_a_rollback(folder, keys):
    publisher = TorchPublisher(folder, model := Ranker(), batch(), dynamo=False)
    publisher.publish(keys=keys)
    Writer(folder, None).rollback(1)
    model.user = model.user if keys else torch.nn.Embedding(60, 8)
    with pytest.raises(ConflictError):
        publisher.publish(keys=keys)
    assert (publisher.resume(), publisher.publish(keys=keys)) == (2, 3)


def test_update_takes_tensors(publisher, folder):
    values = torch.full((1, 4), 2.0, dtype=torch.bfloat16, requires_grad=True)
    Publisher(folder).update({"user": (torch.tensor([3], dtype=torch.int32), values)})
    assert state(folder)[0]["user"][3].tolist() == [2] * 4


def test_the_torch_rechub_example_publishes_what_it_trained(folder):
    pytest.importorskip("torch_rechub", reason="torch-rechub is absent; install the torch-test extra")
    example = runpy.run_path(Path(__file__).resolve().parents[2] / "examples" / "train_torch_rechub.py")
    model = example["train"](str(folder), steps=30, publish_every=10)
    assert [kind(folder, version) for version in (1, 2, 3)] == ["full", "delta", "delta"]
    inputs = {name: value[:37] for name, value in example["clicks"]()[0].items()}
    found = scores(folder, request={name: value.numpy() for name, value in inputs.items()})["score"]
    np.testing.assert_allclose(found, model.eval()(inputs).detach().numpy(), atol=1e-5)


def test_a_restarted_trainer_is_stopped_by_a_hold_and_warned_without_one(folder, caplog):
    (first := TorchPublisher(folder, model := Ranker(), batch(), dynamo=False)).publish()
    step(model, torch.optim.SGD(model.parameters(), 0.5))
    first.publish()
    Writer(folder, None).rollback(1, with_hold=True)
    restarted = TorchPublisher(folder, model, batch(), dynamo=False)
    for publisher in (first, restarted):
        with pytest.raises(ConflictError, match="on hold"):
            publisher.publish()
    release_hold(opened(folder))
    assert restarted.publish() == 4
    assert "replaces a rollback to version 1" in caplog.text


BAG_TRAINER = """
import sys, torch, freshrank
torch.manual_seed(int(sys.argv[2]))
freshrank.TorchPublisher(sys.argv[1], torch.nn.EmbeddingBag(50, 4), {"input": torch.randint(50, (4, 3))}).publish()
"""


def test_a_trainer_with_a_bag_restarts_with_a_delta_under_another_hash_seed(folder):
    for seed in "01":  # under these two, the exporter gives the Loop's variables in opposite orders
        subprocess.run(
            [sys.executable, "-c", BAG_TRAINER, folder, seed], env=os.environ | {"PYTHONHASHSEED": seed}, check=True
        )
    assert list(opened(folder).read_commit(2).delta.rows) == ["weight"]
