"""The delta that turns a version into a newer export of the same graph."""

import math
from collections.abc import Mapping

import numpy as np

from freshrank.checkpoints.format.keybook import Keybook, Ledger
from freshrank.checkpoints.publishing.matching import match
from freshrank.checkpoints.reading.replay import Replay, read_rows, spans
from session_group.delta import Delta, Keys, Rows, TensorType, count_bad_values
from session_group.graph.export import Export
from session_group.stored import Stored
from session_group.tensors import Array

MAX_DIFFERENCE_BYTES = 512 * 2**20  # a server reads a delta whole, and a full version in blocks


class _NoDeltaError(Exception):
    pass


def difference(old: Replay, new: Export, ledgers: Mapping[str, Ledger], *, same_names: bool = False) -> Delta | None:
    """None if only a full version can say it. The delta is in the old names, and has not been checked."""
    pairs = match(old.model, new.model)
    if pairs is None or any(a not in old.schema.types or b not in new.tensors for a, b in pairs):
        return None
    if same_names and any(a != b for a, b in pairs):
        return None
    sources = dict(pairs)
    if not all(sources[a] == b or same_values(new.tensors[sources[a]], new.tensors[b]) for a, b in pairs):
        return None
    lookups, budget = old.schema.lookups, MAX_DIFFERENCE_BYTES
    rows, weights = {}, {}
    try:
        keys = _keys(old.schema.books, ledgers)
        for name, source in sorted(sources.items()):
            tensor = new.tensors[source]
            change = _changed_rows(old, name, tensor, budget)
            if name in lookups.tables or name in lookups.nested_tables:
                if len(change.ids):
                    rows[name] = change
                    budget -= change.ids.nbytes + change.values.nbytes
            elif len(change.ids):
                if (budget := budget - tensor.nbytes) < 0:
                    return None
                weights[name] = read_rows(tensor, 0, change.size).reshape(tensor.shape)
                if count_bad_values(weights[name]) > count_bad_values(change.values) == 0:
                    return None
    except _NoDeltaError:
        return None
    return Delta(rows, weights, keys)


def same_values(one: Stored | Array, other: Stored | Array) -> bool:
    kind = TensorType(one.dtype, one.shape)
    return kind == (other.dtype, other.shape) and all(
        np.array_equal(bits(read_rows(one, *span)), bits(read_rows(other, *span))) for span in spans(kind)
    )


def bits(block: Array) -> Array:
    """Rows of unsigned integers, so that NaN equals itself and 0 differs from -0."""
    return np.ascontiguousarray(block).reshape(len(block), math.prod(block.shape[1:])).view(f"u{block.itemsize}")


def _changed_rows(old: Replay, name: str, tensor: Stored | Array, budget: int) -> Rows:
    dtype, shape = old.schema.types[name]
    if (tensor.dtype, len(tensor.shape), tensor.shape[1:]) != (dtype, len(shape), shape[1:]):
        raise _NoDeltaError
    if tensor.shape < shape or (tensor.shape > shape and name in old.schema.fixed):
        raise _NoDeltaError
    before, size = (*shape, 1)[0], (*tensor.shape, 1)[0]
    ids, values = [np.empty(0, np.int64)], [np.empty((0, *shape[1:]), dtype)]
    for start, stop in spans(TensorType(dtype, tensor.shape)):
        block = read_rows(tensor, start, stop)
        differs = bits(block) != bits(old.rows(name, start, stop))
        differs[max(0, before - start) :] = True
        changed = np.flatnonzero(differs.any(axis=1))
        ids.append(changed.astype(np.int64) + start)
        values.append(block[changed])
        if count_bad_values(values[-1]) and not count_bad_values(block.reshape(differs.shape)[differs]):
            raise _NoDeltaError  # a mask of infinities that was always there, which no delta may carry
        if (budget := budget - ids[-1].nbytes - values[-1].nbytes) < 0:
            raise _NoDeltaError
    return Rows(np.concatenate(ids), np.concatenate(values), size)


def _keys(books: Mapping[str, Keybook], ledgers: Mapping[str, Ledger]) -> dict[str, Keys]:
    wanted = {(frozenset(each.vocabulary.inputs), each.vocabulary.kind): each for each in ledgers.values()}
    if wanted.keys() != {(frozenset(book.inputs), book.kind) for book in books.values()}:
        raise _NoDeltaError
    changes = {}
    for name, book in books.items():
        ledger = wanted[frozenset(book.inputs), book.kind]
        keys, rows = ledger.vocabulary.keys, ledger.vocabulary.rows
        held, found = book.keyed_rows(), book.find(keys)
        # A delta frees exactly the rows that lose their keys, so it cannot reserve or spare any other.
        free = np.setdiff1d(np.concatenate([held, np.fromiter(book.free_rows(), np.int64)]), rows)
        if not np.array_equal(free, np.sort(ledger.free)):
            raise _NoDeltaError
        moved = found != rows
        removed = book.keys_of(np.setdiff1d(held, found[~moved]))
        if moved.any() or len(removed):
            changes[name] = Keys(keys[moved], rows[moved], removed)
    return changes
