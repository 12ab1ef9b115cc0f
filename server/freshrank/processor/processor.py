"""The processor: the one place that holds models. It follows the repository and takes requests from any thread."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from freshrank.checkpoints.errors import StoreError
from freshrank.checkpoints.reading.polling import FullListingSchedule
from freshrank.checkpoints.reading.repository import ModelFolder, find_models, find_unversioned
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.scratch import sweep_scratch
from freshrank.checkpoints.storage.store import Store
from freshrank.config.model import CONFIG_NAMES, ModelSettings, parse_overrides
from freshrank.config.server import ServerSettings
from freshrank.config.triton import TRITON_CONFIG
from freshrank.prediction_log.model_log import ModelLog, check_log_settings
from freshrank.processor.control import ModelControl, Order, Trial
from freshrank.processor.following.feature_watch import FeatureWatch
from freshrank.processor.following.follower import Follower
from freshrank.processor.following.follower_file import FileFollower
from freshrank.processor.following.watch import FileEvents, Poller
from freshrank.processor.loading.builder import Builder
from freshrank.processor.loading.loader import Loader
from freshrank.processor.model import Model
from freshrank.service.context import KeepInputs
from freshrank.service.interface import ModelSummary
from freshrank.service.route_status import RouteStatus
from freshrank.service.status import ModelMetadata, ModelStatus
from session_group.backends.select import require_gpu
from session_group.delta import nearest
from session_group.errors import InvalidRequestError, NotFoundError, SettingsError, UnavailableError
from session_group.request import Request
from session_group.tensors import Tensor, quote

if TYPE_CHECKING:
    from freshrank.processor.routing.follower import RouteFollowers
    from freshrank.processor.routing.route import Route

_log = logging.getLogger(__name__)
_STOP_TIMEOUT_S = 5
_FLUSH_TIMEOUT_S = 15  # for the prediction logs


def make_builder(loader: Loader, settings: ServerSettings, overrides: Sequence[str]) -> Builder:
    values = parse_overrides(overrides)
    check_log_settings(ModelSettings.of(values))
    backend = str(values.get("backend", "auto")).strip().lower()
    if settings.device == "cuda" or backend not in ("auto", "cpu"):
        require_gpu(backend, ModelSettings.of(values).gpus)
    return Builder(loader, values, settings)


def as_text(path: str) -> str:
    """Bytes of a file name that are not UTF-8 are spelt out, as in `caf\\xe9`."""
    return os.fsencode(path).decode(errors="backslashreplace")


class Processor:
    def __init__(self, path: str, settings: ServerSettings, overrides: Sequence[str] = ()) -> None:
        """`path` is an `.onnx` file, one model's folder, a folder of those, or an `s3://` URL of either."""
        self.path, self.overrides = path, tuple(overrides)
        self._settings = settings
        self._store = open_store(path)
        local = self._store.local_path
        if local and not local.exists():
            raise SettingsError(f"there is no file or folder {quote(path)}")
        self._file: Path | None = local if local and local.is_file() else None
        self._loader = Loader(settings.cache_dir)
        self._builder = make_builder(self._loader, settings, overrides)
        self._builder.is_serving = lambda: any(model.serving for model in self._models.values())
        # These three are replaced whole, by the discovery thread alone.
        self._models: dict[str, Model] = {}
        self._pollers: dict[str, Poller] = {}
        self.routes: dict[str, Route] = {}
        self._follows = settings.model_control_mode == "poll"  # else a model stays as it was loaded
        self._control = ModelControl() if settings.model_control_mode == "explicit" else None
        self._found: dict[str, Store | None] | None = None  # at the last search, whether or not they are loaded
        self._route_followers: RouteFollowers | None = None  # made when the first folder may be a route
        self._single = False  # the path is the model itself, so there is nothing more to find
        self._searches, self._model_missed = FullListingSchedule(), False
        self._absent_since: dict[str, float] = {}
        self._problem: str | None = "the repository has not been read yet"
        self._was_ready = False
        self._discovery = Poller("discovery", self._discover, self._discovered, settings.poll_interval_s)
        self._events = FileEvents(local, self._changed) if local and not self._file else None

    def __enter__(self) -> Self:
        sweep_scratch()
        if self._events:
            self._events.start()
        self._discovery.start()
        return self

    def __exit__(self, *_: object) -> None:
        logs, flushed_by = [model.log for model in self._models.values()], time.monotonic() + _FLUSH_TIMEOUT_S
        for log in logs:
            log.close()
        if self._events:
            self._events.stop()
        self._discovery.stop()
        self._discovery.join(_STOP_TIMEOUT_S)
        pollers = [*self._pollers.values(), *(self._control.close() if self._control else ())]
        for poller in pollers:
            poller.stop()
        self._loader.close()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for poller in pollers:
            poller.join(deadline - time.monotonic())
        for log in logs:
            log.join(flushed_by - time.monotonic())

    def submit(self, model: str, request: Request, keep_inputs: KeepInputs | None = None) -> None:
        """Never blocks. It raises, or else the request's sink is called later."""
        found = self._models.get(model) or self._model(model)
        try:
            found.submit(request, keep_inputs)
        except UnavailableError:
            if found.serving or self._models.get(model) is found:
                raise
            self._model(model).submit(request, keep_inputs)  # it was loaded again, and replaced, just now

    def why_not_ready(self) -> str | None:
        """It first turns ready when every model found has loaded or failed, and stays so while any serves.

        Under strict readiness none may have failed by then. One that fails later does not take the others out.
        """
        models = list(self._models.values())
        if not self._was_ready and (loading := [model for model in models if not model.settled]):
            return f"model {quote(loading[0].name)} is loading"
        failed = [model for model in models if not model.serving]
        holds_back = failed and self._settings.strict_readiness and not self._was_ready
        awaits_orders = self._control and not models and not self._problem
        if awaits_orders or (len(failed) < len(models) and not holds_back):
            self._was_ready = True
            return None
        reasons = [f"model {quote(model.name)}: {model.why_not_serving()}" for model in failed[:8]]
        return "; ".join(reasons) or as_text(self._problem or f"there is no model in {self._store}")

    def why_not_live(self) -> str | None:
        """Something that only a restart will mend."""
        faults = ((model.name, model.why_not_live()) for model in self._models.values())
        return next((f"model {quote(name)}: {fault}" for name, fault in faults if fault), None)

    def metadata(self, model: str, version: int | None = None) -> ModelMetadata:
        return (self.routes.get(model) or self._model(model)).metadata(version)

    def check_layout(self, model: str, version: int | None, layout_key: bytes) -> None:
        (self.routes.get(model) or self._model(model)).check_layout(version, layout_key)

    def example(self, model: str) -> tuple[Tensor, ...]:
        return (self.routes.get(model) or self._model(model)).example()

    def prediction_log(self, model: str) -> ModelLog | None:
        """None unless it is on."""
        found = self._models.get(model)
        return found.log if found and found.log.on else None

    def newest_version(self, model: str) -> int | None:
        return self._model(model).newest_version

    def hurry(self, model: str) -> None:
        """Somebody waits for a newer version, so the repository is listed now. It never blocks, and limits its rate."""
        if (found := self._models.get(model)) and (poller := self._pollers.get(model)):
            poller.hurry(found.newest_version)

    def is_serving(self, model: str) -> bool:
        if (found := self._models.get(model)) is None:
            self._model_missed = True
        return found is not None and found.serving

    def is_busy(self) -> bool:
        """Whether a request to some model would have to wait."""
        return any(model.is_busy() for model in self._models.values())

    def has_model(self, model: str) -> bool:
        return model in self._models

    def find(self, model: str) -> Model | None:
        return self._models.get(model)

    def order(self, model: str, load: bool) -> Future[None]:
        """To load a model, again if it is loaded, or to unload it."""
        if not self._control:
            raise InvalidRequestError("load and unload are off; start the server with --model-control-mode explicit")
        done = self._control.order(model, load)
        self._discovery.wake()
        return done

    def summaries(self) -> list[ModelSummary]:
        """Under explicit control, also of the models that are not loaded."""
        models, summaries = self._models, []
        for model in models.values():
            status = model.status()
            summaries.append(ModelSummary(model.name, status.state, status.reason, status.retained, model.statistics()))
        if control := self._control:
            for name in (self._found or {}).keys() - models.keys():
                reason = "" if (loading := control.is_loading(name)) else control.reasons.get(name, "")
                summaries.append(ModelSummary(name, "loading" if loading else "failed" if reason else "", reason))
        return summaries

    def status(self) -> list[ModelStatus]:
        return [model.status() for model in self._models.values()]

    def route_status(self) -> list[RouteStatus]:
        return [route.status() for route in self.routes.values()]

    def _model(self, name: str) -> Model:
        models = self._models
        if name in models:
            return models[name]
        self._model_missed = True
        if self._problem and not models:
            raise UnavailableError(as_text(self._problem))
        # Triton's callers know this error by its first words.
        hint = "it is not loaded" if name in (self._found or ()) else nearest(name, [*models, *self.routes])
        raise NotFoundError(f"Request for unknown model: there is no model {quote(name)}; {hint}")

    def _discover(self) -> None:
        if self._route_followers and self._route_followers.read():
            self._model_missed = True  # the edit may name a model that is new too
        control = self._control
        if control:
            control.end_trials(self._adopt)
        orders = control.waiting() if control else 0
        try:
            self._search(insist=orders > 0)
            if control:
                control.start_orders(orders, self._trial, self._unload_if_loaded)
        except StoreError as error:
            if control:
                control.refuse_waiting(f"the repository cannot be read: {as_text(str(error))}")
            raise
        finally:
            self._apply_routes()

    def _search(self, insist: bool) -> None:
        # A search lists everything, which in a bucket is slow and is paid for.
        wanted = self._store.local_path or not self._models or self._model_missed or self._searches.is_due()
        if (self._single or not wanted) and not insist:
            return
        self._model_missed = False
        view = None if self._file else self._store.view()
        stores = {self._file.stem: self._store} if self._file else find_models(self._store, view)
        self._searches.restart()
        if self._problem and not self._file:
            self._report_foreign(stores)
        # Requests name models in UTF-8. Any other name gets a model that only says why it does not serve.
        found = {as_text(name): stores.get(as_text(name)) for name in stores}
        models = {name: Model(name) for name in self._to_load(found) if name not in self._models}
        self._found = found
        pollers = {name: self._poller(model) for name, model in models.items()}
        self._models, self._pollers = self._models | models, self._pollers | pollers
        self._single = len(self._models.keys() | found.keys()) == 1 and self._store in found.values()
        try:  # before any model loads, so that a server which is ready has its routes
            files = {} if view is None or self._single else find_unversioned(view, stores, CONFIG_NAMES)
            self._follow_routes(files, found)
        finally:
            for poller in pollers.values():
                poller.start()
        followed = self._route_followers.by_name.keys() - files.keys() if self._route_followers else set()
        self._unload_removed(followed.union(self._models if self._follows else ()) - found.keys())

    def _to_load(self, found: Collection[str]) -> Collection[str]:
        """Unless the repository is followed, only the first search loads any."""
        if not self._follows and self._found is not None:
            return ()
        return self._settings.load_model if self._control and self._settings.load_model != ["*"] else found

    def _trial(self, order: Order) -> Trial:
        if order.model not in (found := self._found or {}):
            raise NotFoundError(
                f"failed to load {quote(order.model)}: the repository has no ONNX model of that name; "
                f"{nearest(order.model, found)}"
            )
        model, tried = Model(order.model), threading.Event()
        return Trial(order, model, self._poller(model, tried), tried)

    def _adopt(self, model: Model, poller: Poller) -> None:
        """Callers never find the name missing: the model that it replaces is stopped afterwards."""
        before = self._pollers.get(model.name)
        self._models, self._pollers = self._models | {model.name: model}, self._pollers | {model.name: poller}
        if before:
            before.stop()

    def _unload_if_loaded(self, name: str) -> bool:
        if loaded := name in self._models:
            _log.info("model %s is unloaded, as a caller asked", quote(name))
            self._unload(name)
        return loaded

    def _follow_routes(self, files: dict[str, str], versioned: Collection[str]) -> None:
        if files and not self._route_followers:
            from freshrank.processor.routing.follower import RouteFollowers

            self._route_followers = RouteFollowers(self._store, lambda name: self._models.get(name))
        if self._route_followers:
            self._route_followers.found(files, versioned)
            self._apply_routes()

    def _apply_routes(self) -> None:
        if followers := self._route_followers:
            self.routes = followers.apply(self._models)
            for name in filter(followers.replaces_model, self.routes.keys() & self._models.keys()):
                _log.info("model %s is unloaded: its folder is now a route", quote(name))
                self._unload(name)

    def _report_foreign(self, found: Collection[str]) -> None:
        view = self._store.view()
        for name in view.names():
            if name not in found and view.stat(f"{name}/{TRITON_CONFIG}"):
                _log.warning("folder %s has a %s but no ONNX version, so it is not served", quote(name), TRITON_CONFIG)

    def _poller(self, model: Model, tried: threading.Event | None = None) -> Poller:
        """`tried` is set, and discovery woken, once the first poll has ended."""
        served, found = False, self._found or {}

        def ended(problem: str) -> None:
            nonlocal served
            if problem:
                model.report(problem)
            model.settled = True
            if tried and not tried.is_set():
                tried.set()
                self._discovery.wake()
            elif model.serving and not served and self._route_followers:
                self._discovery.wake()  # a route's edit may have waited for it
            served = model.serving

        def poll_if_followed() -> None:
            if self._follows or not model.serving:
                poll()
            elif follower:
                follower.keep()

        def closed() -> None:
            model.close()
            features.close()
            if follower:
                follower.close()

        stop, interval_s = threading.Event(), self._settings.poll_interval_s
        features = FeatureWatch(model, interval_s)
        poll: Callable[[], None]
        follower = None
        if model.name not in found:
            poll = partial(model.report, f"--load-model names it, but {self._store} has no ONNX model of that name")
        elif (store := found[model.name]) is None:
            poll = partial(model.report, "its name is not UTF-8, so no request can name it; rename it")
        elif self._file:
            poll = FileFollower(model, self._file, self._builder).poll
        else:
            follower = Follower(model, ModelFolder(store), self._builder, stop, partial(features.find_sets, store))
            poll = follower.poll
        poller = Poller(f"update-{model.name}", poll_if_followed, ended, interval_s, stop, closed, features.wake)
        features.columns_changed = poller.wake
        return poller

    def _discovered(self, problem: str) -> None:
        if problem and problem != self._problem:
            _log.error("%s", problem)
        elif not problem and self._problem and not (self._models or self._found):
            _log.warning(
                "there is no model in %s yet; one is served once it has a version, from `freshrank publish` "
                "or as NAME/1/model.onnx. To serve a lone .onnx file, name the file",
                self._store,
            )
        self._problem = problem or None

    def _unload_removed(self, unlisted: set[str]) -> None:
        """A model goes only once its whole folder has stayed away: a store may leave things out for a while."""
        names, now = set(map(as_text, self._store.view().names())) if unlisted else set(), time.monotonic()
        gone = unlisted - names if names else set()
        self._absent_since = {name: self._absent_since.get(name, now) for name in gone}
        for name, since in self._absent_since.items():
            if now - since >= self._settings.unload_after_s:
                _log.info(
                    "%s %s is unloaded: its folder has gone", "route" if name in self.routes else "model", quote(name)
                )
                if self._route_followers:
                    self._route_followers.by_name.pop(name, None)
                if name in self._models:
                    self._unload(name)

    def _unload(self, name: str) -> None:
        """The model's own thread closes it, after any load that it is in the middle of."""
        self._models = {other: kept for other, kept in self._models.items() if other != name}
        self._pollers[name].stop()
        self._pollers = {other: kept for other, kept in self._pollers.items() if other != name}

    def _changed(self, entries: set[str]) -> None:
        """An entry that is no model's folder may be a new one, or what the models' links lead through."""
        pollers = self._pollers
        others = self._single or not entries <= pollers.keys()
        for name, poller in pollers.items():
            if others or name in entries:
                poller.wake()
        if others and not self._single:
            self._discovery.wake()
