"""The engine's CPU for PyTorch's EmbeddingBag over a padded matrix of ids, over that for a masked mean of the same ids.

Each candidate has a list of its own. It needs PyTorch, to export the models.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.exports import engine, one_cpu
from benchmarks.harness import Arrays
from session_group.plan import Brief
from session_group.planning.planner import make_plan

_ROWS, _WIDTH, _ROUNDS = 100_000, 32, 15
_FORMS = ("masked mean", "padding_idx", "weights", "padding_idx and weights")


def export(form: str, request: Arrays, path: Path) -> Path:
    import torch

    functional = torch.nn.functional

    def forward(self: Any, ids: Any, weights: Any) -> Any:
        if form == "masked mean":
            mask = (ids != 0).unsqueeze(2).float()
            pooled = (functional.embedding(ids, self.table) * mask).sum(1) / mask.sum(1).clamp(min=1)
        else:
            options = {"mode": "sum", "per_sample_weights": weights} if "weights" in form else {"mode": "mean"}
            pooled = functional.embedding_bag(ids, self.table, padding_idx=0 if "padding" in form else None, **options)
        return self.head(pooled)

    model = type("Ranker", (torch.nn.Module,), {"forward": forward})()
    model.table, model.head = torch.nn.Parameter(torch.randn(_ROWS, _WIDTH)), torch.nn.Linear(_WIDTH, 1)
    inputs, axes = tuple(map(torch.from_numpy, request.values())), {0: "batch", 1: "length"}
    torch.onnx.export(model.eval(), inputs, path, dynamic_shapes=(axes, axes), verbose=False)
    return path


def make_request(candidates: int, length: int, seed: int) -> Arrays:
    random = np.random.default_rng(seed)
    filled = np.arange(length) < random.integers(length + 1, size=(candidates, 1))
    ids = random.integers(1, _ROWS, size=filled.shape)
    return {"ids": ids * filled, "weights": random.random(filled.shape, np.float32) * filled}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--candidates", type=int, default=128)
    parser.add_argument("--lengths", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--seconds", type=float, default=1, help="for each form and length")
    arguments, rows = parser.parse_args(), []
    with harness.scratch() as root:
        paths = [export(form, make_request(3, 5, 0), root / f"{n}.onnx") for n, form in enumerate(_FORMS)]
        plans = [make_plan(path, Brief()) for path in paths]
        for length in arguments.lengths:
            requests = [make_request(arguments.candidates, length, seed) for seed in range(16)]
            with one_cpu(), ExitStack() as stack:
                asks = [stack.enter_context(engine(*model, requests)) for model in zip(paths, plans, strict=True)]
                turns = [
                    [harness.cpu_per_call(ask, arguments.seconds / _ROUNDS) for ask in asks] for _ in range(_ROUNDS)
                ]
            for n, form in enumerate(_FORMS):
                cost, ratio = (
                    harness.median(values) for values in zip(*((t[n], t[n] / t[0]) for t in turns), strict=True)
                )
                rows.append({"form": form, "length": length, "engine_us": cost * 1e6, "over_masked_mean": ratio})
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
