"""Remembers refused versions, so that each is tried again only when there is a reason to."""

import math
import time
from collections.abc import Collection, Hashable
from contextlib import suppress
from typing import NamedTuple

from freshrank.checkpoints.errors import CheckpointError, MissingError, StoreError
from freshrank.checkpoints.format.snapshot import SNAPSHOTS
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.storage.store import Store
from session_group.errors import (
    CapacityError,
    DeltaError,
    DeviceError,
    FreshrankError,
    ModelError,
    RemoteError,
    SettingsError,
)

FIRST_RETRY_S, LAST_RETRY_S = 2, 300
_CAUSES = (
    ((CheckpointError, MissingError), "checkpoint"),
    (StoreError, "store"),
    (DeltaError, "guard"),
    (CapacityError, "capacity"),
    (SettingsError, "settings"),
    (DeviceError, "device"),
    (ModelError, "model"),
)
VERDICTS = ("guard", "settings", "model")  # on what a version holds, which a later export may put right
NOT_SYNCED = "remote"  # no refusal: the remote store has no base for it yet
_PASSING = ("store", "capacity", "device", "internal")  # these may clear with no change to any file
_WATCHED = 16  # a trainer may pile any number of versions on a refused one, and only the last are looked at again


class Fault(NamedTuple):
    """Why a version cannot be served. It holds no exception, whose frames would keep a whole model in memory."""

    culprit: int  # the version whose files would have to change
    cause: str
    reason: str

    @classmethod
    def of(cls, culprit: int, error: Exception) -> "Fault":
        cause = next((cause for kinds, cause in _CAUSES if isinstance(error, kinds)), "internal")
        return cls(culprit, cause, str(error) if isinstance(error, FreshrankError) else repr(error))


def is_outage(store: Store, error: Exception) -> bool:
    """A bucket that fails says nothing about a version. In a folder that can be listed, the file is at fault."""
    if isinstance(error, RemoteError):
        return True
    return isinstance(error, StoreError) and not isinstance(error, MissingError) and store.local_path is None


class _Refused(NamedTuple):
    fault: Fault
    stamp: Hashable
    fault_stamp: Hashable
    retry_at: float


class Refusals:
    """Each pass over a listing starts with `begin`. Within a pass, whatever is refused stays refused."""

    _listing: Listing

    def __init__(self) -> None:
        self._refused: dict[int, _Refused] = {}
        self._bad_snapshots: dict[int, tuple[Hashable, str]] = {}
        self._stamps: dict[int | None, Hashable] = {}  # the snapshots' is under None
        self._now = 0.0
        self._delay_s: float = FIRST_RETRY_S

    def begin(self, listing: Listing) -> None:
        self._listing, self._stamps, self._now = listing, {}, time.monotonic()

    def stamp(self, version: int | None) -> Hashable:
        """Fixed by the first call in a pass. Call it before reading a version, or with None before a snapshot."""
        if version not in self._stamps:
            listing, self._stamps[version] = self._listing, None
            with suppress(StoreError):
                if version is None:
                    self._stamps[None] = frozenset(listing.snapshots), listing.folder_stamp(SNAPSHOTS)
                elif self._is_listed(version):
                    self._stamps[version] = listing.stamp(version)
        return self._stamps[version]

    def add(self, versions: Collection[int], fault: Fault) -> None:
        retry_at = math.inf
        if fault.cause in _PASSING:
            if fault.culprit not in versions and (root := self._refused.get(fault.culprit)):
                retry_at = max(root.retry_at, self._now + FIRST_RETRY_S)
            else:
                retry_at, self._delay_s = time.monotonic() + self._delay_s, min(2 * self._delay_s, LAST_RETRY_S)
        if len(self._refused) > 2 * len(self._listing.versions):
            self._refused = {version: entry for version, entry in self._refused.items() if self._is_listed(version)}
        for version in versions:
            stamp = self.stamp(version) if self._is_watched(version) else None
            self._refused[version] = _Refused(fault, stamp, self._fault_stamp(fault), retry_at)

    def fault(self, version: int) -> Fault | None:
        """None too once the files concerned have changed or gone, or the time to try again has come."""
        if (refused := self._refused.get(version)) is None:
            return None
        if (
            self._now >= refused.retry_at
            or self._fault_stamp(refused.fault) != refused.fault_stamp
            or (self._is_watched(version) and self.stamp(version) != refused.stamp)
        ):
            del self._refused[version]
            return None
        return refused.fault

    def add_snapshot(self, version: int, reason: str) -> None:
        stamp = self.stamp(None)
        self._bad_snapshots = {other: entry for other, entry in self._bad_snapshots.items() if entry[0] == stamp}
        self._bad_snapshots[version] = stamp, reason

    def snapshot_damage(self, version: int) -> str:
        stamp, reason = self._bad_snapshots.get(version, (None, ""))
        return reason if reason and stamp == self.stamp(None) else ""

    def forget(self, cause: str) -> None:
        self._refused = {version: entry for version, entry in self._refused.items() if entry.fault.cause != cause}

    def served(self) -> None:
        self._delay_s = FIRST_RETRY_S

    def _fault_stamp(self, fault: Fault) -> Hashable:
        """A snapshot that arrives may stand in for files that are missing or damaged."""
        return self.stamp(fault.culprit), self.stamp(None) if fault.cause == "checkpoint" else None

    def _is_listed(self, version: int) -> bool:
        return version in self._listing.commits or version in self._listing.dropped

    def _is_watched(self, version: int) -> bool:
        return version >= self._listing.versions[-_WATCHED:][0]
