"""Sample requests for a model that nothing else is known about."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from session_group.graph.graph import Graph, all_nodes
from session_group.graph.lookups import Lookups
from session_group.plan import OWNER, USER_PREFIX, Port
from session_group.tensors import DTYPES, Array

Arrays: TypeAlias = dict[str, Array]
Source: TypeAlias = Callable[[int], Arrays]  # gives that many rows of each input

# Exports often declare a length free and bake one in, so many are tried.
_LENGTHS = (4, 6, *range(8, 33), 1, 2, 3, 5, 7, 40, 48, 50, 60, 64, 80, 96, 100, 128, 150, 200, 224, 256, 384, 512)
# Offsets and other arithmetic narrow the ids that a table takes.
_NARROWINGS = (1, 16, 256, 2**40, 0)


@dataclass(frozen=True)
class Batch:
    """Rows for some users, whose shared inputs repeat."""

    arrays: Arrays
    counts: tuple[int, ...]

    @classmethod
    def draw(cls, source: Source, counts: tuple[int, ...], shared: Collection[str]) -> "Batch":
        firsts = np.repeat(np.cumsum((0, *counts[:-1])), counts)
        arrays = source(sum(counts))
        return cls({name: array[firsts] if name in shared else array for name, array in arrays.items()}, counts)

    @classmethod
    def of(cls, request: Arrays, shared: Collection[str]) -> "Batch":
        """A real request, with its one-row inputs repeated."""
        rows = max(len(array) for array in request.values()) * all(len(array) for array in request.values())
        arrays = {name: np.repeat(array, rows, 0) if len(array) == 1 else array for name, array in request.items()}
        changes = np.arange(rows) == 0
        for name in shared if rows else ():
            changes[1:] |= (arrays[name][1:] != arrays[name][:-1]).any(axis=tuple(range(1, arrays[name].ndim)))
        return cls(arrays, tuple(np.diff([*np.flatnonzero(changes), rows]).tolist()))

    def feeds(self, shared: Collection[str]) -> Arrays:
        """The inputs of a graph in which `shared` have one row for each user."""
        if not shared:
            return self.arrays
        firsts = np.cumsum((0, *self.counts[:-1]))
        users = {USER_PREFIX + name: self.arrays[name][firsts] for name in shared}
        return {**self.arrays, **users, OWNER: np.repeat(np.arange(len(self.counts)), self.counts)}


class Generator:
    def __init__(self, graph: Graph, ports: Sequence[Port]) -> None:
        self._ports = ports
        self._random = np.random.default_rng(0)
        self._words = {port.name: _words(graph, port.name) for port in ports if port.datatype == "BYTES"}
        lookups = Lookups(graph)
        self.id_counts: dict[str, int] = {}  # for each input that reaches a table, the rows of the smallest
        for site in lookups.sites:
            rows = graph.weights[site.table].shape[0]
            for name in site.inputs if site.stays is None else ():
                self.id_counts[name] = min(rows, self.id_counts.get(name, rows))
        self.has_lengths = any(-1 in (port.shape or ())[1:] for port in ports)

    def sources(self) -> Iterator[list[Source]]:
        """For each length of the free axes, sources from the most varied ids to the least."""
        for length in _LENGTHS if self.has_lengths else _LENGTHS[:1]:
            yield [self._source(length, narrowing) for narrowing in _NARROWINGS]

    def _source(self, length: int, narrowing: int) -> Source:
        return lambda rows: {port.name: self._draw(port, rows, length, narrowing) for port in self._ports}

    def _draw(self, port: Port, rows: int, length: int, narrowing: int) -> Array:
        declared = (-1,) if port.shape is None else port.shape
        shape = tuple(size if size >= 0 else length if axis else rows for axis, size in enumerate(declared))
        dtype = DTYPES[port.datatype]
        if dtype.kind == "O":
            return np.array(self._random.choice(self._words[port.name], shape), object)
        if dtype.kind == "f" and port.name not in self.id_counts:
            return np.array(self._random.uniform(0.05, 2, shape), dtype)
        if not narrowing:
            return np.ones(shape, dtype)
        count = self.id_counts.get(port.name, 2)
        largest = 2 ** np.finfo(dtype).nmant if dtype.kind == "f" else 2 if dtype.kind == "b" else np.iinfo(dtype).max
        return np.array(self._random.integers(min(largest, max(count // narrowing, min(count, 2))), size=shape), dtype)


def rows_of(requests: Sequence[Mapping[str, Array]]) -> Source:
    """A source that draws each input from the rows of real requests: those shaped like the first."""
    like = {name: array.shape[1:] for name, array in requests[0].items()}
    alike = [request for request in requests if all(request[name].shape[1:] == like[name] for name in like)]
    pools = {name: np.concatenate([request[name] for request in alike]) for name in like}
    random = np.random.default_rng(0)
    return lambda rows: {name: pool[random.integers(len(pool), size=rows)] for name, pool in pools.items()}


def _words(graph: Graph, name: str) -> list[str]:
    """Strings that the encoders behind an input know."""
    known = [
        word.decode(errors="replace")
        for node in all_nodes(graph.nodes)
        if any(graph.sources.get(value) == frozenset([name]) for value in node.input)
        for attribute in node.attribute
        for word in attribute.strings[:64]
    ]
    return known or ["alpha", "beta", "gamma", "delta"]
