"""Writes snapshots and prunes the history behind them.

Nothing is deleted until a verified snapshot, of a version that passes a server's guards, stands in for it. Only what
lies before the kept versions is deleted, so a reader that loses a file lists again and finds a shorter way. Each
compaction fixes its oldest kept version at the start: one that is overtaken has less to do, or nothing.
"""

import os
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.commit import Header, commit_name
from freshrank.checkpoints.format.remote import read_records
from freshrank.checkpoints.format.snapshot import SNAPSHOTS, put_snapshot
from freshrank.checkpoints.publishing.guard_check import check_guards
from freshrank.checkpoints.reading.listing import CONTENT_ID, Listing
from freshrank.checkpoints.reading.repository import DAMAGE, ModelFolder
from freshrank.checkpoints.storage.local import TEMPORARY_PREFIX
from freshrank.checkpoints.storage.store import Store
from session_group.errors import SettingsError

KEEP_VERSIONS = 32
_ABANDONED_S = 24 * 3600  # a younger file that no commit names may belong to a writer at work
_UNSYNCED_S = 7 * 24 * 3600  # after which a remote store counts as given up
_MIN_BYTES = 64 * 2**20
_MIN_COMMITS, _MAX_COMMITS = 1024, 4096


@dataclass
class Compaction:
    snapshots: list[int] = field(default_factory=list)  # the versions that got one
    pruned: list[int] = field(default_factory=list)
    warning: str = ""  # about a version that the guards refuse


def is_due(listing: Listing, keep: int, model_bytes: int) -> bool:
    """Once replaying costs about what reading the model does, or the listing has grown long."""
    old = listing.commits.intersection(listing.versions[:-keep])
    if len(old) >= min(max(_MIN_COMMITS, model_bytes // 2**20), _MAX_COMMITS):
        return True
    size = sum(found.size for version in old if (found := listing.view.stat(commit_name(version))))
    return len(old) >= keep and (size >= max(model_bytes, _MIN_BYTES) or len(listing.snapshots) > keep)


def compact(
    folder: ModelFolder,
    keep: int = KEEP_VERSIONS,
    *,
    newest: bool = False,
    guards: bool = True,
    environment: Mapping[str, str] = os.environ,
) -> Compaction:
    """Keeps the last `keep` versions and their parents restorable, and all since the base of a remote store.

    Args:
        newest: Also snapshot the last version that can be read.
        guards: Also keep the last version that a server would accept, however old, and all that follow it.
        environment: The variables with which the folder's store was opened.
    """
    if keep < 1:
        raise SettingsError(f"at least 1 version must be kept, not {keep}")
    if not (versions := (listing := folder.list()).versions):
        raise CheckpointError(f"{folder.store} holds no version")
    compactor = _Compactor(folder, environment if guards else None)
    compactor.prune_before(min([versions[-keep:][0], *_remote_bases(folder, listing)]))
    if newest:
        compactor.snapshot_newest()
    compactor.sweep()
    return compactor.result


def _remote_bases(folder: ModelFolder, listing: Listing) -> set[int]:
    """Replicas start from these, with every later commit."""
    records = read_records(folder.store, listing.view).values()
    return {one.oldest_needed for one in records if time.time() - one.time < _UNSYNCED_S}.intersection(listing.versions)


def staging(store: Store) -> tempfile.TemporaryDirectory[str]:
    """A folder beside the store, under a name that readers ignore."""
    return tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=store.scratch(), ignore_cleanup_errors=True)


class _Compactor:
    """The floor is the oldest kept version. The anchors are the floor and any earlier parents of kept versions."""

    def __init__(self, folder: ModelFolder, guard_environment: Mapping[str, str] | None) -> None:
        self._folder, self._guard_environment, self.result = folder, guard_environment, Compaction()
        self._accepted: set[int] = set()  # by the guards
        self._whole: set[int] = set()  # accepted, and known to need no parent

    def prune_before(self, floor: int) -> None:
        while True:
            listing, anchors = self._folder.read(partial(self._anchors, floor))
            old = {version for version in listing.commits if version < floor} - anchors
            if floor not in anchors or not old:
                return
            if pending := anchors - self._whole:
                floor = self._secure(floor, pending)
                continue
            stale = set()
            for version in old:
                with suppress(CheckpointError, MissingError):
                    stale.add(self._folder.header(listing, version).content_id)
            # Reading those headers takes a while, and a rollback that came meanwhile must keep its target.
            if self._folder.read(partial(self._anchors, floor))[1] <= anchors:
                # Newest first, so that what an interruption leaves is still restorable.
                self._folder.store.delete([commit_name(version) for version in sorted(old, reverse=True)])
                self._folder.read(partial(self._drop_snapshots, stale))
                self.result.pruned = sorted(old)
                return

    def snapshot_newest(self) -> None:
        last = self._folder.list().versions[-1]
        if not self._make_whole(last) and self._listed([last]):
            if (sound := self._sound_before(last)) is None:
                raise CheckpointError(f"no version in {self._folder.store} can be read; see freshrank history")
            self._make_whole(sound)

    def sweep(self) -> None:
        """Deletes what killed writers left."""
        listing, headers = self._folder.read(lambda found: (found, self._headers(found, found.commits)))
        names = [name for name in listing.view.names() if name.startswith(TEMPORARY_PREFIX)]
        if len(headers) == len(listing.commits):
            snapshots = set(filter(CONTENT_ID.fullmatch, listing.view.names(SNAPSHOTS)))
            names += [f"{SNAPSHOTS}/{name}" for name in snapshots.difference(header.content_id for header in headers)]
        abandoned = []
        for name in names:
            files = [found] if (found := listing.view.stat(name)) else listing.view.files(name).values()
            if files and time.time() - max(file.modified for file in files) > _ABANDONED_S:
                abandoned.append(name)
        if abandoned:
            self._folder.store.delete(abandoned)

    def _secure(self, floor: int, anchors: set[int]) -> int:
        """Snapshots anchors and returns the floor, lowered to the last good version or 0 if one is bad."""
        if (fallback := self._run_guards(anchors - self._accepted)) is not None:
            return fallback
        if broken := self._listed([version for version in sorted(anchors) if not self._make_whole(version)]):
            return self._sound_before(broken[0]) or 0  # the damaged files stay, since they may yet be mended
        self._whole |= anchors
        return floor

    def _run_guards(self, anchors: set[int]) -> int | None:
        """None if all pass. The newest version is judged too, though only to warn of it."""
        if self._guard_environment is None or not anchors:
            return None
        store, last = self._folder.store, self._folder.list().versions[-1]
        with staging(store) as scratch:
            verdicts = check_guards(store, {*anchors, last}, Path(scratch), self._guard_environment)
        self._accepted.update(verdict.served for verdict in verdicts.values() if verdict.served is not None)
        refused = self._listed([version for version, verdict in verdicts.items() if verdict.served != version])
        for version in refused[-1:]:
            served, reason = verdicts[version].served, verdicts[version].reason
            kept = f"compaction keeps version {served}, the last good one" if served else "nothing was pruned"
            self.result.warning = f"the guards refuse version {version} of {store}, so {kept}: {reason}"
        return next((verdicts[version].served or 0 for version in refused if version in anchors), None)

    def _anchors(self, floor: int, listing: Listing) -> tuple[Listing, set[int]]:
        versions = set(listing.versions)
        previous = max((version for version in versions if version < floor), default=None)
        return listing, {floor}.intersection(versions) | {
            header.parent
            for header in self._headers(listing, [version for version in listing.commits if version >= floor])
            if header.kind == "delta" and header.parent is not None and header.parent in versions
            if header.parent < floor and (header.version, header.parent) != (floor, previous)
        }

    def _make_whole(self, version: int) -> bool:
        try:
            written = self._folder.read(partial(self._snapshot, version))
        except DAMAGE:
            return False
        if written and self._listed([version]):
            self.result.snapshots.append(version)
        elif written:
            self._folder.read(partial(self._drop_snapshots, {written}))
        return True

    def _snapshot(self, version: int, listing: Listing) -> str | None:
        """Returns the content id, if a snapshot had to be written."""
        folder = self._folder
        folder.chain(listing, version)  # raises at once if another compaction has gone past it
        with suppress(CheckpointError), folder.open_base(listing, version):
            return None
        with staging(folder.store) as temporary:
            base = folder.materialise(listing, version, Path(temporary) / "snapshot")
            return put_snapshot(folder.store, base.path.parent, base.ledgers, base.time, lambda _: base.content_id)

    def _drop_snapshots(self, content_ids: set[str], listing: Listing) -> None:
        """Deletes those that no commit names any longer."""
        needed = {header.content_id for header in self._headers(listing, listing.commits)}
        self._folder.store.delete([f"{SNAPSHOTS}/{name}" for name in (content_ids & listing.snapshots) - needed])

    def _sound_before(self, version: int) -> int | None:
        return self._folder.read(lambda listing: self._folder.newest_sound(listing, version - 1))

    def _listed(self, versions: Collection[int]) -> list[int]:
        """Those that no other compaction has pruned."""
        return sorted(set(versions).intersection(self._folder.list().versions)) if versions else []

    def _headers(self, listing: Listing, versions: Collection[int]) -> list[Header]:
        headers = []
        for version in sorted(versions):
            with suppress(CheckpointError):
                headers.append(self._folder.header(listing, version))
        return headers
