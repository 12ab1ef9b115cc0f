"""The versions that a group holds, and how a delta makes the next one: check, write, prepare, guard."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from session_group.delta import (
    Delta,
    Keys,
    Rows,
    TensorType,
    Vocabulary,
    check_delta,
    check_key_kind,
    check_keys,
    key_codes,
    nearest,
)
from session_group.errors import DeltaError, ReplanError
from session_group.plan import Plan
from session_group.stored import Stored
from session_group.tables.budget import Budget
from session_group.tables.changes import key_changes, merge_keys, merge_rows, row_changes
from session_group.tables.keys import KeyRows
from session_group.tables.store import Memory, Store, Table
from session_group.tables.version import Version
from session_group.tensors import Array, quote
from session_group.versions.guards import Guards
from session_group.versions.precision_guard import PrecisionGuard

if TYPE_CHECKING:
    from session_group.tables.remote.version import RemoteVersion


class _Touched(NamedTuple):
    """What one epoch wrote, which a delta from an earlier parent must undo."""

    epoch: int
    rows: dict[str, Array]
    keys: dict[str, Array]


class History:
    """Used by the one thread that applies updates."""

    def __init__(
        self,
        plan: Plan,
        number: int,
        tensors: Mapping[str, Stored | Array],
        vocabularies: Mapping[str, Vocabulary],
        tables: Mapping[str, Table],
        memory: Memory,
        remote: "RemoteVersion | None" = None,
    ) -> None:
        """With `remote`, that holds all keys, and the rows of the tables whose home it is."""
        self._plan, self._formats = plan, {name: table.format for name, table in tables.items()}
        self._types = {name: TensorType(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        self._keyed = {
            name: (entry.kind, {table for source in entry.inputs for table in plan.keyed_tables[source]})
            for name, entry in vocabularies.items()
        }
        for name, entry in vocabularies.items():
            self._check_keys(name, Keys(entry.keys, entry.rows, entry.keys[:0]), self._types, {})
        keys = {name: KeyRows(key_codes(e.keys), np.array(e.rows, np.int64)) for name, e in vocabularies.items()}
        self.store = Store(tables, tensors, {} if remote else keys, memory)
        sources = {name: tensors[name] for name in plan.dense_sources()}
        Budget().check(2 * sum(tensor.nbytes for tensor in sources.values()), "the dense weights")
        originals = {name: t.read() if isinstance(t, Stored) else np.array(t) for name, t in sources.items()}
        self.bad_values = self.store.bad_values + sum(int(np.isnan(array).sum()) for array in originals.values())
        self.held = [
            Version(number, self.store.first, originals, self._derive(originals, originals, {}), remote=remote)
        ]
        self._touched: list[_Touched] = []
        self._precision = plan.lowering and PrecisionGuard(plan, plan.lowering, tensors, vocabularies, self.held[0])

    def extend(
        self, parent: Version, number: int, delta: Delta, guards: Guards, prepare: Callable[[Version], Any]
    ) -> Version:
        """Adds a version, or raises and leaves every held version as it was."""
        self._check(parent, delta)
        sizes = {name: size for name, (size, _) in self.store.sizes(parent.view).items()}
        new_rows = row_changes(delta, self._formats, sizes)
        new_keys, remote = {name: key_changes(change) for name, change in delta.keys.items()}, None
        if parent.remote:
            theirs = {name: change for name, change in new_rows.items() if self.store.tables[name].home.remote}
            remote, new_keys = parent.remote.after(number, theirs, new_keys), {}
            self.store.memory.ram.check_limit(remote.changed_bytes, "the rows changed since the remote store's base")
            new_rows.update((name, Rows(one.ids[:0], one.values[:0], one.size)) for name, one in theirs.items())
        rows, keys = self._undo(parent)
        rows.update((name, merge_rows(rows[name], one) if name in rows else one) for name, one in new_rows.items())
        keys.update((name, merge_keys(keys[name], one) if name in keys else one) for name, one in new_keys.items())
        try:
            view = self.store.write(parent.view, rows, keys)
            version = Version(number, view, parent.originals, parent.weights, parent.dense, remote=remote)
            if changed := self._dense_changes(parent, delta):
                version.originals = {**parent.originals, **changed}
                version.weights, version.dense = self._derive(version.originals, changed, parent.weights), None
            if self._precision:  # first, so that the guards score the version in the precision that it gets
                self._precision.check(parent, version, delta)
            version.item_stamp = view.epoch if self._changes_items(parent, version, delta) else parent.item_stamp
            guards.check(parent, version, delta)
            prepare(version)
        except BaseException:
            self.store.abort()
            raise
        self.store.commit()
        # Copied, since a slice of a commit's bytes would keep all of them.
        ids, codes = {n: c.ids.copy() for n, c in rows.items()}, {n: c.keys for n, c in keys.items()}
        self._touched.append(_Touched(view.epoch, ids, codes))
        self.held.append(version)
        return version

    def find(self, number: int) -> Version:
        return next(version for version in reversed(self.held) if version.number == number)

    def drop_all_but(self, numbers: Collection[int]) -> None:
        """The newest is always held, and so is any that a request is pinned to."""
        self.held = [v for v in self.held if v.number in numbers or v.pins or v is self.held[-1]]
        self.store.reclaim(self.held[0].view)
        if remote := self.held[-1].remote:
            self.held[-1].remote = remote.merged()
        self._touched = [touched for touched in self._touched if touched.epoch > self.held[0].view.epoch]

    def raise_floor(self, floor: int) -> None:
        """The remote store has absorbed this version, which the newest descends from."""
        from session_group.tables.remote.version import raise_floor

        moved = raise_floor([version.remote for version in self.held if version.remote], floor)
        for version, remote in zip(self.held, moved, strict=True):
            version.remote = remote

    def types(self, version: Version) -> dict[str, TensorType]:
        types = dict(self._types)
        for name in self._plan.tables:
            types[name] = TensorType(types[name].dtype, (self.store.size(version.view, name), *types[name].shape[1:]))
        return types

    def _changes_items(self, parent: Version, version: Version, delta: Delta) -> bool:
        if not (side := self._plan.items):
            return False
        # Any table that a candidate's ids reach, since those also decide which items of a catalogue are skipped.
        tables = {lookup.table for block in self._plan.blocks if block.side != "users" for lookup in block.lookups}
        tables.update(table for name in side.inputs for table in self._plan.keyed_tables.get(name, ()))
        changed = {*delta.rows, *delta.weights, *(table for name in delta.keys for table in self._keyed[name][1])}
        pairs = ((version.weights[name], parent.weights[name]) for name in side.item.dense.weights)
        return bool(tables & changed) or not all(new is old or np.array_equal(new, old) for new, old in pairs)

    def _check(self, parent: Version, delta: Delta) -> None:
        types = self.types(parent)
        check_delta(delta, types, self._plan.fixed_sizes)
        for name, keys in delta.keys.items():
            self._check_keys(name, keys, types, delta.rows)
        for name in (*delta.rows, *delta.weights):
            grows = name in delta.rows and delta.rows[name].size != types[name].shape[0]
            if name in self._plan.baked or (grows and (name in parent.originals or name not in self._plan.tables)):
                raise ReplanError(f"it changes {quote(name)}, which is part of the planned graph")

    def _check_keys(self, name: str, keys: Keys, types: Mapping[str, TensorType], rows: Mapping[str, Rows]) -> None:
        if name not in self._keyed:
            raise DeltaError(f"the model has no vocabulary {quote(name)}; {nearest(name, self._keyed)}")
        kind, tables = self._keyed[name]
        check_key_kind(name, keys, kind)
        check_keys(name, keys, min(rows[t].size if t in rows else types[t].shape[0] for t in tables))

    def _undo(self, parent: Version) -> tuple[dict[str, Rows], dict[str, KeyRows]]:
        """The parent's values for all that was written after it."""
        later = [touched for touched in self._touched if touched.epoch > parent.view.epoch]
        rows, keys = {}, {}
        for name in {name for touched in later for name in touched.rows}:
            size = self.store.size(parent.view, name)
            ids = _distinct([touched.rows[name] for touched in later if name in touched.rows])
            rows[name] = Rows(ids[ids < size], self.store.read(parent.view, name, ids[ids < size]), size)
        for name in {name for touched in later for name in touched.keys}:
            codes = _distinct([touched.keys[name] for touched in later if name in touched.keys])
            keys[name] = self.store.read_keys(parent.view, name, codes)
        return rows, keys

    def _dense_changes(self, parent: Version, delta: Delta) -> dict[str, Array]:
        changed = {name: np.array(values) for name, values in delta.weights.items() if name in parent.originals}
        for name in delta.rows.keys() & parent.originals.keys():
            changed[name] = parent.originals[name].copy()
            changed[name][delta.rows[name].ids] = delta.rows[name].values
        return changed

    def _derive(
        self, originals: Mapping[str, Array], changed: Collection[str], before: Mapping[str, Array]
    ) -> dict[str, Array]:
        return {
            name: rule.compute(originals[rule.source]) if rule.source in changed else before[name]
            for name, rule in self._plan.weights.items()
        }


def _distinct(parts: list[Array]) -> Array:
    """`np.unique` hashes, which for millions of values is many times slower than sorting."""
    ordered = np.sort(np.concatenate(parts))
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))
