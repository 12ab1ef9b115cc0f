"""The CPU backend. Each set of dense weights is packed once, for ONNX Runtime or, in INT8, for the dense kernel."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from session_group.backends.cpu.instruction_sets import best_instruction_set
from session_group.backends.interface import Executor, Feeds
from session_group.backends.runtime import CpuGraph, as_tensors
from session_group.machine import allowed_cpus
from session_group.plan import DenseGraph, Plan
from session_group.scheduling.placement import Placement
from session_group.tables.store import Table
from session_group.tables.version import Version
from session_group.tensors import Array

_OpenGraph: TypeAlias = Callable[..., Any]  # takes what CpuGraph does, after its model and weights


class CpuBackend:
    mirrors = ()
    tolerance = 1e-5

    def __init__(self, plan: Plan, placements: Sequence[Placement], max_bytes: int) -> None:
        self._model = plan.dense_supplied
        self._placements, self._max_bytes = placements, max_bytes
        self._fused = None
        if plan.lowering and plan.lowering.fusion and (instructions := best_instruction_set()):
            from session_group.backends.cpu.fused import FusedModel  # other models do not load the kernel

            unfused = Reference(plan.dense, max_bytes).compute
            self._fused = FusedModel(plan.lowering.fusion, instructions, unfused, max_bytes)

    def free_device_bytes(self) -> None:
        return None

    def prepare(self, weights: Mapping[str, Array]) -> list[Any]:
        """Sessions of one thread have no pool to keep apart, so they share one copy of the packed weights."""
        graph: _OpenGraph = self._fused.pack(weights) if self._fused else partial(CpuGraph, self._model, weights)
        sharing = sum(placement.threads == 1 for placement in self._placements)
        room = self._max_bytes + (sharing - 1) * (self._max_bytes // 16)  # for the others' ordinary batches
        common = graph(max_bytes=room) if sharing else None
        return [
            common
            if placement.threads == 1
            else graph(placement.threads, placement.cpus or allowed_cpus(), max_bytes=self._max_bytes)
            for placement in self._placements
        ]

    def open(self, session: int, tables: Mapping[str, Table]) -> Executor:
        return self._fused.open(session, self._placements[session].threads) if self._fused else _Executor(session)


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
