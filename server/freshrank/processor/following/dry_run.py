"""Follows a model's folder as a server would, serving nobody, and writes down which versions pass.

Compaction runs it as a program, with the folder, a scratch folder and the versions in ascending order.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from freshrank.checkpoints.publishing.guard_check import VERDICTS_FILE, Verdict
from freshrank.checkpoints.reading.repository import Listing, ModelFolder
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.store import View
from freshrank.config.server import ServerSettings
from freshrank.processor.following.follower import Follower
from freshrank.processor.loading.builder import Builder
from freshrank.processor.loading.loader import Loader
from freshrank.processor.model import Model

_NICENESS = 5  # training comes first
# The folder's settings describe the servers' machines. This one may have no GPU, and its memory is the trainer's.
_OVERRIDES = {
    "backend": "cpu",
    "precision": "fp32",
    "table_precision": "fp32",
    "table_tiers": "disk",
    "sessions": 1,
    "threads": 1,
    "retained_versions": 1,
    **dict.fromkeys(("cpusets", "gpus", "update_cpus", "memory_budget_bytes")),
}


class _CutOffFolder(ModelFolder):
    """Shows no version after `last`."""

    last = 0

    def listing_of(self, view: View) -> Listing:
        listing = super().listing_of(view)
        listing.versions = [version for version in listing.versions if version <= self.last]
        return listing


def _judge(location: str, scratch: Path, versions: Sequence[int]) -> dict[int, Verdict]:
    folder = _CutOffFolder(open_store(location))
    settings = ServerSettings.model_construct(device="cpu", gateways=0, cache_dir=scratch, state_dir=scratch)
    model, verdicts = Model(folder.store.name), {}
    model.settled = True
    with closing(Loader(scratch)) as loader:
        follower = Follower(model, folder, Builder(loader, _OVERRIDES, settings), threading.Event())
        for version in versions:
            folder.last = version
            follower.poll()
            status = model.status()
            reasons = {refusal.version: refusal.reason for refusal in status.refusals}
            verdicts[version] = Verdict(status.version, reasons.get(version, status.reason))
    return verdicts


def _main(location: str, scratch: str, *versions: str) -> None:
    os.nice(_NICENESS)
    verdicts = _judge(location, Path(scratch), [int(version) for version in versions])
    Path(scratch, VERDICTS_FILE).write_bytes(msgspec.json.encode(verdicts))
    os._exit(0)  # the sessions' threads have nothing to finish


if __name__ == "__main__":
    _main(*sys.argv[1:])
