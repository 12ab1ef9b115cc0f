"""Writes snapshots and prunes the history behind them.

Nothing is deleted until a verified snapshot stands in for it, and only what lies before the kept versions is deleted.
So a reader that loses a file under its hands lists again and finds a shorter way, and two compactions cannot undo
each other.
"""

import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.commit import Header, commit_name
from freshrank.checkpoints.format.snapshot import SNAPSHOTS, put_snapshot
from freshrank.checkpoints.reading.listing import CONTENT_ID, Listing
from freshrank.checkpoints.reading.repository import DAMAGE, ModelFolder
from freshrank.checkpoints.storage.local import TEMPORARY_PREFIX
from freshrank.checkpoints.storage.store import Store
from session_group.errors import SettingsError

KEEP_VERSIONS = 32
_ABANDONED_S = 24 * 3600  # a younger file that no commit names may belong to a writer at work
_ATTEMPTS = 32  # beside a busier compaction, several in a row can be overtaken
_MIN_BYTES = 64 * 2**20
_MIN_COMMITS, _MAX_COMMITS = 1024, 4096


@dataclass
class Compaction:
    snapshots: list[int] = field(default_factory=list)  # the versions that got one
    pruned: list[int] = field(default_factory=list)


def is_due(listing: Listing, keep: int, model_bytes: int) -> bool:
    """Once replaying costs about what reading the model does, or the listing has grown long."""
    old = listing.commits.intersection(listing.versions[:-keep])
    if len(old) >= min(max(_MIN_COMMITS, model_bytes // 2**20), _MAX_COMMITS):
        return True
    size = sum(found.size for version in old if (found := listing.view.stat(commit_name(version))))
    return len(old) >= keep and (size >= max(model_bytes, _MIN_BYTES) or len(listing.snapshots) > keep)


def compact(folder: ModelFolder, keep: int = KEEP_VERSIONS, *, newest: bool = False) -> Compaction:
    """Keeps the last `keep` versions and their parents restorable. `newest` also snapshots the last sound version."""
    if keep < 1:
        raise SettingsError(f"at least 1 version must be kept, not {keep}")
    for _ in range(_ATTEMPTS - 1):
        with suppress(MissingError):  # another compaction got ahead
            return _Compactor(folder).run(keep, newest)
    return _Compactor(folder).run(keep, newest)


def staging(store: Store) -> tempfile.TemporaryDirectory[str]:
    """A folder beside the store, under a name that readers ignore."""
    return tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=store.scratch(), ignore_cleanup_errors=True)


class _Compactor:
    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._listing, self._result = folder, folder.list(), Compaction()
        self._whole: set[int] = set()  # the versions known to need no parent

    def run(self, keep: int, newest: bool) -> Compaction:
        if not self._listing.versions:
            raise CheckpointError(f"{self._folder.store} holds no version")
        floor = self._listing.versions[-keep:][0]
        while min(self._listing.commits, default=floor) < floor:
            broken = [version for version in self._anchors(floor) - self._whole if not self._make_whole(version)]
            self._listing = self._folder.list()  # a rollback may have come meanwhile, to a version before the floor
            if broken:
                # Servers fall back to the last sound version, and the damaged files may yet be mended.
                floor = self._folder.newest_sound(self._listing, min(broken) - 1) or 0
            elif self._anchors(floor) <= self._whole:
                self._prune(floor)
                break
        if newest:
            self._listing = self._folder.list()
            if not self._make_whole(last := self._listing.versions[-1]):
                if (sound := self._folder.newest_sound(self._listing, last - 1)) is None:
                    raise CheckpointError(f"no version in {self._folder.store} can be read; see freshrank history")
                self._make_whole(sound)
        self._sweep()
        return self._result

    def _headers(self, versions: set[int]) -> list[Header]:
        headers = []
        for version in sorted(versions):
            with suppress(CheckpointError):
                headers.append(self._folder.header(self._listing, version))
        return headers

    def _anchors(self, floor: int) -> set[int]:
        """The oldest kept version, and the earlier ones that kept versions go back to."""
        versions = set(self._listing.versions)
        previous = max((version for version in versions if version < floor), default=None)
        return {floor}.intersection(versions) | {
            header.parent
            for header in self._headers({version for version in self._listing.commits if version >= floor})
            if header.kind == "delta" and header.parent is not None and header.parent in versions
            if header.parent < floor and (header.version, header.parent) != (floor, previous)
        }

    def _make_whole(self, version: int) -> bool:
        folder, listing = self._folder, self._listing
        try:
            with suppress(CheckpointError), folder.open_base(listing, version):
                self._whole.add(version)
            if version not in self._whole:
                with staging(folder.store) as temporary:
                    base = folder.materialise(listing, version, Path(temporary) / "snapshot")
                    put_snapshot(folder.store, base.path.parent, base.ledgers, base.time, lambda _: base.content_id)
                self._whole.add(version)
                self._result.snapshots.append(version)
                self._listing = folder.list()
        except DAMAGE:
            return False
        return True

    def _prune(self, floor: int) -> None:
        listing = self._listing
        old = {version for version in listing.commits if version < floor} - self._anchors(floor)
        needed = {header.content_id for header in self._headers(listing.commits - old)}
        stale = {header.content_id for header in self._headers(old)}.intersection(listing.snapshots) - needed
        # Reading the old headers takes a while, and a rollback that came meanwhile must keep its target.
        self._listing = self._folder.list()
        if not self._anchors(floor) <= self._whole:
            return
        # Newest first, so that what an interruption leaves is still restorable.
        self._folder.store.delete([commit_name(version) for version in sorted(old, reverse=True)])
        self._folder.store.delete([f"{SNAPSHOTS}/{content_id}" for content_id in stale])
        self._result.pruned = sorted(old)

    def _sweep(self) -> None:
        """Deletes what killed writers left."""
        self._listing = listing = self._folder.list()
        names = [name for name in listing.view.names() if name.startswith(TEMPORARY_PREFIX)]
        if len(headers := self._headers(listing.commits)) == len(listing.commits):
            snapshots = set(filter(CONTENT_ID.fullmatch, listing.view.names(SNAPSHOTS)))
            names += [f"{SNAPSHOTS}/{name}" for name in snapshots.difference(header.content_id for header in headers)]
        abandoned = []
        for name in names:
            files = [found] if (found := listing.view.stat(name)) else listing.view.files(name).values()
            if files and time.time() - max(file.modified for file in files) > _ABANDONED_S:
                abandoned.append(name)
        if abandoned:
            self._folder.store.delete(abandoned)
