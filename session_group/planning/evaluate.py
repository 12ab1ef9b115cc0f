"""Runs graphs while planning. Weights are fed from their files as inputs, so tables are never copied."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import ValueInfoProto

from session_group.accuracy.precision_gate import block_views
from session_group.backends.runtime import CpuGraph, as_tensors
from session_group.derived_weights import Derived
from session_group.execution.id_steps import IdComputer, names_in
from session_group.graph.export import Export
from session_group.graph.facts import Fact
from session_group.graph.graph import Graph
from session_group.graph.ports import has_free_length
from session_group.graph.rewrites.lift import Lifted
from session_group.plan import IdSteps, Side
from session_group.planning.samples import Arrays, Batch
from session_group.tensors import Array, quote


class Weights:
    """An export's weights, and those that rewrites derive from them."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._known: dict[Derived, Array] = {}

    def with_stand_in(self, name: str, values: Array) -> "Weights":
        changed = Weights(self._export)
        changed._known[Derived(name)] = values
        return changed

    def original(self, name: str) -> Array:
        return self.get(Derived(name))

    def get(self, recipe: Derived) -> Array:
        if recipe not in self._known:
            self._known[recipe] = recipe.compute(self._export.array(recipe.source))
        return self._known[recipe]


class Trial:
    def __init__(self, graph: Graph, weights: Weights, *, optimise: bool = True) -> None:
        self.inputs = tuple(graph.inputs)
        self._weights = {name: weights.get(graph.recipe(name)) for name in graph.weights}
        self._graph = CpuGraph(graph.serialised(weights_as_inputs=True), optimise=optimise)

    @classmethod
    def of_every_value(cls, graph: Graph, weights: Weights) -> "Trial":
        values = {name: ValueInfoProto(name=name) for name in graph.producers if name in graph.sources}
        return cls(replace(graph, outputs={**values, **graph.outputs}), weights, optimise=False)

    def run(self, feeds: Mapping[str, Array]) -> Arrays:
        return dict(zip(self._graph.outputs, as_tensors(self._run(feeds)), strict=True))

    def values(self, feeds: Mapping[str, Array]) -> Arrays:
        """The inputs, and those outputs that are tensors."""
        results = zip(self._graph.outputs, self._run(feeds), strict=True)
        return {name: feeds[name] for name in self.inputs} | {n: v for n, v in results if isinstance(v, np.ndarray)}

    def _run(self, feeds: Mapping[str, Array]) -> list[object]:
        return self._graph.run({name: feeds[name] for name in self.inputs} | self._weights)


class LiftedTrial:
    """What a session will do with the pieces of a lifted graph, in plain NumPy."""

    def __init__(self, lifted: Lifted, weights: Weights) -> None:
        self._index = Trial(lifted.index, weights) if lifted.index else None
        self._dense = Trial(lifted.dense, weights)
        self._blocks, self._weights = lifted.blocks, weights

    def run(self, feeds: Mapping[str, Array]) -> Arrays:
        values = {**feeds, **(self._index.run(feeds) if self._index else {})}
        return self._dense.run(
            values | block_views(self._blocks, values, lambda t, ids: self._weights.original(t)[ids])
        )


def check_id_steps(steps: IdSteps, index: Trial, samples: Sequence[Arrays]) -> None:
    """Raises unless the kernel gives the index graph's ids."""
    for feeds in samples:
        given = {name: np.ascontiguousarray(feeds[name]) for name in index.inputs}
        numbers = {name: n for n, name in enumerate((*given, *names_in(steps)))}
        sources = np.zeros((len(numbers), 2), np.int64)
        sources[: len(given)] = [(array.ctypes.data, array.nbytes) for array in given.values()]
        computer = IdComputer(steps, numbers, sources)
        computer.compute(max(map(len, given.values())))
        for name, ids in index.run(feeds).items():
            if ctypes.string_at(*sources[numbers[name]].tolist()) != ids.tobytes():
                raise ValueError(f"{quote(name)} has other values")


def observe(graph: Graph, weights: Weights, batches: Sequence[Batch], shared: Collection[str] = ()) -> dict[str, Fact]:
    """Facts from two batches that differ in their rows and users, and from a third with other lengths, if any."""
    trial = Trial.of_every_value(graph, weights)
    runs = [trial.values(batch.feeds(shared)) for batch in batches]
    sizes: dict[Side, list[int]] = {"rows": [sum(batch.counts) for batch in batches]}
    if shared:
        sizes["users"] = [len(batch.counts) for batch in batches]
    # With no second length to try, nothing that depends on a free axis can be called static.
    untried = set() if len(batches) > 2 else {name for name, value in graph.inputs.items() if has_free_length(value)}

    facts = {}
    for name, first in runs[0].items():
        shapes = [run[name].shape for run in runs]
        if len({len(shape) for shape in shapes}) > 1:
            continue
        side = next((side for side, wanted in sizes.items() if [(*shape, -1)[0] for shape in shapes] == wanted), None)
        if len(shapes) < 2 or shapes[0][1:] != shapes[1][1:]:
            side = None
        static = bool(side) and shapes[-1][1:] == shapes[0][1:] and untried.isdisjoint(graph.sources.get(name, ()))
        steady = side == "rows" and all(_steady(run[name], b.counts) for run, b in zip(runs, batches, strict=True))
        facts[name] = Fact(first.dtype, first.shape, side, static, steady)
    return facts


def _steady(value: Array, counts: tuple[int, ...]) -> bool:
    firsts = value[np.repeat(np.cumsum((0, *counts[:-1])), counts)]
    if value.dtype.kind == "f":
        return bool(np.allclose(value, firsts, rtol=1e-4, atol=1e-5, equal_nan=True))
    return bool(np.array_equal(value, firsts))
