"""Which weights are tables, where their ids come from, and so which can grow and which inputs can be keyed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from onnx import NodeProto, TensorProto

from session_group.errors import ModelError
from session_group.graph.graph import VIEWS, Graph, all_nodes, attribute, operator, reads, subgraphs
from session_group.tensors import quote

_ID_TYPES = (TensorProto.INT32, TensorProto.INT64)
_SELECTIONS = frozenset({"Cast", "Slice", "Split", "Gather", "Transpose", "Expand", "Tile"})
_READ_NO_VALUES = frozenset({"Shape", "Size", "CastLike"})
_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


@dataclass(frozen=True)
class Site:
    """One node that reads rows of a weight by id."""

    node: NodeProto
    table: str
    ids: str
    inputs: frozenset[str]  # those that the ids depend on
    stays: str | None  # why it cannot leave the graph
    by_position: bool  # the ids depend on the request's shape alone


class Lookups:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.sites = tuple(self._find_sites())

    @cached_property
    def tables(self) -> dict[str, list[Site]]:
        tables: dict[str, list[Site]] = {}
        for site in self.sites:
            tables.setdefault(site.table, []).append(site)
        return tables

    @cached_property
    def nested_tables(self) -> dict[str, str]:
        """Weights that are looked up inside a subgraph, each with the operator that holds it."""
        graph = self._graph
        return {
            graph.origin(inner.input[0]): node.op_type
            for node in graph.nodes
            for body in subgraphs(node)
            for inner in all_nodes(body.node)
            if _reads_rows(inner) and graph.origin(inner.input[0]) in graph.weights
        }

    def only_looked_up(self) -> list[str]:
        """The tables of floats whose values the graph reads in no other way than by the request's ids."""
        sites = {site.node.output[0] for site in self.sites if site.stays is None}
        return [
            name
            for name in dict.fromkeys((*self.tables, *self.nested_tables))
            if self._graph.weights[name].dtype.kind == "f" and self._graph.weights[name].shape
            if all(
                node.output[0] in sites or operator(node) in _READ_NO_VALUES or any(True for _ in subgraphs(node))
                for node in self._readers(name)
            )
        ]

    def fixed_sizes(self) -> dict[str, str]:
        """For every initializer whose row count must not change, the reason."""
        names = (*self._graph.weights, *self._graph.constants)
        return {name: reason for name in names if (reason := self._why_fixed(name))}

    def keyed_tables(self, name: str) -> tuple[str, ...]:
        """The tables that an input's keys would address. Raises if the input cannot be keyed.

        In `genre(genre_of[item_id])` the keys address `genre_of`, whose values are row numbers in `genre`.
        """
        graph, refusal = self._graph, f"input {quote(name)} cannot be keyed"
        if name not in graph.inputs:
            raise ModelError(f"{refusal}: the model's inputs are {', '.join(map(quote, graph.inputs))}")
        sites = [site for site in self.sites if name in site.inputs and site.stays is None]
        if not sites:
            raise ModelError(f"{refusal}: it feeds no lookup that can be lifted")
        if graph.inputs[name].type.tensor_type.elem_type not in _ID_TYPES:
            raise ModelError(f"{refusal}: it is not INT32 or INT64, so ids are packed in it with other values")
        id_maps = {node.output[0]: table for node, table, source in self._id_maps if source == name}
        row_numbers = {name}  # the values that are computed from them, other than through an id map
        for step in graph.nodes:
            if operator(step) not in ("Shape", "Size") and not row_numbers.isdisjoint(reads(step)):
                row_numbers.update(set(step.output).difference(id_maps))
        direct = [site for site in sites if site.ids in row_numbers or not id_maps]
        for site in direct:
            if (node := self._first_change(site.ids, selections=False)) is not None:
                how = "is packed" if operator(node) in _SELECTIONS else "goes through id arithmetic"
                raise ModelError(f"{refusal}: it {how} ({node.op_type}) on its way to table {quote(site.table)}")
        return tuple(dict.fromkeys([*(site.table for site in direct), *id_maps.values()]))

    def direct_inputs(self, table: str) -> set[str]:
        """The inputs that address a table's rows other than through an id map."""
        mapped = {source for _, _, source in self._id_maps}
        names = {source for _, id_map, source in self._id_maps if id_map == table}
        for site in self.tables.get(table, ()):
            is_plain = self._first_change(site.ids, selections=False) is None
            names.update(site.inputs if is_plain else site.inputs - mapped)
        return names

    @cached_property
    def _id_maps(self) -> list[tuple[NodeProto, str, str]]:
        """Lookups by which an input picks, from a table of integers, the ids for another: node, table and input."""
        graph, found = self._graph, []
        ids = graph.upstream(site.ids for site in self.sites if site.stays is None)
        for node in (node for node in graph.nodes if _reads_rows(node) and node.output[0] in ids):
            table, rows = graph.origin(node.input[0]), node.input[1]
            kind = graph.weights.get(table, graph.constants.get(table))
            by_row = operator(node) == "Gather" or self.unsqueezed(rows) is not None
            is_plain = len(graph.sources.get(rows, ())) == 1 and self._first_change(rows, selections=False) is None
            if kind is not None and kind.shape and kind.dtype.kind in "iu" and by_row and is_plain:
                found.append((node, table, min(graph.sources[rows])))
        return found

    def _find_sites(self) -> Iterator[Site]:
        graph = self._graph
        # Vectors and scalars, such as bucket boundaries, count as constants of id arithmetic.
        trained = {name for name, kind in graph.weights.items() if kind.dtype.kind == "f" and len(kind.shape) > 1}
        for node in graph.nodes:
            if _reads_rows(node) and (table := graph.origin(node.input[0])) in graph.weights:
                ids = node.input[1]
                inputs = graph.sources.get(ids, frozenset())
                stays = None
                if not inputs:
                    stays = "its ids do not come from the request"
                elif ids not in self._contents:
                    stays = "its ids come from the request's shape, as positions do"
                elif ids in trained:
                    stays = "its ids are computed from the values or shapes of trained weights"
                elif graph.weights[table].dtype.kind != "f":
                    stays = "it holds integers"
                elif operator(node) == "GatherND" and self.unsqueezed(ids) is None:
                    stays = "GatherND may address more than its rows"
                if graph.weights[table].shape:
                    yield Site(node, table, ids, inputs, stays, bool(inputs) and ids not in self._contents)
                    if graph.weights[table].dtype.kind == "f":
                        trained.update(node.output)
            if not trained.isdisjoint(reads(node)):
                trained.update(node.output)

    @cached_property
    def _contents(self) -> set[str]:
        """The values that depend on what is in an input, and not just on its shape."""
        names = set(self._graph.inputs)
        for node in self._graph.nodes:
            if operator(node) not in ("Shape", "Size") and not names.isdisjoint(reads(node)):
                names.update(node.output)
        return names

    def unsqueezed(self, ids: str) -> str | None:
        """The ids that Gather would take, if these GatherND indices only add a last axis to them."""
        node = self._graph.producers.get(ids)
        if node is None or operator(node) != "Unsqueeze":
            return None
        axes = self._graph.constant(node.input[1]) if len(node.input) > 1 else attribute(node, "axes")
        if axes is None or len(axes := list(getattr(axes, "flat", axes))) != 1:
            return None
        declared = self._graph.inputs.get(node.input[0])
        rank = len(declared.type.tensor_type.shape.dim) if declared else 0
        return node.input[0] if axes[0] == -1 or axes[0] == rank > 0 else None

    def _why_fixed(self, table: str) -> str | None:
        if table in self.nested_tables:
            return f"it is looked up inside a {self.nested_tables[table]}"
        if table not in self.tables:
            return "it is not looked up by id"
        outputs = {site.node.output[0] for site in self.tables[table]}
        for node in self._readers(table):
            if node.output[0] not in outputs:
                return f"{node.op_type} uses it whole"
        for site in self.tables[table]:
            if site.stays:
                return site.stays
            if (change := self._first_change(site.ids, selections=True)) is not None:
                return f"its ids go through {change.op_type}, which may bake in its size"
            if not site.inputs.isdisjoint(self._signed_inputs):
                return "the graph expects negative ids, which count from its end"
        return None

    def _readers(self, name: str) -> Iterator[NodeProto]:
        for node in self._graph.consumers.get(name, ()):
            yield from self._readers(node.output[0]) if operator(node) == "Identity" else [node]

    @cached_property
    def _signed_inputs(self) -> set[str]:
        """Those that the graph compares with a negative number, or tests for being below zero."""
        graph, names = self._graph, set[str]()
        for node in (node for node in graph.nodes if operator(node) in _COMPARISONS):
            for value, other in (node.input, reversed(node.input)):
                if (bound := graph.constant(other)) is None or bound.dtype.kind != "i":
                    continue
                signs = operator(node) in ("Less", "GreaterOrEqual") and other == node.input[1] and (bound == 0).all()
                if (signs or (bound < 0).any()) and self._first_change(value, selections=True) is None:
                    names.update(graph.sources.get(value, ()))
        return names

    def _first_change(self, ids: str, *, selections: bool) -> NodeProto | None:
        """The last node before `ids` that does more than reshape an input (or, with `selections`, pick from it)."""
        while (node := self._graph.producers.get(ids)) is not None:
            kind = operator(node)
            harmless = kind in VIEWS or (kind == "Cast" and attribute(node, "to") in _ID_TYPES)
            if not (harmless or (selections and kind in _SELECTIONS)) or node.input[0] not in self._graph.sources:
                return node
            ids = node.input[0]
        return None


def _reads_rows(node: NodeProto) -> bool:
    kind = operator(node)
    return (kind == "Gather" and attribute(node, "axis", 0) == 0) or (
        kind == "GatherND" and attribute(node, "batch_dims", 0) == 0
    )
