"""Decides whether a model may be batched, and finds sample requests that it accepts.

Only the proof permits batching. The samples can then forbid it, in case the proof or the runtime is at fault.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from session_group.accuracy.compare import disagreement
from session_group.errors import InvalidRequestError, ModelError
from session_group.execution.binding import broadcast
from session_group.graph.graph import Graph
from session_group.graph.independence.proof import Proof, aligned_inputs, prove, required_lengths
from session_group.graph.ports import axis_names
from session_group.plan import Length, Port
from session_group.planning.evaluate import Evaluator, Weights
from session_group.planning.samples import Arrays, Batch, Generator, Source, rows_of
from session_group.tensors import Array, quote

# The rows of each user. No two of these share a number of rows or of users.
_PROBES = ((3, 1, 3), (2, 4, 1, 1, 3))
_CHECKS = ((5,), (16, 9, 1, 22))
_MIXING = "its rows are not independent, or cannot be shown to be"


@dataclass(frozen=True)
class ProbeResult:
    probes: tuple[Batch, ...] = ()  # for `observe`; none if the original accepted no sample
    checks: tuple[Batch, ...] = ()  # what a rewrite must agree on
    unbatched: str | None = "no sample request could be found that it accepts"
    min_rows: int = 1
    source: Source | None = None  # of more rows like those of the probes
    proof: Proof | None = None  # if it holds for every request that will be run; no rewrite is made without it
    aligned: tuple[tuple[str, ...], ...] = ()  # as in the plan
    required_lengths: tuple[Length, ...] = ()  # the plan's `lengths`, if there is no proof

    @property
    def lengths(self) -> tuple[Length, ...] | None:
        """Those that the proof rests on, or None without one."""
        return self.proof.lengths if self.proof else None


class Prober:
    def __init__(self, graph: Graph, ports: Sequence[Port], weights: Weights) -> None:
        self._graph, self._ports, self._weights = graph, ports, weights
        self.original = Evaluator(graph, weights)
        self._proof = prove(graph)
        self._obstacle = self._declared_obstacle() or (self._proof.obstacle and f"{_MIXING}: {self._proof.obstacle}")

    def accept(self, example: Arrays) -> None:
        """Raises unless the original runs a request, with its one-row inputs repeated as they will be."""
        if self._obstacle:
            self.original.run(broadcast(example, self._aligned))
        elif self._answer(example) is None:
            rows = max(2, *map(len, example.values()))
            self.original.run({n: np.repeat(a, rows, 0) if len(a) == 1 else a for n, a in example.items()})

    def probe(
        self, shared: Collection[str], examples: Sequence[Arrays], *, batching: bool, generate: bool
    ) -> ProbeResult:
        """`examples` are the user's own requests, each of which has passed `accept`."""
        probed = self._probed(shared if batching else (), examples, generate=generate)
        if probed.unbatched is None and batching:
            return probed
        aligned = self._aligned if probed.unbatched else (tuple(n for n in self._graph.inputs if self._is_read(n)),)
        given = (Batch(arrays, ()) for example in examples if self._answer(arrays := broadcast(example, aligned)))
        checks = (*probed.checks, *given)
        return ProbeResult(
            probes=probed.probes or checks[:1],
            checks=checks,
            unbatched=probed.unbatched if batching or not checks else "batching is turned off",
            source=probed.source,
            proof=probed.proof if probed.min_rows == 1 else None,  # a request that runs alone is not padded
            aligned=aligned,
            required_lengths=required_lengths(self._graph),
        )

    def _probed(self, shared: Collection[str], examples: Sequence[Arrays], *, generate: bool) -> ProbeResult:
        unbatched = self._obstacle
        if not unbatched and not all(map(_has_equal_rows, examples)):
            unbatched = "the inputs of its warm-up requests have unequal numbers of rows"
        shared = () if unbatched else shared
        sources = self._generated_sources(shared) if generate else []
        real = [] if unbatched or not examples else [rows_of(examples)]
        if not (sources := sources or real):
            return ProbeResult(unbatched=unbatched) if examples else ProbeResult()

        probes = [Batch.draw(sources[0], counts, shared) for counts in _PROBES]
        probes += [Batch.draw(source, _PROBES[0], shared) for source in sources[1:]]
        checks = [Batch.draw(source, counts, shared) for source in (sources[0], *real) for counts in _CHECKS]
        if not all(self._answer(batch.arrays) for batch in probes):
            return ProbeResult(unbatched=unbatched or "it accepts only some of the sample requests")
        probed = ProbeResult(
            tuple(probes), tuple(b for b in (*probes, *checks) if self._answer(b.arrays)), unbatched, 1, sources[0]
        )
        if unbatched:
            return probed
        single = Batch.draw(sources[0], (1,), shared)
        if self._proof.min_rows == 1 and self._answer(single.arrays):
            probed = replace(probed, checks=(*probed.checks, single))
        else:
            probed = replace(probed, min_rows=2)
        unbatched = self._observed_obstacle(probed)
        return replace(probed, unbatched=unbatched, proof=None if unbatched else self._proof)

    @cached_property
    def _aligned(self) -> tuple[tuple[str, ...], ...]:
        return aligned_inputs(self._graph)

    @cached_property
    def _unfused(self) -> Evaluator:
        return Evaluator(self._graph, self._weights, optimise=False)

    def _is_read(self, name: str) -> bool:
        return name in self._graph.consumers or name in self._graph.outputs

    def _answer(self, arrays: Arrays) -> Arrays | None:
        try:
            return self.original.run(arrays)
        except InvalidRequestError:
            return None

    def _generated_sources(self, shared: Collection[str]) -> list[Source]:
        """One that the original accepts and, if it has free lengths, one with another length."""
        found = []
        for choices in Generator(self._graph, self._ports).sources():
            for source in choices:
                answers = (self._answer(Batch.draw(source, counts, shared).arrays) for counts in (*_PROBES, _CHECKS[1]))
                if all(answer and any(map(_informative, answer.values())) for answer in answers):
                    found.append(source)
                    break
            if len(found) == 2:
                break
        return [source for source in found if self._runs_unfused(source, shared)] or found

    def _runs_unfused(self, source: Source, shared: Collection[str]) -> bool:
        """ONNX Runtime may fuse away the node that refuses a sample, and rewrites need to see every node's value."""
        try:
            self._unfused.run(Batch.draw(source, _PROBES[0], shared).arrays)
        except (InvalidRequestError, ModelError):
            return False
        return True

    def _declared_obstacle(self) -> str | None:
        for port in self._ports:
            if not port.shape or port.shape[0] != -1:
                return f"input {quote(port.name)} has no free first axis"
        return None if self._ports else "it has no inputs"

    def _observed_obstacle(self, probed: ProbeResult) -> str | None:
        first = probed.probes[0].arrays
        groups: dict[object, list[str]] = {}  # the inputs whose first axes are declared to be one and the same
        for name, declared in self._graph.inputs.items():
            if name in self._graph.consumers:
                groups.setdefault(axis_names(declared)[0] or (name,), []).append(name)
        for group in sorted(groups.values(), key=len) if len(groups) > 1 else ():
            if self._answer(first | {name: np.concatenate([first[name], first[name][:2]]) for name in group}):
                return f"the first axis of input {quote(group[0])} is not the batch"

        for batch in probed.checks:
            rows, least, together = sum(batch.counts), probed.min_rows, self.original.run(batch.arrays)
            for name, value in together.items():
                if value.shape[:1] != (rows,):
                    return f"output {quote(name)} does not have a row for each row of the inputs"
            for part in (slice(0, least), slice(least, rows)) if rows > 2 * least else ():
                alone = self._answer({name: array[part] for name, array in batch.arrays.items()})
                wanted = {name: value[part] for name, value in together.items()}
                if reason := disagreement(alone, wanted) if alone else "whether it runs differs":
                    return f"{_MIXING}: {reason} between rows alone and together"
        return None


def _informative(output: Array) -> bool:
    return output.dtype.kind != "f" or bool(np.isfinite(output).any())


def _has_equal_rows(example: Arrays) -> bool:
    return len({len(array) for array in example.values()} - {1}) <= 1
