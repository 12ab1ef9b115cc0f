"""Brings one model up to the newest good version in its folder."""

import logging
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from freshrank.builder import Builder, Setup
from freshrank.checkpoints.errors import CheckpointError, MissingError, StoreError
from freshrank.checkpoints.refusals import Refusals, cause_of
from freshrank.checkpoints.repository import Listing, ModelFolder
from freshrank.checkpoints.route import NoRouteError, Route, find_route
from freshrank.model import Model
from session_group.errors import FreshrankError, ReplanError, UnavailableError
from session_group.group import SessionGroup
from session_group.machine import pin_thread, return_free_memory
from session_group.tensors import quote

_log = logging.getLogger(__name__)


class _Held(NamedTuple):
    number: int
    content_id: str
    written: float
    group: SessionGroup


class _DoubtfulStartError(Exception):
    """A whole model scores badly, and only its history can tell whether that is new."""


class Follower:
    """Used by the model's update thread alone. A `StoreError` from `poll` means: try again later."""

    def __init__(self, model: Model, folder: ModelFolder, builder: Builder) -> None:
        self._model, self._folder, self._builder = model, folder, builder
        self._setup: Setup | None = None
        self._setup_stamp: Hashable = None
        self._setup_problem = ""
        self._held: dict[int, _Held] = {}  # oldest first
        self._live = False  # whether what is held is being served; if not, nothing is started until the pass ends
        self._refusals = Refusals()
        self._bad_snapshots: set[int] = set()
        self._stamps: dict[int, Hashable] = {}  # as each version was before this pass read it
        self._stepwise = False

    def poll(self) -> None:
        listing = self._folder.list()
        if listing.versions:
            self._stamps.clear()
            self._follow_setup(listing)
            if self._setup:
                self._catch_up(listing, self._setup)
        self._model.report(self._setup_problem)

    def _follow_setup(self, listing: Listing) -> None:
        """New settings take effect by loading the model again beside the one that is serving."""
        if (stamp := self._builder.setup_stamp(listing, self._setup)) == self._setup_stamp:
            return
        before = self._setup, self._held, self._live, self._refusals
        try:
            setup = self._builder.read_setup(self._folder.store, listing)
            stamp = self._builder.setup_stamp(listing, setup)
            if not (
                self._setup and setup.settings == self._setup.settings and not (setup.warmup or self._setup.warmup)
            ):
                self._setup, self._held, self._live, self._refusals = setup, {}, False, Refusals()
                pin_thread(setup.settings.update_cpus)
                self._catch_up(listing, setup, at_least=max(before[1], default=-1))
            self._setup_problem = ""
        except StoreError:
            self._setup, self._held, self._live, self._refusals = before
            raise
        except FreshrankError as error:
            self._setup, self._held, self._live, self._refusals = before
            self._setup_problem = f"{error}; the earlier settings stay" if self._live else str(error)
            stamp = stamp if self._live else None  # it may name a file that is still to come
        self._setup_stamp = stamp

    def _catch_up(self, listing: Listing, setup: Setup, at_least: int = -1) -> None:
        self._refusals.review(listing, self._newest)
        for version in listing.conflicts:
            if version <= self._newest:
                self._model.refuse(version, "checkpoint", f"a conflict: {self._folder.store} holds it more than once")
        # A limit on drift compares each version with the one before, so none may be skipped.
        self._stepwise = setup.settings.max_score_drift is not None
        while True:
            try:
                self._advance(listing, setup)
            except _DoubtfulStartError:
                self._stepwise = True
                continue
            if self._newest < at_least:
                raise CheckpointError(f"version {at_least} does not load with the changed settings")
            if self._live or not self._held or self._go_live(listing):
                return

    def _advance(self, listing: Listing, setup: Setup) -> None:
        newer = [version for version in listing.versions if version > self._newest]
        for version in newer if self._stepwise else reversed(newer):
            while version > self._newest and self._refusals.blocker(version) is None:
                held = {number: entry.content_id for number, entry in self._held.items()}
                self._stamps.setdefault(version, listing.stamp(version))
                try:
                    route = find_route(
                        self._folder, listing, version, held, self._refusals.blocker, self._bad_snapshots
                    )
                except NoRouteError as error:
                    self._refuse(listing, error.versions or [version], error.culprit, error)
                else:
                    self._travel(listing, route, setup)

    def _travel(self, listing: Listing, route: Route, setup: Setup) -> None:
        """Each step is served as soon as it passes. If one fails, it and those after it are refused."""
        steps, done = [route.start, *route.deltas], 0
        tip = self._held.get(route.start) if route.held else None
        try:
            for done, number in enumerate(steps):
                if done or not route.held:
                    self._stamps.setdefault(number, listing.stamp(number))
                    tip = self._apply(listing, tip, number, setup) if tip else self._load(listing, number, setup)
                    self._accept(tip, setup)
        except (UnavailableError, _DoubtfulStartError):
            raise
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, MissingError):
                raise
            if not isinstance(error, FreshrankError):
                _log.exception("model %s: version %d failed unexpectedly", quote(self._model.name), steps[done])
            if tip is None and cause_of(error) == "checkpoint" and self._is_delta(listing, route.start):
                _log.warning("model %s: a snapshot is passed over: %s", quote(self._model.name), error)
                self._bad_snapshots.add(route.start)
            else:
                self._refuse(listing, steps[done:], steps[done], error)

    def _load(self, listing: Listing, number: int, setup: Setup) -> _Held:
        with self._folder.open_base(listing, number) as base:
            group = self._builder.build(self._model.name, number, base, setup)
        if self._held and number > self._newest and not self._is_delta(listing, number):
            group.check_as_successor(self._held[self._newest].group, self._newest)
        elif not group.looks_sound:
            if not (self._held or self._stepwise or number == listing.versions[0]):
                raise _DoubtfulStartError
            name = quote(self._model.name)
            _log.warning("model %s version %d has weights or sample scores that are not finite", name, number)
        return _Held(number, base.content_id, base.time, group)

    def _apply(self, listing: Listing, parent: _Held, number: int, setup: Setup) -> _Held:
        commit = self._folder.read_commit(number)
        if (commit.kind, commit.parent, commit.parent_id) != ("delta", parent.number, parent.content_id):
            raise CheckpointError(f"version {number} or its parent changed while it was read")
        group = parent.group
        try:
            group.apply(number, parent.number, commit.delta)
        except ReplanError as reason:
            _log.info("model %s version %d is loaded whole, since %s", quote(self._model.name), number, reason)
            with tempfile.TemporaryDirectory(prefix="freshrank-") as scratch:
                base = self._folder.materialise(listing, number, Path(scratch))
                group = self._builder.build(self._model.name, number, base, setup)
            group.check_as_successor(parent.group, parent.number)
        return _Held(number, commit.content_id, commit.time, group)

    def _accept(self, tip: _Held, setup: Setup) -> None:
        """A version that is only on the way to a rollback's target is never served."""
        if tip.number <= self._newest:
            tip.group.retain(())
            return
        if self._live:
            tip.group.start()
        before = {entry.group for entry in self._held.values()}
        self._held = {entry.number: entry for entry in [*self._held.values(), tip][-setup.settings.retained_versions :]}
        if self._live:
            self._serve()
        for group in (groups := {entry.group for entry in self._held.values()}):
            group.retain(self._held)
        if not before <= groups:
            before.clear()
            return_free_memory()

    def _go_live(self, listing: Listing) -> bool:
        """Starts what a cold pass has gathered. If a group does not start, the pass begins again without it."""
        for entry in reversed(self._held.values()):
            try:
                entry.group.start()
            except FreshrankError as error:
                self._refuse(listing, [entry.number], entry.number, error)
                for other in self._held.values():
                    other.group.close()
                self._held = {}
                return False
        self._live = True
        self._serve()
        return_free_memory()
        return True

    def _serve(self) -> None:
        self._model.serve(
            {number: entry.group for number, entry in self._held.items()}, self._held[self._newest].written
        )
        self._refusals.served()
        _log.debug("model %s serves version %d", quote(self._model.name), self._newest)

    def _refuse(self, listing: Listing, versions: list[int], culprit: int, error: Exception) -> None:
        versions = sorted(versions)
        for version in versions:
            stamps = [self._stamps[n] if n in self._stamps else listing.stamp(n) for n in (version, culprit)]
            self._refusals.add(version, culprit, (stamps[0], stamps[1]), cause_of(error))
        reason = str(error) if isinstance(error, FreshrankError) else repr(error)
        first, last = versions[0], versions[-1]
        self._model.refuse(first, cause_of(error) if first == culprit else "parent", reason)
        if last != first:
            self._model.refuse(last, "parent", f"it builds on version {first}, which is refused: {reason}")

    def _is_delta(self, listing: Listing, version: int) -> bool:
        return version not in listing.dropped and self._folder.header(listing, version).kind == "delta"

    @property
    def _newest(self) -> int:
        return next(reversed(self._held), -1)
