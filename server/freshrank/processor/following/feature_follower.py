"""Follows one feature set's folder."""

import logging
import time
from collections import Counter
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.features import set_folder
from freshrank.checkpoints.reading.polling import IncrementalLister
from freshrank.checkpoints.reading.pruning import Prunable
from freshrank.checkpoints.reading.repository import Listing, ModelFolder
from freshrank.checkpoints.storage.store import Store
from freshrank.processor.following.refusals import NOT_SYNCED, Fault, Refusals, is_outage
from freshrank.processor.following.steps import DeadEnd, find_steps
from freshrank.processor.model import Model
from freshrank.service.status import FeatureStatus, Refusal
from session_group.errors import FreshrankError, RemoteError
from session_group.features.sets import FeatureSet
from session_group.machine import return_free_memory
from session_group.tensors import quote

if TYPE_CHECKING:
    from freshrank.processor.following.remote_features import RemoteFeatures
    from session_group.features.remote_sets import RemoteFeatureSet

RemotePlace: TypeAlias = tuple[str, int]  # a remote store's URL, and the bytes of the set's cache
_log = logging.getLogger(__name__)
_KEPT_REFUSALS = 16


class FeatureFollower:
    """Used by one thread at a time. A `StoreError` or a `RemoteError` from `poll` means: try later.

    Deltas are applied to the set in memory. A full version or a rollback is loaded whole, beside the one that serves.
    """

    def __init__(self, model: Model, store: Store, place: RemotePlace | None = None) -> None:
        self._model, self._folder, self._name = model, ModelFolder(store), store.name
        self._lister, self._refusals = IncrementalLister(self._folder), Refusals()
        self.wanted_place = place  # any thread may set it
        self._place: RemotePlace | None = None
        self._remote: RemoteFeatures | None = None
        self._is_stale = False  # the set that serves must be loaded again, in another place
        self._set: FeatureSet | RemoteFeatureSet | None = None
        self._content_id, self._problem = "", ""
        self._served_at: float | None = None
        self._lag_s: float | None = None
        self._updates, self._unknown_keys = 0, np.zeros(1, np.int64)
        self._refused: tuple[Refusal, ...] = ()
        self._refusal_counts: Counter[str] = Counter()

    @property
    def _newest(self) -> int:
        return self._set.newest.number if self._set else -1

    def poll(self) -> None:
        if self._set:
            self._set.reclaim()
        listing = self._lister.list()
        if (place := self.wanted_place) != self._place:
            self._move_to(place)
        if remote := self._remote:
            if remote.refresh(listing):
                self._refusals.forget(NOT_SYNCED)
            self._is_stale = self._is_stale or remote.has_left(self._set)
            if listing.versions and not self._is_stale:  # first too, since a delta reads the records that it changes
                remote.follow(listing, self._set, self._content_id)
        while not self._catch_up(listing):
            listing = self._folder.list()
        if remote and listing.versions:
            remote.follow(listing, None if self._is_stale else self._set, self._content_id)
            if (fault := self._refusals.fault(listing.versions[-1])) and fault.cause == NOT_SYNCED:
                raise RemoteError(remote.why_not_stored(listing.versions[-1]))
        gone = self._set and listing.versions[-1:] < [self._newest]
        self.report(
            f"version {self._newest} has gone from {self._folder.store} and goes on serving; "
            "only a version with a higher number replaces it"
            if gone
            else ""
        )

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def report(self, problem: str) -> None:
        problem = problem.encode(errors="replace").decode()
        if problem and problem != self._problem:
            _log.error("model %s, features %s: %s", quote(self._model.name), quote(self._name), problem)
        self._problem = problem

    def status(self) -> FeatureStatus:
        """Any thread may call it."""
        held = self._set
        version = held and held.newest
        return FeatureStatus(
            key=version.schema.key if version else self._name.encode(errors="replace").decode(),
            version=version.number if version else None,
            keys=version.count if version else 0,
            columns=tuple(column.name for column in version.schema.columns[1:]) if version else (),
            bytes=held.used_bytes if held else 0,
            served_at=self._served_at,
            update_lag_s=self._lag_s,
            updates=self._updates,
            unknown_keys=self._unknown_keys.item(),
            reason=self._problem,
            refusals=self._refused,
            refusal_counts=dict(self._refusal_counts),
        )

    def _move_to(self, place: RemotePlace | None) -> None:
        self.close()
        self._place, self._remote, self._is_stale, self._refusals = place, None, bool(self._set), Refusals()
        if place:
            from freshrank.processor.following import remote_features

            self._remote = remote_features.RemoteFeatures(self._folder.store, *place)

    def _catch_up(self, listing: Listing) -> bool:
        """Goes to the newest version that can be had. False if a compaction took files meanwhile."""
        self._refusals.begin(listing)
        before = Prunable(listing) if listing.versions[-1:] > [self._newest - self._is_stale] else None
        for version in reversed(listing.versions):
            if before is None or version <= self._newest - self._is_stale:
                break
            if not self._refusals.fault(version) and (failure := self._reach(listing, version)):
                if before.lost_by(self._folder.list()):
                    return False
                self._refuse(*failure)
        return True

    def _reach(self, listing: Listing, version: int) -> DeadEnd | None:
        self._refusals.stamp(version)
        held = {self._newest: self._content_id} if self._set and not self._is_stale else {}
        starts = self._remote.starts if self._remote else None
        steps = find_steps(self._folder, listing, version, held, self._refusals, starts)
        if isinstance(steps, DeadEnd):
            return steps
        read = [version]
        try:
            if self._remote and not steps.held:
                loaded, content_id = self._remote.open_set(listing, version, self._unknown_keys)
                self._serve(loaded, content_id, self._folder.header(listing, version).time)
            elif not steps.held:
                self._load(listing, version, read)
            for number in steps.deltas if steps.held else ():
                read.append(number)
                self._apply(number)
        except FreshrankError as error:
            if is_outage(self._folder.store, error):
                raise
            # An earlier version that was only read on the way may still load by itself.
            culprit = read[-1] if steps.held or not isinstance(error, MissingError) else version
            return DeadEnd(sorted({culprit, version}), Fault.of(culprit, error))
        return None

    def _load(self, listing: Listing, version: int, read: list[int]) -> None:
        with self._folder.replay(listing, version, reading=read.append) as replay:
            schema, types, books = replay.schema.features, replay.schema.types, replay.schema.books
            if schema is None or set_folder(schema.key) != self._name or schema.key not in books:
                raise CheckpointError(f"it is not a version of the features of {quote(self._name)}")
            read.append(version)
            size, keys = types[schema.columns[0].table].shape[0], books[schema.key].ledger().vocabulary
            loaded, content_id = (
                FeatureSet(version, schema, size, replay.rows, keys, self._unknown_keys),
                replay.content_id,
            )
        del replay, books, keys
        self._serve(loaded, content_id, self._folder.header(listing, version).time)
        _log.info("model %s serves version %d of features %s", quote(self._model.name), version, quote(schema.key))
        return_free_memory()

    def _apply(self, number: int) -> None:
        assert self._set
        commit = self._folder.read_commit(number)
        if (commit.kind, commit.parent, commit.parent_id) != ("delta", self._newest, self._content_id):
            raise CheckpointError(f"version {number} or its parent changed while it was read")
        self._set.apply(number, commit.delta)
        self._serve(self._set, commit.content_id, commit.time)

    def _serve(self, features: "FeatureSet | RemoteFeatureSet", content_id: str, written: float) -> None:
        self._model.switch_features(features.newest)
        self._served_at = time.time()
        self._lag_s = max(0.0, self._served_at - written) if self._set else None
        self._set, self._content_id, self._updates = features, content_id, self._updates + 1
        self._is_stale = False
        self._refusals.served()

    def _refuse(self, versions: list[int], fault: Fault) -> None:
        self._refusals.add(versions, fault)
        if fault.cause == NOT_SYNCED:
            return
        version, cause, reason = versions[-1], fault.cause, fault.reason.encode(errors="replace").decode()
        if version != fault.culprit:
            cause, reason = "parent", f"it builds on version {fault.culprit}: {reason}"
        if not any((refusal.version, refusal.reason) == (version, reason) for refusal in self._refused):
            names = quote(self._model.name), quote(self._name)
            _log.error("model %s: version %d of features %s is refused: %s", names[0], version, names[1], reason)
            self._refused = (*self._refused, Refusal(version, cause, reason, time.time()))[-_KEPT_REFUSALS:]
            self._refusal_counts = self._refusal_counts + Counter([cause])
