"""Runs a dense graph in stages: chains of layers in the dense kernel, and what lies between them in ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from session_group.backends.cpu.instruction_sets import InstructionSet
from session_group.backends.cpu.kernels.calling import KernelStage, Workspace
from session_group.backends.interface import Feeds
from session_group.backends.runtime import CpuGraph, as_tensors
from session_group.errors import TooLargeError
from session_group.plan import Fusion
from session_group.tables.version import Version
from session_group.tensors import Array

Stages: TypeAlias = Sequence[KernelStage | CpuGraph]  # with one version's weights
Unfused: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], list[Array]]  # of weights and inputs


class FusedModel:
    """`unfused` runs a batch that broadcasts a value in a way that no sample showed, which the kernel cannot follow."""

    def __init__(self, fusion: Fusion, instructions: InstructionSet, unfused: Unfused, max_bytes: int) -> None:
        self.fusion, self.instructions, self.unfused, self.max_bytes = fusion, instructions, unfused, max_bytes
        self._parameters = CpuGraph(fusion.parameters.model) if fusion.parameters else None

    def pack(self, weights: Mapping[str, Array]) -> Callable[..., Stages]:
        """Packs the chains' weights once for all sessions. The result opens the stages for some threads and CPUs."""
        known = {**weights, **self.fusion.constants.arrays()}
        if graph := self._parameters:
            known.update(zip(graph.outputs, graph.run({name: weights[name] for name in graph.inputs}), strict=True))
        kernels = [KernelStage(s.chains, known, self.instructions) if s.chains else None for s in self.fusion.stages]

        def open_stages(threads: int = 1, cpus: Sequence[int] = (), *, max_bytes: int) -> Stages:
            return [
                kernel
                or CpuGraph(stage.model, {n: known[n] for n in stage.weights}, threads, cpus, max_bytes=max_bytes)
                for stage, kernel in zip(self.fusion.stages, kernels, strict=True)
            ]

        return open_stages

    def open(self, session: int, threads: int) -> "FusedExecutor":
        return FusedExecutor(self, session, threads)


class FusedExecutor:
    place = 0

    def __init__(self, model: FusedModel, session: int, threads: int) -> None:
        self._model, self._session, self._workspace = model, session, Workspace(threads)

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        for feeds in samples:
            self.run(version, feeds)

    def run(self, version: Version, feeds: Feeds) -> list[Array]:
        model, values, room = self._model, dict(feeds.arrays), self._model.max_bytes
        for stage in version.dense[self._session]:
            if type(stage) is CpuGraph:
                results = as_tensors(stage.run({name: values[name] for name in stage.inputs}))
                values.update(zip(stage.outputs, results, strict=True))
                room -= sum(result.nbytes for result in results)
            elif (call := stage.bind(values, feeds.users)) is None:
                return model.unfused(version.weights, feeds.arrays)
            elif (room := room - call.output_bytes) >= 0:
                stage.run(call, self._workspace)
            else:
                raise TooLargeError(
                    f"the request needs more than the {model.max_bytes} bytes of memory that max_batch_bytes allows"
                )
        return [values[name] for name in model.fusion.outputs]

    def describe(self) -> str:
        return "cpu"
