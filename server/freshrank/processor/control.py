"""Explicit model control: callers' orders to load and unload models, carried out by the discovery thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from freshrank.processor.following.watch import Poller
from freshrank.processor.model import Model
from session_group.errors import FreshrankError, InvalidRequestError, UnavailableError
from session_group.tensors import quote

MAX_ORDERS = 1024


class Order(NamedTuple):
    model: str
    load: bool
    done: Future[None]


class Trial(NamedTuple):
    """A model that is loaded beside any that serves under its name, and takes that one's place only if it loads."""

    order: Order
    model: Model
    poller: Poller
    tried: threading.Event  # set once its first pass is over


class ModelControl:
    """Any thread may call `order` and read `reasons`. The rest belongs to the discovery thread.

    Orders for one model are carried out in turn, and those for different models at once.
    """

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # why a model was not loaded, or is no longer; replaced whole
        self._lock = threading.Lock()
        self._waiting: list[Order] = []
        self._trials: dict[str, Trial] = {}
        self._closed = False

    def order(self, model: str, load: bool) -> Future[None]:
        order = Order(model, load, Future())
        order.done.set_running_or_notify_cancel()  # it is carried out even if its caller leaves
        with self._lock:
            if self._closed:
                raise UnavailableError("the server is shutting down")
            if len(self._waiting) >= MAX_ORDERS:
                raise UnavailableError(f"{MAX_ORDERS} calls to load or unload are waiting; try again")
            self._waiting.append(order)
        return order.done

    def waiting(self) -> int:
        return len(self._waiting)

    def is_loading(self, model: str) -> bool:
        return model in self._trials

    def end_trials(self, adopt: Callable[[Model, Poller], None]) -> None:
        for name, (order, model, poller, tried) in list(self._trials.items()):
            if not tried.is_set():
                continue
            if reason := _why_failed(model):
                poller.stop()
                self.reasons = self.reasons | {name: reason}
            else:
                adopt(model, poller)
            del self._trials[name]
            _end(order, InvalidRequestError(f"failed to load {quote(name)}: {reason}") if reason else None)

    def start_orders(self, count: int, prepare: Callable[[Order], Trial], unload: Callable[[str], bool]) -> None:
        """Takes from the first `count`, which came before the repository was last listed.

        `prepare` raises if there is no such model, and `unload` says whether there was one.
        """
        for order in self._waiting[:count]:
            if order.model in self._trials:
                continue
            with self._lock:
                self._waiting.remove(order)
            if not order.load:
                self.reasons = self.reasons | ({order.model: "unloaded"} if unload(order.model) else {})
                _end(order, None)
                continue
            try:
                self._trials[order.model] = trial = prepare(order)
            except FreshrankError as error:
                _end(order, error.without_frames())
            else:
                trial.poller.start()

    def refuse_waiting(self, reason: str) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
        for order in waiting:
            _end(order, UnavailableError(reason))

    def close(self) -> list[Poller]:
        """Call it once the discovery thread has ended. It gives the pollers that are still to be stopped."""
        self._closed = True
        self.refuse_waiting("the server is shutting down")
        trials, self._trials = list(self._trials.values()), {}
        for trial in trials:
            _end(trial.order, UnavailableError("the server is shutting down"))
        return [trial.poller for trial in trials]


def _why_failed(model: Model) -> str:
    """Falling back to an older version is a failure too: the caller would think that the newest serves."""
    status = model.status()
    newer = [one for one in status.refusals if status.version is not None and one.version > status.version]
    return f"version {newer[-1].version}: {newer[-1].reason}" if newer else status.reason


def _end(order: Order, error: FreshrankError | None) -> None:
    if error is None:
        order.done.set_result(None)
    else:
        order.done.set_exception(error)
