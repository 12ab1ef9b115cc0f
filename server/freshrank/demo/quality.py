"""How well scores rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from session_group.tensors import Array


def auc(scores: Array, liked: Array) -> float | None:
    """The chance that a liked item outscores another, with a tie as half. None if all are of one kind."""
    good, others = scores[liked], np.sort(scores[~liked])
    if not len(good) or not len(others):
        return None
    halves = np.searchsorted(others, good, "left").sum() + np.searchsorted(others, good, "right").sum()
    return float(halves / (2 * len(good) * len(others)))


@dataclass(frozen=True)
class Quality:
    overall: float | None
    within_request: float | None  # the mean over the requests that hold both kinds

    @classmethod
    def of(cls, scores: Sequence[Array], liked: Sequence[Array]) -> Self:
        each = [value for value in map(auc, scores, liked) if value is not None]
        return cls(auc(np.concatenate(scores), np.concatenate(liked)), float(np.mean(each)) if each else None)
