"""A model whose tables are in a remote store: a namespace's base, with deltas laid over it. It reads no table.

Replicas start from one, and `freshrank sync` uses one to work out what a step writes.
"""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy as np
import onnx

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.format import container
from freshrank.checkpoints.format.commit import Commit
from freshrank.checkpoints.format.features import feature_schema
from freshrank.checkpoints.format.remote import Point, Record, dense_name, record_folder
from freshrank.checkpoints.format.schema import graph_of
from freshrank.checkpoints.storage.store import Store
from freshrank.remote.namespace import Namespace
from session_group.delta import (
    Delta,
    TensorType,
    Vocabulary,
    check_delta,
    check_key_kind,
    check_keys,
    key_codes,
    nearest,
)
from session_group.errors import DeltaError
from session_group.features.records import RECORDS, changed_records
from session_group.graph.export import Export
from session_group.graph.lookups import Lookups
from session_group.stored import Fetched, Stored
from session_group.tables.changes import key_changes, row_changes
from session_group.tables.formats import PLAIN, RowFormat
from session_group.tables.keys import NO_ROW
from session_group.tables.remote.batch_rows import read_keys, read_values
from session_group.tables.remote.source import RemoteSource
from session_group.tables.remote.spaces import KEY_FORMAT, Space
from session_group.tables.remote.version import RemoteVersion
from session_group.tensors import DTYPES, Array, quote

_GRAPH, _WEIGHTS = "graph", "weights/"


class _NoFields(msgspec.Struct):
    pass


def write_dense(folder: Store, version: int, model: onnx.ModelProto, weights: Mapping[str, Array]) -> None:
    """A file of that name has the same contents, so one that is there stays."""
    tensors = {_WEIGHTS + weight: values for weight, values in weights.items()}
    tensors[_GRAPH] = np.frombuffer(model.SerializeToString(deterministic=True), np.uint8)
    folder.create(dense_name(version), container.seal(_NoFields(), container.lay_out(tensors)))


def magnitude(values: Array) -> float:
    """The largest, where NaN and infinity count as the greatest float."""
    largest = float(np.maximum(values.max(initial=0), -values.min(initial=0))) if values.dtype.kind == "f" else 0.0
    return largest if math.isfinite(largest) else float(np.finfo(np.float64).max)


class RemoteModel:
    """It starts at one of the record's bases, and is right to read from once it has reached the record's target.

    From an earlier base than the last, its dense weights are ahead until it has passed the last.
    """

    def __init__(self, store: Store, record: Record, namespace: Namespace, start: Point) -> None:
        store, name = record_folder(store, record.namespace), dense_name(record.dense)
        data, where = store.read(name), f"{store}/{name}"
        tensors = container.read_tensors(data, container.read_head(data, where), where)
        self.model = onnx.ModelProto.FromString(tensors.pop(_GRAPH).tobytes())
        self.dense = {weight.removeprefix(_WEIGHTS): values for weight, values in tensors.items()}
        self.record, self.features, self.dense_changed = record, feature_schema(self.model), False
        self.number, self.content_id = start.version, start.content_id
        self.rows = dict(zip(record.tables, start.sizes, strict=False))
        self.keys = dict(zip(record.vocabularies, start.sizes[len(record.tables) :], strict=True))
        self.largest = {name: table.largest for name, table in record.tables.items()}
        self.formats = {
            name: RowFormat(PLAIN, TensorType(DTYPES[table.datatype], table.row_shape))
            for name, table in record.tables.items()
        }
        spaces = [Space(name, row) for name, row in self.formats.items()]
        spaces += [Space(name, KEY_FORMAT, one.buckets) for name, one in record.vocabularies.items()]
        source = RemoteSource(namespace, spaces, start.version)
        self.version = RemoteVersion(source, (start.version,), record.target.version)

    @property
    def point(self) -> Point:
        return Point(self.number, self.content_id, (*self.rows.values(), *self.keys.values()))

    def apply(self, commit: Commit) -> None:
        """Raises, and stays as it was, if the delta does not fit."""
        if (commit.kind, commit.parent, commit.parent_id) != ("delta", self.number, self.content_id):
            raise CheckpointError(f"version {commit.version} or its parent changed while it was read")
        try:
            delta = self._checked(commit.delta)
        except DeltaError as error:
            raise DeltaError(f"version {commit.version}: {error}") from error
        rows = row_changes(delta, self.formats, self.rows)
        keys = {name: key_changes(change) for name, change in delta.keys.items()}
        self.version = self.version.after(commit.version, rows, keys)
        self.number, self.content_id = commit.version, commit.content_id
        for name, change in rows.items():
            values = delta.rows[name].values if name in delta.rows else delta.weights[name]
            self.rows[name], self.largest[name] = change.size, max(self.largest[name], magnitude(values))
        for name, moved in delta.keys.items():
            self.keys[name] += len(moved.added) - len(moved.removed)
        for name in self.dense.keys() & {*delta.rows, *delta.weights}:
            self.dense[name], self.dense_changed = np.array(delta.weights.get(name, self.dense[name])), True
            if name in delta.rows:
                self.dense[name][delta.rows[name].ids] = delta.rows[name].values

    def export(self) -> Export:
        """Its tables are read from the store when they are needed."""
        tensors: dict[str, Stored | Array] = dict(self.dense)
        for space, (name, row) in enumerate(self.formats.items()):
            get = partial(_rows, self.version, space, row.row)
            shape, bad_values = (self.rows[name], *row.row.shape), self.record.tables[name].bad_values
            tensors[name] = Fetched(Path(), 0, row.row.dtype, shape, get, self.largest[name], bad_values)
        return Export(self.model, tensors, ())

    def vocabulary(self, name: str, wanted: list[Array]) -> Vocabulary:
        """With only a few keys: the record's sample and the `wanted` ones, as far as this version has them."""
        described = self.record.vocabularies[name]
        kind, fitting = (object, "OUS") if described.kind == "string" else (np.int64, "iu")
        parts = [keys.ravel().astype(kind) for keys in wanted if keys.dtype.kind in fitting]
        keys = np.concatenate([np.array(described.sample, kind), *parts])
        codes, firsts = np.unique(key_codes(keys), return_index=True)
        rows = read_keys(self.version, name, codes)
        return Vocabulary(described.inputs, described.kind, keys[firsts[rows != NO_ROW]], rows[rows != NO_ROW])

    @cached_property
    def _fixed_sizes(self) -> dict[str, str]:
        return Lookups(graph_of(self.export())).fixed_sizes()

    def _checked(self, delta: Delta) -> Delta:
        """A feature set's columns become its records."""
        if self.features:
            read = partial(read_values, self.version, 0)
            delta = Delta({RECORDS: changed_records(self.features, delta, self.rows[RECORDS], read)}, {}, delta.keys)
        else:
            types = self.export().types()
            grows = any(name in types and (one.size,) != types[name].shape[:1] for name, one in delta.rows.items())
            check_delta(delta, types, self._fixed_sizes if grows else {})
        sizes = {name: len(values) for name, values in self.dense.items() if values.ndim} | self.rows
        sizes.update((name, change.size) for name, change in delta.rows.items())
        for name, change in delta.keys.items():
            if (described := self.record.vocabularies.get(name)) is None:
                raise DeltaError(f"the model has no vocabulary {quote(name)}; {nearest(name, self.keys)}")
            check_key_kind(name, change, described.kind)
            check_keys(name, change, min(sizes[table] for table in described.tables))
        return delta


def _rows(version: RemoteVersion, space: int, row: TensorType, ids: Array) -> Array:
    return read_values(version, space, ids).view(row.dtype).reshape(len(ids), *row.shape)
