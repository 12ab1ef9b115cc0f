"""The soak's model, the changes that are published to it, and what each version must answer.

The reference is plain NumPy over arrays indexed by key. It shares no code with the server and reads no checkpoint.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.harness import Arrays
from freshrank import Publisher
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.runtime.launch import Server
from freshrank.service.status import ModelStatus
from session_group.tensors import Array

MODEL = "soak"
USERS, ITEMS = 2000, 4000
KEYS = np.arange(ITEMS, dtype=np.int64) * 1_000_003 + 2**53  # by item
_WIDTH, _HIDDEN = 16, 64
_KEPT_REFERENCES = 256
_PATIENCE_S = 120
_ROUND = (["rows", "keys", "rows", "dense"] * 3, ["rollback", "refused", "full"])


@dataclass(frozen=True)
class State:
    users: Array
    items: Array  # zeros for an item that has no key in this version
    present: Array
    dense: Arrays

    def scores(self, user: int, items: Array) -> Array:
        joined = np.hstack([np.tile(self.users[user], (len(items), 1)), self.items[items]]).astype(np.float64)
        scores: Array = np.maximum(joined @ self.dense["hidden"], 0) @ self.dense["head"] + np.log(self.dense["gain"])
        return scores


def write_export(state: State, path: Path) -> Path:
    weights = {"users": state.users, "items": state.items[state.present], **state.dense}
    nodes = [
        helper.make_node("Gather", ["users", "user"], ["u"]),
        helper.make_node("Gather", ["items", "item"], ["x"]),
        helper.make_node("Concat", ["u", "x"], ["joined"], axis=1),
        helper.make_node("MatMul", ["joined", "hidden"], ["linear"]),
        helper.make_node("Relu", ["linear"], ["active"]),
        helper.make_node("MatMul", ["active", "head"], ["logit"]),
        helper.make_node("Log", ["gain"], ["offset"]),  # a negative gain is how a version comes to be refused
        helper.make_node("Add", ["logit", "offset"], ["score"]),
    ]
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch"]) for name in ("user", "item")]
    score = helper.make_tensor_value_info("score", TensorProto.FLOAT, ["batch", 1])
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, MODEL, inputs, [score], tensors)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


class Trainer:
    """One thread publishes. Any may read `references`, where a version is entered before it can be served."""

    name = MODEL

    def __init__(self, repository: Path, seed: int) -> None:
        self.folder = repository / MODEL
        self.references: dict[int, State] = {}
        self.published = Counter[str]()
        self._export = repository.parent / "export.onnx"
        self._random = np.random.default_rng(seed)
        self._publisher = Publisher(self.folder)
        self._newest = self._good = 0
        self._full()
        (self.folder / "config.yaml").write_text("shared_inputs: user\nunknown_ids: {item: zeros}\n")

    def inputs(self, user: int, items: Array) -> Arrays:
        return {"user": np.array([user]), "item": KEYS[items]}

    def step(self, server: Server) -> None:
        """Deltas are not waited for, so that they pile up behind the slower kinds."""
        usual, rare = _ROUND
        rounds, place = divmod(self.published.total(), len(usual) + 1)
        kind = usual[place] if place < len(usual) else rare[rounds % len(rare)]
        if kind == "refused":
            self._refused(server)
        else:
            steps = {"rows": self._rows, "keys": self._keys, "dense": self._dense, "rollback": self._rollback}
            steps.get(kind, self._full)()
        self.published[kind] += 1

    def finish(self, server: Server) -> None:
        self._publisher.close()
        status = _await(server, f"serve version {self._good}", lambda status: status.version == self._good)
        if sum(status.refusal_counts.values()) != self.published["refused"]:
            raise RuntimeError(f"{self.published['refused']} versions were bad; refused: {status.refusal_counts}")

    def _publish(self, state: State | None, write: Callable[[], int]) -> None:
        self._newest += 1
        if state is not None:
            self.references[self._newest], self._good = state, self._newest
            if len(self.references) > _KEPT_REFERENCES:
                del self.references[min(self.references)]
        if (written := write()) != self._newest:
            raise RuntimeError(f"version {written} was written in place of {self._newest}")

    def _draw(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32) * np.float32(0.3)

    def _draw_dense(self) -> Arrays:
        gain = self._random.uniform(0.5, 2, 1).astype(np.float32)
        return {"hidden": self._draw(2 * _WIDTH, _HIDDEN), "head": self._draw(_HIDDEN, 1), "gain": gain}

    def _some(self, among: Array, count: int) -> Array:
        chosen: Array = self._random.choice(np.flatnonzero(among), count, replace=False)
        return chosen

    def _changed(self, items: Array) -> tuple[State, dict[str, tuple[Array, Array]]]:
        old, users = self.references[self._good], self._some(np.ones(USERS), 200)
        state = State(old.users.copy(), old.items.copy(), old.present.copy(), old.dense)
        state.users[users], state.items[items] = self._draw(len(users), _WIDTH), self._draw(len(items), _WIDTH)
        state.present[items] = True
        return state, {"users": (users, state.users[users]), "items": (KEYS[items], state.items[items])}

    def _known(self, count: int) -> Array:
        return self._some(self.references[self._good].present, count)

    def _rows(self) -> None:
        state, rows = self._changed(self._known(400))
        self._publish(state, lambda: self._publisher.update(rows))

    def _dense(self) -> None:
        (state, rows), dense = self._changed(self._known(400)), self._draw_dense()
        self._publish(replace(state, dense=dense), lambda: self._publisher.update(rows, weights=dense))

    def _keys(self) -> None:
        removed, (state, rows) = self._known(200), self._changed(self._some(~self.references[self._good].present, 200))
        state.items[removed], state.present[removed] = 0, False
        self._publish(state, lambda: self._publisher.update(rows, removed={"item": KEYS[removed]}))

    def _rollback(self) -> None:
        """To a version that the server retains, or to one that it must rebuild."""
        target = sorted(self.references)[-int(self._random.choice([2, 8]))]
        self._publish(self.references[target], lambda: Writer(self.folder, None).rollback(target))
        self._publisher.resume()

    def _refused(self, server: Server) -> None:
        """Its rows are sound, and must never be seen."""
        _, rows = self._changed(self._known(400))
        self._publish(None, lambda: self._publisher.update(rows, weights={"gain": np.array([-1], np.float32)}))
        _await(server, f"refuse version {self._newest}", lambda s: any(r.version == self._newest for r in s.refusals))
        self._publisher.resume(self._good)

    def _full(self) -> None:
        present = self._random.permutation(ITEMS) < ITEMS * 3 // 4
        state = State(
            self._draw(USERS, _WIDTH), self._draw(ITEMS, _WIDTH) * present[:, None], present, self._draw_dense()
        )
        export = write_export(state, self._export)
        self._publish(state, lambda: self._publisher.publish(export, keys={"item": KEYS[present]}, full=True))


def _await(server: Server, what: str, reached: Callable[[ModelStatus], bool]) -> ModelStatus:
    deadline = time.monotonic() + _PATIENCE_S
    while not reached(status := next(one for one in server.status() if one.name == MODEL)):
        if time.monotonic() > deadline:
            raise RuntimeError(f"the server did not {what} in {_PATIENCE_S} s: {status}")
        time.sleep(0.05)
    return status
