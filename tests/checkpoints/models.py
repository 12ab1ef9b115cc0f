"""Tiny real exports, and what a repository holds as ONNX Runtime and the onnx package see it."""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from freshrank.checkpoints.format.commit import commit_name, encode_delta
from freshrank.checkpoints.publishing import compaction
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.location import open_store

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"
REQUEST = {"user_id": np.array([0, 1, 2, 3]), "item_id": np.array([4, 3, 1, 0]), "seen_id": np.array([1, 1, 2, 5])}


def ranker_weights(seed=0, users=6, items=8):
    random = np.random.default_rng(seed)
    shapes = {"user": (users, 4), "item": (items, 4), "item_bias": (items, 1), "dense": (12, 1)}
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def save(path, nodes, inputs, weights, **options):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info(name, TensorProto.INT64, ["rows"]) for name in inputs],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["rows", None])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **options)
    return path


def ranker(path, weights=None, last="Sigmoid", names=None, **options):
    """`item_id` and `seen_id` share the table `item`; `item_id` also has `item_bias`."""
    names = names or {}
    steps = [
        ("Gather", ["user", "user_id"], "u", {}),
        ("Gather", ["item", "item_id"], "i", {}),
        ("Gather", ["item", "seen_id"], "s", {}),
        ("Gather", ["item_bias", "item_id"], "b", {}),
        ("Concat", ["u", "i", "s"], "x", {"axis": 1}),
        ("MatMul", ["x", "dense"], "y", {}),
        ("Add", ["y", "b"], "z", {}),
        (last, ["z"], "score", {}),
    ]
    nodes = [helper.make_node(op, [names.get(n, n) for n in reads], [out], **extra) for op, reads, out, extra in steps]
    weights = ranker_weights() if weights is None else weights
    return save(path, nodes, REQUEST, {names.get(name, name): value for name, value in weights.items()}, **options)


def run(path, request=REQUEST):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    outputs = session.run(None, {each.name: request[each.name] for each in session.get_inputs()})
    return {each.name: value for each, value in zip(session.get_outputs(), outputs, strict=True)}


def opened(location):
    return ModelFolder(open_store(location))


def compact(model, *arguments, **options):
    """Without the guards, whose process takes seconds to start."""
    return compaction.compact(model, *arguments, guards=False, **options)


def restore(location, version, folder):
    model = opened(location)
    listing = model.list()
    return model.materialise(listing, version or listing.versions[-1], Path(folder))


def scores(location, version=None, request=REQUEST):
    with tempfile.TemporaryDirectory() as folder:
        return run(restore(location, version, folder).path, request)


def state(location, version=None):
    """A version's initializers, and each vocabulary as a dict from key to row."""
    with tempfile.TemporaryDirectory() as folder:
        base = restore(location, version, folder)
        weights = {each.name: numpy_helper.to_array(each) for each in onnx.load(base.path).graph.initializer}
    keys = {n: dict(zip(v.keys.tolist(), v.rows.tolist(), strict=True)) for n, v in base.vocabularies.items()}
    return weights, keys


def assert_holds(location, weights, version=None):
    np.testing.assert_equal(state(location, version)[0], weights)


def kind(location, version):
    return opened(location).read_commit(version).kind


def write_unchecked(location, delta, parent=None):
    """Writes a delta with sound checksums, as a faulty writer would."""
    model = opened(location)
    listing = model.list()
    parent, version = parent or listing.versions[-1], listing.highest + 1
    _, parts = encode_delta(version, parent, model.content_id(listing, parent), time.time(), delta)
    assert model.store.create(commit_name(version), parts)
    return version


def zero_tail(path, count=8):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))
