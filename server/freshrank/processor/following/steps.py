"""Decides how a server gets from the versions that it holds to another. It reads headers and changes nothing."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from freshrank.checkpoints.errors import CheckpointError, StoreError
from freshrank.checkpoints.reading.repository import Listing, ModelFolder
from freshrank.processor.following.refusals import NOT_SYNCED, VERDICTS, Fault, Refusals, is_outage


class Steps(NamedTuple):
    start: int
    held: bool  # `start` is in memory; otherwise it is loaded whole
    deltas: list[int]  # oldest first
    rebuilt: bool = False  # `start` has no snapshot, and is put together from its history


class DeadEnd(NamedTuple):
    versions: list[int]  # all that the fault stands in the way of, oldest first
    fault: Fault


def find_steps(
    folder: ModelFolder,
    listing: Listing,
    version: int,
    held: Mapping[int, str],
    refusals: Refusals,
    starts: Collection[int] | None = None,
) -> Steps | DeadEnd:
    """Goes back by parents to a held version if it can, and otherwise to a whole model.

    `held` gives content ids by version. A snapshot leads round missing or damaged files, but never round a guard, so
    the history behind it is taken while that is there and has not been judged. Only a published export leads round a
    guard, since it vouches for every value that it keeps from a refused version.

    With a remote store, only its `starts` can be loaded whole. They take the place of snapshots.
    """
    newest = max(held, default=-1)
    deltas: list[int] = []  # newest first
    snapshot: Steps | None = None
    exported: Steps | None = None
    wanted_id: str | None = None
    damage = ""  # of a snapshot that would have done
    try:
        while not (fault := refusals.fault(version)):
            if snapshot and (version <= newest or (starts and not held)):
                return snapshot
            if wanted_id:
                folder.confirm_parent(listing, deltas[-1], version, wanted_id)
            header = None if version in listing.dropped else folder.header(listing, version)
            if header is None or header.kind == "full" or header.parent is None:
                if starts is None or version in starts:
                    return Steps(version, False, deltas[::-1])
                fault = Fault(version, NOT_SYNCED, "")
                break
            # Whatever is applied to a held group is served at once, so it must be newer than all that is.
            if version > newest and held.get(header.parent) == header.parent_id:
                return Steps(header.parent, True, [version, *reversed(deltas)])
            # An empty delta shares its parent's snapshot, and its parent may be one that was refused.
            own = header.content_id != header.parent_id or header.parent not in listing.versions
            if starts is not None:
                snapshot = Steps(version, False, deltas[::-1]) if version in starts else snapshot
                if header.parent < min([*starts, *held], default=version):
                    fault = Fault(version, NOT_SYNCED, "")
                    break
            elif own and header.content_id in listing.snapshots:
                damage = refusals.snapshot_damage(version)
                snapshot = snapshot if damage else Steps(version, False, deltas[::-1])
            if header.exported and not exported:
                exported = Steps(version, False, deltas[::-1], rebuilt=True)
            deltas.append(version)
            version, wanted_id = header.parent, header.parent_id
    except (CheckpointError, StoreError) as error:
        if is_outage(folder.store, error):
            raise
        fault = Fault.of(version, error)
        fault = fault._replace(reason=f"{fault.reason}, and {damage}") if damage else fault
    if snapshot and fault.cause in ("checkpoint", "store", "settings", "model", NOT_SYNCED):
        return snapshot
    if exported and fault.cause in VERDICTS:
        return exported
    return DeadEnd(deltas[::-1] or [version], fault)
