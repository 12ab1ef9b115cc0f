"""Keeps a remote store's base of one folder's history, a model's or a feature set's, as far forward as is safe.

Each round works from the records and the markers alone, so the next one finishes whatever an earlier one left.
"""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import json, structs

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.format.remote import (
    REMOTE,
    Point,
    Record,
    dense_name,
    newest_number,
    read_records,
    record_folder,
    record_name,
)
from freshrank.checkpoints.reading.ancestry import Ancestry
from freshrank.checkpoints.reading.replay import Replay
from freshrank.checkpoints.reading.repository import DAMAGE, Listing, ModelFolder
from freshrank.checkpoints.storage.scratch import scratch_folder
from freshrank.remote.leases import Leases
from freshrank.remote.namespace import NOT_FILLED, LostWritesError, Marker, Namespace, choose_partitions
from freshrank.remote.remote_model import RemoteModel, write_dense
from freshrank.remote.valkey import Valkey
from freshrank.remote.writing import Contents, Fill, Progress, write_step
from session_group.errors import RemoteError

_log = logging.getLogger("freshrank.sync")
_STEP_BYTES = 2**26  # of changes, after which a step takes no further delta
_KEPT_BASES = 32  # from which a partition that has lost writes can catch up without a fill
_REWRITTEN_S = 24 * 3600  # an unchanged record, so that compaction goes on heeding it


class _OvertakenError(RemoteError):
    """A namespace is ahead of the record."""


class Sync:
    """`confirm` raises unless this is still the only writer."""

    def __init__(
        self,
        folder: ModelFolder,
        valkey: Valkey,
        lag: int,
        confirm: Callable[[], None] = lambda: None,
        progress: Progress = lambda *_: None,
        leases: Leases | None = None,
    ) -> None:
        self._folder, self._store, self._valkey, self._lag = folder, folder.store, valkey, lag
        self._confirm, self._progress, self._leases = confirm, progress, leases or Leases()
        self._ancestry, self._records = Ancestry(folder), dict[str, Record]()
        self._namespaces: dict[str, Namespace] = {}
        self.warning = ""  # about a delta that the base cannot pass

    def run(self) -> int:
        """Goes as far as it can for now, and returns the base that the version to serve descends from."""
        listing = self._folder.list()
        if not listing.versions:
            raise CheckpointError(f"{self._store} holds no version; name one model's folder")
        self._confirm()
        self._records, self.warning = read_records(self._store, listing.view, self._records), ""
        newest = self._wanted(listing)
        ours = [record for record in list(self._records.values()) if self._is_ours(record)]
        usable = [record for record in ours if not record.retired and self._can_reach(listing, record, newest)]
        record = max(usable, key=lambda one: (not one.crowded, one.target.version), default=None)
        for unfinished in [one for one in ours if not one.bases and one is not record]:
            self._remove(unfinished)  # first, since the room may be needed
        others = [one for one in ours if one.bases and (one is not record or one.crowded)]
        try:
            if record is None or record.crowded:
                record = self._begin(listing, newest, record)
            record = self._mend(listing, record)
        except DAMAGE:
            for other in others:  # replicas go on serving from these
                self._keep_whole(listing, other)
            raise
        before = None
        while record is not before:
            before, record = record, self._step(listing, record, self._next_deltas(listing, record, newest, others))
        if time.time() - record.time > _REWRITTEN_S:
            record = self._save(record)
        for other in others:
            self._wind_down(listing, other, record.target)
        return record.target.version

    def _wanted(self, listing: Listing) -> int:
        """The newest readable version or, of those that config.pbtxt names, the first that leads to the last."""
        chosen = sorted(listing.choice.versions.intersection(listing.versions))
        for version in chosen:
            with suppress(CheckpointError):
                point = Point(version, self._folder.content_id(listing, version))
                if self._since(listing, chosen[-1], point) is not None:
                    return version
        for version in listing.versions[:0:-1]:
            with suppress(CheckpointError):
                self._folder.content_id(listing, version)
                return version
        return listing.versions[0]

    def _namespace(self, record: Record) -> Namespace:
        if record.namespace not in self._namespaces:
            self._namespaces[record.namespace] = Namespace(self._valkey, record.namespace, record.partitions)
        return self._namespaces[record.namespace]

    def _is_ours(self, record: Record) -> bool:
        """Other records are of another store. One whose namespace has gone on without it is given up."""
        try:
            return any(self._markers(record)) or record.store == self._valkey.name
        except _OvertakenError:
            if not self._is_newest(record):
                raise
            _log.warning(
                "namespace %s is written from another copy of this folder, and is left alone", record.namespace
            )
            self._forget(record)
            return False

    def _markers(self, record: Record) -> list[Marker | None]:
        markers = self._namespace(record).markers()
        if any(marker and marker.target > record.target.version for marker in markers):
            raise _OvertakenError(f"another `freshrank sync` has written to {self._valkey.name}")
        return markers

    def _since(self, listing: Listing, version: int, point: Point) -> list[int] | None:
        return self._ancestry.since(listing, version, point.version, point.content_id)

    def _can_reach(self, listing: Listing, record: Record, version: int) -> bool:
        """Whether a version descends from its target, by commits that are all still there."""
        start = record.bases[-1] if record.bases else record.target
        if start.version not in listing.versions or self._since(listing, record.target.version, start) is None:
            return False
        return self._since(listing, version, record.target) is not None

    def _begin(self, listing: Listing, newest: int, crowded: Record | None) -> Record:
        """A new namespace. One that replaces a crowded one starts where that is, so that every replica can move."""
        if crowded:
            version = crowded.target.version
        else:
            chain = self._folder.chain(listing, newest, longest=True)
            version = [chain.base, *chain.deltas][-self._lag - 1 :][0]
        record = Record(
            namespace=secrets.token_hex(6),
            number=0,
            time=0,
            store=self._valkey.name,
            partitions=choose_partitions(self._valkey),
            target=Point(version, self._folder.content_id(listing, version)),
        )
        return self._save(record)

    def _mend(self, listing: Listing, record: Record) -> Record:
        """Fills the partitions that no step could bring to the target. In a new namespace those are all."""
        namespace, target = self._namespace(record), record.target.version
        found, lost = self._markers(record), namespace.reported_lost()
        behind = {marker.base for marker in found if marker} - {target}
        sound = {target} | {
            one.version for one in record.bases if one.version in behind and self._is_kept(listing, record, one)
        }
        markers = {}
        for partition, marker in enumerate(found):
            if marker is None or marker.base not in sound:
                resumed = marker and (marker.base, marker.target) == (NOT_FILLED, target)
                markers[partition] = marker if marker and resumed else Marker(NOT_FILLED, target)
            elif partition in lost:
                markers[partition] = Marker(marker.base, target)  # replicas go on reading the rest of it
            elif not record.bases:
                markers[partition] = Marker(target, target, filled=2**62)  # only its record is still to be written
        if not markers:
            return record
        if record.bases:
            _log.warning("the store has lost values of %s, so version %d is written again", self._store, target)
            self._leases.in_doubt = True
        self._confirm()
        with scratch_folder() as scratch, self._folder.replay(listing, target, scratch) as replay:
            if replay.content_id != record.target.content_id:
                raise CheckpointError(f"version {target} of {self._store} changed while it was read")
            contents = Fill(namespace, markers, replay, self._progress).run(record.vocabularies)
            record = record if record.bases else self._first_base(record, replay, contents)
        namespace.forget_lost(markers)
        return record

    def _is_kept(self, listing: Listing, record: Record, base: Point) -> bool:
        deltas = self._since(listing, record.target.version, base)
        return deltas is not None and listing.commits.issuperset(deltas)

    def _first_base(self, record: Record, replay: Replay, contents: Contents) -> Record:
        schema, base = replay.schema, structs.replace(record.target, sizes=contents.sizes)
        dense = {
            name: replay.rows(name, 0, (*shape, 1)[0]).reshape(shape)
            for name, (_, shape) in schema.types.items()
            if name not in contents.tables and not schema.features
        }
        write_dense(record_folder(self._store, record.namespace), base.version, replay.model, dense)
        found = {"tables": contents.tables, "vocabularies": contents.vocabularies}
        return self._save(record, target=base, bases=(base,), dense=base.version, **found)

    def _step(self, listing: Listing, record: Record, onward: list[int]) -> Record:
        """Finishes the step that is recorded, or else goes `onward`. Returns the same record if there is no step."""
        namespace = self._namespace(record)
        found = [marker.base if marker else NOT_FILLED for marker in self._markers(record)]
        oldest = min(record.bases[-1].version, *found)
        if (start := next((base for base in record.bases if base.version == oldest), None)) is None:
            raise LostWritesError(f"the remote store {self._valkey.name} has lost writes")
        is_next = oldest == record.target.version
        deltas = onward if is_next else self._since(listing, record.target.version, start)
        if not deltas:
            return record
        self._confirm()
        model = RemoteModel(self._store, record, namespace, start)
        for version in deltas:
            try:
                model.apply(self._folder.read_commit(version))
            except DAMAGE as error:
                if not is_next:
                    raise
                self.warning = f"the base of {self._store} stays before version {version}: {error}"
                break
            if is_next and model.version.changed_bytes > _STEP_BYTES:
                break
        if model.number == oldest:
            return record
        record = self._save(record, target=model.point)
        markers = {n: Marker(base, model.number) for n, base in enumerate(found) if base < model.number}
        crowded = write_step(namespace, markers, model.version) or record.crowded
        if model.dense_changed:
            write_dense(record_folder(self._store, record.namespace), model.number, model.model, model.dense)
        return self._save(
            record,
            bases=(*[base for base in record.bases if base.version < model.number], model.point)[-_KEPT_BASES:],
            dense=model.number if model.dense_changed else record.dense,
            tables={name: structs.replace(one, largest=model.largest[name]) for name, one in record.tables.items()},
            crowded=crowded,
        )

    def _next_deltas(self, listing: Listing, record: Record, newest: int, others: list[Record]) -> list[int]:
        """Up to the last common ancestor of the leased versions and of the one that is `lag` behind the newest."""
        deltas = self._since(listing, newest, record.target) or []
        deltas = deltas[: max(0, len(deltas) - self._lag)]
        for version in {version for one in (record, *others) if deltas for version in self._leased(one)}:
            if version > listing.highest:  # it has come since the listing, and may be on another branch
                listing = self._folder.list()
            if (own := self._since(listing, version, record.target)) is not None:  # else the base has left it already
                deltas = sorted(set(deltas).intersection(own))
        return deltas

    def _save(self, record: Record, **changes: Any) -> Record:
        """Of two writers only one can make the next record."""
        record = structs.replace(record, number=record.number + 1, time=time.time(), **changes)
        files = record_folder(self._store, record.namespace)
        if not (files.create(record_name(record.number), [json.encode(record)]) and self._is_newest(record)):
            raise RemoteError(f"another `freshrank sync` has written to {self._store}")
        before, self._records[record.namespace] = self._records.get(record.namespace), record
        old = [dense_name(before.dense)] if before and before.bases and before.dense != record.dense else []
        files.delete([record_name(record.number - 1), *old])
        return record

    def _is_newest(self, record: Record) -> bool:
        return newest_number(record_folder(self._store, record.namespace).view().names()) == record.number

    def _wind_down(self, listing: Listing, record: Record, successor: Point) -> None:
        """A namespace stays whole for replicas that hold a version which its successor cannot serve."""
        leased = self._leased(record)
        if not record.retired and all(self._since(listing, version, successor) is not None for version in leased):
            record = self._save(record, retired=True)  # replicas leave it, and none starts from it
        if not leased:
            self._remove(record)
        else:
            self._keep_whole(listing, record)

    def _keep_whole(self, listing: Listing, record: Record) -> None:
        if not record.retired:
            with suppress(*DAMAGE):
                self._step(listing, self._mend(listing, record), [])

    def _leased(self, record: Record) -> set[int]:
        """Raises if a replica follows another history, since a move would then take its rows away."""
        leases, listing = self._leases.versions(self._namespace(record)), self._folder.list()
        for version, content_id in leases:
            is_other = (
                content_id and version in listing.commits and self._folder.content_id(listing, version) != content_id
            )
            if is_other or version > listing.highest:
                raise CheckpointError(
                    f"a replica holds a version {version} that is not the one in {self._store}; if that folder is a "
                    f"copy, delete {REMOTE}/ from it and from its feature sets, so that it gets rows of its own"
                )
        return {version for version, _ in leases}

    def _remove(self, record: Record) -> None:
        self._namespace(record).remove()
        self._forget(record)

    def _forget(self, record: Record) -> None:
        self._store.delete([f"{REMOTE}/{record.namespace}"])
        del self._records[record.namespace], self._namespaces[record.namespace]
