"""A publisher's own compaction: when it is due, and the thread that runs it."""

import logging
import os
import threading

from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.format.snapshot import model_bytes
from freshrank.checkpoints.publishing import compaction
from freshrank.checkpoints.reading.repository import ModelFolder
from session_group.errors import FreshrankError, SettingsError

_INTERVAL = 32  # versions between two looks at whether compaction is due
_log = logging.getLogger("freshrank.publisher")


class AutoCompaction:
    """Used by the writer's thread. With `keep` as None it does nothing."""

    def __init__(self, folder: ModelFolder, keep: int | None, guards: bool) -> None:
        if keep is not None and keep < 1:
            raise SettingsError(f"keep_versions is {keep}; it must be at least 1, or None for no compaction")
        self._folder, self._keep, self._guards = folder, keep, guards
        self._environment = dict(os.environ)  # a trainer may go on to open another store with other keys
        self._thread: threading.Thread | None = None

    def published(self, version: int, schema: Schema) -> None:
        if self._keep and not version % _INTERVAL and not (self._thread and self._thread.is_alive()):
            arguments = self._keep, model_bytes(schema.types)
            self._thread = threading.Thread(target=self._run, args=arguments, name="freshrank-compaction")
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self, keep: int, size: int) -> None:
        try:
            if compaction.is_due(self._folder.list(), keep, size):
                result = compaction.compact(self._folder, keep, guards=self._guards, environment=self._environment)
                if result.warning:
                    _log.warning("%s", result.warning)
        except (FreshrankError, OSError) as error:
            _log.warning("compaction of %s failed and will be tried again: %s", self._folder.store, error)
