"""Finds a model's feature sets, and follows each on a thread of its own, so that a model's load holds none up."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote

from freshrank.checkpoints.errors import StoreError
from freshrank.checkpoints.format.features import FEATURES
from freshrank.checkpoints.reading.repository import Listing
from freshrank.checkpoints.storage.store import Store
from freshrank.config.model import ModelSettings
from freshrank.processor.following.watch import Poller
from freshrank.processor.model import Model
from session_group.errors import RemoteError

if TYPE_CHECKING:
    from freshrank.processor.following.feature_follower import FeatureFollower

MAX_FEATURE_SETS = 64


class FeatureWatch:
    """`wake` may be called from any thread. All else belongs to the model's update thread."""

    def __init__(self, model: Model, interval_s: float) -> None:
        self._model, self._interval_s = model, interval_s
        self.columns_changed: Callable[[], None] = lambda: None  # other columns may call for another plan
        self._pollers: dict[str, Poller] = {}
        self._followers: dict[str, FeatureFollower] = {}

    def find_sets(self, store: Store, listing: Listing, read_settings: Callable[[], ModelSettings]) -> None:
        """A new set is loaded before this returns, so that a model is never ready without its features."""
        if FEATURES not in listing.view.names():
            return
        from freshrank.checkpoints.reading.features import set_names
        from freshrank.processor.following.feature_follower import FeatureFollower

        keys, settings = {name: unquote(name) for name in set_names(listing.view)}, read_settings()
        for name, key in keys.items():
            url = settings.remote_store if settings.has_remote_features(key) else None
            place = (url, settings.hot_rows_share(keys.values())) if url else None
            if follower := self._followers.get(name):
                follower.wanted_place = place
            elif len(self._pollers) < MAX_FEATURE_SETS:
                follower = FeatureFollower(self._model, store.child(f"{FEATURES}/{name}"), place)
                try:
                    follower.poll()
                except (StoreError, RemoteError) as error:
                    # A bucket or a remote store is failing. In a folder, the set's own thread reports the cause.
                    is_outage = store.local_path is None or isinstance(error, RemoteError)
                    if is_outage and not self._model.serving and follower.status().version is None:
                        follower.close()
                        raise
                self._followers[name] = follower
                self._model.feature_statuses = (*self._model.feature_statuses, follower.status)
                poll, ended = partial(self._poll, follower), partial(_ended, follower)
                poller = Poller(
                    f"features-{self._model.name}-{name}", poll, ended, self._interval_s, None, follower.close
                )
                self._pollers = self._pollers | {name: poller}
                poller.start()

    def wake(self) -> None:
        for poller in self._pollers.values():
            poller.wake()

    def close(self) -> None:
        for poller in self._pollers.values():
            poller.stop()
        for poller in self._pollers.values():
            poller.join(self._interval_s)
        self._model.features, self._model.feature_statuses = None, ()

    def _poll(self, follower: "FeatureFollower") -> None:
        before = self._model.features and self._model.features.schemas
        follower.poll()
        if (self._model.features and self._model.features.schemas) is not before:
            self.columns_changed()


def _ended(follower: "FeatureFollower", problem: str) -> None:
    if problem:
        follower.report(problem)
