"""The demo's last step: rank by id, recommend from the whole catalogue, change a feature and recommend again."""

import time
from dataclasses import dataclass

import numpy as np

from freshrank.checkpoints.publishing.feature_publisher import FeaturePublisher
from freshrank.demo.catalogue import Catalogue
from freshrank.demo.ranker import Ranker
from freshrank.demo.ratings import Ratings
from freshrank.demo.replay import PROBE_PAUSE_S, SERVE_TIMEOUT_S
from freshrank_client import Client
from session_group.errors import DeltaError, ModelError
from session_group.tensors import Array

RECOMMENDER, KEY = "recommender", "movie_id"
_SHOWN = 10
_NEW_DISLIKES = 1000


@dataclass(frozen=True)
class Pick:
    movie_id: int
    title: str
    score: float


@dataclass(frozen=True)
class Recommendations:
    movies: int  # in the catalogue
    user_id: int
    seen: int
    before: list[Pick]
    new_dislikes: int  # of the first of those
    change_served_ms: float
    after: list[Pick]


def recommend(
    client: Client, features: FeaturePublisher, catalogue: Catalogue, ranker: Ranker, past: Ratings, tolerance: float
) -> Recommendations:
    """`ranker` is the one that was published as the recommender. Every served score is checked against it."""
    users, counts = np.unique(past.users, return_counts=True)
    user = int(users[np.argsort(counts, kind="stable")[len(users) // 2]])
    history, inputs = past[past.users == user], {"user_id": np.array([user])}
    seen = np.unique(history.movies)

    def check(movies: Array, scores: Array) -> None:
        difference = np.abs(scores - catalogue.score(ranker, user, movies)).max(initial=0)
        if not difference <= tolerance:
            raise ModelError(f"model {RECOMMENDER} gave scores that differ from the trainer's by {difference:.2g}")

    def best() -> list[Pick]:
        found = client.recommend(RECOMMENDER, inputs, KEY, _SHOWN, exclude=seen)
        check(found.item_keys, found.scores)
        titles = [catalogue.titles[place] for place in catalogue.places(found.item_keys)]
        return [Pick(*one) for one in zip(found.item_keys.tolist(), titles, found.scores.tolist(), strict=True)]

    check(history.movies, client.predict(RECOMMENDER, history.inputs())["score"][:, 0])  # by id alone
    before = best()
    changed = np.array([pick.movie_id for pick in before[:1]], np.int64)
    dislikes, called = catalogue.counters["dislikes"], time.perf_counter()
    dislikes[catalogue.places(changed)] += _NEW_DISLIKES
    version = features.update(changed, {"dislikes": dislikes[catalogue.places(changed)]})
    while client.predict(RECOMMENDER, history[:1].inputs()).feature_versions[KEY] < version:
        if time.perf_counter() > called + SERVE_TIMEOUT_S:
            raise DeltaError(f"version {version} of the features was not served within {SERVE_TIMEOUT_S} s")
        time.sleep(PROBE_PAUSE_S)
    served_ms = round(1000 * (time.perf_counter() - called), 3)
    return Recommendations(len(catalogue.movies), user, len(seen), before, _NEW_DISLIKES, served_ms, best())
