"""Follows one model's folder: its settings and its versions."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from freshrank.checkpoints.errors import StoreError
from freshrank.checkpoints.reading.polling import IncrementalLister
from freshrank.checkpoints.reading.repository import Listing, ModelFolder
from freshrank.config.model import ModelSettings
from freshrank.processor.following.folder_warnings import FolderWarnings
from freshrank.processor.following.lineage import Lineage
from freshrank.processor.following.refusals import FIRST_RETRY_S
from freshrank.processor.loading.builder import Builder, Setup
from freshrank.processor.model import Model
from session_group.errors import FreshrankError, RemoteError, SettingsError
from session_group.machine import pin_thread, return_free_memory
from session_group.plan import Packed

_SETTLE_S = 0.1  # an editor empties a file before it writes it, and empty settings would turn the guards off


class Follower:
    """Used by the model's update thread alone. A `StoreError` from `poll` means: try again later."""

    def __init__(
        self,
        model: Model,
        folder: ModelFolder,
        builder: Builder,
        stop: threading.Event,
        find_features: Callable[[Listing, Callable[[], ModelSettings]], None] = lambda *_: None,
    ) -> None:
        self._find_features = find_features
        self._model, self._folder, self._builder, self._stop = model, folder, builder, stop
        self._lister = IncrementalLister(folder)
        self._warnings = FolderWarnings(model.name)
        self._lineage: Lineage | None = None
        self._wanted: Setup | None = None  # as last read, whether or not it is in effect
        self._stamp: Hashable = None
        self._unreadable = ""
        self._read_again_at = math.inf
        self._rejected = ""
        self._tried_after: int | None = None  # the lineage's loads, when `_wanted` was last tried
        self._try_again_at = math.inf  # if it failed for want of the remote store
        self._reload_at, self._stranded = 0.0, ""
        self._reported = ""  # by the last poll

    def poll(self) -> None:
        listing = self._lister.list()
        with suppress(SettingsError):  # `_read_setup` reports it
            self._find_features(listing, partial(self._tiers, listing))
        serving = self._lineage.newest if self._lineage and self._lineage.live else None
        if listing.versions:
            self._read_setup(listing)
            self._adopt_setup(listing)
            # Settings that were refused must not choose the file that a new version is read from.
            if self._lineage and not (self._unreadable and listing.choice.export != self._lineage.setup.choice.export):
                self._lineage.catch_up(listing)
                self._adopt_setup(listing)
                self._reload_if_stranded(self._lineage, listing)
        self._warnings.check(listing, self._model.retained, id(self._lineage))
        self._reported = self._problem(listing, serving)
        self._model.report(self._reported)

    def keep(self) -> None:
        """In place of `poll`, for a model that stays as it was loaded. A remote store moves beneath it all the same."""
        if (lineage := self._lineage) and lineage.is_remote:
            listing, lineage.ceiling = self._lister.list(), lineage.newest
            lineage.catch_up(listing)
            self._reload_if_stranded(lineage, listing)
            lost = f"the remote store no longer serves version {lineage.newest}; load the model again"
            self._model.report(lost if self._stranded else self._reported)

    def close(self) -> None:
        if self._lineage:
            self._lineage.close()

    def _tiers(self, listing: Listing) -> ModelSettings:
        if self._lineage and self._lineage.live:
            return self._lineage.setup.settings
        return self._builder.read_tiers(self._folder.store, listing)

    def _read_setup(self, listing: Listing) -> None:
        schemas = features.schemas if (features := self._model.features) else ()
        files = self._builder.setup_stamp(listing, self._wanted)
        stamp = files, schemas
        if stamp == self._stamp and time.monotonic() < self._read_again_at:
            return
        if stamp != self._stamp and self._model.serving:
            self._stop.wait(_SETTLE_S)
            if self._builder.setup_stamp(self._folder.list(), self._wanted) != files:
                return
        try:
            setup = replace(self._builder.read_setup(self._folder.store, listing), schemas=schemas)
        except FreshrankError as error:
            if isinstance(error, StoreError) and not self._model.serving:
                raise
            # The stamp does not cover a file that these settings name and that is still to come.
            self._unreadable, self._read_again_at = str(error), time.monotonic() + FIRST_RETRY_S
        else:
            self._unreadable, self._read_again_at = "", math.inf
            self._rejected, self._tried_after = "", None
            self._wanted = self._lineage.setup if self._lineage and _same(setup, self._lineage.setup) else setup
        self._stamp = stamp

    def _adopt_setup(self, listing: Listing) -> None:
        """New settings load the model again beside the one that serves. If they fail, they may fit the next export."""
        old, setup = self._lineage, self._wanted
        was_tried = old and old.loads == self._tried_after and time.monotonic() < self._try_again_at
        if setup is None or was_tried or (old and old.setup is setup):
            return
        pin_thread(setup.settings.update_cpus)
        if not (old and old.live):
            if old:
                old.close()
            self._lineage = Lineage(self._model, self._folder, self._builder, setup, self._stop)
            return
        floor = _floor(old, setup, listing)
        reason, may_pass = self._replace(old, setup, listing)
        self._rejected = reason and f"version {floor} does not load with the changed settings: {reason}"
        self._tried_after, self._try_again_at = old.loads, time.monotonic() + FIRST_RETRY_S if may_pass else math.inf

    def _reload_if_stranded(self, old: Lineage, listing: Listing) -> None:
        if not old.stranded:
            self._stranded = ""
        elif time.monotonic() >= self._reload_at:
            reason, _ = self._replace(old, old.setup, listing)
            self._stranded = reason and f"the remote store no longer serves version {old.newest}: {reason}"
            self._reload_at = time.monotonic() + FIRST_RETRY_S * bool(reason)

    def _replace(self, old: Lineage, setup: Setup, listing: Listing) -> tuple[str, bool]:
        """Returns why the old lineage stays, if it does, and whether that is for want of the remote store."""
        new = Lineage(self._model, self._folder, self._builder, setup, self._stop, _floor(old, setup, listing))
        new.ceiling = old.ceiling
        try:
            new.catch_up(listing)
        except RemoteError as error:
            new.awaited = str(error)
        finally:
            (old if new.live else new).close()
            self._lineage = new if new.live else old
            pin_thread(self._lineage.setup.settings.update_cpus)
            return_free_memory()
        reason = "" if new.live else new.awaited or new.last_reason or "it is no longer in the repository"
        return reason, bool(new.awaited)

    def _problem(self, listing: Listing, serving: int | None) -> str:
        chosen = listing.choice.versions
        if chosen and chosen.isdisjoint(listing.versions) and not self._unreadable:
            return f"config.pbtxt asks for version {max(chosen)}, which is not in {self._folder.store}"
        if problem := self._unreadable or self._rejected:
            return f"{problem}; the earlier settings stay" if self._model.serving else problem
        if problem := self._stranded or (self._lineage.awaited if self._lineage else ""):
            return problem
        if serving is not None and listing.versions[-1:] < [serving]:
            return (
                f"version {serving} has gone from {self._folder.store} and goes on serving; "
                "only a version with a higher number replaces it"
            )
        return ""


def _floor(old: Lineage, setup: Setup, listing: Listing) -> int:
    """The version that a new lineage must reach to replace the old."""
    return min(old.newest, listing.highest_chosen) if setup.choice.versions else old.newest


def _columns(setup: Setup) -> list[list[str]]:
    """Their names are all that a plan takes from the feature sets."""
    return [list(schema.by_name) for schema in setup.schemas]


def _same(one: Setup, other: Setup) -> bool:
    alike = (one.settings, one.triton, _columns(one)) == (other.settings, other.triton, _columns(other))
    alike = alike and one.choice == other.choice
    return alike and [*map(Packed.of, one.warmup)] == [*map(Packed.of, other.warmup)]
