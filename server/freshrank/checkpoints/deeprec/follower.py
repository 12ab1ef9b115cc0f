"""Turns each checkpoint of a DeepRec trainer into one version, and remembers how far it has got."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from freshrank.checkpoints.deeprec.dense import changed_weights, export_of, weights_id
from freshrank.checkpoints.deeprec.saved import (
    Checkpoint,
    NotReadyError,
    Opener,
    TensorFlowTensors,
    Variables,
    find_checkpoints,
)
from freshrank.checkpoints.deeprec.whole import find_tables, publish_whole
from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.keybook import Keybook
from freshrank.checkpoints.publishing.compaction import staging
from freshrank.checkpoints.publishing.difference import MAX_DIFFERENCE_BYTES, bits
from freshrank.checkpoints.publishing.matching import match
from freshrank.checkpoints.publishing.publisher import Publisher
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.repository import DAMAGE, ModelFolder
from freshrank.checkpoints.storage.local import file_errors
from freshrank.checkpoints.storage.location import open_store
from session_group.errors import DeltaError, ModelError
from session_group.graph.export import Export, read_export
from session_group.tensors import Array

POSITION = "deeprec.json"
_MAX_POSITION_BYTES = 2**24
_log = logging.getLogger("freshrank.publisher")
_Rows = tuple[Array, Array]  # keys and their values


class Position(msgspec.Struct, frozen=True):
    """The last checkpoint that was published. It is written after its version, so a crash can only repeat one."""

    version: int
    step: int
    full_step: int
    full_id: str
    dense_id: str  # of the checkpoint's dense weights
    weights_id: str  # of the version's
    variables: dict[str, str]  # as they were given
    tables: dict[str, str]  # each table's variable, by the name that the table has in the version


class Follower:
    """`variables` maps the export's tables, or their inputs, to embedding variables. For one thread at a time."""

    def __init__(
        self,
        checkpoints: Path,
        model_folder: str | Path,
        variables: Mapping[str, str],
        opener: Opener = TensorFlowTensors,
    ) -> None:
        self._checkpoints, self._variables, self._opener = checkpoints, dict(variables), opener
        self._folder = ModelFolder(open_store(model_folder))
        # The exports' own rows are often equal, and must not be taken for copies of one table.
        self._publisher = Publisher(model_folder, untied=True)
        self._position = self._read_position()
        self._served, _ = self._read_published()
        self._last_rows: dict[str, _Rows] = {}  # of the last incremental checkpoint, if that was published as a delta
        self._dense_id = lru_cache(256)(lambda checkpoint: Variables(checkpoint, opener).dense_id())

    def catch_up(self) -> Iterator[tuple[Checkpoint, int]]:
        """Publishes what is new, and gives each checkpoint with its version.

        One that is not ready is passed over, since a later one holds its rows. If the newest is not, it then raises
        NotReadyError.
        """
        with file_errors(self._checkpoints):
            found = find_checkpoints(self._checkpoints)
        for checkpoint in self._pending(found):
            try:
                yield checkpoint, self._publish(found[0], checkpoint)
            except NotReadyError:
                if checkpoint == found[-1]:
                    raise
            except DeltaError as error:
                raise DeltaError(f"{checkpoint.prefix}: {error}") from error

    def close(self) -> None:
        self._publisher.close()

    def _pending(self, found: list[Checkpoint]) -> list[Checkpoint]:
        position, full = self._position, found[0]
        if position is None:
            return found
        if full.step < position.full_step:
            raise NotReadyError(
                f"{full.prefix} is older than the full checkpoint of step {position.full_step}, which was published; "
                f"to go back to it, delete {self._folder.store}/{POSITION} and start again"
            )
        if full.content_id == position.full_id and position.variables == self._variables:
            return [checkpoint for checkpoint in found if checkpoint.step > position.step]
        return [checkpoint for checkpoint in found if checkpoint.step >= position.step] or found

    def _publish(self, full: Checkpoint, checkpoint: Checkpoint) -> int:
        dense_id, last, served = self._dense_id(checkpoint), self._position, self._served
        export, tables = self._export(checkpoint, dense_id)
        variables, version = Variables(checkpoint, self._opener), None
        if last and served and (last.version, last.full_id) == (self._publisher.version, full.content_id):
            weights = changed_weights(served, last.tables, export, tables)
            if weights is not None and checkpoint.incremental:
                version = self._publish_delta(served, last.tables, variables, weights)
        if version is None:
            layers = [Variables(full, self._opener), variables] if checkpoint.incremental else [variables]
            version = publish_whole(self._publisher, export, tables, layers, self._read_published()[1])
            self._served, self._last_rows = self._read_published()[0], {}
        if self._served is None:
            raise CheckpointError(f"version {version} of {self._folder.store} cannot be read back")
        tables = {name: tables[source] for name, source in match(self._served.model, export.model) if source in tables}
        ids = full.content_id, dense_id, weights_id(self._served, tables)
        self._save(Position(version, checkpoint.step, full.step, *ids, self._variables, tables))
        return version

    def _export(self, checkpoint: Checkpoint, dense_id: str) -> tuple[Export, dict[str, str]]:
        """The graph and the dense weights that go with a checkpoint, and the variable of each table."""
        if checkpoint.export.exists():
            try:
                export = read_export(checkpoint.export)
            except ModelError as error:
                raise NotReadyError(str(error)) from error
            return export, find_tables(export, self._variables)
        last, served = self._position, self._served
        if last is None or served is None or last.variables != self._variables:
            raise NotReadyError(f"there is no export {checkpoint.export} to take the graph and the dense weights from")
        if (dense_id, weights_id(served, last.tables)) != (last.dense_id, last.weights_id):
            raise NotReadyError(f"the dense weights have changed, and there is no export {checkpoint.export}")
        return served, last.tables

    def _publish_delta(
        self, served: Export, tables: Mapping[str, str], variables: Variables, weights: dict[str, Array]
    ) -> int | None:
        """None if the change is too large for one."""
        rows = {}
        for table, variable in tables.items():
            if parts := list(variables.rows(variable, served.tensors[table].shape[1:])):
                keys, values = map(np.concatenate, zip(*parts, strict=True))
                order = np.argsort(keys)
                rows[table] = keys[order], values[order]
        changed = {table: _changed(pair, self._last_rows.get(table)) for table, pair in rows.items()}
        arrays = [*weights.values(), *(array for pair in changed.values() for array in pair)]
        if sum(array.nbytes for array in arrays) > MAX_DIFFERENCE_BYTES:
            return None
        version = self._publisher.update(changed, weights=weights)
        served.tensors.update(weights)
        self._last_rows = rows
        return version

    def _read_published(self) -> tuple[Export | None, dict[str, Keybook]]:
        def read(listing: Listing) -> tuple[Export | None, dict[str, Keybook]]:
            if self._publisher.version is None:
                return None, {}
            with self._folder.replay(listing, self._publisher.version) as replay:
                return export_of(replay), replay.schema.books

        try:
            return self._folder.read(read)
        except DAMAGE as error:
            _log.warning("the newest version cannot be read, so the next one will be full: %s", error)
            return None, {}

    def _read_position(self) -> Position | None:
        store = self._folder.store
        with suppress(MissingError):
            try:
                position = msgspec.json.decode(store.read(POSITION, _MAX_POSITION_BYTES), type=Position)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise CheckpointError(f"{store}/{POSITION} is damaged ({error}); delete it to start again") from error
            if position.version <= (self._publisher.version or 0):  # or the versions were deleted without it
                return position
        return None

    def _save(self, position: Position) -> None:
        store = self._folder.store
        with staging(store) as folder, file_errors(path := Path(folder, POSITION)):
            path.write_bytes(msgspec.json.encode(position))
            store.put_file(POSITION, path)
        self._position = position


def _changed(rows: _Rows, before: _Rows | None) -> _Rows:
    """Each incremental checkpoint repeats the rows of the one before. Both are sorted by key."""
    if before is None:
        return rows
    keys, values = rows
    places = np.searchsorted(before[0], keys).clip(max=len(before[0]) - 1)
    differs = (before[0][places] != keys) | (bits(before[1][places]) != bits(values)).any(axis=1)
    return keys[differs], values[differs]
