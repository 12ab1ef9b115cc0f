"""The search for the highest valid rate, as a function of the trials so far."""

from collections.abc import Sequence

from freshrank.loadgen.report.result import Trial

PRECISION = 1.04
MAX_TRIALS = 12
_FIRST_SHARE = 0.75


def next_rate(trials: Sequence[Trial], capacity: float, least: float, most: float) -> float | None:
    """None when the search is over. `capacity` is only an estimate, and says where to begin."""
    valid = best_rate(trials)
    invalid = min((trial.qps for trial in trials if not trial.valid and trial.qps > (valid or 0)), default=None)
    if valid and invalid:
        rate = (valid * invalid) ** 0.5 if invalid / valid > PRECISION else valid
    elif valid:
        rate = valid * (1.25 if valid < capacity else 2)
    else:
        rate = invalid * (0.7 if len(trials) < 2 else 0.5) if invalid else capacity * _FIRST_SHARE
    rate = round(min(max(rate, least), most), 1)
    return None if len(trials) >= MAX_TRIALS or any(trial.qps == rate for trial in trials) else rate


def best_rate(trials: Sequence[Trial]) -> float | None:
    return max((trial.qps for trial in trials if trial.valid), default=None)
