"""The histories that a topic feeds, the model's and each feature set's, with the offsets stored in them."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

from freshrank.checkpoints.errors import CheckpointError, ConflictError
from freshrank.checkpoints.format.commit import Progress
from freshrank.checkpoints.publishing.assignment import Admission, Draft
from freshrank.checkpoints.publishing.feature_publisher import SetWriter, open_set
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.history import is_held
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.storage.store import Store
from freshrank.ingest.merging import merge_features, merge_model
from freshrank.ingest.messages import Update
from freshrank.ingest.topic import StoppedError

_HOLD_POLL_S = 1
_LOOK_BACK = 256  # commits, for those of a release that does not pass offsets on
_log = logging.getLogger("freshrank.ingest")


class History(ABC):
    def __init__(self, writer: Writer, stopping: Callable[[], bool]) -> None:
        self.writer, self._stopping = writer, stopping
        self.progress = writer.folder.read(self._follow)

    def publish(self, updates: Sequence[Update], progress: Progress) -> int:
        """Writes one version on top of whatever others have published. It waits while there is a hold.

        Raises DeltaError, with nothing written, if the updates do not fit.
        """
        self.writer.progress = progress
        while True:
            try:
                version = self._write(updates)
            except ConflictError:
                self._wait_for_release()
                if self.writer.folder.read(self._follow) not in (self.progress, None):
                    raise ConflictError(
                        f"another `freshrank ingest` has written to {self.writer.folder.store}; run one for each model"
                    ) from None
            else:
                self.progress = progress
                return version

    @abstractmethod
    def _write(self, updates: Sequence[Update]) -> int: ...

    def _follow(self, listing: Listing) -> Progress | None:
        """The offsets and the parent come from one listing, so a write succeeds only if both are still the newest."""
        self.writer.follow(listing)
        for version in sorted(listing.commits, reverse=True)[:_LOOK_BACK]:
            with suppress(CheckpointError):
                if progress := self.writer.folder.header(listing, version).ingest:
                    return progress
        return None

    def _wait_for_release(self) -> None:
        folder, warned = self.writer.folder, False
        while not self._stopping():
            if not is_held(folder.list(missing_ok=True)):
                return
            if not warned:
                _log.warning("publishing is on hold, so waiting for `freshrank release %s`", folder.store)
            warned = True
            time.sleep(_HOLD_POLL_S)
        raise StoppedError


class ModelHistory(History):
    def _write(self, updates: Sequence[Update]) -> int:
        listing, head = self.writer.head()
        delta = Draft(head.schema, head.ties, Admission(1)).build(*merge_model(updates, head.schema), {})
        return self.writer.append(listing, head, head.checked(delta))


class SetHistory(History):
    def __init__(self, model: Store, key: str, keep_versions: int | None, stopping: Callable[[], bool]) -> None:
        super().__init__(open_set(model, key, keep_versions), stopping)
        self._set = SetWriter(model, key, self.writer, {})

    def _write(self, updates: Sequence[Update]) -> int:
        merged = merge_features(update.features for update in updates if update.features)
        return self._set.write(self._set.change_of_cells(*merged))
