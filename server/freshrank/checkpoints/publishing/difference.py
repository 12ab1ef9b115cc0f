"""The delta that turns a version into a newer export of the same graph."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from freshrank.checkpoints.format.key_index import without
from freshrank.checkpoints.format.keybook import Keybook, Ledger
from freshrank.checkpoints.publishing.matching import NoDeltaError, match
from freshrank.checkpoints.reading.replay import Replay, read_rows, spans
from session_group.delta import Delta, Keys, Rows, TensorType, count_bad_values
from session_group.graph.export import Export
from session_group.stored import Stored
from session_group.tensors import Array, quote

MAX_DIFFERENCE_BYTES = 512 * 2**20  # a server reads a delta whole, and a full version in blocks


def difference(old: Replay, new: Export, ledgers: Mapping[str, Ledger], own_names: Collection[str] = ()) -> Delta:
    """The delta is in the old names, and has not been checked. Raises NoDeltaError if only a full version will do.

    The initializers in `own_names` must have the same name in both.
    """
    pairs = match(old.model, new.model)
    sources = dict(pairs)
    for name, source in pairs:
        if name not in old.schema.types or source not in new.tensors:
            raise NoDeltaError(f"the graph changed, at value {quote(source)}")
        if name != source and (name in own_names or source in own_names):
            raise NoDeltaError(f"{quote(source)} was named {quote(name)} in the version before")
        if sources[name] != source and not same_values(new.tensors[sources[name]], new.tensors[source]):
            raise NoDeltaError(f"{quote(source)} and {quote(sources[name])} were one initializer, and now differ")
    lookups, budget = old.schema.lookups, MAX_DIFFERENCE_BYTES
    rows, weights, keys = {}, {}, _keys(old.schema.books, ledgers)
    for name, source in sorted(sources.items()):
        tensor = new.tensors[source]
        change = _changed_rows(old, name, tensor, budget)
        if name in lookups.tables or name in lookups.nested_tables:
            if len(change.ids):
                rows[name] = change
                budget -= change.ids.nbytes + change.values.nbytes
        elif len(change.ids):
            if (budget := budget - tensor.nbytes) < 0:
                raise _too_large()
            weights[name] = read_rows(tensor, 0, change.size).reshape(tensor.shape)
            if count_bad_values(weights[name]) > count_bad_values(change.values) == 0:
                raise _holds_infinities(name)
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
    if (tensor.dtype, len(tensor.shape), tensor.shape[1:]) != (dtype, len(shape), shape[1:]) or tensor.shape < shape:
        raise NoDeltaError(f"{quote(name)} changed from {dtype} {list(shape)} to {tensor.dtype} {list(tensor.shape)}")
    if tensor.shape > shape and name in old.schema.fixed:
        raise NoDeltaError(f"{quote(name)} grew, and {old.schema.fixed[name]}")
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
            raise _holds_infinities(name)
        if (budget := budget - ids[-1].nbytes - values[-1].nbytes) < 0:
            raise _too_large()
    return Rows(np.concatenate(ids), np.concatenate(values), size)


def _keys(books: Mapping[str, Keybook], ledgers: Mapping[str, Ledger]) -> dict[str, Keys]:
    wanted = {(frozenset(each.vocabulary.inputs), each.vocabulary.kind): each for each in ledgers.values()}
    if wanted.keys() != {(frozenset(book.inputs), book.kind) for book in books.values()}:
        raise NoDeltaError("other inputs are keyed, or by another type of key")
    changes = {}
    for name, book in books.items():
        ledger = wanted[frozenset(book.inputs), book.kind]
        keys, rows = ledger.vocabulary.keys, ledger.vocabulary.rows
        held = book.keyed_rows()
        # A delta frees exactly the rows that lose their keys, so it cannot reserve or spare any other.
        free = without(np.concatenate([held, book.free.all()]), rows)
        if not np.array_equal(np.sort(free), np.sort(ledger.free)):
            raise NoDeltaError(f"the spare rows of {quote(name)} are not those that were spare or have lost their key")
        moved = ~book.holds(keys, rows)
        book.find(keys[moved])  # raises if a new string has the hash of an old one
        removed = book.keys_of(without(held, rows[~moved]))
        if moved.any() or len(removed):
            changes[name] = Keys(keys[moved], rows[moved], removed)
    return changes


def _too_large() -> NoDeltaError:
    return NoDeltaError(f"the difference is over {MAX_DIFFERENCE_BYTES // 2**20} MiB")


def _holds_infinities(name: str) -> NoDeltaError:
    return NoDeltaError(f"{quote(name)} changed beside infinities that it always held, which no delta may carry")
