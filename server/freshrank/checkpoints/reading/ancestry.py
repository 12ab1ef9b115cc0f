"""Follows versions' parent links, remembering the headers that it has read."""

from collections.abc import Hashable, Iterator
from contextlib import suppress

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.commit import commit_name
from freshrank.checkpoints.reading.repository import Listing, ModelFolder


class Ancestry:
    """For one thread at a time."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self._parents: dict[int, tuple[Hashable, str, int | None, str | None]] = {}

    def since(self, listing: Listing, version: int, ancestor: int, content_id: str) -> list[int] | None:
        """The deltas that lead from `ancestor` to `version`, oldest first. None if none do, or that cannot be read."""
        deltas: list[int] = []
        with suppress(CheckpointError, MissingError):
            for number, found in self._line(listing, version):
                if number <= ancestor:
                    return deltas[::-1] if (number, found) == (ancestor, content_id) else None
                deltas.append(number)
        return None

    def _line(self, listing: Listing, version: int) -> Iterator[tuple[int, str]]:
        """A version and its ancestors, with their content ids. The last of them need no longer be in the folder."""
        if len(self._parents) > 2 * len(listing.commits):
            self._parents = {number: link for number, link in self._parents.items() if number in listing.commits}
        yield version, (wanted := self._folder.content_id(listing, version))
        while version in listing.commits:
            stamp = listing.view.stat(commit_name(version))
            if (link := self._parents.get(version)) is None or link[0] != stamp:
                header = self._folder.header(listing, version)
                link = self._parents[version] = stamp, header.content_id, header.parent, header.parent_id
            _, found, parent, parent_id = link
            if found != wanted or parent is None or parent_id is None:
                return
            yield (version := parent), (wanted := parent_id)
