"""How well scores rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from session_group.accuracy.auc import auc
from session_group.tensors import Array


@dataclass(frozen=True)
class Quality:
    overall: float | None
    within_request: float | None  # the mean over the requests that hold both kinds

    @classmethod
    def of(cls, scores: Sequence[Array], liked: Sequence[Array]) -> Self:
        each = [value for value in map(auc, scores, liked) if value is not None]
        return cls(auc(np.concatenate(scores), np.concatenate(liked)), float(np.mean(each)) if each else None)
