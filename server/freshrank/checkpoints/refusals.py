"""Remembers refused versions, so that each is tried again only when there is a reason to."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.repository import Listing
from session_group.errors import CapacityError, DeltaError, DeviceError, ModelError, SettingsError

_CAUSES = (
    ((CheckpointError, MissingError), "checkpoint"),
    (DeltaError, "guard"),
    (CapacityError, "capacity"),
    (SettingsError, "settings"),
    (DeviceError, "device"),
    (ModelError, "model"),
)
_PASSING = ("capacity", "device", "internal")  # these may clear with no change to any file
_FIRST_RETRY_S, _LAST_RETRY_S = 2, 300


def cause_of(error: Exception) -> str:
    return next((cause for kinds, cause in _CAUSES if isinstance(error, kinds)), "internal")


@dataclass(frozen=True)
class _Refused:
    culprit: int
    stamps: tuple[Hashable, Hashable]  # its own and its culprit's
    retry_at: float


class Refusals:
    def __init__(self) -> None:
        self._refused: dict[int, _Refused] = {}
        self._delay_s: float = _FIRST_RETRY_S

    def add(self, version: int, culprit: int, stamps: tuple[Hashable, Hashable], cause: str) -> None:
        retry_at = math.inf
        if version != culprit and (blocker := self._refused.get(culprit)):
            retry_at = blocker.retry_at
        elif cause in _PASSING:
            retry_at, self._delay_s = time.monotonic() + self._delay_s, min(2 * self._delay_s, _LAST_RETRY_S)
        self._refused[version] = _Refused(culprit, stamps, retry_at)

    def blocker(self, version: int) -> int | None:
        refused = self._refused.get(version)
        return refused.culprit if refused else None

    def review(self, listing: Listing, serving: int) -> None:
        """Forgets those whose files have changed or gone, or whose time has come.

        Of the versions before the one being served, only what was itself at fault is kept, and is not looked at.
        """
        now, stamps = time.monotonic(), dict[int, Hashable]()
        for version, refused in list(self._refused.items()):
            stale = now >= refused.retry_at or (version not in listing.commits and version not in listing.dropped)
            if version < serving:
                stale = stale or version != refused.culprit
            elif not stale:
                for number in {version, refused.culprit} - stamps.keys():
                    stamps[number] = listing.stamp(number)
                stale = (stamps[version], stamps[refused.culprit]) != refused.stamps
            if stale:
                del self._refused[version]

    def served(self) -> None:
        self._delay_s = _FIRST_RETRY_S
