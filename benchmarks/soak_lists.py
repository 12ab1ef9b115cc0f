"""The soak's models with a rule about the whole list. Their reference is plain ONNX Runtime on each request alone."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

from benchmarks.harness import Arrays
from benchmarks.soak_trainer import ITEMS, USERS
from freshrank import Publisher
from session_group.tensors import Array

_WIDTH, _CHANGED_ROWS, _KEPT_REFERENCES = 8, 500, 32
_MODEL = """
    <ir_version: 8, opset_import: ["" : 17]> ranker (int64[batch] user, int64[batch] item) => (float[kept, 1] score)
    <int64 along = {{0}}, int64[1] across = {{1}}, int64 kinds = {{40}}, int64 banned = {{7}}, int64 page = {{100}}>
    {{  u = Gather(users, user)  v = Gather(items, item)  x = Concat<axis = 1>(u, v)  plain = MatMul(x, head)
        kind = Mod(item, kinds)  column = Unsqueeze(kind, across)  {} }}
"""
RULES = {
    "running_count": "hit = Equal(column, banned)  n = Cast<to = 1>(hit)  k = CumSum(n, along)  score = Sub(plain, k)",
    "repeats": "same = Equal(column, kind)  n = Cast<to = 1>(same)  k = ReduceSum(n, across)  score = Div(plain, k)",
    "list_size": "rows = Shape(item)  pages = Div(rows, page)  n = Cast<to = 1>(pages)  score = Add(plain, n)",
    "attention": "t = Transpose(x)  alike = MatMul(x, t)  weights = Softmax(alike)  score = MatMul(weights, plain)",
    "filtered": "hit = Equal(kind, banned)  keep = Not(hit)  score = Compress<axis = 0>(plain, keep)",
}


class Original:
    """One version, as exported."""

    def __init__(self, rule: str, weights: Arrays) -> None:
        self.weights, self.model = weights, parser.parse_model(_MODEL.format(RULES[rule]))
        self.model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(self.model.SerializeToString(), options, ["CPUExecutionProvider"])

    def scores(self, user: int, items: Array) -> Array:
        scores: Array = self._session.run(None, {"user": np.full(len(items), user), "item": items})[0]
        return scores


class ListTrainer:
    """Starts from tables near zero, which hide most of a rule from samples, and then publishes changed rows."""

    def __init__(self, repository: Path, rule: str, seed: int) -> None:
        self.name, self._random = rule, np.random.default_rng(seed)
        tables = {"users": self._draw(USERS, _WIDTH) / 10**4, "items": self._draw(ITEMS, _WIDTH) / 10**4}
        self.references = {1: Original(rule, tables | {"head": self._draw(2 * _WIDTH, 1)})}
        onnx.save(self.references[1].model, export := repository.parent / f"{rule}.onnx")
        self._publisher = Publisher(repository / rule)
        self._publisher.publish(export)
        (repository / rule / "config.yaml").write_text("shared_inputs: user\n")

    def inputs(self, user: int, items: Array) -> Arrays:
        return {"user": np.array([user]), "item": items}

    def step(self) -> None:
        newest = max(self.references)
        weights, rows = {name: array.copy() for name, array in self.references[newest].weights.items()}, {}
        for name in ("users", "items"):
            ids = self._random.choice(len(weights[name]), _CHANGED_ROWS, replace=False)
            weights[name][ids] = self._draw(len(ids), _WIDTH)
            rows[name] = ids, weights[name][ids]
        self.references[newest + 1] = Original(self.name, weights)
        self.references.pop(newest + 1 - _KEPT_REFERENCES, None)
        self._publisher.update(rows)

    def close(self) -> None:
        self._publisher.close()

    def _draw(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32) * np.float32(0.5)
