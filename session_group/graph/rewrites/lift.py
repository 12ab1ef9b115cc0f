"""Moves lookups out of a graph, leaving an index graph in front of them and a dense graph behind."""

import math
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, helper

from session_group.graph.facts import Facts, flat_parts, group_concats
from session_group.graph.graph import VIEWS, Graph, operator, value_info
from session_group.graph.lookups import Lookups, Site
from session_group.graph.ports import axis_names
from session_group.plan import OWNER, USER_PREFIX, Block, Lookup
from session_group.tensors import datatype_of


@dataclass(frozen=True)
class Lifted:
    index: Graph | None
    blocks: tuple[Block, ...]
    dense: Graph


def group_lookups(graph: Graph, facts: Facts) -> Graph:
    """Gives lookups that stand side by side in a wider Concat a Concat of their own, which `lift` can fuse."""
    lifter = _Lifter(graph, facts, fuse=True)
    return group_concats(graph, "lookups", lambda name: bool(lifter.fusable(name)))


def lift(graph: Graph, facts: Facts, *, fuse: bool) -> Lifted:
    """With `fuse`, a value that only reshapes and joins lookups is written whole by the lookup kernel."""
    return _Lifter(graph, facts, fuse).lift()


class _Lifter:
    def __init__(self, graph: Graph, facts: Facts, fuse: bool) -> None:
        self._graph, self._facts, self._fuse = graph, facts, fuse
        lookups = Lookups(graph)
        self._sites = {
            site.node.output[0]: replace(site, ids=lookups.unsqueezed(site.ids) or site.ids)
            if operator(site.node) == "GatherND"
            else site
            for site in lookups.sites
            if site.stays is None and site.node.output[0] in facts
        }

    def fusable(self, name: str) -> list[Site]:
        """The lookups that a value is made of, if it is nothing else and its row has one size in every request."""
        if not (self._fuse and name in self._facts and self._facts[name].static):
            return []
        parts = flat_parts(self._graph, self._facts, name)
        sites = [self._sites[part] for part in parts if part in self._sites and all(self._facts[part].shape)]
        declared = (axis_names(self._graph.inputs[source])[1:] for site in sites for source in site.inputs)
        fixed = all(isinstance(size, int) for sizes in declared for size in sizes)
        return sites if fixed and len(sites) == len(parts) else []

    def lift(self) -> Lifted:
        graph = self._graph
        taken = {name for name in graph.producers if name in self._sites or self.fusable(name)}
        needed = replace(graph, nodes=tuple(n for n in graph.nodes if n.output[0] not in taken)).upstream(graph.outputs)

        blocks: dict[tuple[bool, tuple[Lookup, ...]], Block] = {}
        inputs = dict(graph.inputs)
        nodes: list[NodeProto] = []
        for node in graph.nodes:
            name = node.output[0]
            if name not in taken:
                nodes.append(node)
            elif name in needed:
                block, shape = self._block(name, f"freshrank/block/{len(blocks)}")
                block = blocks.setdefault((block.fused, block.lookups), block)
                view = f"{block.name}/{len(block.views)}"
                fact = self._facts[name]
                block.views[view] = fact.shape[1:] if block.fused else graph.weights[block.lookups[0].table].shape[1:]
                inputs[view] = value_info(view, fact.dtype, None if shape is None else [*shape, *block.views[view]])
                nodes.append(helper.make_node("Identity", [view], [name]))
        dense = replace(graph, nodes=tuple(nodes), inputs=inputs).with_used_inputs()
        return Lifted(self._index_graph(list(blocks.values())), tuple(blocks.values()), dense)

    def _block(self, name: str, label: str) -> tuple[Block, list[int | str | None] | None]:
        """The block that gives a value, and the axes in front of its view's, unless even their number may change."""
        fact, fused = self._facts[name], self.fusable(name)
        sites = fused or [self._sites[name]]
        lookups = tuple(self._lookup(site, bool(fused)) for site in sites)
        widths = tuple(math.prod(self._graph.weights[site.table].shape[1:]) for site in sites)
        block = Block(label, datatype_of(np.empty(0, fact.dtype)), lookups, widths, bool(fused), fact.side, {})
        if fused:
            return block, [fact.side]
        if (declared := self._graph.inputs.get(lookups[0].ids)) and declared.type.tensor_type.HasField("shape"):
            return block, axis_names(declared)
        ids = self._facts[sites[0].ids]
        return block, [None] * len(ids.shape) if ids.side else None

    def _lookup(self, site: Site, fused: bool) -> Lookup:
        ids = site.ids
        while (node := self._graph.producers.get(ids)) is not None and (before := self._facts.get(node.input[0])):
            kind = operator(node)
            widens = kind == "Cast" and before.dtype in (np.int32, self._facts[ids].dtype)
            if not (widens or kind == "Identity" or (fused and kind in VIEWS)):
                break
            ids = node.input[0]
        per_row = math.prod(self._facts[site.ids].shape[1:]) if fused else 1
        inputs = tuple(sorted(name.removeprefix(USER_PREFIX) for name in site.inputs if name != OWNER))
        return Lookup(site.table, ids, self._facts[ids].dtype.itemsize, per_row, inputs)

    def _index_graph(self, blocks: list[Block]) -> Graph | None:
        computed = [lookup.ids for block in blocks for lookup in block.lookups if lookup.ids not in self._graph.inputs]
        outputs = {name: value_info(name, self._facts[name].dtype, None) for name in computed}
        return replace(self._graph, outputs=outputs).with_used_inputs() if outputs else None
