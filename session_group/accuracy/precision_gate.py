"""The accuracy gate: chooses which layers and tables of one version run below FP32, by comparing scores with FP32's.

The choice has no memory of earlier versions, so replicas make the same one whenever they started. Only scores are
carried from one version to the next, for the rows that a delta leaves alone.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from session_group.accuracy.auc import auc
from session_group.accuracy.judged_rows import Arrays, JudgedRows
from session_group.accuracy.judged_rows import block_views as block_views
from session_group.plan import GateSpec, Verdict
from session_group.tables.formats import LARGEST_HALF
from session_group.tensors import Array

Run: TypeAlias = Callable[[Arrays], Sequence[Array]]  # a graph's outputs for its inputs and switches
Scores: TypeAlias = list[Sequence[Array]]  # the outputs for each case

_MARGIN = 0.8  # of the allowed loss, since the judged requests are only a sample
_LARGEST_STRESS, _STRESSED_ROWS = 2.0**24, 256


class Choice(NamedTuple):
    """What runs below FP32. A layer goes by the name of its switch, a weight that says whether it does."""

    tables: frozenset[str] = frozenset()
    layers: frozenset[str] = frozenset()

    def switches(self, spec: GateSpec) -> dict[str, Array]:
        return {name: np.array([name in self.layers]) for name in spec.layers}


class Gate:
    """Its results are `choice`, `verdict` and, for each layer that it refused, the error that it causes `alone`."""

    def __init__(
        self,
        judged: JudgedRows,
        run: Run,
        table_bytes: Mapping[str, int],
        earlier: "Gate | None" = None,
        touched: Sequence[Array] = (),
        barred: Collection[str] = (),
    ) -> None:
        """`earlier` judged the same dense weights, and only the `touched` rows of each case have changed since.

        The `barred` layers start from their fallbacks.
        """
        self._judged, self._spec, self._run = judged, judged.spec, run
        # The first and last rows come along, since some exports cannot run one row alone.
        self._touched = [
            np.union1d(np.flatnonzero(rows), [0, len(rows) - 1]) if rows.any() else None for rows in touched
        ]
        self._earlier = earlier._scores if earlier else {}
        self._verdicts: dict[Choice, Verdict] = (
            dict(earlier._verdicts) if earlier and not any(map(np.any, touched)) else {}
        )
        self._scores: dict[Choice, Scores] = dict(self._earlier) if self._verdicts else {}
        self._feeds: dict[tuple[int, frozenset[str], bool], Arrays] = {}
        self.alone: dict[str, float] = {}
        self.choice = self._choose_layers(self._choose_tables(table_bytes), barred)
        self.verdict = self._judge(self.choice)
        self._feeds, self._earlier = {}, {}

    def _choose_tables(self, sizes: Mapping[str, int]) -> frozenset[str]:
        """If they fail together, the smallest go back first, since they save the least."""
        tables = sorted(self._spec.tables, key=lambda name: (sizes[name], name))
        while tables and not self._passes(Choice(frozenset(tables))):
            tables.pop(0)
        return frozenset(tables)

    def _choose_layers(self, tables: frozenset[str], barred: Collection[str]) -> Choice:
        """The most sensitive go back first: to their fallback if they have one, and from there to FP32."""
        fallbacks = self._spec.fallbacks
        layers = [fallbacks[n] if n in barred else n for n in self._spec.layers if n not in fallbacks.values()]
        while layers and not self._passes(Choice(tables, frozenset(layers))):
            errors = {name: self._judge(Choice(layers=frozenset([name]))).mean_error for name in layers}
            layers.remove(worst := max(layers, key=errors.__getitem__))
            self.alone[worst] = errors[worst]
            if worst in fallbacks:
                layers.append(fallbacks[worst])
        return Choice(tables, frozenset(layers))

    def _passes(self, choice: Choice) -> bool:
        """With labels the AUC decides, and otherwise the error."""
        verdict = self._judge(choice)
        if verdict.auc_share is None or not math.isfinite(verdict.mean_error):
            return verdict.mean_error <= _MARGIN * self._spec.max_score_error
        return 1 - verdict.auc_share <= _MARGIN * (1 - self._spec.min_auc_share)

    def _judge(self, choice: Choice) -> Verdict:
        if choice not in self._verdicts:
            labels = [array for case in self._spec.cases if case.labels for array in case.labels.arrays().values()]
            self._verdicts[choice] = _compare(self._score(Choice()), self._score(choice), labels)
        return self._verdicts[choice]

    def _score(self, choice: Choice) -> Scores:
        if choice not in self._scores:
            self._scores[choice] = [self._score_case(choice, case) for case in range(len(self._spec.cases))]
        return self._scores[choice]

    def _score_case(self, choice: Choice, case: int) -> Sequence[Array]:
        before = self._earlier[choice][case] if choice in self._earlier else None
        rows = self._touched[case] if before else None
        if before and rows is None:
            return before
        rows = rows if self._spec.by_row else None
        if (key := (case, choice.tables, rows is None)) not in self._feeds:
            self._feeds[key] = self._judged.feeds(case, choice.tables, rows)
        outputs = self._run({**self._feeds[key], **choice.switches(self._spec)})
        if not before or rows is None:
            return outputs
        merged = [output.copy() for output in before]
        for whole, part in zip(merged, outputs, strict=True):
            whole[rows] = part
        return merged


def _compare(exact: Scores, lowered: Scores, labels: Sequence[Array]) -> Verdict:
    """The error is that of the worst float output."""
    errors, share = [0.0], None
    clicks = np.concatenate(labels) > 0.5 if labels else None
    for wanted, got in zip(zip(*exact, strict=True), zip(*lowered, strict=True), strict=True):
        if wanted[0].dtype.kind != "f":
            continue
        before, after = (np.concatenate([array.ravel() for array in arrays]) for arrays in (wanted, got))
        finite = np.isfinite(before)
        change = np.abs(after[finite].astype(np.float64) - before[finite])
        errors.append(float(change.mean()) if change.size else 0.0)
        if clicks is not None and share is None and before.size % len(clicks) == 0:
            share = _auc_share(before.reshape(len(clicks), -1), after.reshape(len(clicks), -1), clicks)
    return Verdict(max(errors) if np.isfinite(errors).all() else math.inf, share)


def _auc_share(exact: Array, lowered: Array, clicks: Array) -> float | None:
    """Of the worst task. One column of labels goes with the last column of scores."""
    shares = []
    for column in range(-1, -1 - min(exact.shape[1], clicks.shape[1]), -1):
        if before := auc(exact[:, column], clicks[:, column]):
            shares.append((auc(lowered[:, column], clicks[:, column]) or 0) / before)
    return min(shares, default=None)


def fp16_headroom(judged: JudgedRows, inputs: Collection[str], layer_values: Run) -> float:
    """The largest power of 4 by which some inputs can grow while the FP16 layers stay in a quarter of their range."""
    count = judged.row_count(0)
    feeds, factor = judged.feeds(0, rows=np.arange(_STRESSED_ROWS) if count > _STRESSED_ROWS else None), 1.0
    while factor < _LARGEST_STRESS:
        values = layer_values(feeds | {name: feeds[name] * (4 * factor) for name in inputs})
        if not all(np.abs(value).max(initial=0) < LARGEST_HALF / 4 for value in values):
            break
        factor *= 4
    return factor


def describe(verdict: Verdict) -> str:
    kept = "" if verdict.auc_share is None else f" and keeps {verdict.auc_share:.3%} of the AUC"
    return f"has a mean score error of {verdict.mean_error:.2g}{kept}"
