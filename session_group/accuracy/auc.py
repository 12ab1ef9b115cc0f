"""The area under the ROC curve."""

import numpy as np

from session_group.tensors import Array


def auc(scores: Array, positive: Array) -> float | None:
    """The chance that a positive outscores a negative, with ties as half. None unless there are both."""
    positive = np.asarray(positive, bool)
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if not positives or not negatives:
        return None
    _, group, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(sizes) - (sizes - 1) / 2)[group]
    return float((ranks[positive].sum() - positives * (positives + 1) / 2) / (positives * negatives))
