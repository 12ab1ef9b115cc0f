"""The accuracy gate: compares a model in low precision with itself in FP32, at load and after updates.

It keeps FP32 copies of just the rows that its requests read, so it needs nothing from the store.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from session_group.accuracy.auc import auc
from session_group.delta import Delta, TensorType
from session_group.plan import Block, Case, TablePrecision, Verdict
from session_group.tables.formats import CODES, RowFormat
from session_group.tensors import Array

Arrays: TypeAlias = Mapping[str, Array]
Run: TypeAlias = Callable[[Arrays], Sequence[Array]]


def block_views(blocks: Sequence[Block], ids: Arrays, take: Callable[[str, Array], Array]) -> dict[str, Array]:
    """What the lookup kernel would write, in plain NumPy. `take(table, ids)` gives rows."""
    views = {}
    for block in blocks:
        parts = [take(lookup.table, ids[lookup.ids]) for lookup in block.lookups]
        lead = ids[block.lookups[0].ids].shape
        if block.fused:
            lead = (math.prod(lead) // block.lookups[0].per_row,)
            parts = [np.concatenate([part.reshape(*lead, -1) for part in parts], axis=1)]
        views.update({view: np.reshape(parts[0], lead + shape) for view, shape in block.views.items()})
    return views


class Gate:
    def __init__(self, blocks: Sequence[Block], cases: Sequence[Case], sizes: Mapping[str, int]) -> None:
        self._blocks, self._sizes = blocks, sizes
        self._cases = [case.values.arrays() for case in cases]
        labels = [array for case in cases if case.labels for array in case.labels.arrays().values()]
        self._labels = np.concatenate([array.reshape(len(array), -1) for array in labels]) > 0.5 if labels else None
        read: dict[str, list[Array]] = {}
        for lookup in (lookup for block in blocks for lookup in block.lookups):
            read.setdefault(lookup.table, []).extend(case[lookup.ids].ravel() for case in self._cases)
        self.ids = {
            name: np.unique(np.concatenate(parts).astype(np.int64) % sizes[name]) for name, parts in read.items()
        }

    def updated(self, rows: Arrays, delta: Delta) -> tuple[dict[str, Array], float]:
        """Its rows after a delta, and the share of them that changed."""
        after, changed = dict(rows), 0
        for name, ids in self.ids.items():
            if name in delta.weights:
                after[name], changed = delta.weights[name][ids], changed + len(ids)
            elif name in delta.rows and len(ids):
                places = np.minimum(np.searchsorted(ids, delta.rows[name].ids), len(ids) - 1)
                if (hits := ids[places] == delta.rows[name].ids).any():
                    after[name], changed = rows[name].copy(), changed + int(hits.sum())
                    after[name][places[hits]] = delta.rows[name].values[hits]
        return after, changed / max(1, sum(map(len, self.ids.values())))

    def feeds(self, rows: Arrays, precisions: Mapping[str, TablePrecision]) -> list[dict[str, Array]]:
        """The dense graph's inputs for each case, among other values, with tables rounded as given."""
        stored = {
            name: RowFormat(CODES[precisions.get(name, "fp32")], TensorType(a.dtype, a.shape[1:])).rounded(a)
            for name, a in rows.items()
        }

        def take(table: str, ids: Array) -> Array:
            return np.take(
                stored[table], np.searchsorted(self.ids[table], ids.astype(np.int64) % self._sizes[table]), 0
            )

        return [case | block_views(self._blocks, case, take) for case in self._cases]

    def judge(self, exact: Sequence[Sequence[Array]], lowered: Sequence[Sequence[Array]]) -> Verdict:
        """Takes each case's outputs. The error is that of the worst float output."""
        errors, share = [0.0], None
        for wanted, got in zip(zip(*exact, strict=True), zip(*lowered, strict=True), strict=True):
            if wanted[0].dtype.kind != "f":
                continue
            before, after = (np.concatenate([array.ravel() for array in arrays]) for arrays in (wanted, got))
            finite = np.isfinite(before)
            change = np.abs(after[finite].astype(np.float64) - before[finite])
            errors.append(float(change.mean()) if change.size else 0.0)
            if self._labels is not None and share is None and before.size % len(self._labels) == 0:
                share = self._auc_share(*(scores.reshape(len(self._labels), -1) for scores in (before, after)))
        return Verdict(max(errors) if np.isfinite(errors).all() else math.inf, share)

    def _auc_share(self, exact: Array, lowered: Array) -> float | None:
        """Of the worst task. One column of labels goes with the last column of scores."""
        assert self._labels is not None
        shares = []
        for column in range(-1, -1 - min(exact.shape[1], self._labels.shape[1]), -1):
            if before := auc(exact[:, column], self._labels[:, column]):
                shares.append((auc(lowered[:, column], self._labels[:, column]) or 0) / before)
        return min(shares, default=None)


def excess(verdict: Verdict, max_score_error: float, min_auc_share: float) -> float:
    """How much of the allowed loss is used: up to 1 passes. With labels the AUC decides, and otherwise the error."""
    if not math.isfinite(verdict.mean_error):
        return math.inf
    if verdict.auc_share is not None:
        return (1 - verdict.auc_share) / max(1 - min_auc_share, 1e-12)
    return verdict.mean_error / max(max_score_error, 1e-12)


def describe(verdict: Verdict) -> str:
    kept = "" if verdict.auc_share is None else f" and keeps {verdict.auc_share:.3%} of the AUC"
    return f"has a mean score error of {verdict.mean_error:.2g}{kept}"
