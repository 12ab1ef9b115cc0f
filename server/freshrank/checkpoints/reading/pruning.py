"""Tells a read that failed because a compaction took its files from one that failed because they are damaged."""

from freshrank.checkpoints.errors import MissingError
from freshrank.checkpoints.format.snapshot import SNAPSHOTS
from freshrank.checkpoints.reading.listing import Listing


class PrunedError(MissingError):
    """Files went while they were being read, so the failure says nothing about the version."""


class Prunable:
    """The files of a listing that a compaction may delete or replace. Make it before reading any of them."""

    def __init__(self, listing: Listing) -> None:
        self._commits = listing.commits
        self._snapshots = {
            (content_id, *file)
            for content_id in listing.snapshots
            for file in listing.view.files(f"{SNAPSHOTS}/{content_id}").items()
        }

    def lost_by(self, later: Listing) -> bool:
        return not (self._commits <= later.commits and self._snapshots <= Prunable(later)._snapshots)
