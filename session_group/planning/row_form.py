"""A model whose every input has one row for each candidate, and how its requests relate to the export's.

Bags (flat ids with offsets) become one pooled input each, and packed inputs are cut where the user's columns end.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.graph.graph import Graph
from session_group.graph.rewrites.columns import cut_inputs
from session_group.options import matches
from session_group.plan import Axis, Bag, Columns, Port
from session_group.planning.bags.replace import pool, pool_bags
from session_group.planning.evaluate import Weights
from session_group.planning.samples import Arrays, Batch
from session_group.tensors import DTYPES, quote

_COLUMNS = re.compile(r"(.+?)\[\s*:\s*,(.+)\]")
_SPAN = re.compile(r"\s*(-?\d{1,9})?\s*(:)?\s*(-?\d{1,9})?\s*")
_LONGEST_SAMPLE_BAG = 6


@dataclass(frozen=True)
class Wishes:
    """What `shared_inputs` asks for."""

    inputs: frozenset[str] = frozenset()
    columns: dict[str, frozenset[int]] = field(default_factory=dict)


def read_wishes(patterns: Sequence[str], ports: Sequence[Port]) -> Wishes:
    names = [port.name for port in ports]
    inputs, columns = set[str](), dict[str, frozenset[int]]()
    for pattern in patterns:
        cut = None if pattern in names else _COLUMNS.fullmatch(pattern.strip())
        wanted = cut[1] if cut else pattern
        if not (found := [port for port in ports if matches(port.name, wanted)]):
            raise SettingsError(f"setting shared_inputs: no input matches {quote(wanted)}; {nearest(wanted, names)}")
        for port in found:
            if cut:
                columns[port.name] = columns.get(port.name, frozenset()) | _chosen_columns(pattern, cut[2], port)
            else:
                inputs.add(port.name)
    return Wishes(frozenset(inputs), {name: chosen for name, chosen in columns.items() if name not in inputs})


def _chosen_columns(pattern: str, text: str, port: Port) -> frozenset[int]:
    what = f"setting shared_inputs: {quote(pattern)}"
    if port.shape is None or len(port.shape) != 2 or port.shape[1] < 1:
        raise SettingsError(f"{what} needs an input of shape [batch, columns], with a fixed number of columns")
    chosen, total = set[int](), port.shape[1]
    for part in text.strip().strip("[]").split(","):
        span = _SPAN.fullmatch(part)
        start, stop = (
            (None if not span or number is None else int(number) for number in (span[1], span[3]))
            if span
            else (None, None)
        )
        if span and not span[2] and start is not None and stop is None:
            stop = start + 1 or None
        inside = all(number is None or -total <= number <= total for number in (start, stop))
        if not span or not part.strip() or not inside or not range(total)[start:stop]:
            raise SettingsError(f"{what} must name some of the input's {total} columns, as in x[:, 0:5] or x[:, 3]")
        chosen.update(range(total)[start:stop])
    return frozenset(chosen)


@dataclass(frozen=True)
class RowForm:
    graph: Graph
    weights: Weights
    ports: Sequence[Port]  # the export's
    bags: tuple[Bag, ...] = ()
    columns: tuple[Columns, ...] = ()
    user_columns: frozenset[str] = frozenset()
    rectangular_bags: int = 0
    relied_on: frozenset[str] = frozenset()
    non_empty: tuple[Axis, ...] = ()

    @classmethod
    def of(cls, graph: Graph, weights: Weights, ports: Sequence[Port], wishes: Wishes) -> "RowForm":
        pooled, columns, user_columns = pool_bags(graph, weights), [], set()
        for port in (port for port in ports if port.name in wishes.columns and port.shape):
            for shared, run in groupby(range((port.shape or ())[1]), wishes.columns[port.name].__contains__):
                start, *_, last = list(run) * 2
                columns.append(Columns(f"{port.name}[:, {start}:{last + 1}]", port.name, start, last + 1))
                user_columns.update([columns[-1].name] * shared)
        graph = cut_inputs(pooled.graph, columns) if columns else pooled.graph
        bags, pieces, users = pooled.bags, tuple(columns), frozenset(user_columns)
        return cls(graph, weights, ports, bags, pieces, users, pooled.rectangular, pooled.relied_on, pooled.non_empty)

    @property
    def is_rewritten(self) -> bool:
        return bool(self.bags or self.columns or self.rectangular_bags)

    def shared(self, given: Collection[str]) -> tuple[str, ...]:
        """Its own shared inputs, for those of the export. Strings are broadcast, but not compared."""
        names = {port.name for port in self.ports if port.name in given and port.datatype != "BYTES"}
        names -= {bag.offsets for bag in self.bags}  # they rise from row to row even when the bags repeat
        names |= {bag.name for bag in self.bags if bag.offsets in given or bag.ids in given} | self.user_columns
        return tuple(name for name in self.graph.inputs if name in names)

    def sources(self, name: str) -> str:
        """The export's input behind one of its own."""
        return ({bag.name: bag.ids for bag in self.bags} | {c.name: c.source for c in self.columns}).get(name, name)

    def inward(self, arrays: Arrays) -> Arrays:
        made = {bag.name: pool(bag, self.weights.original(bag.table), arrays) for bag in self.bags}
        made |= {c.name: np.ascontiguousarray(arrays[c.source][:, c.start : c.stop]) for c in self.columns}
        return {name: made[name] if name in made else arrays[name] for name in self.graph.inputs}

    def outward(self, batch: Batch, shared: Collection[str]) -> Arrays:
        """A request to the export with a sample's rows, and with bags drawn at random."""
        arrays, random = dict(batch.arrays), np.random.default_rng(len(batch.counts))
        for source, pieces in groupby(self.columns, lambda piece: piece.source):
            arrays[source] = np.concatenate([arrays[piece.name] for piece in pieces], axis=1)
        lengths: dict[str, np.ndarray] = {}
        sizes = {
            bag.ids: min(len(self.weights.original(b.table)) for b in self.bags if b.ids == bag.ids)
            for bag in self.bags
        }
        for bag in self.bags:
            repeats = batch.counts if bag.name in shared else (1,) * len(arrays[bag.name])
            if bag.offsets not in lengths:
                lengths[bag.offsets] = np.repeat(random.integers(_LONGEST_SAMPLE_BAG, size=len(repeats)), repeats)
            owners, counts = np.repeat(range(len(repeats)), repeats), lengths[bag.offsets]
            ids = random.integers(sizes[bag.ids], size=(len(repeats), _LONGEST_SAMPLE_BAG))[owners]
            taken = np.arange(_LONGEST_SAMPLE_BAG) < counts[:, None]
            arrays[bag.ids], arrays[bag.offsets] = ids[taken], np.cumsum([0, *counts])[: len(counts) + bag.last_offset]
            if bag.scales:
                arrays[bag.scales] = (0.5 + ids % 7 / 7)[taken]
        return {port.name: arrays[port.name].astype(DTYPES[port.datatype], copy=False) for port in self.ports}
