"""All that `freshrank sync` does for a model: its feature sets and then its tables, under one lock."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.features import FEATURES
from freshrank.checkpoints.reading.features import set_names
from freshrank.checkpoints.reading.repository import DAMAGE, ModelFolder
from freshrank.checkpoints.storage.location import open_store
from freshrank.remote.leases import Leases
from freshrank.remote.sync import Sync
from freshrank.remote.valkey import Valkey
from freshrank.remote.writer_lock import WriterLock
from session_group.errors import RemoteError

_TIMEOUT_S = 10
_ATTEMPTS, _RETRY_S = 3, 0.3  # a round that has found lost writes, or was overtaken by a compaction, is made again


class ModelSync:
    def __init__(self, location: str, url: str, lag: int) -> None:
        self._folder, self._valkey, self._lag = ModelFolder(open_store(location)), Valkey(url, _TIMEOUT_S), lag
        self._stack = ExitStack()
        self._stack.callback(self._valkey.close)
        self._lock: WriterLock | None = None
        self._leases, self._evicts = Leases(), False
        self._syncs: dict[str, Sync] = {}  # the model's own is under ""
        self._bar: tuple[Progress, TaskID] | None = None

    @property
    def warnings(self) -> list[str]:
        evicts = (
            f"{self._valkey.name} evicts rows when it is full, and requests then fail; set maxmemory-policy noeviction"
        )
        return [sync.warning for sync in self._syncs.values() if sync.warning] + [evicts] * self._evicts

    def run(self) -> tuple[int, dict[str, int]]:
        """The model's base, and that of each feature set. Those go first, since a replica needs them to be ready."""
        listing = self._folder.list()
        if not listing.versions:
            raise CheckpointError(f"{self._folder.store} holds no version; name one model's folder")
        with self._noting_failures():
            self._lock = self._lock or self._stack.enter_context(WriterLock(self._valkey, self._folder.store))
            self._evicts = self._valkey.may_evict()
        features, damage = {}, []
        for name in set_names(listing.view):
            folder = ModelFolder(self._folder.store.child(f"{FEATURES}/{name}"))
            try:
                if name in self._syncs or folder.list().versions:
                    features[name] = self._run(name, folder, self._lock)
            except DAMAGE as error:  # it does not hold the others up
                damage.append(error)
        base = self._run("", self._folder, self._lock)
        if damage:
            raise damage[0]
        return base, features

    def close(self) -> None:
        self._stack.close()

    def _run(self, name: str, folder: ModelFolder, lock: WriterLock) -> int:
        if name not in self._syncs:
            show = partial(self._show, f"features of {name}" if name else "tables")
            self._syncs[name] = Sync(folder, self._valkey, self._lag, lock.confirm, show, self._leases)
        with self._progress_bar():
            for _ in range(_ATTEMPTS - 1):
                with suppress(RemoteError, MissingError), self._noting_failures():
                    return self._syncs[name].run()
                time.sleep(_RETRY_S)
            with self._noting_failures():
                return self._syncs[name].run()

    @contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except RemoteError:
            self._leases.in_doubt = True
            raise

    @contextmanager
    def _progress_bar(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._bar:
                self._bar[0].stop()
            self._bar = None

    def _show(self, what: str, done: int, total: int) -> None:
        if not self._bar:
            bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
            self._bar = bar, bar.add_task(f"writing {what}")
            bar.start()
        self._bar[0].update(self._bar[1], completed=done, total=total)
