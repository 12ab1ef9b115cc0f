"""Synthetic rankers with random weights, their requests, and the latency that each is held to.

Inputs are INT64 `user_N` and `item_N` of shape [batch] and FLOAT `dense` [batch, 13]. The output is `score` [batch, 1].
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from onnx import TensorProto, helper

from freshrank.loadgen.spec import DEFAULT_ROWS, Counts
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.tensors import Array, quote

DENSE_FEATURES = 13
_CHUNK_VALUES = 2**22
_ALIGNMENT = 4096


@dataclass(frozen=True)
class Workload:
    user_features: int
    item_features: int
    width: int
    cross_layers: int
    hidden: tuple[int, ...]
    candidates: Counts
    latency_ms: float  # the bound on the 99th percentile

    @property
    def user_inputs(self) -> list[str]:
        return [f"user_{number}" for number in range(self.user_features)]

    @property
    def item_inputs(self) -> list[str]:
        return [f"item_{number}" for number in range(self.item_features)]


_RANK = Workload(30, 10, 32, 0, (512, 256, 128), Counts(128, 128), 20)
_DCN = Workload(13, 13, 16, 3, (1024, 512, 256), Counts(128, 128), 30)
WORKLOADS = {
    "small": Workload(13, 13, 16, 0, (256, 128, 64), Counts(1, 1), 10),
    "rank": _RANK,
    "dcn": _DCN,
    # The candidate counts and bounds of MLPerf's two recommendation benchmarks, on our models and not on theirs.
    **{
        f"{name}-{suffix}": replace(base, candidates=counts, latency_ms=bound)
        for name, base in (("rank", _RANK), ("dcn", _DCN))
        for suffix, counts, bound in (("dlrmv2", Counts(100, 700, 270), 60), ("dlrmv3", Counts(2048, 2048), 80))
    },
}


def workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise SettingsError(f"there is no workload {quote(name)}; {nearest(name, WORKLOADS)}")
    return WORKLOADS[name]


def make_request(
    name: str, rng: np.random.Generator, rows: int = DEFAULT_ROWS, candidates: int | None = None, tiled: bool = False
) -> dict[str, Array]:
    """One user and some candidates, with uniform ids. `tiled` repeats the user's row, as other servers need."""
    shape = workload(name)
    count = shape.candidates.draw(rng) if candidates is None else candidates
    users = np.repeat(rng.integers(rows, size=(shape.user_features, 1)), count if tiled else 1, axis=1)
    items = rng.integers(rows, size=(shape.item_features, count))
    ids = dict(zip(shape.user_inputs + shape.item_inputs, [*users, *items], strict=True))
    return ids | {"dense": rng.standard_normal((count, DENSE_FEATURES), np.float32)}


def write_model(name: str, path: str | Path, rows: int = DEFAULT_ROWS, seed: int = 0) -> Path:
    """Writes the export, with its weights beside it in `<file name>.data`. Memory use does not grow with `rows`."""
    shape, path = workload(name), Path(path)
    if rows < 1:
        raise SettingsError(f"a workload's tables need at least 1 row, not {rows}")
    path.parent.mkdir(parents=True, exist_ok=True)
    id_inputs = shape.user_inputs + shape.item_inputs
    with path.with_name(f"{path.name}.data").open("wb") as data:
        network = _Network(data, np.random.default_rng(seed))
        network.rank(shape, rows)
    inputs = [helper.make_tensor_value_info(one, TensorProto.INT64, ["batch"]) for one in id_inputs]
    inputs += [helper.make_tensor_value_info("dense", TensorProto.FLOAT, ["batch", DENSE_FEATURES])]
    score = helper.make_tensor_value_info("score", TensorProto.FLOAT, ["batch", 1])
    graph = helper.make_graph(network.nodes, name, inputs, [score], network.weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
    return path


class _Network:
    """Collects nodes, and streams each weight to the data file as it is drawn."""

    def __init__(self, data: IO[bytes], rng: np.random.Generator) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._data, self._rng = data, rng

    def rank(self, shape: Workload, rows: int) -> None:
        vectors = [
            self._add("Gather", f"emb.{one}", self._weight(f"emb.{one}.weight", (rows, shape.width), 0.3), one)
            for one in shape.user_inputs + shape.item_inputs
        ]
        features = value = self._add("Concat", "x0", *vectors, "dense", axis=1)
        width = len(vectors) * shape.width + DENSE_FEATURES
        for layer in range(shape.cross_layers):
            gate = self._linear(f"cross.{layer}", value, (width, width), variance=1)
            value = self._add("Add", f"x{layer + 1}", self._add("Mul", f"cross.{layer}.mul", features, gate), value)
        for layer, size in enumerate(zip(shape.hidden, (width, *shape.hidden), strict=False)):
            value = self._add("Relu", f"mlp.{layer}.relu", self._linear(f"mlp.{layer}", value, size, variance=2))
        self._add("Sigmoid", "score", self._linear("head", value, (1, shape.hidden[-1]), variance=2))

    def _linear(self, name: str, value: str, size: tuple[int, int], variance: float) -> str:
        matrix = self._weight(f"{name}.weight", size, math.sqrt(variance / size[1]))
        return self._add("Gemm", name, value, matrix, self._weight(f"{name}.bias", size[:1], 0.01), transB=1)

    def _add(self, operator: str, name: str, *inputs: str, **attributes: int) -> str:
        node = helper.make_node(operator, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self.nodes.append(node)
        return name

    def _weight(self, name: str, size: tuple[int, ...], deviation: float) -> str:
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        offset, count = self._data.tell(), math.prod(size)
        for done in range(0, count, _CHUNK_VALUES):
            values = self._rng.standard_normal(min(_CHUNK_VALUES, count - done), np.float32) * np.float32(deviation)
            self._data.write(values.astype("<f4", copy=False).data)
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=size, data_location=TensorProto.EXTERNAL)
        for key, value in (("location", Path(self._data.name).name), ("offset", offset), ("length", 4 * count)):
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        return name
