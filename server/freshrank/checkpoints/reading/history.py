"""A model's versions, as `freshrank history` lists them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.commit import commit_name
from freshrank.checkpoints.format.snapshot import SNAPSHOTS
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.pruning import Prunable, PrunedError
from freshrank.checkpoints.reading.repository import ModelFolder

HOLD = "hold.txt"  # while a model's folder has this file, publishers refuse to write


@dataclass(frozen=True)
class Entry:
    version: int
    time: float
    kind: str  # full, delta, rollback, dropped or damaged
    bytes: int
    parent: int | None = None
    rows: int = 0
    snapshot: bool = False
    problem: str | None = None
    reason: str | None = None  # why a full version is not a delta
    held: bool = False  # publishing is on hold after it


def read_history(folder: ModelFolder) -> list[Entry]:
    """Oldest first. Only headers are read, so damage to a commit's data or to a snapshot's files does not show."""
    return folder.read(partial(_entries, folder), folder.list())


def is_held(listing: Listing) -> bool:
    return listing.file_stamp(HOLD) is not None


def _entries(folder: ModelFolder, listing: Listing) -> list[Entry]:
    entries, before = dict[int, Entry](), Prunable(listing)
    for version in listing.versions:
        with suppress(MissingError):
            entries[version] = _entry(folder, listing, version, entries)
    whole = len(entries) == len(listing.versions) and not any(entry.problem for entry in entries.values())
    if not whole and before.lost_by(folder.list()):
        raise PrunedError(f"{folder.store} was compacted while it was listed")
    if entries and is_held(listing):
        entries[max(entries)] = replace(entries[max(entries)], held=True)
    return list(entries.values())


def _entry(folder: ModelFolder, listing: Listing, version: int, earlier: dict[int, Entry]) -> Entry:
    found = listing.view.stat(commit_name(version))
    files = (
        [found]
        if found
        else list(listing.view.files(listing.dropped[version]).values() if version in listing.dropped else ())
    )
    size, modified = sum(file.size for file in files), max((file.modified for file in files), default=0)
    if version in listing.conflicts:
        return Entry(version, modified, "damaged", size, problem="a hand-dropped folder shares this number")
    if version in listing.dropped:
        return Entry(version, modified, "dropped", size)
    try:
        header = folder.header(listing, version)
    except CheckpointError as error:
        return Entry(version, modified, "damaged", size, problem=str(error))
    kind, problem, snapshot = str(header.kind), None, header.content_id in listing.snapshots
    if kind == "full":
        size += sum(file.size for file in listing.view.files(f"{SNAPSHOTS}/{header.content_id}").values())
        problem = None if snapshot else "its snapshot is missing"
    elif header.parent is not None:
        if header.content_id == header.parent_id and header.parent < max(earlier, default=0):
            kind = "rollback"
        parent = earlier.get(header.parent)
        if not snapshot and (parent is None or parent.problem):
            problem = f"its parent, version {header.parent}, {'cannot be restored' if parent else 'is missing'}"
        elif parent and parent.kind not in ("dropped", "damaged"):
            follows = folder.header(listing, parent.version).content_id == header.parent_id
            problem = None if follows else "it is from another history"
    return Entry(
        version, header.time, kind, size, header.parent, header.row_count, snapshot, problem, header.reason or None
    )
