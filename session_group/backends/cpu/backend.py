"""The CPU backend. Each set of dense weights is packed once, for ONNX Runtime or, in INT8, for the dense kernel."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from session_group.backends.cpu.instruction_sets import best_instruction_set
from session_group.backends.interface import Executor, Feeds, PartExecutor
from session_group.backends.runtime import CpuGraph, as_tensors
from session_group.machine import allowed_cpus
from session_group.plan import DenseGraph, Part, Plan
from session_group.scheduling.placement import Placement
from session_group.tables.store import Table
from session_group.tables.version import Version
from session_group.tensors import Array

_OpenGraph: TypeAlias = Callable[..., Any]  # takes what CpuGraph does, after its model and weights


class CpuBackend:
    mirrors = ()
    tolerance = 1e-5

    def __init__(self, plan: Plan, placements: Sequence[Placement], max_bytes: int) -> None:
        self._placements, self._items = placements, plan.items
        parts = [Part(plan.dense, plan.dense_supplied, (), plan.lowering.fusion if plan.lowering else None)]
        if plan.items:
            parts = [part for part in (plan.items.item, plan.items.rest, plan.items.one_user) if part]
        self._graphs = [_Graph(part, max_bytes) for part in parts]

    def free_device_bytes(self) -> None:
        return None

    def prepare(self, weights: Mapping[str, Array]) -> list[Any]:
        """Each graph's form for each session, one graph after another."""
        return [form for graph in self._graphs for form in graph.prepare(weights, self._placements)]

    def open(self, session: int, tables: Mapping[str, Table]) -> Executor:
        sessions, threads = len(self._placements), self._placements[session].threads
        executors = [graph.open(number * sessions + session, threads) for number, graph in enumerate(self._graphs)]
        return PartExecutor(self._items, *executors) if self._items else executors[0]


class _Graph:
    def __init__(self, part: Part, max_bytes: int) -> None:
        self._part, self._max_bytes, self._fused = part, max_bytes, None
        if part.fusion and (instructions := best_instruction_set()):
            from session_group.backends.cpu.fused import FusedModel  # other models do not load the kernel

            self._fused = FusedModel(part.fusion, instructions, Reference(part.dense, max_bytes).compute, max_bytes)

    def prepare(self, weights: Mapping[str, Array], placements: Sequence[Placement]) -> list[Any]:
        """Sessions of one thread have no pool to keep apart, so they share one copy of the packed weights."""
        own = {name: weights[name] for name in self._part.dense.weights}
        graph: _OpenGraph = self._fused.pack(own) if self._fused else partial(CpuGraph, self._part.supplied, own)
        sharing = sum(placement.threads == 1 for placement in placements)
        room = self._max_bytes + (sharing - 1) * (self._max_bytes // 16)  # for the others' ordinary batches
        common = graph(max_bytes=room) if sharing else None
        return [
            common
            if placement.threads == 1
            else graph(placement.threads, placement.cpus or allowed_cpus(), max_bytes=self._max_bytes)
            for placement in placements
        ]

    def open(self, form: int, threads: int) -> Executor:
        """`form` is its place among a version's prepared forms."""
        return self._fused.open(form, threads) if self._fused else _Executor(form)


class _Executor:
    place = 0

    def __init__(self, session: int) -> None:
        self._session = session

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        for feeds in samples:
            self.run(version, feeds)

    def run(self, version: Version, feeds: Feeds) -> list[Array]:
        return as_tensors(version.dense[self._session].run(feeds.arrays))

    def describe(self) -> str:
        return "cpu"


class Reference:
    """Runs any version on the CPU with its weights as inputs, so trying a version builds nothing."""

    place = 0

    def __init__(self, graph: DenseGraph, max_bytes: int | None = None) -> None:
        self._graph = CpuGraph(graph.model, max_bytes=max_bytes)

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        pass

    def run(self, version: Version, feeds: Feeds) -> list[Array]:
        return self.compute(version.weights, feeds.arrays)

    def compute(self, weights: Mapping[str, Array], values: Mapping[str, Array]) -> list[Array]:
        """Both may hold more than the graph takes."""
        given = {**values, **weights}
        return as_tensors(self._graph.run({name: given[name] for name in self._graph.inputs}))

    def describe(self) -> str:
        return "reference"
