"""Plans the item's side: the graphs on either side of the kept values, checked against the original."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from session_group.accuracy.compare import disagreement
from session_group.graph.facts import Facts
from session_group.graph.graph import Graph
from session_group.graph.rewrites.items import ItemCut
from session_group.graph.rewrites.lift import Lifted
from session_group.graph.rewrites.share import multiplies
from session_group.plan import OWNER, USER_PREFIX, Fusion, ItemSide, Part
from session_group.planning.evaluate import Evaluator, LiftedEvaluator
from session_group.planning.original import OriginalModel

Cutter: TypeAlias = Callable[[Graph], Graph]


def item_row_inputs(model: OriginalModel, stored: Collection[str], shared: Collection[str]) -> list[str]:
    """The row inputs that are made from an item's stored ones, and that a batch holds as plain rows of numbers."""
    others = {*shared, *(bag.name for bag in model.form.bags)}
    ports = [port for port in model.ports if port.name not in others and port.datatype != "BYTES"]
    return [port.name for port in ports if model.form.sources(port.name) in stored]


class ItemPlanner:
    def __init__(
        self, model: OriginalModel, pieces: Lifted, facts: Facts, shared: Sequence[str], stored: Collection[str]
    ) -> None:
        """`facts` are those of the graph before its lookups were lifted. It raises if there is nothing to keep."""
        self._model, self._pieces, self._shared, dense = model, pieces, shared, pieces.dense
        own = set(item_row_inputs(model, stored, shared))
        blocks = [b for b in pieces.blocks if b.side == "rows" and all(own.issuperset(x.inputs) for x in b.lookups)]
        views = {view for block in pieces.blocks for view in block.views}
        self._facts = {**facts, **{view: facts[dense.consumers[view][0].output[0]] for view in views}}
        cut = ItemCut.find(dense, self._facts, {*own & dense.inputs.keys(), *(v for b in blocks for v in b.views)})
        if cut is None:
            raise ValueError("the model computes nothing of a fixed size from an item's stored inputs alone")
        self._cut = cut
        lookups = (one for block in blocks if not block.views.keys().isdisjoint(cut.inputs) for one in block.lookups)
        read = (*own.intersection(cut.inputs), *(name for lookup in lookups for name in lookup.inputs))
        self._inputs = tuple(sorted(set(map(model.form.sources, read))))

    def plan(self, key: str, served: Graph, fuse: Callable[[Cutter], Fusion | None]) -> ItemSide:
        """`served` is the dense graph in its precision, and `fuse` gives a part of it to the dense kernel."""
        cut, exact = self._cut, self._pieces.dense

        def part(cutter: Cutter) -> Part:
            graph = cutter(served)
            return Part(graph.as_dense(), graph.serialised(weights_as_inputs=False), tuple(graph.inputs), fuse(cutter))

        one_user = self._one_user_graph()
        self._check(one_user)
        item_graph, rows = cut.item_graph(exact), sum(self._model.probed.probes[0].counts)
        computed = [self._facts[name] for name in one_user.producers if name in self._facts] if one_user else []
        sizes = [math.prod(fact.shape) * fact.dtype.itemsize // rows for fact in computed if fact.side == "rows"]
        return ItemSide(
            key=key,
            inputs=self._inputs,
            kept=dict(cut.kept),
            multiplies=multiplies(item_graph, self._facts, user_side=False) // rows,
            item=part(cut.item_graph),
            rest=part(cut.rest_graph),
            one_user=part(cut.one_user_graph) if one_user else None,
            one_user_row_bytes=max(sizes, default=0),
        )

    def _one_user_graph(self) -> Graph | None:
        """If the rest has a dot product of the two sides, and needs nothing of an item but what is kept."""
        cut, rest = self._cut, self._cut.rest_graph(self._pieces.dense)
        if not any(cut.dot_product(rest, node) for node in rest.nodes):
            return None
        graph = cut.one_user_graph(self._pieces.dense)
        known = {OWNER, *cut.kept, *(view for b in self._pieces.blocks if b.side == "users" for view in b.views)}
        return graph if all(name in known or name.startswith(USER_PREFIX) for name in graph.inputs) else None

    def _check(self, one_user: Graph | None) -> None:
        model, cut, dense = self._model, self._cut, self._pieces.dense
        lifted = LiftedEvaluator(self._pieces, model.weights)
        item, rest = (Evaluator(cutter(dense), model.weights) for cutter in (cut.item_graph, cut.rest_graph))
        alone = Evaluator(one_user, model.weights) if one_user else None
        for batch, answer in zip(model.probed.checks, model.answers, strict=True):
            values = lifted.dense_feeds(batch.feeds(self._shared))
            values |= item.run(values)
            reason = disagreement(rest.run(values), answer)
            if alone and not reason and (rows := batch.counts[0]) >= model.probed.min_rows:
                first = {n: values[n][: rows if n == OWNER or n in cut.kept else 1] for n in alone.inputs}
                reason = disagreement(alone.run(first), {name: output[:rows] for name, output in answer.items()})
            if reason:
                raise ValueError(f"cut there, the model disagrees with the original: {reason}")
