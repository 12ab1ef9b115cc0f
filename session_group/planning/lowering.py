"""Chooses each layer's and each table's precision: as low as was asked for, less what the accuracy gate refuses."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import ValueInfoProto

from session_group.accuracy.precision_gate import Gate, excess
from session_group.graph.graph import Graph
from session_group.graph.rewrites.lift import Lifted
from session_group.graph.rewrites.precision import (
    MIN_OPSET,
    Level,
    Range,
    find_layers,
    is_worth_lowering,
    lower,
    weight_of,
)
from session_group.plan import Brief, Case, Lowering, Packed, TablePrecision, Verdict
from session_group.planning.evaluate import Trial, Weights
from session_group.planning.samples import Arrays
from session_group.tables.formats import LARGEST_HALF
from session_group.tensors import Array

_MARGIN = 0.8  # of the allowed loss, so that the next small update does not undo the choice
_NEXT: dict[Level, Level] = {"int8": "int8 by row", "int8 by row": "fp32", "fp16": "fp32", "bf16": "fp32"}
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1, "int8": 0.05}
_NARROWEST_TABLE = 8
# How far beyond the judged values an input may go before its row is answered in FP32.
_HEADROOM: dict[Level, float] = {"int8": 1.5, "int8 by row": 8.0}
_LARGEST_STRESS = 2.0**24


class Lowerer:
    def __init__(
        self,
        pieces: Lifted,
        weights: Weights,
        brief: Brief,
        cases: Sequence[Case],
        calibration: Sequence[Case],
        pooled: Collection[str],
    ) -> None:
        self._graph, self._blocks, self._weights, self._brief = pieces.dense, pieces.blocks, weights, brief
        self._cases, self._calibration, self._pooled = tuple(cases), calibration, pooled
        self._tables = {lookup.table: weights.original(lookup.table) for b in pieces.blocks for lookup in b.lookups}
        self._gate, self._rows = self._gate_for(cases)
        self._layers = find_layers(self._graph)
        self._exact_feeds = self._gate.feeds(self._rows, {})
        self._exact = self._scores(self._graph, self._exact_feeds)
        self._ranges: dict[str, Range] = {}
        self._seen = list(self._exact_feeds)

    def lower(self) -> tuple[Graph, Lowering]:
        tables = self._choose_tables()
        feeds = self._gate.feeds(self._rows, tables)
        levels, reasons = self._first_levels()
        alone: dict[tuple[str, Level], float] = {}
        while self._excess(verdict := self._judge(levels, feeds)) > _MARGIN and set(levels.values()) - {"fp32"}:
            lowered = [choice for choice in levels.items() if choice[1] != "fp32"]
            for choice in lowered:
                if choice not in alone:
                    alone[choice] = self._judge(dict([choice]), self._exact_feeds).mean_error
            worst, level = max(lowered, key=alone.__getitem__)
            levels[worst] = _NEXT[level]
            reasons[worst] = f"alone in {level} it moves scores by {alone[worst, level]:.2g}"

        served, emulated = (lower(self._graph, levels, self._ranges, emulate=emulate) for emulate in (False, True))
        return served, Lowering(
            layers=self._report(levels, reasons),
            tables=tables,
            calibration_requests=len(self._calibration) if "int8" in levels.values() else 0,
            verdict=verdict,
            exact=self._graph.as_dense(),
            emulated=emulated.as_dense(),
            tolerance=_TOLERANCES[self._brief.precision],
            input_limits=Packed.of(self._input_limits(levels)),
            cases=self._cases,
            max_score_error=self._brief.max_score_error,
            min_auc_share=self._brief.min_auc_share,
        )

    def _gate_for(self, cases: Sequence[Case]) -> tuple[Gate, Arrays]:
        gate = Gate(self._blocks, cases, {name: len(table) for name, table in self._tables.items()})
        return gate, {name: self._tables[name][ids] for name, ids in gate.ids.items()}

    def _choose_tables(self) -> dict[str, TablePrecision]:
        """If they fail together, the smallest go back first, since they save the least."""
        wanted, chosen = self._brief.table_precision, []
        for name, table in sorted(self._tables.items(), key=lambda item: item[1].nbytes):
            suits = wanted != "fp32" and table.dtype == np.float32 and table[:1].size >= _NARROWEST_TABLE
            if (
                suits
                and name not in self._pooled
                and max(-float(table.min()), float(table.max())) <= (LARGEST_HALF if wanted == "fp16" else 1e30)
            ):
                chosen.append(name)
        while (
            chosen
            and self._excess(self._judge({}, self._gate.feeds(self._rows, dict.fromkeys(chosen, wanted)))) > _MARGIN
        ):
            chosen.pop(0)
        return dict.fromkeys(chosen, wanted)

    def _first_levels(self) -> tuple[dict[str, Level], dict[str, str]]:
        wanted: Level = self._brief.precision
        if wanted == "fp32":
            return {}, {}
        if self._graph.opset < MIN_OPSET[wanted]:
            reason = f"{wanted} needs an export with opset {MIN_OPSET[wanted]} or later"
            return dict.fromkeys(self._layers, "fp32"), dict.fromkeys(self._layers, reason)
        small = [name for name, node in self._layers.items() if not is_worth_lowering(self._graph, node)]
        if wanted == "int8" and self._calibration and self._layers:
            gate, rows = self._gate_for(self._calibration)
            self._seen = gate.feeds(rows, {})
            self._ranges = self._observe([node.input[0] for node in self._layers.values()], self._seen)
        elif wanted == "int8":
            wanted = "int8 by row"
        levels: dict[str, Level] = {name: "fp32" if name in small else wanted for name in self._layers}
        return levels, dict.fromkeys(small, "it is too small to gain")

    def _observe(self, names: Sequence[str], cases: Sequence[Mapping[str, Array]]) -> dict[str, Range]:
        graph = replace(self._graph, outputs={name: ValueInfoProto(name=name) for name in names})
        trial, seen = Trial(graph, self._weights, optimise=False), {name: list[float]() for name in names}
        for feeds in cases:
            for name, value in trial.run(feeds).items():
                seen[name] += [float(value.min(initial=0)), float(value.max(initial=0))]
        return {name: Range(float(np.min(values)), float(np.max(values))) for name, values in seen.items()}

    def _input_limits(self, levels: Mapping[str, Level]) -> Arrays:
        """For the request's own floats, which nothing bounds: a count of 70,000 overflows FP16."""
        views = {view for block in self._blocks for view in block.views}
        lowered = [self._layers[name] for name, level in levels.items() if level not in ("fp32", "bf16")]
        reaching = self._graph.upstream(node.output[0] for node in lowered)
        names = [
            n for n in self._graph.inputs if n in reaching and n not in views and self._seen[0][n].dtype.kind == "f"
        ]
        factor = min((_HEADROOM[level] for level in levels.values() if level in _HEADROOM), default=1.0)
        if names and "fp16" in levels.values():
            watched = [name for node in lowered for name in (node.input[0], node.output[0])]
            while factor < _LARGEST_STRESS:
                stressed = [dict(feeds) | {n: feeds[n] * (4 * factor) for n in names} for feeds in self._seen[:4]]
                if not all(max(-r.low, r.high) < LARGEST_HALF / 4 for r in self._observe(watched, stressed).values()):
                    break
                factor *= 4
        limits = {}
        for name in names:
            arrays = [np.abs(np.nan_to_num(feeds[name])) for feeds in self._seen]
            by_column = arrays[0].ndim == 2 and self._graph.inputs[name].type.tensor_type.shape.dim[1].dim_value > 0
            largest = np.max([array.max(axis=0 if by_column else None, initial=0) for array in arrays], axis=0)
            limits[name] = np.asarray(np.maximum(largest * factor, 1), np.float32)
        return limits

    def _judge(self, levels: Mapping[str, Level], feeds: Sequence[Arrays]) -> Verdict:
        return self._gate.judge(
            self._exact, self._scores(lower(self._graph, levels, self._ranges, emulate=True), feeds)
        )

    def _excess(self, verdict: Verdict) -> float:
        return excess(verdict, self._brief.max_score_error, self._brief.min_auc_share)

    def _scores(self, graph: Graph, feeds: Sequence[Arrays]) -> list[list[Array]]:
        trial = Trial(graph, self._weights)
        return [list(trial.run(case).values()) for case in feeds]

    def _report(self, levels: Mapping[str, Level], reasons: Mapping[str, str]) -> dict[str, str]:
        report: dict[str, str] = {}
        for name, level in levels.items():
            weight, _, inputs, outputs = weight_of(self._graph, self._layers[name])
            label = f"{self._graph.recipe(weight).source} [{inputs} x {outputs}]"
            label += f" ({len(report)})" * (label in report)
            report[label] = f"{level}: {reasons[name]}" if name in reasons else level
        return report
