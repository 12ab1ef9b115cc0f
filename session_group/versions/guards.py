"""Tries a version on sample requests, and compares it with its parent, before anything is served from it."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from session_group.backends.cpu.backend import Reference
from session_group.delta import Delta
from session_group.errors import DeltaError, InvalidRequestError, SettingsError
from session_group.execution.ids import KeyMode
from session_group.execution.program import Program
from session_group.execution.runner import Runner
from session_group.plan import USER_PREFIX
from session_group.request import Request
from session_group.tables.version import Version
from session_group.tensors import Array, quote
from session_group.versions.padding_guard import PaddingGuard

Scores: TypeAlias = Sequence[Mapping[str, Array] | None]  # for each sample, its float outputs, or None if it failed
Arrays: TypeAlias = Mapping[str, Array]


class Guards:
    """Runs on the CPU whatever the backend, on the thread that applies updates."""

    def __init__(self, program: Program, samples: Sequence[Arrays], max_drift: float | None) -> None:
        self._program, self.samples, self._max_drift = program, samples, max_drift
        self._runner = Runner(
            program, Reference(program.plan.lowering.emulated if program.plan.lowering else program.plan.dense)
        )
        self._requests = [program.request(sample) for sample in samples]
        self._padding = None
        if program.padder:
            fp32 = program.exact if program.plan.lowering else None
            exact = Runner(program, fp32, limited=False) if fp32 else self._runner
            self._padding = PaddingGuard(program, program.padder, exact, self._requests)
        plan = program.plan
        self._template = (
            max((s.inputs for s in plan.samples), key=lambda s: len(s.data)).arrays() if plan.samples else {}
        )
        self._readers = {
            name: lookup.table
            for block in plan.blocks
            for lookup in block.lookups
            if (name := lookup.ids.removeprefix(USER_PREFIX)) in self._template
        } | {bag.ids: bag.table for bag in plan.bags if self._template}

    def score(self, version: Version) -> list[dict[str, Array] | None]:
        """For a version that is loaded whole. Raises if it cannot be padded as the settings say."""
        if self._padding and (reason := self._padding.objection(version)):
            raise SettingsError(f"setting pad_inputs: {reason}")
        return self._scores(version)

    def answer(self, request: Request, version: Version) -> dict[str, Array]:
        """For a request that has row numbers in place of keys."""
        return self._runner.answer(request, version, "rows")

    def score_others(self, version: Version, samples: Sequence[Arrays]) -> Scores:
        """For the samples of another export, which this one may not accept."""
        scores: list[Mapping[str, Array] | None] = []
        for sample in samples:
            try:
                scores.append(self._score(self._program.request(sample), version, "lenient"))
            except InvalidRequestError:
                scores.append(None)
        return scores

    def check(self, parent: Version, version: Version, delta: Delta) -> None:
        """Also gives the version its `scores`."""
        version.scores = self._scores(version)
        compare(parent.scores, version.scores, self._max_drift)
        if aimed := self._aimed_at(delta):
            scores = self._score(aimed, version, "rows")
            if scores and not all_finite([scores]):
                compare([self._score(aimed, parent, "rows") or self._score_template(parent)], [scores], None)
        if self._padding and (reason := self._padding.objection(version)):
            raise DeltaError(f"padding would no longer be exact: {reason}")

    def _scores(self, version: Version) -> list[dict[str, Array] | None]:
        return [self._score(request, version, "lenient") for request in self._requests]

    def _aimed_at(self, delta: Delta) -> Request | None:
        """A sample that reads some of the changed rows, which the fixed samples will seldom touch."""
        changed = {
            name: np.resize(ids[:: max(1, len(ids) // self._template[name].size)], self._template[name].shape)
            for name, table in self._readers.items()
            if table in delta.rows and len(ids := delta.rows[table].ids) and self._template[name].size
        }
        try:
            return self._program.request(self._template | changed, "rows") if changed else None
        except InvalidRequestError:
            return None

    def _score_template(self, version: Version) -> dict[str, Array] | None:
        """Stands in for the parent's scores of rows that it did not have."""
        return self._score(self._program.request(self._template, "rows"), version, "rows")

    def _score(self, request: Request, version: Version, keys: KeyMode) -> dict[str, Array] | None:
        try:
            outputs = self._runner.answer(request, version, keys)
        except InvalidRequestError:
            return None
        return {name: output for name, output in outputs.items() if output.dtype.kind == "f"}


def all_finite(scores: Scores) -> bool:
    return all(np.isfinite(output).all() for outputs in scores for output in (outputs or {}).values())


def compare(before: Scores, after: Scores, max_drift: float | None) -> None:
    """Drift is the mean absolute change of an output over all samples."""
    changes: dict[str, list[Array]] = {}
    for old, new in zip(before, after, strict=True):
        if old is not None and new is None:
            raise DeltaError("a sample request that its parent answered now fails")
        for name, values in (new or {}).items():
            if old and name in old and old[name].shape == values.shape:
                finite = np.isfinite(old[name])
                if broken := int((finite & ~np.isfinite(values)).sum()):
                    raise DeltaError(
                        f"output {quote(name)}: {broken} sample scores that were finite in its parent are not"
                    )
                if max_drift is not None:
                    changes.setdefault(name, []).append(np.abs(values[finite].astype(np.float64) - old[name][finite]))
    for name, parts in changes.items():
        change = np.concatenate(parts)
        if max_drift is not None and change.size and (drift := float(change.mean())) > max_drift:
            raise DeltaError(
                f"output {quote(name)}: sample scores moved by {drift:.3g} on average; max_score_drift is {max_drift:g}"
            )
