"""Cuts ratings by time into a past to train on and rounds of ranking requests to replay."""

import math
from dataclasses import dataclass

import numpy as np

from freshrank.demo.ratings import LIKED_FROM, Ratings
from session_group.errors import SettingsError

PAST_SHARE = 0.65
MIN_RATINGS = 200
MAX_CANDIDATES = 16
MAX_ROUNDS = 500
MIN_ROUND_RATINGS = 32


@dataclass(frozen=True)
class Round:
    """Consecutive ratings. All its requests are scored before any of it is trained on."""

    ratings: Ratings
    requests: list[Ratings]


@dataclass(frozen=True)
class Schedule:
    past: Ratings
    rounds: list[Round]

    @property
    def requests(self) -> list[Ratings]:
        return [request for one in self.rounds for request in one.requests]


def make_schedule(ratings: Ratings) -> Schedule:
    if len(ratings) < MIN_RATINGS:
        raise SettingsError(f"the demo needs at least {MIN_RATINGS} ratings, and was given {len(ratings)}")
    cut = round(len(ratings) * PAST_SHARE)
    past, future = ratings[:cut], ratings[cut:]
    for name, part in ((f"first {PAST_SHARE:.0%}", past), (f"last {1 - PAST_SHARE:.0%}", future)):
        if part.liked.all() or not part.liked.any():
            raise SettingsError(
                f"{'every' if part.liked.all() else 'no'} rating in the {name} by time is {LIKED_FROM:g} or more, "
                f"which counts as liked; the demo needs both liked and other ratings there, on a scale up to 5"
            )
    size = max(MIN_ROUND_RATINGS, math.ceil(len(future) / MAX_ROUNDS))
    parts = (future[start : start + size] for start in range(0, len(future), size))
    return Schedule(past, [Round(part, as_requests(part)) for part in parts])


def as_requests(ratings: Ratings) -> list[Ratings]:
    """Each user's ratings, in requests of even size."""
    order = np.argsort(ratings.users, kind="stable")
    by_user = np.split(order, np.flatnonzero(np.diff(ratings.users[order])) + 1)
    return [ratings[part] for own in by_user for part in np.array_split(own, math.ceil(len(own) / MAX_CANDIDATES))]
