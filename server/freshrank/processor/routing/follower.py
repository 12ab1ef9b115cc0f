"""Follows one route's file, and decides whether an edit takes effect."""

import logging
import time
from collections.abc import Callable, Collection, Mapping

from freshrank.checkpoints.errors import MissingError, StoreError
from freshrank.checkpoints.storage.store import Store
from freshrank.config.model import MAX_CONFIG_BYTES
from freshrank.config.route import RouteSettings, describes_route, parse_route
from freshrank.processor.model import Model
from freshrank.processor.routing.route import Route
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.tensors import quote

_log = logging.getLogger(__name__)
_SETTLE_S = 0.1  # an editor writes a file in pieces, and the first lines of a route can be a route too


class RouteFollower:
    """Used by the discovery thread alone. The folder may yet turn out to be a model's that has no version so far."""

    def __init__(self, route: Route, store: Store, file: str) -> None:
        self.route, self.file = route, file
        self.is_route = False
        self._store = store
        self._data: bytes | None = None
        self._wanted: RouteSettings | None = None
        self._invalid = self._unreadable = ""

    def read(self) -> bool:
        """Whether the file has new settings."""
        try:
            data = self._store.read(self.file, MAX_CONFIG_BYTES + 1)
            if data != self._data and self.route.rules:
                time.sleep(_SETTLE_S)
                if self._store.read(self.file, MAX_CONFIG_BYTES + 1) != data:
                    return False
        except StoreError as error:
            self._unreadable = (
                f"its file {'has gone' if isinstance(error, MissingError) else 'cannot be read'}: {error}"
            )
            return False
        self._unreadable = ""
        if data == self._data:
            return False
        self._data, self.is_route = data, self.is_route or describes_route(data)
        try:
            self._wanted, self._invalid = parse_route(data, self.route.name, f"{self._store}/{self.file}"), ""
        except SettingsError as error:
            self._wanted, self._invalid = None, str(error)
        return self._wanted is not None

    def apply(self, models: Collection[str]) -> None:
        """Puts what was read into effect, unless that would lose requests or send them where nobody meant to."""
        route, wanted = self.route, self._wanted
        problem = self._unreadable or self._invalid
        if wanted and not problem and not (route.rules and route.rules.settings == wanted):
            problem = self._why_held(wanted, models)
            if not problem:
                route.adopt(wanted)
                _log.info("route %s: %s", quote(route.name), wanted.model_dump_json(exclude_defaults=True))
        problem += "; the earlier route stays" if problem and route.rules else ""
        problem = problem.encode(errors="replace").decode()  # it may hold a path that is not UTF-8
        if problem and problem != route.problem and self.is_route:
            _log.error("route %s: %s", quote(route.name), problem)
        route.problem = problem

    def _why_held(self, wanted: RouteSettings, models: Collection[str]) -> str:
        """Only a route that serves has anything to lose. A misspelt arm would give its share to the canary."""
        route = self.route
        before = route.rules.settings.arms if route.rules else []
        if not route.ready:
            return ""
        for arm in wanted.arms:
            if arm not in models and arm not in before:
                return f"setting split: there is no model {quote(arm)}; {nearest(arm, models)}"
        if any(map(route.is_ready, wanted.arms)):
            return ""
        heaviest = wanted.arms[0]
        return f"the edit waits until an arm is ready (model {quote(heaviest)}: {route.why_model_not_ready(heaviest)})"


class RouteFollowers:
    """A repository's folders that have a settings file and no versions. Used by the discovery thread alone."""

    def __init__(self, store: Store, find_model: Callable[[str], Model | None]) -> None:
        self.by_name: dict[str, RouteFollower] = {}
        self._store, self._find_model = store, find_model
        self._versioned: Collection[str] = ()

    def found(self, files: Mapping[str, str], versioned: Collection[str]) -> None:
        """Takes what a search found: the settings file of each such folder, and the folders that have versions."""
        self._versioned = versioned
        for name, file in files.items():
            if name not in self.by_name or self.by_name[name].file != file:
                new = RouteFollower(Route(name, self._find_model), self._store.child(name), file)
                follower = self.by_name.setdefault(name, new)
                follower.file = file
                follower.read()

    def read(self) -> bool:
        """Whether any file has new settings."""
        return sum(follower.read() for follower in self.by_name.values()) > 0

    def apply(self, models: Mapping[str, Model]) -> dict[str, Route]:
        """The routes to serve. A folder that turns from a model into a route, or back, changes once that is ready."""
        routes = {}
        for name, follower in list(self.by_name.items()):
            route, model_serves = follower.route, name in models and models[name].serving
            if name in self._versioned and (model_serves or not (follower.is_route and route.ready)):
                del self.by_name[name]
                continue
            follower.apply(models)
            if follower.is_route and (route.ready or not model_serves):
                routes[name] = route
        return routes

    def replaces_model(self, name: str) -> bool:
        """For a route that serves: whether a model of the same name has lost its versions to it."""
        return name not in self._versioned
