"""Keeps the accuracy gate shut behind a model that was loaded in low precision, as deltas change it."""

from collections.abc import Mapping

from session_group.accuracy.precision_gate import Gate, describe, excess
from session_group.backends.cpu.backend import Reference
from session_group.delta import Delta
from session_group.errors import ReplanError
from session_group.plan import Lowering, Plan
from session_group.stored import Stored
from session_group.tables.version import Version
from session_group.tensors import Array

_CHANGED_SHARE = 0.1  # of the gate's rows; a change to any dense weight is always judged


class Judge:
    def __init__(self, plan: Plan, lowering: Lowering, tensors: Mapping[str, Stored | Array], first: Version) -> None:
        self._lowering = lowering
        self._gate = Gate(plan.blocks, lowering.cases, {name: tensors[name].shape[0] for name in plan.tables})
        self._exact, self._emulated = Reference(lowering.exact), Reference(lowering.emulated)
        first.judged_rows = {
            name: table.take(ids) if isinstance(table := tensors[name], Stored) else table[ids]
            for name, ids in self._gate.ids.items()
        }

    def check(self, parent: Version, version: Version, delta: Delta) -> None:
        """A version that fails is planned afresh, which moves layers back to FP32 until it passes."""
        lowering, gate = self._lowering, self._gate
        version.judged_rows, changed = gate.updated(parent.judged_rows, delta)
        version.unjudged = parent.unjudged + changed
        if version.weights is parent.weights and version.unjudged < _CHANGED_SHARE:
            return
        version.unjudged = 0
        exact = [self._exact.compute(version.weights, feeds) for feeds in gate.feeds(version.judged_rows, {})]
        rounded = gate.feeds(version.judged_rows, lowering.tables)
        verdict = gate.judge(exact, [self._emulated.compute(version.weights, feeds) for feeds in rounded])
        if excess(verdict, lowering.max_score_error, lowering.min_auc_share) > 1:
            raise ReplanError(f"in low precision it {describe(verdict)}")
