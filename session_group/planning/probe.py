"""Learns what a model accepts, and whether its rows are independent, by running the original on samples."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from session_group.accuracy.compare import disagreement
from session_group.errors import InvalidRequestError
from session_group.graph.graph import Graph, operator, reads
from session_group.graph.ports import axis_names
from session_group.plan import Port
from session_group.planning.evaluate import Trial, Weights
from session_group.planning.samples import Arrays, Batch, Generator, Source, rows_of
from session_group.tensors import Array, quote

# The rows of each user. No two of these share a number of rows or of users, so an axis that follows one is no accident.
_PROBES = ((3, 1, 3), (2, 4, 1, 1, 3))
_CHECKS = ((5,), (16, 9, 1, 22))
_INNER_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Study:
    probes: tuple[Batch, ...] = ()  # for `observe`; none if the original accepted no sample
    checks: tuple[Batch, ...] = ()  # what a rewrite must agree on
    unbatched: str | None = "no sample request could be found that it accepts"
    min_rows: int = 1
    source: Source | None = None  # of more rows like those of the probes


class Examiner:
    def __init__(self, graph: Graph, ports: Sequence[Port], weights: Weights) -> None:
        self._graph, self._ports, self._weights = graph, ports, weights
        self.original = Trial(graph, weights)

    def accept(self, example: Arrays) -> None:
        """Raises unless the original runs a request as it is, or with its one-row inputs repeated."""
        if self._answer(example) is None:
            rows = max((len(array) for array in example.values() if array.ndim), default=1)
            repeated = {n: np.repeat(a, max(rows, 2), 0) if a.shape[:1] == (1,) else a for n, a in example.items()}
            self.original.run(example if self._declared_obstacle() else repeated)

    def study(self, shared: Collection[str], examples: Sequence[Arrays], *, batching: bool, generate: bool) -> Study:
        """`examples` are the user's own requests, each of which has passed `accept`."""
        unbatched = self._declared_obstacle() if batching else "batching is turned off"
        given = tuple(Batch(example, ()) for example in examples if self._answer(example))
        sources = self._generated_sources(() if unbatched else shared) if generate else []
        if not unbatched and examples and not all(map(_aligned, examples)):
            unbatched = "the inputs of its warm-up requests have unequal numbers of rows"
        real = [] if unbatched or not examples else [rows_of(examples)]
        if not (sources := sources or real):
            return Study(given[:1], given, unbatched) if given else Study()

        shared = () if unbatched else shared
        probes = [Batch.draw(sources[0], counts, shared) for counts in _PROBES]
        probes += [Batch.draw(source, _PROBES[0], shared) for source in sources[1:]]
        checks = [Batch.draw(source, counts, shared) for source in (sources[0], *real) for counts in _CHECKS]
        if not all(self._answer(batch.arrays) for batch in probes):
            return Study(unbatched=unbatched or "it accepts only some of the sample requests")
        study = Study(
            tuple(probes), tuple(b for b in (*probes, *checks) if self._answer(b.arrays)), unbatched, 1, sources[0]
        )
        if not unbatched:
            single = Batch.draw(sources[0], (1,), shared)
            alone, together = self._answer(single.arrays), self.original.run(probes[0].arrays)
            whole = alone and all(alone[name].shape == (1, *value.shape[1:]) for name, value in together.items())
            study = replace(study, checks=(*study.checks, single)) if whole else replace(study, min_rows=2)
            study = replace(study, unbatched=self._observed_obstacle(study))
        if study.unbatched:
            study = replace(study, checks=(*study.checks, *given), min_rows=1)
        return study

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
        return found

    def _declared_obstacle(self) -> str | None:
        for port in self._ports:
            if not port.shape or port.shape[0] != -1:
                return f"input {quote(port.name)} has no free first axis"
        return None if self._ports else "it has no inputs"

    def _observed_obstacle(self, study: Study) -> str | None:
        first = study.probes[0].arrays
        groups: dict[object, list[str]] = {}  # the inputs whose first axes are declared to be one and the same
        for name, declared in self._graph.inputs.items():
            if name in self._graph.consumers:
                groups.setdefault(axis_names(declared)[0] or (name,), []).append(name)
        for group in sorted(groups.values(), key=len) if len(groups) > 1 else ():
            if self._answer(first | {name: np.concatenate([first[name], first[name][:2]]) for name in group}):
                return f"the first axis of input {quote(group[0])} is not the batch"

        for batch in study.checks:
            for name, value in self.original.run(batch.arrays).items():
                if value.shape[:1] != (sum(batch.counts),):
                    return f"output {quote(name)} does not have a row for each row of the inputs"
        every_value = Trial.of_every_value(self._graph, self._weights)
        for batch in (b for b in study.checks if sum(b.counts) > 2 * study.min_rows):
            if reason := self._mixing(every_value, batch, study.min_rows):
                return f"its rows are not independent: {reason} between rows alone and together"
        if kind := self._collapse(*(every_value.values(batch.arrays) for batch in study.probes[:2])):
            return f"its rows are not independent: {kind} makes one value from all of them"
        return None

    def _collapse(self, fewer: Arrays, more: Arrays) -> str | None:
        """An operator whose result, made from the contents of the rows, does not grow with their number.

        Samples can agree on such a value by chance, as on the longest history when none of them is padded.
        """
        contents = set(self._graph.inputs)
        for node in self._graph.nodes:
            given = contents.intersection(node.input[:1] if operator(node) == "CastLike" else reads(node))
            if not given or operator(node) in ("Shape", "Size"):
                continue
            contents.update(node.output)
            grows = any(fewer[name].size < more[name].size for name in given if name in fewer)
            made = [name for name in node.output if name in fewer and name in self._graph.consumers]
            if grows and any(fewer[name].size and fewer[name].shape == more[name].shape for name in made):
                return node.op_type
        return None

    def _mixing(self, every_value: Trial, batch: Batch, min_rows: int) -> str | None:
        """Inner values are compared too, since a saturated output can hide what mixes."""
        rows = sum(batch.counts)
        together = every_value.values(batch.arrays)
        for part in (slice(0, min_rows), slice(rows - min_rows, rows), slice(min_rows, rows)):
            try:
                alone = every_value.values({name: array[part] for name, array in batch.arrays.items()})
            except InvalidRequestError:
                return "whether it runs differs"
            if any(name not in together for name in self._graph.outputs):
                return "an output that is a sequence may differ"
            if reason := disagreement(alone, {name: together[name][part] for name in self._graph.outputs}):
                return reason
            for name, value in together.items():
                comparable = value.dtype.kind == "f" and value.shape[:1] == (rows,) and name in alone
                comparable = comparable and alone[name].shape == value[part].shape
                if comparable and disagreement(alone, {name: value[part]}, _INNER_TOLERANCE):
                    return f"value {quote(name)} differs"
        return None


def _informative(output: Array) -> bool:
    return output.dtype.kind != "f" or bool(np.isfinite(output).any())


def _aligned(example: Arrays) -> bool:
    return len({len(array) for array in example.values()} - {1}) <= 1
