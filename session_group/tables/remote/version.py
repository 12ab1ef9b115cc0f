"""One version of the remote tables: the changes since its *floor*, which is a version that the store has absorbed.

A value that is not among the changes is the same as at the floor. The store's value is that one exactly if the store
has reached the floor and the value's stamp is no newer. Every fetch checks both, so whatever happens to the store, a
read gives this version's values or fails.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from session_group.delta import Rows
from session_group.native import MATRIX, kernel
from session_group.tables.formats import RowFormat
from session_group.tables.keys import KeyRows
from session_group.tables.remote import hot_rows
from session_group.tables.remote.entries import ID, SPACE, STAMP, Layer, entries_for, hash_of, values_of
from session_group.tables.remote.source import CACHE, READ_FLOOR, WRITE_FLOOR, RemoteSource
from session_group.tensors import Array

_LAYER_RATIO = 4  # each layer is at least this much larger than the one above it
_EVICTED_AT_ONCE = 2048


class RemoteVersion:
    """It never changes, and any thread may read it.

    Args:
        path: The numbers of the floor, of each delta since, and so last of this version.
        trusted: The newest stamp that is known to be on that path, since the store was on its way there.
        layers: The changes, newest first.
    """

    def __init__(self, source: RemoteSource, path: tuple[int, ...], trusted: int, layers: Sequence[Layer] = ()) -> None:
        self.source, self.path, self.trusted, self.layers = source, path, max(trusted, path[0]), layers
        self.floor = path[0]
        self.described = np.array([layer.described for layer in layers], np.int64).reshape(-1, 3)

    @property
    def changed_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def after(self, number: int, rows: Mapping[str, Rows], keys: Mapping[str, KeyRows]) -> "RemoteVersion":
        """Its child. Rows are in their tables' formats, and include all that a table gains."""
        source = self.source
        parts = [(source.tables[name], one.ids, np.ascontiguousarray(one.values)) for name, one in rows.items()]
        parts += [(source.vocabularies[name], one.keys[::-1], one.rows[::-1].copy()) for name, one in keys.items()]
        entries = [entries_for(space, ids, number, values) for space, ids, values in parts if len(ids)]
        layers = [Layer(entries, source.widths)] if entries else []
        return RemoteVersion(source, (*self.path, number), self.trusted, [*layers, *self.merged().layers])

    def merged(self) -> "RemoteVersion":
        """The same, with its newest layer merged into those of a like size. Done early, it saves `after` the time."""
        count = taken = 0
        for layer in self.layers:
            if count and count * _LAYER_RATIO <= len(layer.entries):
                break
            count, taken = count + len(layer.entries), taken + 1
        if taken < 2:
            return self
        top = Layer([layer.entries for layer in self.layers[:taken]], self.source.widths, self.floor)
        return RemoteVersion(self.source, self.path, self.trusted, [top, *self.layers[taken:]])

    def changes(self) -> Iterator[tuple[int, Array, Array, Array]]:
        """Each space that has changed since the floor: its number, and the ids, stamps and values."""
        if self.layers:
            merged = Layer([layer.entries for layer in self.layers], self.source.widths, self.floor)
            entries = merged.entries[np.argsort(merged.entries[:, SPACE], kind="stable")]
            spaces, starts = np.unique(entries[:, SPACE], return_index=True)
            for space, own in zip(spaces.tolist(), np.split(entries, starts)[1:], strict=True):
                yield space, own[:, ID], own[:, STAMP], values_of(own, self.source.widths[space])

    def for_serving(
        self, formats: Mapping[str, RowFormat], rows: Mapping[str, int], keys: Mapping[str, int], cache_bytes: int
    ) -> "RemoteVersion":
        """The same version with a cache of its own, for the tables in `formats` and for all keys.

        `rows` and `keys` say about how many each table and vocabulary has.
        """
        plain = self.source.spaces
        served = [bool(space.buckets) or space.name in formats for space in plain]
        spaces = [one if one.buckets else one._replace(format=formats.get(one.name, one.format)) for one in plain]
        counts = [(keys if space.buckets else rows).get(space.name, 0) for space in spaces]
        source = RemoteSource(self.source.base, spaces, self.floor, cache_bytes, counts)
        parts = [
            (space, ids, stamps, spaces[space].format.encode(values.view(plain[space].format.row.dtype)))
            for space, ids, stamps, values in self.changes()
            if served[space]
        ]
        layers = [Layer([entries_for(*part) for part in parts], source.widths)] if parts else []
        return RemoteVersion(source, self.path, self.trusted, layers)


def raise_floor(versions: Sequence[RemoteVersion], floor: int) -> list[RemoteVersion]:
    """The same versions without the changes that the store has absorbed. The last of them must descend from `floor`.

    Any that does not stays as it is, and no longer uses the cache. The same goes for the reads that are under way.
    """
    source, before = versions[-1].source, versions[-1].floor
    moving = [version for version in versions if version.floor == before and floor in version.path]
    source.state[WRITE_FLOOR] = -1
    for layer in {layer for version in moving for layer in version.layers}:
        absorbed = layer.entries[(layer.entries[:, STAMP] > before) & (layer.entries[:, STAMP] <= floor)]
        for start in range(0, len(absorbed), _EVICTED_AT_ONCE):
            _evict(absorbed[start : start + _EVICTED_AT_ONCE], source.described)
    moved = {
        version: RemoteVersion(
            source,
            version.path[version.path.index(floor) :],
            version.trusted,
            [layer for layer in version.layers if layer.last_stamp > floor],
        )
        for version in moving
    }
    source.state[[READ_FLOOR, WRITE_FLOOR]] = floor
    return [moved.get(version, version) for version in versions]


@kernel(MATRIX, MATRIX, release_gil=False)
def _evict(entries: Array, spaces: Array) -> None:
    for entry in entries:
        if spaces[entry[SPACE], CACHE]:
            hot_rows.evict(spaces[entry[SPACE], CACHE], entry[SPACE], entry[ID], hash_of(entry[SPACE], entry[ID]))
