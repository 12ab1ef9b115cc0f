"""The record of which versions of a model can be asked for, and what answers for each."""

from collections.abc import Iterable
from typing import NamedTuple

from session_group.group import SessionGroup
from session_group.tables.version import Version


class Retained(NamedTuple):
    """One version, and the group that runs it. Versions that differ only by deltas share a group."""

    version: Version
    group: SessionGroup
    content_id: str = ""
    written: float = 0  # seconds since the Unix epoch

    @property
    def number(self) -> int:
        return self.version.number


class Versions:
    """Never changed once made: an update makes the next record, and `Model.switch` puts it in place."""

    def __init__(self, oldest_first: Iterable[Retained] = ()) -> None:
        self.by_number = {entry.number: entry for entry in oldest_first}
        self.newest = next(reversed(self.by_number.values()), None)
        self.groups = frozenset(entry.group for entry in self.by_number.values())

    def followed_by(self, entry: Retained, count: int) -> "Versions":
        """With a new newest version, and at most `count` in all."""
        return Versions([*self.by_number.values(), entry][-count:])
