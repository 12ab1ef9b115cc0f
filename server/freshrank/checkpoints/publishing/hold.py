"""Keeps trainers from undoing a rollback: a hold refuses their versions, and without one they are warned."""

import logging
from contextlib import suppress

from freshrank.checkpoints.errors import CheckpointError, ConflictError, StoreError
from freshrank.checkpoints.format.commit import Header
from freshrank.checkpoints.reading.history import HOLD, is_held
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.store import Store

_log = logging.getLogger("freshrank.publisher")


def place_hold(folder: ModelFolder) -> bool:
    """False if there is one already."""
    note = b"Publishing is on hold after a rollback. `freshrank release` deletes this file.\n"
    return not is_held(folder.list()) and folder.store.create(HOLD, [note])


def release_hold(folder: ModelFolder) -> bool:
    """False if there is none."""
    if not (listing := folder.list()).versions:
        raise CheckpointError(f"{folder.store} holds no version; name one model's folder")
    if held := is_held(listing):
        folder.store.delete([HOLD])
    return held


def require_no_hold(store: Store, listing: Listing) -> None:
    if is_held(listing):
        raise ConflictError(
            f"publishing to {store} is on hold after a rollback, and nothing was published; "
            f"once the trainer is mended, run `freshrank release {store}`"
        )


def warn_if_rollback_undone(folder: ModelFolder, before: Listing, published: Header) -> None:
    """`before` is the listing that the published version follows."""
    for version in before.commits.intersection(before.versions[-1:]):
        with suppress(CheckpointError, StoreError):  # the version is written, so nothing may fail now
            last = folder.header(before, version)
            if last.parent != version - 1 and last.parent_id == last.content_id != published.content_id:
                _log.warning(
                    "version %d of %s replaces a rollback to version %d. If this trainer still has the weights that "
                    "were rolled back, they are being served again; `freshrank rollback --hold` keeps them out",
                    published.version,
                    folder.store,
                    last.parent,
                )
