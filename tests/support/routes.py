"""A repository with routes, whose scores show which model answered."""

import numpy as np

from tests.support.models import Net, save

VERSIONS = {"old": 7, "new": 2}


def scorer(*added):
    """The score is `x` plus the inputs in `added`."""
    net = Net()
    score = net.Abs(net.input("x", np.float32, "batch"))
    for name in added:
        score = net.Add(score, net.input(name, np.float32, "batch"))
    return net.model(score=score)


def request(user=None, rows=3):
    """`old` scores it 0, 1, 2 and so on, and `new` 100 higher."""
    inputs = {"x": np.arange(rows, dtype=np.float32), "boost": np.full(rows, 100, np.float32)}
    return inputs if user is None else {"user": np.array([user])} | inputs


def write_repository(folder):
    save(scorer(), folder / "old" / str(VERSIONS["old"]) / "model.onnx")
    save(scorer("boost"), folder / "new" / str(VERSIONS["new"]) / "model.onnx")
    for name, text in (
        ("ab", "split: {old: 50, new: 50}\nsplit_by: user"),
        ("trial", "split: {old: 100}\nshadow: {new: 100}"),
    ):
        (folder / name).mkdir()
        (folder / name / "config.yaml").write_text(text)
    return folder
