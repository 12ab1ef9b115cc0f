"""Copies that an exporter made of one table, and how a change reaches them all.

An export does not say that two initializers were one parameter, so they are recognised by their values. Tables whose
rows are all alike, such as those that start at zero, are never taken for copies.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from freshrank.checkpoints.reading.replay import spans
from session_group.delta import Delta, Rows, TensorType
from session_group.errors import DeltaError
from session_group.tensors import Array, quote

Reader = Callable[[str, int, int], Array]
_SAMPLE_ROWS = 64


@dataclass
class Tie:
    equal: list[str]
    transposed: list[str] = field(default_factory=list)
    values: Array | None = None  # the table's, kept only if there is a transposed copy, which is sent whole


def find_ties(types: Mapping[str, TensorType], tables: Collection[str], read: Reader) -> list[Tie]:
    """`types` has the initializers that may be copies."""
    shapes = {types[name] for name in tables if name in types}
    alike = defaultdict(list)
    for name, kind in types.items():
        if kind in shapes and kind.shape and 0 not in kind.shape:
            alike[kind, read(name, 0, min(_SAMPLE_ROWS, kind.shape[0])).tobytes()].append(name)
    ties = []
    for (kind, _), names in alike.items():
        groups = defaultdict(list)
        for name in names:
            groups[_digest(name, kind, read) if len(names) > 1 else ""].append(name)
        for group in groups.values():
            if not any(name in tables for name in group):
                continue
            tie = Tie(group)
            for name, other in types.items():
                if name not in tables and name not in group and other == (kind.dtype, kind.shape[::-1]):
                    _try_transposed(tie, name, kind, read)
            if len(tie.equal) + len(tie.transposed) > 1 and not _uniform(group[0], kind, read):
                ties.append(tie)
    return ties


def reach_copies(delta: Delta, ties: list[Tie], types: Mapping[str, TensorType]) -> Delta:
    """Extends a checked delta to every copy of what it changes."""
    rows, weights = dict(delta.rows), dict(delta.weights)
    for tie in ties:
        given = [name for name in (*tie.equal, *tie.transposed) if name in rows or name in weights]
        if not given:
            continue
        first, before = given[0], types[tie.equal[0]].shape[0]
        if first in rows and first in tie.transposed:
            raise DeltaError(f"{quote(first)} is a transposed copy of table {quote(tie.equal[0])}; update that instead")
        change = rows[first] if first in rows else weights[first].T if first in tie.transposed else weights[first]
        wanted: dict[str, Rows | Array] = dict.fromkeys(tie.equal, change)
        if tie.values is not None:
            whole = change
            if isinstance(change, Rows):
                if change.size != before:
                    raise DeltaError(
                        f"table {quote(first)} cannot grow: {quote(tie.transposed[0])} is a transposed copy of it; "
                        "export the model again"
                    )
                whole = tie.values.copy()
                whole[change.ids] = change.values
            assert not isinstance(whole, Rows)
            wanted |= dict.fromkeys(tie.transposed, np.ascontiguousarray(whole.T))
        for name, value in wanted.items():
            if name in given and not _same(rows.get(name) or weights[name], value):
                raise DeltaError(
                    f"{quote(first)} and {quote(name)} hold the same values, so they count as copies of one table, "
                    "but they are given different changes; give only one, or name them in untied="
                )
            if isinstance(value, Rows):
                rows[name] = value
            else:
                weights[name] = value
    return replace(delta, rows=rows, weights=weights)


def advance_ties(delta: Delta, ties: list[Tie]) -> None:
    for tie in ties:
        if tie.transposed and tie.transposed[0] in delta.weights:
            tie.values = delta.weights[tie.transposed[0]].T


def _same(one: Rows | Array, other: Rows | Array) -> bool:
    if isinstance(one, Rows) and isinstance(other, Rows):
        here, there = np.argsort(one.ids), np.argsort(other.ids)
        return np.array_equal(one.ids[here], other.ids[there]) and np.array_equal(one.values[here], other.values[there])
    return not isinstance(one, Rows) and not isinstance(other, Rows) and np.array_equal(one, other)


def _try_transposed(tie: Tie, name: str, kind: TensorType, read: Reader) -> None:
    if len(kind.shape) != 2:
        return
    rows, width = kind.shape
    sample = read(tie.equal[0], 0, min(_SAMPLE_ROWS, rows))[:, 0]
    if np.array_equal(read(name, 0, 1)[0, : len(sample)], sample):
        values = read(name, 0, width).T
        if all(np.array_equal(values[start:stop], read(tie.equal[0], start, stop)) for start, stop in spans(kind)):
            tie.transposed.append(name)
            tie.values = values


def _digest(name: str, kind: TensorType, read: Reader) -> str:
    digest = xxhash.xxh3_128()
    for span in spans(kind):
        digest.update(read(name, *span).data)
    return digest.hexdigest()


def _uniform(name: str, kind: TensorType, read: Reader) -> bool:
    first = read(name, 0, 1)
    return all((read(name, *span) == first).all() for span in spans(kind))
