"""Lists a model's folder again and again, as a server does. In a bucket most of those listings are short."""

import time

from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.repository import ModelFolder

FULL_EVERY_POLLS, FULL_EVERY_S = 30, 30.0


class FullListingSchedule:
    """Says at which polls everything is listed: the first, and then after so many polls or seconds."""

    def __init__(self) -> None:
        self._polls_left, self._due_at = 0, 0.0

    def is_due(self) -> bool:
        """Call it once for each poll."""
        self._polls_left -= 1
        return self._polls_left <= 0 or time.monotonic() >= self._due_at

    def restart(self) -> None:
        """Call it after a full listing has succeeded."""
        self._polls_left, self._due_at = FULL_EVERY_POLLS, time.monotonic() + FULL_EVERY_S


class IncrementalLister:
    """For one thread at a time. A short listing starts at the newest version's name.

    A bucket sorts names as text, so that listing holds the next versions, the settings files and the snapshots.
    What sorts earlier, such as a repaired old version or a folder `200` after version 70, waits for a full listing.
    """

    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._schedule = folder, FullListingSchedule()
        self._last: Listing | None = None

    def list(self) -> Listing:
        listing = None if self._schedule.is_due() or self._folder.store.local_path else self._short()
        if listing is None:
            listing = self._folder.list()
            self._schedule.restart()
        self._last = listing
        return listing

    def _short(self) -> Listing | None:
        """None if it could hide the next version, or shows signs of deletions among the older ones."""
        if not (last := self._last) or not last.versions or _next_sorts_earlier(newest := last.versions[-1]):
            return None
        view = self._folder.store.view_after(last.dropped.get(newest, str(newest)), last.view)
        listing = self._folder.listing_of(view)
        if newest not in listing.versions or _next_sorts_earlier(listing.versions[-1]):
            return None
        return listing if listing.snapshots == last.snapshots else None


def _next_sorts_earlier(version: int) -> bool:
    return str(version + 1) < str(version)  # as 100 does after 99
