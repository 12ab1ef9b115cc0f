"""Writes a namespace's values: all of one version in a fill, or the changes up to a later one in a step."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from freshrank.checkpoints.format.remote import RemoteTable, RemoteVocabulary
from freshrank.checkpoints.reading.replay import Replay
from freshrank.remote.namespace import NOT_FILLED, Marker, Namespace
from freshrank.remote.remote_model import magnitude
from session_group.delta import TensorType, count_bad_values, key_codes
from session_group.errors import ModelError
from session_group.features.records import RECORDS, read_records
from session_group.tables.remote.spaces import BUCKET_CODE, STAMP_BYTES, bucket_of
from session_group.tables.remote.version import RemoteVersion
from session_group.tensors import DTYPES, Array, datatype_of

Progress: TypeAlias = Callable[[int, int], None]  # the values that are done, and how many there are
MAX_SPACES = 2**16
_BLOCK_BYTES, _BLOCK_VALUES = 2**22, 2**15
_KEYS_A_BUCKET, _LEAST_BUCKETS, _CROWDED_KEYS = 4, 1024, 256
_SAMPLED_KEYS = 64


class Contents(NamedTuple):
    """What a fill found."""

    tables: dict[str, RemoteTable]
    vocabularies: dict[str, RemoteVocabulary]
    sizes: tuple[int, ...]


class Fill:
    """Writes one version into the partitions in `markers`, each from where its marker says that it has come."""

    def __init__(self, namespace: Namespace, markers: Mapping[int, Marker], replay: Replay, progress: Progress) -> None:
        self._namespace, self._markers, self._replay, self._progress = namespace, dict(markers), replay, progress
        self._stamp = next(iter(markers.values())).target
        self._done = self._total = 0

    def run(self, known: Mapping[str, RemoteVocabulary]) -> Contents:
        """Vocabularies that are `known` keep their number of buckets."""
        schema, tables, vocabularies = self._replay.schema, self._tables(), {}
        if len(tables) + len(schema.books) > MAX_SPACES:
            raise ModelError(f"a remote store can hold at most {MAX_SPACES} tables and vocabularies of one model")
        rows = {name: book.keyed_rows() for name, book in schema.books.items()}
        for name, book in schema.books.items():
            sample = book.keys_of(rows[name][:: len(rows[name]) // _SAMPLED_KEYS + 1]).tolist()
            buckets = max(_LEAST_BUCKETS, len(rows[name]) // _KEYS_A_BUCKET)
            addressed = (RECORDS,) if schema.features else book.tables
            vocabularies[name] = known.get(name) or RemoteVocabulary(
                book.inputs, book.kind, addressed, buckets, (*sample,)
            )
        sizes = [kind.shape[0] for kind, _ in tables.values()]
        self._total = sum(sizes) + sum(one.buckets for one in vocabularies.values())
        described = {name: self._write_table(space, *table) for space, (name, table) in enumerate(tables.items())}
        for space, (name, book) in enumerate(schema.books.items(), len(tables)):
            self._write_keys(space, key_codes(book.keys_of(rows[name])), rows[name], vocabularies[name].buckets)
        self._namespace.mark(dict.fromkeys(self._markers, Marker(self._stamp, self._stamp)))
        return Contents(described, vocabularies, (*sizes, *map(len, rows.values())))

    def _tables(self) -> dict[str, tuple[TensorType, Callable[[int, int], Array]]]:
        schema, read = self._replay.schema, self._replay.rows
        if features := schema.features:
            kind = TensorType(
                DTYPES["UINT8"], (schema.types[features.columns[0].table].shape[0], features.record_bytes)
            )
            return {RECORDS: (kind, partial(read_records, features, read))}
        return {name: (schema.types[name], partial(read, name)) for name in schema.lookups.only_looked_up()}

    def _write_table(self, space: int, kind: TensorType, read: Callable[[int, int], Array]) -> RemoteTable:
        largest, bad_values = 0.0, 0
        for start, stop in _blocks(kind.shape[0], math.prod(kind.shape[1:]) * kind.dtype.itemsize):
            values = read(start, stop)
            largest, bad_values = max(largest, magnitude(values)), bad_values + count_bad_values(values)
            self._write(space, start, _stamped(np.full(len(values), self._stamp), values))
        return RemoteTable(datatype_of(np.empty(0, kind.dtype)), kind.shape[1:], largest, bad_values)

    def _write_keys(self, space: int, codes: Array, rows: Array, buckets: int) -> None:
        order = np.argsort(numbers := bucket_of(codes, buckets))
        ends = np.concatenate([[0], np.bincount(numbers, None, buckets).cumsum()])
        stamp = self._stamp.to_bytes(STAMP_BYTES, "little")
        for start, stop in _blocks(buckets, 1):
            own, bounds = order[ends[start] : ends[stop]], ((ends[start : stop + 1] - ends[start]) * 24).tolist()
            data = np.stack([codes[own], rows[own], np.full(len(own), self._stamp)], axis=1).tobytes()
            self._write(space, start, [stamp + data[bounds[n] : bounds[n + 1]] for n in range(stop - start)])

    def _write(self, space: int, start: int, values: Array | list[bytes]) -> None:
        """A marker says that all earlier blocks are written, so the last one may be written again."""
        wanting = {n: one for n, one in self._markers.items() if one.filled < self._done + len(values)}
        if wanting:
            markers = {
                n: one._replace(filled=self._done if one.base == NOT_FILLED else 0) for n, one in wanting.items()
            }
            self._namespace.write(markers, space, np.arange(start, start + len(values)), values)
        self._done += len(values)
        self._progress(self._done, self._total)


def write_step(namespace: Namespace, markers: Mapping[int, Marker], version: RemoteVersion) -> bool:
    """Brings the partitions in `markers` to a version, and may be repeated. Returns whether a bucket is crowded."""
    crowded, target = False, version.path[-1]
    for space, ids, stamps, values in version.changes():
        for start, stop in _blocks(len(ids), values.shape[1]):
            block = ids[start:stop], stamps[start:stop], values[start:stop]
            if version.source.spaces[space].buckets:
                numbers, merged = _merged_buckets(namespace, version, space, *block)
                crowded |= max(map(len, merged)) > 24 * _CROWDED_KEYS
                namespace.write(markers, space, numbers, merged)
            else:
                namespace.write(markers, space, block[0], _stamped(*block[1:]))
    namespace.mark(dict.fromkeys(markers, Marker(target, target)))
    return crowded


def _merged_buckets(
    namespace: Namespace, version: RemoteVersion, space: int, codes: Array, stamps: Array, rows: Array
) -> tuple[Array, list[bytes]]:
    """The buckets that some keys are in, as they are to be. A key that is removed stays, with no row."""
    numbers = np.unique(homes := bucket_of(codes, version.source.spaces[space].buckets))
    order, stored = namespace.get(np.full(len(numbers), space), numbers, version.floor, math.inf)
    numbers = numbers[order]
    old = np.frombuffer(b"".join([bucket[STAMP_BYTES:] for bucket in stored]), np.int64).reshape(-1, 3)
    kept = ~np.isin(old[:, BUCKET_CODE], codes)
    keys = np.concatenate([old[kept], np.stack([codes, rows.view(np.int64).ravel(), stamps], axis=1)])
    homes = np.concatenate([numbers.repeat([len(bucket) // 24 for bucket in stored])[kept], homes])
    data, homes = keys[np.argsort(homes)].tobytes(), np.sort(homes)
    starts, stops = ((24 * homes.searchsorted(numbers, side)).tolist() for side in ("left", "right"))
    return numbers, [
        one[:STAMP_BYTES] + data[start:stop] for one, start, stop in zip(stored, starts, stops, strict=True)
    ]


def _blocks(count: int, value_bytes: int) -> Iterator[tuple[int, int]]:
    step = max(1, min(_BLOCK_VALUES, _BLOCK_BYTES // value_bytes))
    return ((start, min(count, start + step)) for start in range(0, count, step))


def _stamped(stamps: Array, values: Array) -> Array:
    parts = (np.ascontiguousarray(part).reshape(len(stamps), -1).view(np.uint8) for part in (stamps, values))
    return np.concatenate(list(parts), axis=1)
