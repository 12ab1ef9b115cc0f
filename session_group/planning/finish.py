"""From a rewritten model to its plan: low precision, shapes for TensorRT, and all that the sessions must know."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from session_group.derived_weights import Derived
from session_group.errors import SettingsError
from session_group.graph.facts import Facts
from session_group.graph.graph import Graph
from session_group.graph.rewrites.empty_values import concat_check, what_empties
from session_group.graph.rewrites.id_arithmetic import translate_index
from session_group.graph.rewrites.lift import Lifted
from session_group.plan import Block, Brief, Emptying, Engine, IdSteps, ItemSide, Lowering, Plan, Port, Sharing
from session_group.planning.evaluate import Evaluator, check_id_steps, observe
from session_group.planning.items import ItemPlanner
from session_group.planning.lowering import Lowerer
from session_group.planning.original import OriginalModel
from session_group.planning.profiles import plan_engine


@dataclass(frozen=True)
class Draft:
    """The model after some rewrites."""

    pieces: Lifted
    shared: tuple[str, ...] = ()
    spreads_lists: bool = False
    widest_row_bytes: int = 0
    sharing: Sharing = field(default_factory=Sharing)
    fused: dict[str, int] = field(default_factory=dict)
    relied_on: frozenset[str] = frozenset()
    facts: Facts | None = None  # of the graph that the lookups were lifted from


class Finisher:
    def __init__(self, model: OriginalModel, brief: Brief) -> None:
        self._model, self._brief = model, brief
        self._probed, self._weights, self._notes = model.probed, model.weights, model.notes
        self._lowerer: Lowerer | None = None  # once it has lowered the graph

    def finish(self, draft: Draft) -> Plan:
        draft = replace(draft, pieces=replace(draft.pieces, dense=draft.pieces.dense.with_used_inputs()))
        model, index, exact = self._model, draft.pieces.index, draft.pieces.dense
        dense, lowering = self._lower(draft)
        items, why_no_items = self._items(draft, dense)
        baked = {*model.original.constants, *draft.relied_on}
        if index:
            baked.update(index.weights)
            values = {name: np.array(self._weights.exact(Derived(name))) for name in index.weights}
            index = replace(index, weights={}, constants=index.constants | values)
        blocks, bags = tuple(map(self._with_given_inputs, draft.pieces.blocks)), model.form.bags
        tables = (*(lookup.table for block in blocks for lookup in block.lookups), *(bag.table for bag in bags))
        lowered = lowering.weights if lowering else {}
        views = {view for block in blocks for view in block.views}
        check = concat_check(exact)
        emptied_by = what_empties(check, has_proof=self._probed.proof is not None)
        return Plan(
            inputs=model.inputs,
            outputs=tuple(map(self._observed_output, model.outputs)),
            unbatched=self._probed.unbatched,
            aligned=self._probed.aligned,
            lengths=self._probed.lengths or self._probed.required_lengths,
            non_empty=model.form.non_empty,
            min_rows=self._probed.min_rows,
            bags=bags,
            columns=model.form.columns,
            row_inputs=tuple(
                Port(port.name, "INT64", (-1, 3)) if any(bag.name == port.name for bag in bags) else port
                for port in model.ports
            ),
            shared=draft.shared,
            spreads_lists=draft.spreads_lists,
            widest_row_bytes=draft.widest_row_bytes,
            index_graph=index.serialised(weights_as_inputs=True) if index else None,
            index_inputs=tuple(index.inputs) if index else (),
            index_outputs=tuple(index.outputs) if index else (),
            id_steps=self._id_steps(index, draft) if index else None,
            tables=tuple(dict.fromkeys(tables)),
            blocks=blocks,
            dense=dense.as_dense(),
            dense_supplied=dense.serialised(weights_as_inputs=False),
            dense_inputs=tuple(name for name in dense.inputs if name not in views),
            concat_check=check.as_dense() if check.outputs and self._may_be_empty(emptied_by) else None,
            emptied_by=emptied_by,
            weights={name: graph.recipe(name) for graph in (exact, dense) for name in graph.weights} | lowered,
            lowering=lowering,
            engine=self._engine(draft, dense),
            items=items,
            why_no_items=why_no_items,
            baked=frozenset(baked),
            fixed_sizes=model.fixed_sizes,
            keyed_tables=model.keyed_tables,
            samples=tuple(model.samples),
            sharing=draft.sharing,
            fused={name: count for name, count in draft.fused.items() if count},
            tables_left=self._tables_left(tables, exact),
            position_tables=tuple(site.table for site in model.lookups.sites if site.by_position),
            notes=tuple(self._notes),
        )

    def _may_be_empty(self, emptied_by: Emptying) -> bool:
        """A batch always has rows."""
        first = 0 if self._probed.unbatched else 1
        return emptied_by == "values" or any(p.shape is None or -1 in p.shape[first:] for p in self._model.ports)

    def _engine(self, draft: Draft, served: Graph) -> Engine | None:
        if not (self._brief.tensorrt_rows and self._probed.checks):
            return None
        try:
            return plan_engine(self._model, draft.pieces, served, draft.shared, self._brief.tensorrt_rows)
        except Exception as error:  # the backend reports it, and `inspect` still works
            self._notes.append(f"its shapes for TensorRT could not be found: {error}")
            return None

    def _items(self, draft: Draft, served: Graph) -> tuple[ItemSide | None, str]:
        """The item's side, or why there is none."""
        brief, probed, lowerer = self._brief, self._probed, self._lowerer
        if not brief.item_key:
            return None, ""
        if probed.unbatched or not probed.probes:
            return None, f"the model is not batchable, since {probed.unbatched}"
        if brief.on_gpu:
            return None, "the model runs on a GPU"
        try:
            facts = draft.facts or observe(
                draft.pieces.dense, self._weights, probed.probes, probed.lengths, draft.shared
            )
            planner = ItemPlanner(self._model, draft.pieces, facts, draft.shared, brief.item_inputs)
            return planner.plan(brief.item_key, served, lowerer.fusion if lowerer else lambda _: None), ""
        except Exception as error:  # as for any other rewrite
            return None, str(error) or type(error).__name__

    def _lower(self, draft: Draft) -> tuple[Graph, Lowering | None]:
        if self._brief.precision == self._brief.table_precision == "fp32":
            return draft.pieces.dense, None
        try:
            if not self._probed.probes:
                raise ValueError("no request is known that could judge it")
            lowerer = Lowerer(self._model, draft.pieces, draft.shared, self._brief)
            facts = {} if self._probed.unbatched else draft.facts or {}  # a request that runs alone is one row
            lowered, self._lowerer = lowerer.lower(facts), lowerer
            return lowered
        except SettingsError:
            raise
        except Exception as error:  # as for any other rewrite
            self._notes.append(f"low precision was dropped: {error}")
            return draft.pieces.dense, None

    def _id_steps(self, index: Graph, draft: Draft) -> IdSteps | None:
        """Only where the lookup kernel alone reads the ids, since it takes them by address and needs no shape."""
        unfused = {block.lookups[0].ids for block in draft.pieces.blocks if not block.fused}
        if not index.outputs.keys().isdisjoint({*draft.pieces.dense.inputs, *unfused}):
            return None
        if any(bag.name in index.inputs for bag in self._model.form.bags):
            return None  # the kernel reads inputs as they were staged, which for a bag is before it is pooled
        try:
            facts = observe(index, self._weights, self._probed.probes, self._probed.lengths, draft.shared)
            if steps := translate_index(index, facts):
                check_id_steps(
                    steps, Evaluator(index, self._weights), [b.feeds(draft.shared) for b in self._probed.checks]
                )
        except Exception as error:  # as for any other rewrite
            self._notes.append(f"computing ids in the lookup kernel was dropped: {error}")
            return None
        return steps

    def _with_given_inputs(self, block: Block) -> Block:
        """Errors and settings speak of the export's inputs, not of the pieces that they were cut into."""
        given = [tuple(dict.fromkeys(map(self._model.form.sources, one.inputs))) for one in block.lookups]
        lookups = (structs.replace(one, inputs=inputs) for one, inputs in zip(block.lookups, given, strict=True))
        return structs.replace(block, lookups=tuple(lookups))

    def _observed_output(self, declared: Port) -> Port:
        if self._probed.unbatched or not self._probed.proof:
            return declared
        sizes = self._probed.proof.values[declared.name].sizes
        if not any(-1 in (port.shape or ())[1:] for port in self._model.ports):  # then one request shows every size
            sizes = self._model.answers[0][declared.name].shape
        return Port(declared.name, declared.datatype, (-1, *(n if isinstance(n, int) else -1 for n in sizes[1:])))

    def _tables_left(self, lifted: Sequence[str], dense: Graph) -> dict[str, str]:
        lookups = self._model.lookups
        left = {name: f"it is looked up inside a {holder}" for name, holder in lookups.nested_tables.items()}
        for name, sites in lookups.tables.items():
            otherwise = "the graph also uses it whole" if name in lifted else "lifting was not possible"
            left[name] = next((site.stays for site in sites if site.stays), otherwise)
        used = {dense.recipe(name).source for name in dense.weights}
        return {name: reason for name, reason in left.items() if name in used}
