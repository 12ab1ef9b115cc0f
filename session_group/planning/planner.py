"""Makes a plan. Each rewrite may decline, and one that disagrees with the original on the samples is dropped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from session_group.agreement import disagreement
from session_group.errors import SettingsError
from session_group.graph import share as sharing
from session_group.graph.attention import split_attention
from session_group.graph.dice import fuse_dice
from session_group.graph.facts import Facts, group_concats
from session_group.graph.graph import Graph
from session_group.graph.ids_outside import move_ids_outside
from session_group.graph.lift import Lifted, group_lookups, lift
from session_group.graph.split import split_products
from session_group.plan import USER_PREFIX, Block, Brief, Engine, Lowering, Plan, Port, Sharing
from session_group.planning.cases import make_cases
from session_group.planning.lowering import Lowerer
from session_group.planning.profiles import plan_engine
from session_group.planning.subject import Subject
from session_group.planning.trial import LiftedTrial, observe


def make_plan(path: Path, brief: Brief) -> Plan:
    return _Planner(Subject(path, brief), brief).plan()


@dataclass(frozen=True)
class _Draft:
    pieces: Lifted
    shared: tuple[str, ...] = ()
    spreads_lists: bool = False
    sharing: Sharing = field(default_factory=Sharing)
    fused: dict[str, int] = field(default_factory=dict)
    relied_on: frozenset[str] = frozenset()


class _Planner:
    def __init__(self, subject: Subject, brief: Brief) -> None:
        self._subject, self._brief = subject, brief
        self._study, self._weights, self._notes = subject.study, subject.weights, subject.notes

    def plan(self) -> Plan:
        form, unbatched = self._subject.form, self._study.unbatched
        bags = {"EmbeddingBag": len(form.bags) + form.rectangular_bags}
        draft = _Draft(Lifted(None, (), form.graph), fused=bags, relied_on=form.relied_on)
        if not self._study.probes:
            self._notes.append(f"served as it is, since {unbatched}; add a warm-up file")
            return self._finish(replace(draft, sharing=Sharing("the model is served as it is")))
        if any(node.op_type == "Sigmoid" for node in form.graph.nodes[:-1]):
            draft = self._best(draft, ("fusing Dice", self._fuse_dice))
        if not self._subject.shared:
            draft = replace(draft, sharing=Sharing("no input is shared; set shared_inputs or add a warm-up file"))
        elif unbatched:
            draft = replace(draft, sharing=Sharing("the model is not batchable"))
        else:
            draft = self._best(
                replace(draft, sharing=Sharing("the rewrite was dropped")),
                ("sharing with split products", partial(self._share, split=True)),
                ("sharing", partial(self._share, split=False)),
            )
        whole = draft.pieces.dense
        if self._subject.lookups.tables or form.rectangular_bags:
            draft = self._best(
                draft,
                ("lifting with fused lookups", partial(self._lift, fuse=not unbatched)),
                ("lifting", partial(self._lift, fuse=False)),
            )
        if self._brief.tensorrt_rows and not unbatched:
            draft = self._best(draft, ("moving ids out of the dense graph", partial(self._move_ids, whole)))
        return self._finish(draft)

    def _best(self, draft: _Draft, *rewrites: tuple[str, Callable[[_Draft], _Draft]]) -> _Draft:
        """The first of the rewrites that agrees with the original."""
        for name, rewrite in rewrites:
            try:
                if (rewritten := rewrite(draft)) is draft:
                    return draft
                trial = LiftedTrial(rewritten.pieces, self._weights)
                answers = (trial.run(batch.feeds(rewritten.shared)) for batch in self._study.checks)
                reason = next(filter(None, map(disagreement, answers, self._subject.answers)), None)
            except Exception as error:  # no export may fail to be served because of a rewrite
                reason = str(error) or type(error).__name__
            if reason is None:
                return rewritten
            self._notes.append(f"{name} was dropped: {reason}")
        return draft

    def _observe(self, graph: Graph, shared: Sequence[str] = ()) -> Facts:
        return observe(graph, self._weights, self._study.probes, shared)

    def _fuse_dice(self, draft: _Draft) -> _Draft:
        graph, relied_on = draft.pieces.dense, set(draft.relied_on)

        def scalar(name: str) -> float | None:
            value = self._weights.original(name) if name in graph.weights else graph.constant(name)
            if value is None or value.size != 1:
                return None
            relied_on.update({name} & graph.weights.keys())
            return float(value.item())

        graph, count = fuse_dice(graph, self._observe(graph), scalar)
        fused = draft.fused | {"Dice": count}
        return (
            replace(draft, pieces=Lifted(None, (), graph), fused=fused, relied_on=frozenset(relied_on))
            if count
            else draft
        )

    def _share(self, draft: _Draft, *, split: bool) -> _Draft:
        graph, shared, counts = draft.pieces.dense, self._subject.shared, self._study.probes[0].counts
        facts = self._observe(graph)
        before = sharing.multiplies(graph, facts, user_side=False) // sum(counts)
        products = attention = 0
        user_values = sharing.user_values(graph, facts, shared)
        if split:
            graph, attention = split_attention(graph, facts, user_values)
            graph, products = split_products(graph, facts, user_values)
        graph = group_concats(graph, "user", user_values.__contains__)
        graph = sharing.share(graph, self._observe(graph), shared)
        facts = self._observe(graph, shared)
        saved = Sharing(
            split_products=products + attention,
            user_nodes=sum(node.output[0].startswith(USER_PREFIX) for node in graph.nodes),
            multiplies_before=before,
            multiplies_per_candidate=sharing.multiplies(graph, facts, user_side=False) // sum(counts),
            multiplies_per_user=sharing.multiplies(graph, facts, user_side=True) // len(counts),
        )
        fused = draft.fused | {"attention": attention}
        draft = replace(draft, shared=shared, spreads_lists=sharing.spreads_lists(graph, facts))
        return replace(draft, pieces=Lifted(None, (), graph), sharing=saved, fused=fused)

    def _lift(self, draft: _Draft, *, fuse: bool) -> _Draft:
        graph = draft.pieces.dense
        if fuse:
            graph = group_lookups(graph, self._observe(graph, draft.shared))
        return replace(draft, pieces=lift(graph, self._observe(graph, draft.shared), fuse=fuse))

    def _move_ids(self, whole: Graph, draft: _Draft) -> _Draft:
        return replace(draft, pieces=move_ids_outside(draft.pieces, self._observe(whole, draft.shared)))

    def _engine(self, draft: _Draft, served: Graph) -> Engine | None:
        if not (self._brief.tensorrt_rows and self._study.checks):
            return None
        try:
            return plan_engine(self._subject, draft.pieces, served, draft.shared, self._brief.tensorrt_rows)
        except Exception as error:  # the backend reports it, and `inspect` still works
            self._notes.append(f"its shapes for TensorRT could not be found: {error}")
            return None

    def _lower(self, draft: _Draft) -> tuple[Graph, Lowering | None]:
        if self._brief.precision == self._brief.table_precision == "fp32":
            return draft.pieces.dense, None
        try:
            if not self._study.probes:
                raise ValueError("no request is known that could judge it")
            cases = make_cases(self._subject, draft.pieces, draft.shared, self._brief)
            return Lowerer(
                draft.pieces, self._weights, self._brief, *cases, {bag.table for bag in self._subject.form.bags}
            ).lower()
        except SettingsError:
            raise
        except Exception as error:  # as for any other rewrite
            self._notes.append(f"low precision was dropped: {error}")
            return draft.pieces.dense, None

    def _finish(self, draft: _Draft) -> Plan:
        draft = replace(draft, pieces=replace(draft.pieces, dense=draft.pieces.dense.with_used_inputs()))
        subject, index, exact = self._subject, draft.pieces.index, draft.pieces.dense
        dense, lowering = self._lower(draft)
        baked = {*subject.original.constants, *draft.relied_on}
        if index:
            baked.update(index.weights)
            values = {name: np.array(self._weights.original(name)) for name in index.weights}
            index = replace(index, weights={}, constants=index.constants | values)
        blocks, bags = tuple(map(self._with_given_inputs, draft.pieces.blocks)), subject.form.bags
        tables = (*(lookup.table for block in blocks for lookup in block.lookups), *(bag.table for bag in bags))
        views = {view for block in blocks for view in block.views}
        return Plan(
            inputs=subject.inputs,
            outputs=tuple(map(self._observed_output, subject.outputs)),
            unbatched=self._study.unbatched,
            min_rows=self._study.min_rows,
            bags=bags,
            columns=subject.form.columns,
            row_inputs=tuple(
                Port(port.name, "INT64", (-1, 3)) if any(bag.name == port.name for bag in bags) else port
                for port in subject.ports
            ),
            shared=draft.shared,
            spreads_lists=draft.spreads_lists,
            index_graph=index.serialised(weights_as_inputs=True) if index else None,
            index_inputs=tuple(index.inputs) if index else (),
            index_outputs=tuple(index.outputs) if index else (),
            tables=tuple(dict.fromkeys(tables)),
            blocks=blocks,
            dense=dense.as_dense(),
            dense_supplied=dense.serialised(weights_as_inputs=False),
            dense_inputs=tuple(name for name in dense.inputs if name not in views),
            weights={name: graph.recipe(name) for graph in (exact, dense) for name in graph.weights},
            lowering=lowering,
            engine=self._engine(draft, dense),
            baked=frozenset(baked),
            fixed_sizes=subject.fixed_sizes,
            keyed_tables=subject.keyed_tables,
            samples=tuple(subject.samples),
            sharing=draft.sharing,
            fused={name: count for name, count in draft.fused.items() if count},
            tables_left=self._tables_left(tables, exact),
            notes=tuple(self._notes),
        )

    def _with_given_inputs(self, block: Block) -> Block:
        """Errors and settings speak of the export's inputs, not of the pieces that they were cut into."""
        given = [tuple(dict.fromkeys(map(self._subject.form.sources, one.inputs))) for one in block.lookups]
        lookups = (structs.replace(one, inputs=inputs) for one, inputs in zip(block.lookups, given, strict=True))
        return structs.replace(block, lookups=tuple(lookups))

    def _observed_output(self, declared: Port) -> Port:
        if self._study.unbatched:
            return declared
        shapes = [answer[declared.name].shape for answer in self._subject.answers]
        known = declared.shape if declared.shape and len(declared.shape) == len(shapes[0]) else (-1,) * len(shapes[0])
        untried = len(self._study.probes) < 3 and any(-1 in (port.shape or ())[1:] for port in self._subject.ports)
        sizes = (
            seen[0] if len(set(seen)) == 1 and (size == seen[0] or not untried) else -1
            for size, *seen in zip(known, *shapes, strict=False)
        )
        return Port(declared.name, declared.datatype, (-1, *list(sizes)[1:]))

    def _tables_left(self, lifted: Sequence[str], dense: Graph) -> dict[str, str]:
        lookups = self._subject.lookups
        left = {name: f"it is looked up inside a {holder}" for name, holder in lookups.nested_tables.items()}
        for name, sites in lookups.tables.items():
            otherwise = "the graph also uses it whole" if name in lifted else "lifting was not possible"
            left[name] = next((site.stays for site in sites if site.stays), otherwise)
        used = {dense.recipe(name).source for name in dense.weights}
        return {name: reason for name, reason in left.items() if name in used}
