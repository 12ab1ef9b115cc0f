"""Plans low precision: what may be lowered, what the accuracy gate chooses of that, and what the dense kernel runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from session_group.accuracy.calibration import HEADROOM, calibrate, without_range
from session_group.accuracy.judged_rows import JudgedRows, Lookups, block_views
from session_group.accuracy.precision_gate import Gate, fp16_headroom
from session_group.backends.cpu.backend import Reference
from session_group.derived_weights import Derived, InputScale, Switch
from session_group.errors import SettingsError
from session_group.graph.facts import Facts
from session_group.graph.graph import Graph
from session_group.graph.rewrites.chain_steps import computed_parameters
from session_group.graph.rewrites.clipping import with_clipped_counts
from session_group.graph.rewrites.float_reach import reaching_columns
from session_group.graph.rewrites.lift import Lifted
from session_group.graph.rewrites.precision import (
    CalibratedLayer,
    find_layers,
    in_calibrated_int8,
    in_half,
    switched,
    switched_calibrated,
    weight_of,
    why_not_lowered,
)
from session_group.graph.rewrites.stages import plan_stages, with_outputs
from session_group.plan import Brief, Calibration, Fusion, GateSpec, Headroom, Int8Layer, Lowering, Packed, Precision
from session_group.planning.cases import CALIBRATION_REQUESTS, make_cases
from session_group.planning.evaluate import Evaluator
from session_group.planning.original import OriginalModel
from session_group.planning.samples import Arrays
from session_group.stored import Fetched
from session_group.tables.formats import LARGEST_HALF

_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1, "int8": 0.05}
_NARROWEST_TABLE = 8
_INT8_HEADROOM = 8.0  # how far beyond the judged values an input may go before its row is answered in FP32


class Lowerer:
    def __init__(self, model: OriginalModel, pieces: Lifted, shared: Sequence[str], brief: Brief) -> None:
        self._model, self._weights, self._shared, self._brief = model, model.weights, shared, brief
        self._graph, self._layers = pieces.dense, find_layers(pieces.dense)
        index = Evaluator(pieces.index, self._weights).run if pieces.index else lambda _: {}
        self._lookups = Lookups(model.form.bags, index, pieces.blocks)
        names = [
            *(one.table for block in pieces.blocks for one in block.lookups),
            *(b.table for b in model.form.bags),
        ]
        self._tables = {name: self._weights.original(name) for name in names}
        self._int8: dict[str, Int8Layer] = {}
        self._emulated = self._graph

    def lower(self, facts: Facts) -> tuple[Graph, Lowering]:
        """The graph to serve, and all else about its precision."""
        precision, reasons = self._brief.precision, self._obstacles()
        candidates, calibrated = [n for n in self._layers if n not in reasons], dict[str, CalibratedLayer]()
        if self._brief.calibrated:
            emulated, calibrated = switched_calibrated(self._graph, candidates)
            switches = {name: layer.switch for name, layer in calibrated.items()}
        else:
            emulated, switches, self._int8 = switched(self._graph, candidates, precision)
        fallbacks = {layer.switch: layer.fallback for layer in calibrated.values()}
        spec = self._spec((*switches.values(), *fallbacks.values()), fallbacks)
        judged = JudgedRows.read(spec, self._lookups, {name: self._weights.stored(name) for name in self._tables})
        calibration, scales = self._calibrate(calibrated, judged) if calibrated else (None, {})
        barred = without_range(scales, calibration.switches) if calibration else set()
        emulated = _with_values(emulated, {name: InputScale(scale) for name, scale in scales.items()})
        weights = {n: self._weights.exact(emulated.recipe(n)) for n in emulated.weights if n not in spec.layers}
        run = partial(Reference(emulated.as_dense()).compute, weights)
        gate = Gate(judged, run, {name: table.nbytes for name, table in self._tables.items()}, barred=barred)
        self._emulated = emulated = _with_values(emulated, {s: Switch(s in gate.choice.layers) for s in spec.layers})

        low = [name for name, switch in switches.items() if switch in gate.choice.layers]
        fell_back = [name for name, layer in calibrated.items() if layer.fallback in gate.choice.layers]
        levels = {name: f"fp32: {why}" for name, why in reasons.items()}
        levels |= dict.fromkeys(low, "int8 calibrated" if calibrated else "int8 by row" if self._int8 else precision)
        for name in switches.keys() - low:
            if switches[name] in barred:
                why = "it reads only zeros for the warm-up requests"
            else:
                why = f"alone in {precision} it moves scores by {gate.alone[switches[name]]:.2g}"
            levels[name] = f"{'fp16' if name in fell_back else 'fp32'}: {why}"
        if calibrated:
            served = in_half(self._graph, fell_back, "fp16")
            served = in_calibrated_int8(served, emulated, {name: calibrated[name] for name in low})
        else:
            served = emulated if self._int8 else in_half(self._graph, low, precision)
        if clipping := {calibrated[name].input_scale: self._layers[name].input[0] for name in low if calibrated}:
            served, emulated = (with_clipped_counts(graph, facts, clipping) for graph in (served, emulated))

        # A layer with a switch may be in INT8 after any delta, so its inputs are limited even while it is in FP32.
        int8, fp16 = list(self._int8) or (low if calibrated else []), low if precision == "fp16" else fell_back
        limits, headroom = self._input_range(judged, int8, fp16, weights)
        fusion, labels = self.fusion(lambda whole: whole), self._labels()
        return served, Lowering(
            layers={label: levels[name] for name, label in labels.items()},
            fused_layers=tuple(label for name, label in labels.items() if fusion and name in fusion.nodes),
            tables=dict.fromkeys(sorted(gate.choice.tables), spec.table_precision),
            verdict=gate.verdict,
            gate=spec,
            weights={name: emulated.recipe(name) for name in emulated.weights},
            switchable=bool(self._int8),
            exact=self._graph.as_dense(),
            emulated=emulated.as_dense(),
            fusion=fusion,
            tolerance=_TOLERANCES[precision],
            input_limits=Packed.of(limits),
            counts_clipped=bool(clipping),
            headroom=headroom,
            calibration=calibration,
        )

    def _obstacles(self) -> dict[str, str]:
        """Why some layers stay in FP32 whatever their weights."""
        if (wanted := self._brief.precision) == "fp32":
            return dict.fromkeys(self._layers, "")
        tried: tuple[Precision, ...] = ("fp16", wanted) if self._brief.calibrated else (wanted,)
        return {
            name: why
            for precision in tried
            for name, node in self._layers.items()
            if (why := why_not_lowered(self._graph, node, precision))
        }

    def _calibrate(
        self, layers: Mapping[str, CalibratedLayer], judged: JudgedRows
    ) -> tuple[Calibration, dict[str, float]]:
        if (count := judged.spec.requests if self._brief.examples else 0) < CALIBRATION_REQUESTS:
            raise SettingsError(
                f"setting precision: int8 on TensorRT is calibrated on at least {CALIBRATION_REQUESTS} warm-up "
                f"requests, and there are {count}; give the model a warm-up file of real requests, or use fp16"
            )
        read = {layer.input_scale: self._layers[name].input[0] for name, layer in layers.items()}
        graph = with_outputs(self._graph, list(read.values()))
        places = {scale: list(graph.outputs).index(value) for scale, value in read.items()}
        calibration = Calibration(graph.as_dense(), places, {one.input_scale: one.switch for one in layers.values()})
        weights = {name: self._weights.exact(graph.recipe(name)) for name in graph.weights}
        return calibration, calibrate(judged, places, partial(Reference(calibration.layer_inputs).compute, weights))

    def _input_range(
        self, judged: JudgedRows, int8: Sequence[str], fp16: Sequence[str], weights: Arrays
    ) -> tuple[Arrays, Headroom | None]:
        """The limits beyond which a row is answered in FP32, for the layers in those two precisions."""
        limited = self._float_inputs([*int8, *fp16], judged)
        headroom = self._headroom(judged, limited, fp16, weights) if limited and fp16 else None
        factor, least = headroom.factor if headroom else _INT8_HEADROOM, 1.0
        if int8 and self._brief.calibrated:  # such a layer clips what is beyond its range, however small that is
            factor, least = min(factor, HEADROOM), 0.0
        return self._limits(judged, limited, [*int8, *fp16], factor, least), headroom

    def _spec(self, layers: tuple[str, ...], fallbacks: dict[str, str]) -> GateSpec:
        brief, tables, oversized = self._brief, [], {}
        limit = LARGEST_HALF if brief.table_precision == "fp16" else 1e30
        pooled = {bag.table for bag in self._lookups.bags}
        for name, table in self._tables.items() if brief.table_precision != "fp32" else ():
            if table.dtype != np.float32 or table[:1].size < _NARROWEST_TABLE or name in pooled:
                continue
            if isinstance(stored := self._weights.stored(name), Fetched):
                tables += [name] * (stored.largest <= limit)
            elif outside := [at for at in (table.argmax(), table.argmin()) if not abs(table.flat[at]) <= limit]:
                oversized[name] = (int(outside[0]) // table[0].size, limit)
            else:
                tables.append(name)
        return GateSpec(
            **make_cases(self._model, self._shared, brief)._asdict(),
            by_row=not self._model.probed.unbatched,
            layers=layers,
            fallbacks=fallbacks,
            tables=tuple(tables),
            oversized=oversized,
            table_precision=brief.table_precision,
            max_score_error=brief.max_score_error,
            min_auc_share=brief.min_auc_share,
        )

    @cached_property
    def _samples(self) -> list[Arrays]:
        """Every value of the dense graph, for each of the planner's probes."""
        every_value, samples = Evaluator.of_every_value(self._graph, self._weights), []
        for feeds in (probe.feeds(self._shared) for probe in self._model.probed.probes):
            values = {**feeds, **self._lookups.run_index(feeds)}
            views = block_views(self._lookups.blocks, values, lambda table, ids: self._tables[table][ids])
            samples.append(every_value.values(values | views))
        return samples

    def fusion(self, part: Callable[[Graph], Graph]) -> Fusion | None:
        """For a part of the graph that `lower` gave."""
        if not self._int8:
            return None
        try:
            exact, quantised = part(self._graph), self._graph.upstream(self._int8)
            graph = with_outputs(exact, computed_parameters(exact))
            parameters = Evaluator(graph, self._weights).run({}) if graph.outputs else {}
            return plan_stages(exact, part(self._emulated), self._int8, self._samples, parameters, quantised)
        except Exception as error:  # as for any other rewrite
            self._model.notes.append(f"fusing its INT8 layers was dropped: {error}")
            return None

    def _float_inputs(self, layers: Collection[str], judged: JudgedRows) -> tuple[str, ...]:
        """The request's own floats that reach some layers. Nothing bounds them: a count of 70,000 overflows FP16."""
        reaching, feeds = self._graph.upstream(layers), judged.feeds(0)
        own = {*judged.cases[0], *self._lookups.run_index(feeds)}
        return tuple(n for n in self._graph.inputs if n in reaching and n in own and feeds[n].dtype.kind == "f")

    def _headroom(
        self, judged: JudgedRows, inputs: tuple[str, ...], layers: Sequence[str], weights: Arrays
    ) -> Headroom:
        watched = [name for layer in layers for name in (self._layers[layer].input[0], layer)]
        graph = with_outputs(self._graph, watched).as_dense()
        return Headroom(inputs, graph, fp16_headroom(judged, inputs, partial(Reference(graph).compute, weights)))

    def _limits(
        self, judged: JudgedRows, names: Sequence[str], layers: Collection[str], factor: float, least: float
    ) -> Arrays:
        limits: Arrays = {}
        for feeds in map(judged.feeds, range(len(judged.cases) if names else 0)):
            for name in names:
                array = np.abs(np.nan_to_num(feeds[name]))
                by_column = array.ndim == 2 and self._graph.inputs[name].type.tensor_type.shape.dim[1].dim_value > 0
                largest = array.max(axis=0 if by_column else None, initial=0)
                limits[name] = np.array(np.maximum(limits.get(name, least), largest * factor), np.float32)
        for name in (name for name in names if limits[name].ndim):
            limits[name][~reaching_columns(self._graph, name, layers, self._samples[0])] = np.inf
        return limits

    def _labels(self) -> dict[str, str]:
        """The layers' names for people."""
        labels: dict[str, str] = {}
        for name, node in self._layers.items() if self._brief.precision != "fp32" else ():
            weight, _, inputs, outputs = weight_of(self._graph, node)
            label = f"{self._graph.recipe(weight).source} [{inputs} x {outputs}]"
            labels[name] = label + f" ({len(labels)})" * (label in labels.values())
        return labels


def _with_values(graph: Graph, values: Mapping[str, Switch | InputScale]) -> Graph:
    """Sets some of the weights that are chosen for each version, and not computed from the export's."""
    chosen = {name: Derived(graph.recipe(name).source, (value,)) for name, value in values.items()}
    return replace(graph, derived=graph.derived | chosen)
