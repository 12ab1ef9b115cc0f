"""A version without its values: the graph, the initializers' types and the vocabularies."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from freshrank.checkpoints.format.features import feature_schema
from freshrank.checkpoints.format.keybook import Keybook, Ledger
from session_group.delta import Delta, TensorType, check_delta, nearest
from session_group.errors import DeltaError
from session_group.graph.export import Export
from session_group.graph.graph import Graph
from session_group.graph.lookups import Lookups
from session_group.stored import Stored
from session_group.tensors import quote

_READ_BYTES = 2**20


def graph_of(export: Export) -> Graph:
    """Reads the constants, which `Graph.of` would map: a file that is truncated under a mapping kills the process."""
    tensors = {
        name: tensor.read()
        for name, tensor in export.tensors.items()
        if isinstance(tensor, Stored)
        and tensor.nbytes <= _READ_BYTES
        and (tensor.dtype.kind != "f" or not tensor.shape)
    }
    return Graph.of(replace(export, tensors=export.tensors | tensors))


class Schema:
    """Moves from version to version by `check` and then `advance`. It keeps no file open."""

    def __init__(self, export: Export, ledgers: Mapping[str, Ledger]) -> None:
        self.graph = graph_of(export)
        self.lookups = Lookups(self.graph)
        self.types = export.types()
        self.features = feature_schema(export.model, self.types)  # in a feature set, every table is keyed and can grow
        self.books: dict[str, Keybook] = {}
        for name, ledger in ledgers.items():
            found = (table for each in ledger.vocabulary.inputs for table in self.lookups.keyed_tables(each))
            tables = tuple(self.types if self.features else dict.fromkeys(found))
            size = min((self.types[table].shape[0] for table in tables), default=0)
            self.books[name] = Keybook(name, ledger, tables, size)

    @cached_property
    def fixed(self) -> dict[str, str]:
        return {} if self.features else self.lookups.fixed_sizes()

    def book_of(self, name: str) -> Keybook:
        """By the name of one of its inputs or tables."""
        books = {each: book for book in self.books.values() for each in (*book.tables, *book.inputs, book.name)}
        if name not in books:
            raise DeltaError(f"{quote(str(name))} is not a keyed input or table; {nearest(str(name), books)}")
        return books[name]

    def size(self, book: Keybook, delta: Delta | None = None) -> int:
        """The rows that all of a vocabulary's tables have, after `delta` if one is given."""
        rows = delta.rows if delta else {}
        return min((rows[name].size if name in rows else self.types[name].shape[0] for name in book.tables), default=0)

    def check(self, delta: Delta) -> None:
        grows = any(
            name in self.types and (rows.size,) != self.types[name].shape[:1] for name, rows in delta.rows.items()
        )
        check_delta(delta, self.types, self.fixed if grows else {})
        for name, keys in delta.keys.items():
            if name not in self.books:
                raise DeltaError(f"the model has no vocabulary {quote(name)}; {nearest(name, self.books)}")
            self.books[name].check(keys, self.size(self.books[name], delta))

    def advance(self, delta: Delta, time: float) -> None:
        for name, rows in delta.rows.items():
            dtype, shape = self.types[name]
            self.types[name] = TensorType(dtype, (rows.size, *shape[1:]))
        for name, book in self.books.items():
            if name in delta.keys:
                book.apply(delta.keys[name], self.size(book))
                book.touch(delta.keys[name].rows, time)
            for table in book.tables:
                if table in delta.rows:
                    book.touch(delta.rows[table].ids, time)

    def ledgers(self) -> dict[str, Ledger]:
        return {name: book.ledger() for name, book in self.books.items()}
