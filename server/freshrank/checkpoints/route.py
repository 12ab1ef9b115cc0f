"""Decides how a server gets from the versions that it holds to another. It reads headers and changes nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.repository import Listing, ModelFolder


@dataclass(frozen=True)
class Route:
    start: int
    held: bool  # `start` is in memory; otherwise it is loaded whole
    deltas: list[int]  # oldest first


class NoRouteError(CheckpointError):
    """`versions` cannot be reached until something changes about `culprit`."""

    def __init__(self, reason: str, culprit: int, versions: list[int]) -> None:
        super().__init__(reason)
        self.culprit, self.versions = culprit, versions


def find_route(
    folder: ModelFolder,
    listing: Listing,
    version: int,
    held: Mapping[int, str],
    blocker: Callable[[int], int | None],
    bad_snapshots: set[int],
) -> Route:
    """Goes back by parents to a held version if it can, and otherwise to the nearest whole model.

    `held` gives content ids by version. `blocker` gives the refused version that stands in a version's way, if any.
    """
    newest = max(held, default=-1)
    deltas: list[int] = []  # newest first
    nearest: Route | None = None
    wanted_id: str | None = None
    try:
        while True:
            if wanted_id and held.get(version) == wanted_id:
                return Route(version, True, deltas[::-1])
            if (culprit := blocker(version)) is not None:
                raise NoRouteError(f"it builds on version {culprit}, which is refused", culprit, deltas)
            if nearest and not (held and version > newest):
                return nearest
            if wanted_id:
                _confirm(folder, listing, version, wanted_id, deltas)
            if version in listing.dropped:
                return nearest or Route(version, False, deltas[::-1])
            header = folder.header(listing, version)
            if header.kind == "full" or header.parent is None:
                return nearest or Route(version, False, deltas[::-1])
            # An empty delta shares its parent's snapshot, and its parent may be one that was refused.
            own = header.content_id != header.parent_id or header.parent not in listing.versions
            if own and version not in bad_snapshots and header.content_id in listing.snapshots:
                nearest = nearest or Route(version, False, deltas[::-1])
            deltas.append(version)
            version, wanted_id = header.parent, header.parent_id
    except NoRouteError as error:
        if nearest and blocker(error.culprit) is None:
            return nearest
        raise
    except (CheckpointError, MissingError) as error:
        if nearest:
            return nearest
        reason = f"it builds on version {version}: {error}" if deltas else str(error)
        raise NoRouteError(reason, version, deltas or [version]) from None


def _confirm(folder: ModelFolder, listing: Listing, parent: int, wanted_id: str, deltas: list[int]) -> None:
    if parent not in listing.commits and parent not in listing.dropped:
        raise NoRouteError(f"the parent of version {deltas[-1]}, version {parent}, is missing", parent, deltas)
    if (found := folder.content_id(listing, parent)) != wanted_id:
        reason = (
            f"version {deltas[-1]} is from another history: it follows a version {parent} with content {wanted_id}, "
            f"and version {parent} here has {found}"
        )
        raise NoRouteError(reason, parent, deltas)
