"""A small DeepFM in NumPy, trained with sparse Adagrad, so that a step changes only the rows that it reads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from freshrank.demo.ratings import Ratings
from session_group.tensors import Array

WIDTH = 16
HIDDEN = 32
DEFAULT_ROW = 0  # stands for every id that has no row of its own
_BATCH = 256
_RATES = {"embedding": 0.05, "bias": 0.3, "dense": 0.02}
_FIRST_SQUARES = 1.0
_EMBEDDING_DECAY = 0.1
# Some ids are hidden in training, or the default row would learn nothing and the frozen model would be a straw man.
_HIDDEN_ID_SHARE = 0.05


class Field:
    """One input's keys, and the two tables that they index."""

    def __init__(self, name: str, random: np.random.Generator) -> None:
        self.name = name
        self.rows: dict[int, int] = {}
        self.tables = {"embedding": random.normal(0, 0.05, (1, WIDTH)), "bias": np.zeros((1, 1))}
        self._squares = {kind: np.full_like(table, _FIRST_SQUARES) for kind, table in self.tables.items()}
        self._random = random

    def find(self, keys: Array) -> Array:
        return np.array([self.rows.get(key, DEFAULT_ROW) for key in keys.tolist()], np.int64)

    def admit(self, keys: Array) -> None:
        """A new key starts near the default row, which has scored it until now."""
        if not (new := [key for key in np.unique(keys).tolist() if key not in self.rows]):
            return
        self.rows.update({key: row for row, key in enumerate(new, len(self.rows) + 1)})
        for kind, table in self.tables.items():
            start = table[DEFAULT_ROW] + self._random.normal(0, 0.01, (len(new), table.shape[1]))
            self.tables[kind] = np.concatenate([table, start])
            self._squares[kind] = np.concatenate([self._squares[kind], np.full_like(start, _FIRST_SQUARES)])

    def step(self, kind: str, rows: Array, gradients: Array) -> None:
        distinct, places = np.unique(rows, return_inverse=True)
        total = np.zeros((len(distinct), gradients.shape[1]))
        np.add.at(total, places, gradients)
        self._squares[kind][distinct] += total**2
        self.tables[kind][distinct] -= _RATES[kind] * total / np.sqrt(self._squares[kind][distinct])


class Change(NamedTuple):
    """The arguments of `Publisher.update`."""

    rows: dict[str, tuple[Array, Array]]
    weights: dict[str, Array]


class Ranker:
    """score = sigmoid(user bias + movie bias + user · movie + MLP([user, movie]))"""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self.user, self.movie = Field("user", self._random), Field("movie", self._random)
        self.dense = {
            "hidden.weight": self._random.normal(0, WIDTH**-0.5, (2 * WIDTH, HIDDEN)),
            "hidden.bias": np.zeros(HIDDEN),
            "output.weight": self._random.normal(0, HIDDEN**-0.5, (HIDDEN, 1)),
            "output.bias": np.zeros(1),
        }
        self._squares = {name: np.full_like(value, _FIRST_SQUARES) for name, value in self.dense.items()}

    def score(self, ratings: Ratings) -> Array:
        return self._forward(self.user.find(ratings.users), self.movie.find(ratings.movies))[-1][:, 0]

    def fit(self, ratings: Ratings, epochs: int) -> Iterator[int]:
        """Trains in shuffled batches, and yields the size of each."""
        users, movies = self._admit(ratings)
        for _ in range(epochs):
            order = self._random.permutation(len(ratings))
            for start in range(0, len(order), _BATCH):
                batch = order[start : start + _BATCH]
                self._step(self._hide(users[batch]), self._hide(movies[batch]), ratings.liked[batch])
                yield len(batch)

    def learn(self, ratings: Ratings) -> Change:
        """One pass in time order. No id is hidden, so the default rows, which have no key to publish by, stay put."""
        users, movies = self._admit(ratings)
        for start in range(0, len(ratings), _BATCH):
            batch = slice(start, start + _BATCH)
            self._step(users[batch], movies[batch], ratings.liked[batch])
        rows = {
            f"{field.name}.{kind}": (keys, table[field.find(keys)].astype(np.float32))
            for field, keys in ((self.user, np.unique(ratings.users)), (self.movie, np.unique(ratings.movies)))
            for kind, table in field.tables.items()
        }
        return Change(rows, {name: value.astype(np.float32) for name, value in self.dense.items()})

    def _admit(self, ratings: Ratings) -> tuple[Array, Array]:
        self.user.admit(ratings.users)
        self.movie.admit(ratings.movies)
        return self.user.find(ratings.users), self.movie.find(ratings.movies)

    def _hide(self, rows: Array) -> Array:
        return np.where(self._random.random(len(rows)) < _HIDDEN_ID_SHARE, DEFAULT_ROW, rows)

    def _forward(self, users: Array, movies: Array) -> tuple[Array, Array, Array, Array]:
        user, movie = self.user.tables["embedding"][users], self.movie.tables["embedding"][movies]
        hidden = np.maximum(0, np.hstack([user, movie]) @ self.dense["hidden.weight"] + self.dense["hidden.bias"])
        logit = hidden @ self.dense["output.weight"] + self.dense["output.bias"]
        logit += self.user.tables["bias"][users] + self.movie.tables["bias"][movies]
        logit += np.sum(user * movie, axis=1, keepdims=True)
        return user, movie, hidden, sigmoid(logit)

    def _step(self, users: Array, movies: Array, liked: Array) -> None:
        """Descends the batch's summed log loss."""
        user, movie, hidden, score = self._forward(users, movies)
        by_logit = score - liked[:, None]
        by_hidden = by_logit @ self.dense["output.weight"].T * (hidden > 0)
        by_user, by_movie = np.hsplit(by_hidden @ self.dense["hidden.weight"].T, 2)
        self.user.step("embedding", users, by_user + by_logit * movie + _EMBEDDING_DECAY * user)
        self.movie.step("embedding", movies, by_movie + by_logit * user + _EMBEDDING_DECAY * movie)
        self.user.step("bias", users, by_logit)
        self.movie.step("bias", movies, by_logit)
        gradients = {
            "hidden.weight": np.hstack([user, movie]).T @ by_hidden,
            "hidden.bias": by_hidden.sum(axis=0),
            "output.weight": hidden.T @ by_logit,
            "output.bias": by_logit.sum(axis=0),
        }
        for name, gradient in gradients.items():
            self._squares[name] += gradient**2
            self.dense[name] -= _RATES["dense"] * gradient / np.sqrt(self._squares[name])


def sigmoid(logit: Array) -> Array:
    score: Array = 0.5 + 0.5 * np.tanh(logit / 2)
    return score
