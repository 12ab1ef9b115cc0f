"""The demo's catalogue: each movie's title and counters, and the model that reads those counters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from freshrank.demo.ranker import Ranker, sigmoid
from freshrank.demo.ratings import Ratings
from session_group.tensors import Array

COUNTERS = ("likes", "dislikes")
_NEWTON_STEPS = 8
_RIDGE = 1.0


@dataclass
class Catalogue:
    """The `recommender` model is the ranker with each movie's bias replaced by a function of its counters.

    That term is `weights` · [log(1 + likes), log(1 + dislikes), 1], so new counts move a movie without any training.
    """

    movies: Array  # in order
    titles: list[str]
    counters: dict[str, Array]
    weights: Array

    @classmethod
    def fit(cls, ratings: Ratings, ranker: Ranker, titles: Mapping[int, str]) -> Self:
        """A logistic regression on top of the rest of the ranker."""
        movies, places = np.unique(ratings.movies, return_inverse=True)
        own = np.stack([ratings.liked, ~ratings.liked], axis=1)
        counts = np.stack([np.bincount(places, kind, len(movies)) for kind in own.T], axis=1)
        terms = _terms(counts[places] - own)  # a rating is not counted among its own features
        rest, weights = _without_bias(ranker, ratings), np.zeros(3)
        for _ in range(_NEWTON_STEPS):
            score = sigmoid(rest + terms @ weights)
            curvature = terms.T @ (terms * (score * (1 - score))[:, None]) + _RIDGE * np.eye(3)
            weights -= np.linalg.solve(curvature, terms.T @ (score - ratings.liked) + _RIDGE * weights)
        names = [titles.get(movie, f"movie {movie}") for movie in movies.tolist()]
        return cls(movies, names, dict(zip(COUNTERS, counts.T.astype(np.float32), strict=True)), weights)

    def places(self, movies: Array) -> Array:
        return np.searchsorted(self.movies, movies)

    def score(self, ranker: Ranker, user: int, movies: Array) -> Array:
        counts = np.stack([values[self.places(movies)] for values in self.counters.values()], axis=1)
        pairs = Ratings(np.full(len(movies), user), movies, np.zeros(len(movies), np.bool_))
        return sigmoid(_without_bias(ranker, pairs) + _terms(counts) @ self.weights)


def _terms(counts: Array) -> Array:
    return np.hstack([np.log1p(counts, dtype=np.float64), np.ones((len(counts), 1))])


def _without_bias(ranker: Ranker, ratings: Ratings) -> Array:
    score, bias = ranker.score(ratings), ranker.movie.tables["bias"][ranker.movie.find(ratings.movies), 0]
    logit: Array = 2 * np.arctanh(2 * score - 1) - bias
    return logit
