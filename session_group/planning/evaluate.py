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
from session_group.graph.independence.proof import prove
from session_group.graph.independence.sizes import ROWS, USERS, Size, Sizes, opaque
from session_group.graph.independence.values import Value
from session_group.graph.rewrites.lift import Lifted
from session_group.plan import IdSteps, Length, Side
from session_group.planning.samples import Arrays, Batch
from session_group.planning.stand_in import stand_in
from session_group.stored import Fetched, Stored
from session_group.tensors import Array, quote

_SIDES: dict[Size, Side] = {ROWS: "rows", USERS: "users"}


class Weights:
    """An export's weights, and those that rewrites derive from them. A table in a remote store has a stand-in."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._known: dict[Derived, Array] = {}

    def original(self, name: str) -> Array:
        return self.get(Derived(name))

    def get(self, recipe: Derived) -> Array:
        if recipe not in self._known:
            if isinstance(table := self.stored(recipe.source), Fetched):
                rows = sum(one.shape[0] for one in self._export.tensors.values() if isinstance(one, Fetched))
                self._known[recipe] = recipe.compute(stand_in(table, rows))
            else:
                self._known[recipe] = recipe.compute(self._export.array(recipe.source))
        return self._known[recipe]

    def stored(self, name: str) -> Stored | Array:
        return self._export.tensors[name]

    def exact(self, recipe: Derived) -> Array:
        """Never a stand-in. For values that go into the plan, or that decide a precision."""
        is_remote = isinstance(self.stored(recipe.source), Fetched)
        return recipe.compute(self._export.array(recipe.source)) if is_remote else self.get(recipe)


class Evaluator:
    def __init__(self, graph: Graph, weights: Weights, *, optimise: bool = True) -> None:
        self.inputs = tuple(graph.inputs)
        self._weights = {name: weights.get(graph.recipe(name)) for name in graph.weights}
        self._graph = CpuGraph(graph.serialised(weights_as_inputs=True), optimise=optimise)

    @classmethod
    def of_every_value(cls, graph: Graph, weights: Weights) -> "Evaluator":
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


class LiftedEvaluator:
    """What a session will do with the pieces of a lifted graph, in plain NumPy."""

    def __init__(self, lifted: Lifted, weights: Weights) -> None:
        self._index = Evaluator(lifted.index, weights) if lifted.index else None
        self._dense = Evaluator(lifted.dense, weights)
        self._blocks, self._weights = lifted.blocks, weights

    def run(self, feeds: Mapping[str, Array]) -> Arrays:
        return self._dense.run(self.dense_feeds(feeds))

    def dense_feeds(self, feeds: Mapping[str, Array]) -> Arrays:
        values = {**feeds, **(self._index.run(feeds) if self._index else {})}
        return values | block_views(self._blocks, values, lambda t, ids: self._weights.original(t)[ids])


def check_id_steps(steps: IdSteps, index: Evaluator, samples: Sequence[Arrays]) -> None:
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


def observe(
    graph: Graph,
    weights: Weights,
    batches: Sequence[Batch],
    lengths: tuple[Length, ...] | None,
    shared: Collection[str] = (),
) -> dict[str, Fact]:
    """Facts from the proof and the samples. With `lengths` None the original has no proof, so only types are known."""
    evaluator = Evaluator.of_every_value(graph, weights)
    runs = [evaluator.values(batch.feeds(shared)) for batch in batches]
    proven = {} if lengths is None else prove(graph, lengths).values
    facts = {}
    for name, first in runs[0].items():
        value, seen = proven.get(name, Value(None)), [(run[name], b) for run, b in zip(runs, batches, strict=True)]
        if value.shape is None or value.fault or not all(_fits(value.shape, *sample) for sample in seen):
            unknown = tuple(opaque("unknown", name, axis) for axis in range(first.ndim))
            facts[name] = Fact(first.dtype, first.shape, unknown, None, False, False)
            continue
        side = _SIDES.get(value.shape[0]) if value.shape else None
        static = bool(side) and all(isinstance(size, int) for size in value.shape[1:])
        own_rows = side == "rows" and not value.positions
        steady = own_rows and all(_steady(array, b.counts) for array, b in seen)
        facts[name] = Fact(first.dtype, first.shape, value.shape, side, static, steady, own_rows, value.outer or 1)
    return facts


def _fits(sizes: Sizes, array: Array, batch: Batch) -> bool:
    counts: dict[Size, Size] = {ROWS: sum(batch.counts), USERS: len(batch.counts)} if batch.counts else {}
    wanted = [counts.get(size, size) for size in sizes]
    return len(sizes) == array.ndim and all(
        size == seen for size, seen in zip(wanted, array.shape, strict=True) if isinstance(size, int)
    )


def _steady(value: Array, counts: tuple[int, ...]) -> bool:
    firsts = value[np.repeat(np.cumsum((0, *counts[:-1])), counts)]
    if value.dtype.kind == "f":
        return bool(np.allclose(value, firsts, rtol=1e-4, atol=1e-5, equal_nan=True))
    return bool(np.array_equal(value, firsts))
