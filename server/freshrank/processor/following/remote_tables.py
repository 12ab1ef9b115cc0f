"""What a lineage does differently when its tables are in a remote store."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from freshrank.checkpoints.format.keybook import Ledger
from freshrank.checkpoints.reading.repository import Base, Listing
from freshrank.files.requests import Arrays
from freshrank.processor.versions import Versions
from freshrank.remote.replica import Replica
from session_group.errors import DeltaError
from session_group.group import SessionGroup


class RemoteTables(Replica):
    def open_base(self, listing: Listing, version: int, warmup: Sequence[Arrays]) -> Base:
        """Its vocabularies have only the keys that planning needs."""
        model, ledgers = self.open(listing, version), {}
        for name, described in model.record.vocabularies.items():
            wanted = [request[one] for request in warmup for one in described.inputs if one in request]
            ledgers[name] = Ledger(model.vocabulary(name, wanted), np.empty(0), np.empty(0, np.int64))
        base = Base(model.export(), model.content_id, model.record.time, ledgers, model.version)
        return replace(base, time=self.folder.header(listing, version).time) if version in listing.commits else base

    def check_start(self, listing: Listing, group: SessionGroup) -> None:
        """The store has no earlier version to compare with, so one is trusted only if the folder has none either."""
        first, number = listing.versions[0], group.newest.number
        if group.has_bad_weights:
            is_doubtful = self.folder.chain(listing, number, longest=True).base != first
        else:
            is_doubtful = (group.scores_nan or not group.plan.samples) and number != first
        if is_doubtful:
            raise DeltaError(
                "it is the remote store's base, and has weights or sample scores that are not numbers; "
                "roll back to a good version, and `freshrank sync` writes that"
            )

    def follow(self, listing: Listing, versions: Versions) -> None:
        """Drops the changes that the store has absorbed, and leases the versions."""
        for entry in {entry.group: entry for entry in versions.by_number.values()}.values():
            remote, is_last = entry.version.remote, entry.version is entry.group.newest
            if remote and is_last and (floor := self.floor_for(listing, remote, entry.content_id)) is not None:
                entry.group.raise_floor(floor)
        self.lease(versions)

    def lease(self, versions: Versions) -> None:
        self.hold({remote: one.content_id for one in versions.by_number.values() if (remote := one.version.remote)})
