"""Gives each version the precisions that a replica which started at that version would choose."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from session_group.accuracy.calibration import calibrate, without_range
from session_group.accuracy.judged_rows import JudgedRows, Lookups
from session_group.accuracy.precision_gate import Choice, Gate, describe, fp16_headroom
from session_group.backends.cpu.backend import Reference
from session_group.backends.runtime import CpuGraph
from session_group.delta import Delta, Vocabulary
from session_group.errors import ReplanError
from session_group.plan import Lowering, Plan
from session_group.stored import Stored
from session_group.tables.version import Version
from session_group.tensors import Array, quote

_log = logging.getLogger(__name__)


class _Judged(NamedTuple):
    rows: JudgedRows
    sizes: Mapping[str, int]  # of the tables, in rows
    gate: Gate | None  # the plan holds the first version's choice


class PrecisionGuard:
    """The CPU's INT8 switches and TensorRT's INT8 scales follow the version. Any other change needs a new plan."""

    def __init__(
        self,
        plan: Plan,
        lowering: Lowering,
        tensors: Mapping[str, Stored | Array],
        vocabularies: Mapping[str, Vocabulary],
        first: Version,
    ) -> None:
        self._lowering, self._spec, self._emulated = lowering, lowering.gate, Reference(lowering.emulated)
        self._outputs = len(plan.outputs)
        self._inputs = {name: vocabulary.inputs for name, vocabulary in vocabularies.items()}
        self._widths = {name: math.prod(tensors[name].shape[1:]) for name in plan.tables}
        self._layer_values = Reference(lowering.headroom.layer_values) if lowering.headroom else None
        self._layer_inputs = Reference(lowering.calibration.layer_inputs) if lowering.calibration else None
        self._planned = Choice(frozenset(lowering.tables), self._low_layers(first))
        lookups = Lookups(
            plan.bags, partial(_run, CpuGraph(plan.index_graph) if plan.index_graph else None), plan.blocks
        )
        sizes = {name: tensors[name].shape[0] for name in plan.tables}
        self._judged = WeakKeyDictionary({first: _Judged(JudgedRows.read(self._spec, lookups, tensors), sizes, None)})

    def check(self, parent: Version, version: Version, delta: Delta) -> None:
        """Sets the version's switches and scales, or asks for a new plan."""
        self._check_tables(delta)
        before = self._judged[parent]
        keys = {name: change for vocabulary, change in delta.keys.items() for name in self._inputs[vocabulary]}
        rows, touched = before.rows.after(delta, keys)
        sizes = {name: delta.rows[name].size if name in delta.rows else size for name, size in before.sizes.items()}
        same_weights = version.originals is parent.originals
        if same_weights and sizes == before.sizes and not any(map(np.any, touched)):
            self._judged[version] = before
            return
        if self._recalibrate(version, rows):
            same_weights = False
        table_bytes = {name: 4 * size * self._widths[name] for name, size in sizes.items()}
        run = partial(self._scores, {n: w for n, w in version.weights.items() if n not in self._spec.layers})
        gate = Gate(
            rows, run, table_bytes, before.gate if same_weights else None, touched, self._without_range(version)
        )
        self._judged[version] = _Judged(rows, sizes, gate)
        if gate.choice.tables != self._planned.tables:
            raise ReplanError("the accuracy gate now chooses other tables for low precision")
        if gate.choice.layers != self._planned.layers and not self._lowering.switchable:
            raise ReplanError("the accuracy gate now chooses other layers for low precision")
        if (headroom := self._lowering.headroom) and self._layer_values:
            layer_values = partial(self._layer_values.compute, version.weights)
            if fp16_headroom(rows, headroom.inputs, layer_values) != headroom.factor:
                raise ReplanError("the range of inputs that FP16 can take has changed")
        if gate.choice.layers != self._low_layers(version):
            version.weights, version.dense = {**version.weights, **gate.choice.switches(self._spec)}, None
        if gate.choice.layers != self._low_layers(parent):
            counts = len(gate.choice.layers), len(self._spec.layers)
            _log.info(
                "version %d runs %d of %d layers in INT8, and %s", version.number, *counts, describe(gate.verdict)
            )

    def _scores(self, weights: Mapping[str, Array], values: Mapping[str, Array]) -> list[Array]:
        """Without the count of clipped values, which the gate would take for a score."""
        return self._emulated.compute(weights, values)[: self._outputs]

    def _recalibrate(self, version: Version, rows: JudgedRows) -> bool:
        """Whether a scale has changed."""
        if not (self._lowering.calibration and self._layer_inputs):
            return False
        scales = calibrate(
            rows, self._lowering.calibration.scales, partial(self._layer_inputs.compute, version.weights)
        )
        changed = {
            n: np.array([scale], np.float32) for n, scale in scales.items() if scale != version.weights[n].item()
        }
        if changed:
            version.weights, version.dense = {**version.weights, **changed}, None
        return bool(changed)

    def _without_range(self, version: Version) -> set[str]:
        switches = self._lowering.calibration.switches if self._lowering.calibration else {}
        return without_range({name: version.weights[name].item() for name in switches}, switches)

    def _check_tables(self, delta: Delta) -> None:
        for name, size in self._spec.resampled_at.items():
            if name in delta.rows and delta.rows[name].size >= size:
                raise ReplanError(f"table {quote(name)} has outgrown the requests that judge low precision")
        for name, (row, limit) in self._spec.oversized.items():
            given = delta.rows[name].values[delta.rows[name].ids == row] if name in delta.rows else np.empty(0)
            given = delta.weights[name][row] if name in delta.weights else given
            if given.size and np.abs(given).max() <= limit:
                raise ReplanError(f"the row that kept table {quote(name)} in FP32 has changed")

    def _low_layers(self, version: Version) -> frozenset[str]:
        return frozenset(name for name in self._spec.layers if version.weights[name].item())


def _run(graph: CpuGraph | None, values: Mapping[str, Array]) -> dict[str, Array]:
    return dict(zip(graph.outputs, graph.run({n: values[n] for n in graph.inputs}), strict=True)) if graph else {}
