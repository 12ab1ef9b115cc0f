"""Makes a plan. Rewrites rest on the proof, and one that disagrees with the original on the samples is dropped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from session_group.accuracy.compare import disagreement
from session_group.graph.export import Export, read_export
from session_group.graph.facts import Facts, group_concats
from session_group.graph.graph import Graph
from session_group.graph.independence.proof import prove
from session_group.graph.rewrites import share as sharing
from session_group.graph.rewrites.attention import split_attention
from session_group.graph.rewrites.dice import fuse_dice
from session_group.graph.rewrites.ids_outside import move_ids_outside
from session_group.graph.rewrites.items import item_values
from session_group.graph.rewrites.lift import Lifted, group_lookups, lift
from session_group.graph.rewrites.positions import narrow_positions
from session_group.graph.rewrites.row_loops import join_row_loops
from session_group.graph.rewrites.split import split_products
from session_group.graph.rewrites.weight_transposes import fold_weight_transposes
from session_group.plan import USER_PREFIX, Brief, Plan, Sharing
from session_group.planning.evaluate import LiftedEvaluator, observe
from session_group.planning.finish import Draft, Finisher
from session_group.planning.items import item_row_inputs
from session_group.planning.original import OriginalModel

_FUSIONS = (("one-position layer", narrow_positions), ("row loop", join_row_loops))


def make_plan(export: Path | Export, brief: Brief) -> Plan:
    model = OriginalModel(read_export(export) if isinstance(export, Path) else export, brief)
    return Finisher(model, brief).finish(_Rewriter(model, brief).rewrite())


class _Rewriter:
    def __init__(self, model: OriginalModel, brief: Brief) -> None:
        self._model, self._brief = model, brief
        self._probed, self._weights, self._notes = model.probed, model.weights, model.notes
        self._observed: tuple[Graph, Sequence[str], Facts] | None = None

    def rewrite(self) -> Draft:
        form, unbatched = self._model.form, self._probed.unbatched
        bags = {"EmbeddingBag": len(form.bags) + form.rectangular_bags}
        draft = Draft(Lifted(None, (), form.graph), fused=bags, relied_on=form.relied_on)
        if not self._probed.probes:
            self._notes.append(f"served as it is, since {unbatched}; add a warm-up file")
            return replace(draft, sharing=Sharing("the model is served as it is"))
        if self._probed.proof:
            draft = self._best(draft, ("folding transposed weights", self._fold_transposes))
        if self._probed.proof and any(node.op_type == "Sigmoid" for node in form.graph.nodes[:-1]):
            draft = self._best(draft, ("fusing Dice", self._fuse_dice))
        for name, rewrite in _FUSIONS if self._probed.proof else ():
            draft = self._best(draft, (f"fusing each {name}", partial(self._fuse, name, rewrite)))
        if not self._model.shared:
            draft = replace(draft, sharing=Sharing("no input is shared; set shared_inputs or add a warm-up file"))
        elif unbatched:
            draft = replace(draft, sharing=Sharing("the model is not batchable"))
        else:
            draft = self._best(
                replace(draft, sharing=Sharing("the rewrite was dropped")),
                ("sharing with split products", partial(self._share, split=True)),
                ("sharing", partial(self._share, split=False)),
            )
        if self._brief.item_key and not (unbatched or self._brief.on_gpu):
            draft = self._best(draft, ("splitting off the item's products", self._split_items))
        whole = draft.pieces.dense
        if not unbatched:
            draft = self._best(draft, ("measuring its widest value", self._measure))
        if self._model.lookups.tables or form.rectangular_bags:
            draft = self._best(
                draft,
                ("lifting with fused lookups", partial(self._lift, fuse=not unbatched)),
                ("lifting", partial(self._lift, fuse=False)),
            )
        if self._brief.tensorrt_rows and not unbatched:
            draft = self._best(draft, ("moving ids out of the dense graph", partial(self._move_ids, whole)))
        return draft

    def _best(self, draft: Draft, *rewrites: tuple[str, Callable[[Draft], Draft]]) -> Draft:
        """The first of the rewrites that agrees with the original."""
        for name, rewrite in rewrites:
            try:
                if (rewritten := rewrite(draft)).pieces is draft.pieces:
                    return rewritten
                evaluator = LiftedEvaluator(rewritten.pieces, self._weights)
                answers = (evaluator.run(batch.feeds(rewritten.shared)) for batch in self._probed.checks)
                reason = next(filter(None, map(disagreement, answers, self._model.answers)), None)
            except Exception as error:  # no export may fail to be served because of a rewrite
                reason = str(error) or type(error).__name__
            if reason is None:
                return rewritten
            self._notes.append(f"{name} was dropped: {reason}")
        return draft

    def _observe(self, graph: Graph, shared: Sequence[str] = ()) -> Facts:
        """A rewrite that declines leaves the graph as it was, so the next one needs the same facts."""
        if self._observed is None or self._observed[0] is not graph or self._observed[1] != shared:
            facts = observe(graph, self._weights, self._probed.probes, self._probed.lengths, shared)
            self._observed = graph, shared, facts
        return self._observed[2]

    def _fold_transposes(self, draft: Draft) -> Draft:
        graph = fold_weight_transposes(draft.pieces.dense)
        return draft if graph is draft.pieces.dense else replace(draft, pieces=Lifted(None, (), graph))

    def _fuse_dice(self, draft: Draft) -> Draft:
        graph, relied_on = draft.pieces.dense, set(draft.relied_on)

        def scalar(name: str) -> float | None:
            value = self._weights.original(name) if name in graph.weights else graph.constant(name)
            if value is None or value.size != 1:
                return None
            relied_on.update({name} & graph.weights.keys())
            return float(value.item())

        fused = self._fuse("Dice", partial(fuse_dice, scalar=scalar), draft)
        return draft if fused is draft else replace(fused, relied_on=frozenset(relied_on))

    def _fuse(self, name: str, rewrite: Callable[[Graph, Facts], tuple[Graph, int]], draft: Draft) -> Draft:
        graph, count = rewrite(draft.pieces.dense, self._observe(draft.pieces.dense))
        return replace(draft, pieces=Lifted(None, (), graph), fused=draft.fused | {name: count}) if count else draft

    def _share(self, draft: Draft, *, split: bool) -> Draft:
        graph, shared, counts = draft.pieces.dense, self._model.shared, self._probed.probes[0].counts
        facts = self._observe(graph)
        before = sharing.multiplies(graph, facts, user_side=False) // sum(counts)
        products = attention = 0
        user_values = sharing.user_values(graph, facts, shared)
        if split:
            graph, attention = split_attention(graph, facts, user_values)
            graph, products = split_products(graph, facts, user_values)
        graph = group_concats(graph, "user", user_values.__contains__)
        graph = sharing.share(graph, self._observe(graph), shared)
        if obstacle := prove(graph, self._probed.lengths).obstacle:
            raise ValueError(obstacle)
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

    def _split_items(self, draft: Draft) -> Draft:
        graph = draft.pieces.dense
        facts = self._observe(graph, draft.shared)
        own = item_values(graph, facts, item_row_inputs(self._model, self._brief.item_inputs, draft.shared))
        graph = group_concats(split_products(graph, facts, own, again=True)[0], "item", own.__contains__)
        return replace(draft, pieces=Lifted(None, (), graph))

    def _measure(self, draft: Draft) -> Draft:
        """A value counts if its size follows the number of rows, on whichever axis."""
        rows, facts = sum(self._probed.probes[0].counts), self._observe(draft.pieces.dense, draft.shared)
        sizes = (math.prod(fact.shape) * fact.dtype.itemsize for fact in facts.values())
        return replace(draft, widest_row_bytes=max((size // rows for size in sizes if size % rows == 0), default=0))

    def _lift(self, draft: Draft, *, fuse: bool) -> Draft:
        graph = draft.pieces.dense
        if fuse:
            graph = group_lookups(graph, self._observe(graph, draft.shared))
        facts = self._observe(graph, draft.shared)
        return replace(draft, pieces=lift(graph, facts, fuse=fuse), facts=facts)

    def _move_ids(self, whole: Graph, draft: Draft) -> Draft:
        facts = self._observe(whole, draft.shared)
        return replace(draft, pieces=move_ids_outside(draft.pieces, facts), facts=facts)
