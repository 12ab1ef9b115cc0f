"""Says so where a folder's numbered versions are served otherwise than Triton would serve them."""

import logging
from collections.abc import Collection, Hashable

from freshrank.checkpoints.reading.listing import Listing
from freshrank.config.triton import TRITON_CONFIG
from session_group.tensors import quote

_log = logging.getLogger(__name__)


class FolderWarnings:
    """For one thread. Each thing is said once."""

    def __init__(self, model: str) -> None:
        self._model = quote(model)
        self._padded: set[str] = set()
        self._loaded_by: object = None
        self._stamps: dict[int, Hashable | None] = {}  # None once the change has been reported

    def check(self, listing: Listing, served: Collection[int], loaded_by: object) -> None:
        """`loaded_by` is anything that changes when the served versions are read again."""
        folders = {version: listing.dropped[version] for version in served if version in listing.dropped}
        padded = {folder for version, folder in folders.items() if folder != str(version)}
        for folder in sorted(padded - self._padded) if padded and listing.file_stamp(TRITON_CONFIG) else ():
            _log.warning(
                "model %s serves the folder %s as version %d, though Triton passes over a name with a leading zero",
                *(self._model, folder, int(folder)),
            )
        known = self._stamps if loaded_by == self._loaded_by else {}
        self._padded, self._loaded_by, self._stamps = padded, loaded_by, {}
        for version, folder in folders.items():
            stamp = listing.folder_stamp(folder)
            if (before := known.get(version, stamp)) not in (stamp, None):
                _log.warning(
                    "model %s: the files of version %d have changed, and what was loaded from them goes on serving; "
                    "put the new ones in a folder with a higher number",
                    *(self._model, version),
                )
            self._stamps[version] = stamp if before == stamp else None
