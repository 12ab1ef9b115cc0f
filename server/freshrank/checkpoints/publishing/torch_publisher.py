"""Publishes a PyTorch module from its training loop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from freshrank.checkpoints.publishing.arrays import as_array, as_ids
from freshrank.checkpoints.publishing.compaction import KEEP_VERSIONS
from freshrank.checkpoints.publishing.difference import MAX_DIFFERENCE_BYTES, bits
from freshrank.checkpoints.publishing.key_changes import KeyChanges
from freshrank.checkpoints.publishing.torch_export import export_graph, state_of
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.replay import spans
from session_group.delta import Delta, Rows, TensorType, nearest
from session_group.errors import DeltaError
from session_group.graph.export import Export
from session_group.tensors import Array, Shape, quote


class TorchPublisher:
    """Exports the module's graph once, and from then on publishes what changed in its parameters and buffers.

    Changed rows are found by a 64-bit hash of each row, so the result is right for any optimiser and costs 8 bytes a
    row. Call it from the training thread, between steps.

    Args:
        model_folder: The model's own folder or `s3://` URL.
        model: A module whose `forward` takes the inputs by name, as one dict, or in order.
        example_inputs: Tensors by input name, with at least two rows.
        output_names: The default is "score", the keys of a returned dict, or "output_0" and so on.
        dynamic_axes: For an input, the axes whose size may vary. The default is the first.
        dynamo: False uses PyTorch's older, tracing exporter.
        keep_versions: How many versions automatic compaction keeps restorable. None turns it off.
        compaction_guards: Whether compaction first runs a server's guards, so as to keep the last good version.
    """

    def __init__(
        self,
        model_folder: str | Path,
        model: Any,
        example_inputs: Mapping[str, Any],
        *,
        output_names: Sequence[str] | None = None,
        dynamic_axes: Mapping[str, Sequence[int]] | None = None,
        dynamo: bool = True,
        keep_versions: int | None = KEEP_VERSIONS,
        compaction_guards: bool = True,
    ) -> None:
        # A tied parameter is exported once, so there are no copies to look for.
        self._writer = Writer(model_folder, keep_versions, untied=True, guards=compaction_guards)
        self._model = model
        self._options = dict(example_inputs), output_names, dynamic_axes or {}, dynamo
        self._graph: Export | None = None
        self._needed: list[str] = []
        self._shapes: dict[str, tuple[object, Shape]] = {}  # of the state, when the graph was made
        self._hashes: dict[str, Array] = {}  # of each row as last published; empty if that is not known
        self._keys = KeyChanges({}, {})
        self._exclusive = False  # once it has published, another writer's version is a conflict

    def publish(
        self,
        *,
        touched: Mapping[str, Any] | None = None,
        keys: Mapping[str, Any] | None = None,
        spare_rows: Mapping[str, Any] | None = None,
    ) -> int:
        """Publishes the module as it is now and returns the new version.

        Args:
            touched: For a table, the only rows to look at. Right only if the optimiser changes no other row.
            keys: As for `Publisher.publish`. A keyed model needs them every time.
            spare_rows: As for `Publisher.publish`.
        """
        state = state_of(self._model)
        shapes = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}
        if self._graph is None or shapes != self._shapes:
            self._graph, self._needed = export_graph(self._model, *self._options)
            self._shapes, self._hashes = shapes, {}
        state = {name: state[name] for name in self._needed}
        for name in touched or ():
            if name not in state:
                raise DeltaError(f"touched names {quote(name)}, which the model does not use; {nearest(name, state)}")
        spare_rows = spare_rows or {}
        if self._hashes and (version := self._publish_changes(state, touched or {}, keys, spare_rows)):
            return version
        arrays = {name: as_array(name, tensor) for name, tensor in state.items()}
        export = replace(self._graph, tensors=self._graph.tensors | arrays)
        version = self._writer.publish(export, keys, spare_rows, own_names=state, exclusive=self._exclusive).version
        self._exclusive, self._keys = True, KeyChanges(keys or {}, spare_rows)
        self._hashes = {name: _hash_all(np.atleast_1d(array)) for name, array in arrays.items()}
        return version

    def resume(self, parent: int | None = None) -> int:
        """Goes on from `parent`, or else from the newest version that can be read, and returns that version.

        The next `publish` then sends all that differs between that version and the module.
        """
        self._hashes = {}
        return self._writer.resume(parent)

    def close(self) -> None:
        """Waits for a compaction in progress. The interpreter does the same before it exits."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _publish_changes(
        self,
        state: Mapping[str, Any],
        touched: Mapping[str, Any],
        keys: Mapping[str, Any] | None,
        spare_rows: Mapping[str, Any],
    ) -> int | None:
        """None if the whole module must be compared with the last version instead."""
        listing, head = self._writer.head()
        if (key_changes := self._keys.find(head.schema, keys, spare_rows)) is None:
            return None
        rows, weights, hashes, budget = {}, {}, {}, MAX_DIFFERENCE_BYTES
        for name, tensor in state.items():
            known, kind = self._hashes[name], head.schema.types[name]
            table = tensor.detach() if tensor.ndim else tensor.detach().reshape(1)
            ids = _touched(name, touched[name], len(known)) if name in touched else None
            now = _hash_all(table) if ids is None else _hash(as_array(name, table[ids]))
            differs = np.flatnonzero(now != (known if ids is None else known[ids])).astype(np.int64)
            if not len(differs):
                continue
            changed = differs if ids is None else ids[differs]
            hashes[name] = changed, now[differs]
            is_table = name in head.schema.lookups.tables or name in head.schema.lookups.nested_tables
            budget -= (len(changed) if is_table else len(known)) * math.prod(kind.shape[1:]) * kind.dtype.itemsize
            if budget < 0:
                return None
            if is_table:
                rows[name] = Rows(changed, as_array(name, table[changed]), len(known))
            else:
                weights[name] = as_array(name, tensor).copy()
        head.schema.check(delta := Delta(rows, weights, key_changes))
        version = self._writer.append(listing, head, delta, exported=bool(keys))
        self._keys.advance()
        for name, (changed, now) in hashes.items():
            self._hashes[name][changed] = now
        return version


def _touched(name: str, given: Any, size: int) -> Array:
    what = f"the touched rows of {quote(name)}"
    ids = np.unique(as_ids(what, as_array(what, list(given) if isinstance(given, set) else given).reshape(-1)))
    for row in ids[(ids < -size) | (ids >= size)][:1]:
        raise DeltaError(f"{what}: id {row} is outside the table (0-{size - 1})")
    return np.unique(ids % size)


def _hash_all(table: Any) -> Array:
    """In blocks, so that a table on a GPU is never on the host whole."""
    blocks = spans(TensorType(np.dtype(np.uint64), tuple(table.shape)))
    return np.concatenate([np.empty(0, np.uint64), *(_hash(as_array("table", table[a:b])) for a, b in blocks)])


def _hash(block: Array) -> Array:
    """A random linear form of each row's 32-bit words, modulo 2^64: it misses a change with a chance under 2^-32."""
    words = bits(block)
    words = words.view(np.uint32) if words.itemsize == 8 else words
    factors = np.random.default_rng(0).integers(0, 2**64, words.shape[1], np.uint64)
    hashes: Array = words.astype(np.uint64) @ factors
    return hashes
