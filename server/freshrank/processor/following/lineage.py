"""The versions of one model that are held under one set of settings, and how they are brought up to date."""

import gc
import logging
import math
import threading
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.reading.repository import Base, Listing, ModelFolder
from freshrank.checkpoints.storage.scratch import scratch_folder
from freshrank.processor.following.refusals import NOT_SYNCED, VERDICTS, Fault, Refusals, is_outage
from freshrank.processor.following.steps import DeadEnd, Steps, find_steps
from freshrank.processor.loading.builder import Builder, Setup
from freshrank.processor.model import Model
from freshrank.processor.versions import Retained, Versions
from session_group.errors import DeltaError, FreshrankError, ReplanError, UnavailableError
from session_group.group import SessionGroup
from session_group.machine import return_free_memory
from session_group.tensors import quote

if TYPE_CHECKING:
    from freshrank.processor.following.remote_tables import RemoteTables

_log = logging.getLogger(__name__)


class _DoubtfulStartError(Exception):
    """A whole model scores badly, and only its history can tell whether that is new."""


class _StaleListingError(Exception):
    """Versions came or went during the pass, so what looks like damage may be none."""


class Lineage:
    """Used by the model's update thread alone. It serves nothing until its first pass has reached `floor`."""

    def __init__(
        self, model: Model, folder: ModelFolder, builder: Builder, setup: Setup, stop: threading.Event, floor: int = -1
    ) -> None:
        self._model, self._folder, self._builder, self._stop, self._floor = model, folder, builder, stop, floor
        self._name = quote(model.name)
        self.setup = setup
        self.live = False
        self.ceiling = math.inf  # it takes no version above this
        self.loads = 0  # of whole models, whether or not they passed
        self.last_reason = ""
        self._versions = Versions()  # the model's own record, once this is live
        self._refusals = Refusals()
        self._last_guarded = -1  # the highest version that was refused for what it holds
        self._start_at_once = False  # else a first pass starts only the groups that it ends with
        self.awaited = ""  # what the newest version needs of the remote store
        self.stranded = False  # the remote store no longer serves its versions, so it must be replaced
        self._remote: RemoteTables | None = None
        if setup.settings.has_remote_tables and setup.settings.remote_store:
            from freshrank.processor.following import remote_tables

            self._remote = remote_tables.RemoteTables(folder.store, setup.settings.remote_store)
            self._folder = self._remote.folder

    @property
    def newest(self) -> int:
        return self._versions.newest.number if self._versions.newest else -1

    @property
    def is_remote(self) -> bool:
        return self._remote is not None

    def catch_up(self, listing: Listing) -> None:
        """A `StoreError` or a `RemoteError` means: try again later."""
        if (remote := self._remote) is None:
            self._catch_up(listing)
            return
        if remote.refresh(listing):
            self._refusals.forget(NOT_SYNCED)
        newest = self._versions.newest and self._versions.newest.version.remote
        if (stranded := bool(newest and remote.is_stranded(newest))) and not self.live:
            self._drop()
        self.stranded = stranded and self.live
        if not self.stranded:
            remote.follow(listing, self._versions)  # first too, since a delta's guards may need the higher floor
            self._catch_up(listing)
            remote.follow(listing, self._versions)
            wanted = next(filter(self._may_serve, reversed(listing.versions)), -1)
            fault = self._refusals.fault(wanted)
            self.awaited = remote.why_not_stored(wanted) if fault and fault.cause == NOT_SYNCED else ""

    def close(self) -> None:
        self._drop()
        if self._remote:
            self._remote.close()

    def _may_serve(self, version: int) -> bool:
        return version <= self.ceiling and self.setup.choice.allows(version)

    def _catch_up(self, listing: Listing) -> None:
        loads, served = self.loads, self.newest
        self._free_dropped()
        # A limit on drift compares each version with the one before, so none may be skipped.
        stepwise = self.setup.settings.max_score_drift is not None
        while listing.versions:
            try:
                self._advance(listing, stepwise)
            except _DoubtfulStartError:
                stepwise = True
            except _StaleListingError:
                listing = self._folder.list()
            else:
                if self.live or self.newest < max(self._floor, 0) or self._go_live():
                    break
        if self.live and self.loads != loads and self.newest != served:
            _log.info("model %s serves version %d", self._name, self.newest)
        if self.loads != loads and self.last_reason:
            gc.collect()  # a failure's frames can hold a group in a cycle, which a request's thread would else free
            return_free_memory()

    def _drop(self) -> None:
        """Ends groups that were started and never served."""
        if not self.live:
            for group in self._versions.groups:
                group.close()
        self._versions = Versions()

    def _advance(self, listing: Listing, stepwise: bool) -> None:
        self._refusals.begin(listing)
        for version in listing.conflicts:
            if version in self._versions.by_number:
                self._model.refuse(version, "checkpoint", f"a conflict: {self._folder.store} holds it more than once")
        newer = list(filter(self._may_serve, listing.versions[bisect_right(listing.versions, self.newest) :]))
        # Newest first, except that a first pass takes in order those that are to be retained.
        split = 0 if stepwise else len(newer) if self.live else -self.setup.settings.retained_versions
        for version in (*newer[split:], *reversed(newer[:split])):
            while version > self.newest and not self._refusals.fault(version):
                self._refusals.stamp(version)
                held = {number: entry.content_id for number, entry in self._versions.by_number.items()}
                starts = self._remote.starts if self._remote else None
                steps = find_steps(self._folder, listing, version, held, self._refusals, starts)
                if isinstance(steps, DeadEnd):
                    self._refuse(listing, *steps)
                else:
                    self._travel(listing, steps, stepwise)

    def _travel(self, listing: Listing, steps: Steps, stepwise: bool) -> None:
        """Each step is served as soon as it passes. The first that fails is refused."""
        tip, number = self._versions.by_number[steps.start] if steps.held else None, steps.start
        try:
            for number in steps.deltas if tip else (steps.start, *steps.deltas):
                if self._stop.is_set():
                    raise UnavailableError("the model is being unloaded")
                self._refusals.stamp(number)
                with nullcontext() if tip else self._builder.loading:
                    tip = self._apply(listing, tip, number) if tip else self._load(listing, steps, stepwise)
                    self._accept(tip)
        except (UnavailableError, _DoubtfulStartError):
            raise
        except Exception as error:
            if is_outage(self._folder.store, error):
                raise
            if not isinstance(error, FreshrankError):
                _log.exception("model %s: version %d failed unexpectedly", self._name, number)
            fault = Fault.of(number, error)
            passable = tip is None and not (steps.rebuilt or self._remote) and fault.cause in ("checkpoint", "store")
            if passable and self._is_delta(listing, number):
                _log.warning("model %s: a snapshot is passed over: %s", self._name, fault.reason)
                self._refusals.add_snapshot(number, fault.reason)
            else:
                self._refuse(listing, [number], fault)

    def _load(self, listing: Listing, steps: Steps, stepwise: bool) -> Retained:
        number = steps.start
        self.loads += 1
        self._refusals.stamp(None)
        last = self._versions.newest
        if last and number > last.number and number in listing.dropped and last.group.plan.keyed_tables:
            raise DeltaError("a hand-dropped export has no keys, and this model is keyed; use `freshrank publish`")
        is_stored = not (steps.rebuilt or self._remote)
        with self._folder.open_base(listing, number) if is_stored else self._rebuilt(listing, number) as base:
            group = self._builder.build(self._model.name, number, base, self.setup)
        if last and (self._succeeds_newest(listing, number) or _is_sound(last.group) > _is_sound(group)):
            group.check_as_successor(last.group, last.version)
        elif self._remote and not last:
            self._remote.check_start(listing, group)
        elif not (_is_sound(group) or last or stepwise or number == listing.versions[0]):
            raise _DoubtfulStartError
        elif not group.looks_sound:
            _log.warning("model %s version %d has weights or sample scores that are not finite", self._name, number)
        return Retained(group.newest, group, base.content_id, base.time)

    def _succeeds_newest(self, listing: Listing, number: int) -> bool:
        """Not after a gap, where many small changes would add up to a jump, unless a refusal made that gap."""
        if number <= self.newest:
            return False
        if number in listing.dropped or self._last_guarded > self.newest:
            return True
        header = self._folder.header(listing, number)
        return header.kind == "full" and (
            header.parent in self._versions.by_number or header.parent in listing.versions
        )

    def _apply(self, listing: Listing, parent: Retained, number: int) -> Retained:
        commit = self._folder.read_commit(number)
        if (commit.kind, commit.parent, commit.parent_id) != ("delta", parent.number, parent.content_id):
            raise CheckpointError(f"version {number} or its parent changed while it was read")
        group = parent.group
        try:
            group.apply(number, parent.number, commit.delta)
        except ReplanError as reason:
            _log.info("model %s version %d is loaded whole, since %s", self._name, number, str(reason))
            self.loads += 1
            with self._builder.loading, self._rebuilt(listing, number) as base:
                group = self._builder.build(self._model.name, number, base, self.setup)
            group.check_as_successor(parent.group, parent.version)
        return Retained(group.newest, group, commit.content_id, commit.time)

    @contextmanager
    def _rebuilt(self, listing: Listing, number: int) -> Iterator[Base]:
        if self._remote:
            yield self._remote.open_base(listing, number, self.setup.warmup)
            return
        with scratch_folder() as scratch:
            yield self._folder.materialise(listing, number, scratch)

    def _accept(self, tip: Retained) -> None:
        if tip.number <= self.newest:  # only on the way to a rollback's target, in a group of its own
            tip.group.retain(())
            return
        if not self.setup.choice.allows(tip.number):  # only on the way to one that config.pbtxt names
            tip.group.retain(self._versions.by_number)
            return
        if self.live or self._start_at_once:
            tip.group.start()
        versions = self._versions.followed_by(tip, self.setup.settings.retained_versions)
        left, self._versions = set(self._versions.groups - versions.groups), versions
        if self.live:
            self._serve()
        if self._remote:
            self._remote.lease(versions)
        self._free_dropped()
        if left:
            while left:
                left.pop().close()
            return_free_memory()

    def _free_dropped(self) -> None:
        for group in self._versions.groups:
            group.retain(self._versions.by_number)

    def _go_live(self) -> bool:
        """If a group does not start, the pass is made again in a way that shows which version is at fault."""
        try:
            with self._builder.loading:
                for group in self._versions.groups:
                    group.start()
        except Exception as error:
            self._drop()
            self._start_at_once, self.last_reason = True, str(error)
            return False
        self.live = True
        self._serve()
        return_free_memory()
        return True

    def _serve(self) -> None:
        self._model.switch(self._versions, self.setup.settings)
        self._refusals.served()
        _log.debug("model %s has switched to version %d", self._name, self.newest)

    def _refuse(self, listing: Listing, versions: Collection[int], fault: Fault) -> None:
        last = max(versions)
        if fault.cause in ("checkpoint", "model") and _up_to(self._folder.list(), last) != _up_to(listing, last):
            raise _StaleListingError
        self._refusals.add(versions, fault)
        if fault.cause == NOT_SYNCED:
            return
        if fault.cause in VERDICTS:
            self._last_guarded = max(self._last_guarded, fault.culprit)
        self.last_reason = fault.reason
        if not self.live and self.newest < self._floor:
            return  # the settings are on trial, not versions that have been served
        if last == fault.culprit:
            self._model.refuse(last, fault.cause, fault.reason)
        else:
            self._model.refuse(last, "parent", f"it builds on version {fault.culprit}: {fault.reason}")

    def _is_delta(self, listing: Listing, version: int) -> bool:
        try:
            return version not in listing.dropped and self._folder.header(listing, version).kind == "delta"
        except FreshrankError:
            return False


def _is_sound(group: SessionGroup) -> bool:
    """A model that scores nothing finite has no samples."""
    return group.looks_sound and bool(group.plan.samples)


def _up_to(listing: Listing, version: int) -> list[int]:
    return listing.versions[: bisect_right(listing.versions, version)]
