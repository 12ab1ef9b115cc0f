"""Joins a model's prediction log with clicks, and trains a small ranker on what users were shown.

    python examples/train_from_log.py log/ctr clicks.csv next.onnx

`clicks.csv` has the columns `request_id` and `item_id`. The model that was logged has the input `item_id`, one row
number for each candidate. The ranker here learns one weight for each item; put your own in place of `train`.
It needs pandas and pyarrow.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from onnx import TensorProto, helper, numpy_helper


def impressions(log: Path) -> pd.DataFrame:
    """A row for each item that a caller was given."""
    # Naming the columns lets files from before and after a change of inputs be read together.
    requests = pd.read_parquet(log, columns=["request_id", "shadow", "item_id", "top_k_positions"])
    requests = requests[~requests["shadow"]]  # a shadow's answer reached nobody
    requests = requests[requests["item_id"].map(len) > 0]  # a filter may have left no item
    shown = [
        np.hstack(items)[slice(None) if positions is None else positions]
        for items, positions in zip(requests["item_id"], requests["top_k_positions"], strict=True)
    ]
    return requests[["request_id"]].assign(item_id=shown).explode("item_id").astype({"item_id": "int64"})


def with_labels(shown: pd.DataFrame, clicks: Path) -> pd.DataFrame:
    clicked = pd.read_csv(clicks, usecols=["request_id", "item_id"], dtype={"request_id": str}).drop_duplicates()
    return shown.merge(clicked.assign(label=1.0), how="left", on=["request_id", "item_id"]).fillna({"label": 0.0})


def train(items: np.ndarray, labels: np.ndarray, rows: int) -> np.ndarray:
    """Logistic regression. Each item's logit is drawn towards the overall click rate, so a rare item stays near it."""
    rate = (labels.sum() + 1) / (len(labels) + 2)
    logits = prior = np.full(rows, np.log(rate / (1 - rate)))
    steps = 1 / (np.bincount(items, minlength=rows) / 4 + 1)
    for _ in range(100):
        errors = 1 / (1 + np.exp(-logits[items])) - labels
        logits = logits - steps * (np.bincount(items, errors, rows) + logits - prior)
    return logits


def export(logits: np.ndarray, path: Path) -> None:
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["items", "item_id"], ["logit"]),
            helper.make_node("Sigmoid", ["logit"], ["score"]),
        ],
        "ranker",
        [helper.make_tensor_value_info("item_id", TensorProto.INT64, ["rows"])],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["rows", 1])],
        [numpy_helper.from_array(logits.astype(np.float32)[:, None], "items")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="a model's folder of the prediction log")
    parser.add_argument("clicks", type=Path, help="a CSV file")
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--items", type=int, default=0, help="the catalogue's size; by default up to the last id shown")
    arguments = parser.parse_args()
    examples = with_labels(impressions(arguments.log), arguments.clicks)
    items, labels = examples["item_id"].to_numpy(), examples["label"].to_numpy()
    export(train(items, labels, max(arguments.items, items.max() + 1)), arguments.output)
    print(f"trained on {len(examples)} impressions with {labels.sum():.0f} clicks, and wrote {arguments.output}")


if __name__ == "__main__":
    main()
