"""Trains a torch-rechub DeepFM on generated clicks and publishes it as it learns.

pip install ".[torch]" torch-rechub
mkdir -p models/ctr
python examples/train_torch_rechub.py models/ctr &
freshrank serve models/ctr
"""

import argparse

import torch
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM

from freshrank import TorchPublisher

USERS, ITEMS, BATCH = 1000, 3000, 256


def clicks() -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """A batch in which cheap items and even item ids are clicked more."""
    inputs = {
        "user_id": torch.randint(USERS, (BATCH,)),
        "item_id": torch.randint(ITEMS, (BATCH,)),
        "price": torch.rand(BATCH),
    }
    return inputs, torch.bernoulli(torch.sigmoid(2 - 2 * inputs["price"] - 2 * (inputs["item_id"] % 2)))


def train(folder: str, steps: int, publish_every: int) -> torch.nn.Module:
    sparse = [SparseFeature("user_id", USERS, embed_dim=8), SparseFeature("item_id", ITEMS, embed_dim=8)]
    model = DeepFM([*sparse, DenseFeature("price")], sparse, {"dims": [32, 16], "dropout": 0.1, "activation": "relu"})
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-5)

    with TorchPublisher(folder, model, example_inputs=clicks()[0]) as publisher:
        for step in range(1, steps + 1):
            inputs, labels = clicks()
            loss = torch.nn.functional.binary_cross_entropy(model(inputs), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if step % publish_every == 0 or step == steps:
                print(f"step {step}: loss {loss.item():.3f}, published version {publisher.publish()}", flush=True)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="the model's folder, or its s3:// URL")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--publish-every", type=int, default=20)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.steps, arguments.publish_every)
