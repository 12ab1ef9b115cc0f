"""The requests that the accuracy gate scores, with FP32 copies of the table rows that they read in one version.

What it holds follows from the version alone, whether it was read from a whole model or brought there by deltas.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from session_group.delta import Delta, Keys, TensorType, key_codes
from session_group.errors import ReplanError
from session_group.plan import OWNER, USER_PREFIX, Bag, Block, GateSpec, Side
from session_group.stored import Stored
from session_group.tables.formats import CODES, RowFormat
from session_group.tensors import Array, quote

Arrays: TypeAlias = Mapping[str, Array]
Take: TypeAlias = Callable[[str, Array], Array]  # a table's rows for some ids
# A case holds a bag as three matrices with a row for each bag, under the bag's name with these endings.
BAG_IDS, BAG_SCALES, BAG_PRESENT = "/ids", "/scales", "/present"


def block_views(blocks: Sequence[Block], ids: Arrays, take: Take) -> dict[str, Array]:
    """What the lookup kernel would write, in plain NumPy."""
    views = {}
    for block in blocks:
        parts = [take(lookup.table, ids[lookup.ids]) for lookup in block.lookups]
        lead = ids[block.lookups[0].ids].shape
        if block.fused:
            lead = (math.prod(lead) // block.lookups[0].per_row,)
            parts = [np.concatenate([part.reshape(*lead, -1) for part in parts], axis=1)]
        views.update({view: np.reshape(parts[0], lead + shape) for view, shape in block.views.items()})
    return views


class Lookups(NamedTuple):
    """How a case's inputs lead to the dense graph's."""

    bags: Sequence[Bag]
    run_index: Callable[[Arrays], Arrays]
    blocks: Sequence[Block]

    def feeds(self, values: Arrays, take: Take) -> dict[str, Array]:
        pooled = {**values, **{name: _pool(bag, name, values, take) for bag, name in self._bags(values)}}
        pooled.update(self.run_index(pooled))
        return pooled | block_views(self.blocks, pooled, take)

    def reads(self, values: Arrays) -> list[tuple[str, Side, Array]]:
        """The table, the side and the ids of each lookup."""
        bags = self._bags(values)
        blanks = {name: np.zeros((len(values[name + BAG_IDS]), bag.width), np.float32) for bag, name in bags}
        ids = {**values, **self.run_index({**values, **blanks})}
        found = [(one.table, block.side, ids[one.ids]) for block in self.blocks for one in block.lookups]
        return found + [(b.table, "rows" if b.name == name else "users", values[name + BAG_IDS]) for b, name in bags]

    def _bags(self, values: Arrays) -> list[tuple[Bag, str]]:
        return [(bag, USER_PREFIX * (bag.name + BAG_IDS not in values) + bag.name) for bag in self.bags]


@dataclass(frozen=True)
class JudgedRows:
    """An id outside its table reads zeros, as it will if the table grows past it. An unknown key reads row 0."""

    spec: GateSpec
    lookups: Lookups
    key_rows: Arrays  # by keyed input, the row of each of its keys in the spec
    cases: Sequence[Arrays]  # with row numbers in place of keys
    ids: Arrays  # by table, in order
    reads: Sequence[Sequence[tuple[str, Side, Array]]]  # of each case, with places in `ids` for the ids
    rows: Arrays

    @classmethod
    def read(cls, spec: GateSpec, lookups: Lookups, tensors: Mapping[str, Stored | Array]) -> "JudgedRows":
        def take(table: str, ids: Array) -> Array:
            source = tensors[table]
            rows, inside = np.zeros((len(ids), *source.shape[1:]), source.dtype), (ids >= 0) & (ids < source.shape[0])
            rows[inside] = source.take(ids[inside]) if isinstance(source, Stored) else source[ids[inside]]
            return rows

        return cls._of(spec, lookups, spec.key_rows.arrays(), take)

    @classmethod
    def _of(cls, spec: GateSpec, lookups: Lookups, key_rows: Arrays, take: Take) -> "JudgedRows":
        cases = [
            {
                name: key_rows[spec.keyed[name]][a].astype(a.dtype) if name in spec.keyed else a
                for name, a in case.items()
            }
            for case in (case.values.arrays() for case in spec.cases)
        ]
        reads = [lookups.reads(case) for case in cases]
        wanted: dict[str, list[Array]] = {}
        for table, _, ids in (read for case in reads for read in case):
            wanted.setdefault(table, [np.zeros(1, np.int64)]).append(ids.astype(np.int64).ravel())
        known = {table: np.unique(np.concatenate(parts)) for table, parts in wanted.items()}
        places = [[(table, side, np.searchsorted(known[table], ids)) for table, side, ids in case] for case in reads]
        return cls(spec, lookups, key_rows, cases, known, places, {table: take(table, known[table]) for table in known})

    def after(self, delta: Delta, keys: Mapping[str, Keys]) -> tuple["JudgedRows", list[Array]]:
        """Itself in the next version, and for each case the rows that may score otherwise. `keys` goes by input."""
        key_rows, codes = dict(self.key_rows), self.spec.keys.arrays() if keys else {}
        for name in keys.keys() & codes.keys():
            key_rows[name] = np.where(np.isin(codes[name], key_codes(keys[name].removed)), 0, key_rows[name])
            places, hits = _find(codes[name], key_codes(keys[name].added))
            key_rows[name][places[hits]] = keys[name].rows[hits]
        if not all(np.array_equal(key_rows[name], self.key_rows[name]) for name in codes):
            moved = self._of(self.spec, self.lookups, key_rows, lambda table, ids: self._take_after(delta, table, ids))
            return moved, [np.ones(self.row_count(n), bool) for n in range(len(self.cases))]

        rows, changed = dict(self.rows), {}
        for table in self.ids.keys() & {*delta.rows, *delta.weights}:
            written, values = _written(delta, table, self.ids[table])
            if len(written):
                rows[table], changed[table] = rows[table].copy(), np.zeros(len(rows[table]), bool)
                rows[table][written], changed[table][written] = values, True
        touched = [np.zeros(self.row_count(n), bool) for n in range(len(self.cases))]
        for case, reads, marks in zip(self.cases, self.reads, touched, strict=True):
            for table, side, places in reads:
                if table in changed and places.size:
                    count = (
                        1 if not (side and self.spec.by_row) else len(marks) if side == "rows" else case[OWNER][-1] + 1
                    )
                    hits = np.asarray(changed[table][places].reshape(count, -1).any(axis=1))
                    marks[:] |= hits[case[OWNER]] if count > 1 and side == "users" else hits
        return replace(self, rows=rows), touched

    def feeds(self, case: int, low_tables: Collection[str] = (), rows: Array | None = None) -> dict[str, Array]:
        """The dense graph's inputs, among other values, for a case or for some of its rows."""
        values = self.cases[case]
        if rows is not None:
            users, owner = np.unique(values[OWNER][rows], return_inverse=True)
            values = {name: a[users if name.startswith(USER_PREFIX) else rows] for name, a in values.items()}
            values[OWNER] = owner

        def take(table: str, ids: Array) -> Array:
            found = self.rows[table].take(self.ids[table].searchsorted(ids), 0, mode="clip")
            if table not in low_tables:
                return found
            row = RowFormat(CODES[self.spec.table_precision], TensorType(found.dtype, self.rows[table].shape[1:]))
            return row.rounded(found.reshape(-1, *row.row.shape)).reshape(found.shape)

        return self.lookups.feeds(values, take)

    def row_count(self, case: int) -> int:
        """A case whose rows cannot be scored apart counts as one row."""
        return len(self.cases[case][OWNER]) if self.spec.by_row else 1

    def _take_after(self, delta: Delta, table: str, ids: Array) -> Array:
        places, known = _find(self.ids[table], ids)
        rows, (written, values) = self.rows[table][places], _written(delta, table, ids)
        rows[written], known[written] = values, True
        if not known.all():
            raise ReplanError(f"a warm-up request's key moves to a row of {quote(table)} that the delta does not give")
        return rows


def _find(ordered: Array, values: Array) -> tuple[Array, Array]:
    """Where each value is, and whether it is there. `ordered` is not empty."""
    places = np.minimum(ordered.searchsorted(values), len(ordered) - 1)
    return places, ordered[places] == values


def _written(delta: Delta, table: str, ids: Array) -> tuple[Array, Array | int]:
    """The places of the ordered `ids` whose rows a delta gives, and those rows."""
    if table in delta.weights:
        places = np.flatnonzero((ids >= 0) & (ids < len(delta.weights[table])))
        return places, delta.weights[table][ids[places]]
    if table not in delta.rows:
        return ids[:0], 0
    places, hits = _find(ids, delta.rows[table].ids)
    return places[hits], delta.rows[table].values[hits]


def _pool(bag: Bag, name: str, values: Arrays, take: Take) -> Array:
    ids = values[name + BAG_IDS]
    taken = (values[name + BAG_PRESENT] & ~np.isin(ids, bag.padding))[:, :, None]
    rows = take(bag.table, ids) * values[name + BAG_SCALES][:, :, None]
    pooled = rows.max(1, where=taken, initial=-np.inf) if bag.mode == "max" else rows.sum(1, where=taken)
    if bag.mode == "mean":
        pooled /= np.maximum(taken.sum(1), 1)
    return np.where(taken.any(1), pooled, np.float32(bag.empty))
