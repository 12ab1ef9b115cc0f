"""A stand-in for a DeepRec trainer: it saves the files and tensors that DeepRec does, and knows the right scores."""

from zipfile import BadZipFile

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from freshrank.checkpoints.deeprec.saved import NotReadyError, hash_arrays

TABLES = {"user_id": "input/user", "item:0": "input/item", "bias:0": "input/bias"}
WIDTHS = {"input/user": 4, "input/item": 4, "input/bias": 1}
PARTITIONS = {"input/user": 1, "input/item": 3, "input/bias": 1}
OWN_ROW = 0.25


def save_npz(prefix, tensors):
    with prefix.with_name(f"{prefix.name}.data-00000-of-00001").open("wb") as file:
        np.savez(file, **tensors)
    prefix.with_name(f"{prefix.name}.index").write_text(hash_arrays(tensors.items()))


class NpzTensors:
    """Reads what `save_npz` wrote, in TensorFlow's place."""

    def __init__(self, prefix):
        try:
            with prefix.with_name(f"{prefix.name}.data-00000-of-00001").open("rb") as file:
                self.names = dict(np.load(file))
        except BadZipFile as error:
            raise NotReadyError(f"{prefix} is half-written") from error
        self.read = self.names.__getitem__


class Trainer:
    """score = (user * item) @ kernel + bias, where the item and its bias share an input."""

    def __init__(self, folder, save=save_npz):
        self.folder, self._save, self._random = folder, save, np.random.default_rng(0)
        (folder / ".incremental_checkpoint").mkdir(parents=True)
        self.rows = {variable: {} for variable in WIDTHS}
        self._touched = {variable: set() for variable in WIDTHS}
        self.step, self.kernel, self.negated = 0, self._values(4, 1), False

    def _values(self, *shape):
        return self._random.normal(size=shape).astype(np.float32)

    def train(self, users=(), items=(), dense=False):
        self.step += 5
        for variable, keys in zip(WIDTHS, (users, items, items), strict=True):
            self.rows[variable] |= {key: self._values(WIDTHS[variable]) for key in keys}
            self._touched[variable].update(keys)
        if dense:
            self.kernel = self._values(4, 1)

    def evict(self, item):
        del self.rows["input/item"][item], self.rows["input/bias"][item]

    def save_full(self, export=True):
        tensors = self._variables(self.rows, "-", "-partition_offset")
        self._touched = {variable: set() for variable in WIDTHS}
        return self._finish(self.folder / f"model.ckpt-{self.step}", tensors, export)

    def save_incremental(self, export=False):
        trained = {variable: keys for variable, keys in self._touched.items() if keys}
        tensors = self._variables(trained, "-sparse_incr_", "-incr_partition_offset")
        prefix = self.folder / f".incremental_checkpoint/incremental_model.ckpt-{self.step}"
        return self._finish(prefix, tensors, export)

    def _variables(self, chosen, infix, offsets):
        tensors = {}
        for variable, all_keys in chosen.items():
            for part in range(count := PARTITIONS[variable]):
                keys = np.array([key for key in all_keys if key % count == part], np.int64)
                values = np.array([self.rows[variable][key] for key in keys], np.float32).reshape(-1, WIDTHS[variable])
                name = f"{variable}/part_{part}" if count > 1 else variable
                for stem, rows in ((name, values), (f"{name}/Adagrad", values + 1)):
                    kinds = {"keys": keys, "values": rows, "versions": keys * 0 + self.step, "freqs": keys * 0 + 1}
                    tensors |= {stem + infix + kind: array for kind, array in kinds.items()}
                    tensors[stem + offsets] = np.full(1001, len(keys), np.int32)
                    if infix == "-":
                        tensors[f"{stem}-keys_filtered"] = np.array([404])
        return tensors

    def _finish(self, prefix, tensors, export):
        counters = {"global_step": np.array(self.step), "beta1_power": np.array(0.9**self.step, np.float32)}
        self._save(prefix, tensors | counters | {"dense/kernel": self.kernel})
        if export:
            self.export(prefix)
        return prefix

    def export(self, prefix):
        kernel, user = f"const_fold_opt__{self.step}", f"input/_{self.step}:0"  # as tf2onnx makes up names
        widths = zip((user, "item:0", "bias:0"), WIDTHS.values(), strict=True)
        weights = {table: np.full((1, width), OWN_ROW, np.float32) for table, width in widths}
        nodes = [
            helper.make_node("Gather", [user, "user_id"], ["users"]),
            helper.make_node("Gather", ["item:0", "item_id"], ["items"]),
            helper.make_node("Gather", ["bias:0", "item_id"], ["biases"]),
            helper.make_node("Mul", ["users", "items"], ["products"]),
            helper.make_node("MatMul", ["products", kernel], ["sums"]),
            helper.make_node("Sub" if self.negated else "Add", ["sums", "biases"], ["score"]),
        ]
        graph = helper.make_graph(
            nodes,
            "ranker",
            [helper.make_tensor_value_info(name, TensorProto.INT64, ["rows"]) for name in ("user_id", "item_id")],
            [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["rows", 1])],
            [numpy_helper.from_array(array, name) for name, array in (weights | {kernel: self.kernel}).items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(model, f"{prefix}.onnx")

    def request(self):
        """Every pair of a user and an item, and some items that may be unknown."""
        items = [*self.rows["input/item"], 10, 404]
        users, items = zip(*((user, item) for user in self.rows["input/user"] for item in items), strict=True)
        return {"user_id": np.array(users), "item_id": np.array(items)}

    def scores(self):
        users, items = self.request().values()
        user, item, bias = (
            np.array([self.rows[variable].get(key, np.full(width, OWN_ROW)) for key in keys])
            for (variable, width), keys in zip(WIDTHS.items(), (users, items, items), strict=True)
        )
        return (user * item) @ self.kernel + (-bias if self.negated else bias)
