"""The part of a published version that comes from exports: the graph, the dense weights and the rows with no key."""

from collections.abc import Collection, Mapping

import numpy as np

from freshrank.checkpoints.deeprec.saved import hash_arrays
from freshrank.checkpoints.publishing.difference import same_values
from freshrank.checkpoints.publishing.matching import NoDeltaError, match
from freshrank.checkpoints.reading.replay import Replay
from session_group.graph.export import Export
from session_group.stored import Stored
from session_group.tensors import Array


def export_of(replay: Replay) -> Export:
    """A version without the rows of its keys, in memory."""
    shapes = {name: kind.shape for name, kind in replay.schema.types.items()}
    for book in replay.schema.books.values():
        first = np.concatenate([book.keyed_rows(), book.free.all()]).min(initial=replay.schema.size(book))
        shapes |= {table: (int(first), *shapes[table][1:]) for table in book.tables}
    tensors: dict[str, Stored | Array] = {
        name: replay.rows(name, 0, (*shape, 1)[0]).reshape(shape) for name, shape in shapes.items()
    }
    return Export(replay.model, tensors, ())


def weights_id(export: Export, tables: Collection[str]) -> str:
    return hash_arrays((name, export.array(name)) for name in sorted(export.tensors) if name not in tables)


def changed_weights(
    old: Export, old_tables: Mapping[str, str], new: Export, new_tables: Mapping[str, str]
) -> dict[str, Array] | None:
    """By their old names, since a converter may number them anew. None if more than their values changed."""
    try:
        pairs = match(old.model, new.model)
    except NoDeltaError:
        return None
    sources, weights = dict(pairs), {}
    for name, source in pairs:
        if name not in old.tensors or source not in new.tensors:
            return None
        before, after = old.tensors[name], new.tensors[source]
        if name in old_tables or source in new_tables:
            if old_tables.get(name) != new_tables.get(source) or before.shape[1:] != after.shape[1:]:
                return None
        elif (before.dtype, before.shape) != (after.dtype, after.shape):
            return None
        elif sources[name] != source and not same_values(after, new.tensors[sources[name]]):
            return None  # two weights were equal, and the converter had merged them
        elif not same_values(before, after):
            weights[name] = after.read() if isinstance(after, Stored) else after
    return weights
