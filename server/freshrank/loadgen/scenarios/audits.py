"""Checks that a server does the same work under load, in the manner of MLPerf's TEST01 and TEST04."""

import math
from collections.abc import Sequence

import numpy as np

from freshrank.loadgen.driver.messages import Tally
from freshrank.loadgen.report.result import Audit, Progress
from freshrank.loadgen.samples import Samples
from freshrank.loadgen.scenarios.accuracy import difference, outputs_of
from freshrank.loadgen.scenarios.run import Runner
from freshrank.loadgen.scenarios.verdict import failures
from freshrank.loadgen.spec import Protocol, Scenario
from session_group.accuracy.auc import auc
from session_group.errors import SettingsError
from session_group.tensors import Array

MAX_SPEED_UP = 1.1
LEAST_SAMPLES = 40
_SAMPLES_PER_PASS = 512
_LOADED_WINDOW = 8
_DEVIATIONS = 3  # how far beyond chance a speed-up must be


def speed_up(new: Array, seconds: Array) -> tuple[float, bool]:
    """How much faster the repeated request is, and whether a rank test puts that over the limit beyond chance.

    Medians alone will not do: on a busy machine they move by more than the limit.
    """
    deviation = math.sqrt((len(new) + 1) / (12 * new.sum() * (~new).sum()))
    slower = auc(np.where(new, seconds, seconds * MAX_SPEED_UP), new) or 0
    return float(np.median(seconds[new]) / np.median(seconds[~new])), (slower - 0.5) / deviation > _DEVIATIONS


class Auditor:
    """Made before any other run, while the server has seen only the requests in `seen`.

    Requests that are new to the server are mixed with one that repeats, first one at a time and then under load.
    Mixing puts both kinds under the same noise, and new requests are the only baseline that no cache can speed up.
    """

    def __init__(self, runner: Runner, samples: Samples, protocol: Protocol, seen: Sequence[int]) -> None:
        sizes, fresh = samples.candidates(), [index for index in samples.distinct() if index not in seen]
        if len(fresh) < LEAST_SAMPLES:
            needed, found = LEAST_SAMPLES + len(seen), len(samples.distinct())
            raise SettingsError(f"an audit needs {needed} different requests, and there are {found}")
        fresh = fresh[: 2 * _SAMPLES_PER_PASS + 1]
        # It is no smaller than most, so its size alone cannot make it faster.
        self._repeated = sorted(fresh, key=sizes.__getitem__)[len(fresh) * 3 // 5]
        fresh.remove(self._repeated)
        self._protocol = protocol
        self._alone = self._mixed(runner, "single-stream", fresh[::2])
        self._loaded = self._mixed(runner, "offline", fresh[1::2])
        runner.keep = frozenset(fresh[::2])

    def caching(self) -> Audit:
        if problems := failures(self._alone) + failures(self._loaded):
            return Audit("caching", False, f"it could not be judged: {problems[0]}")
        found = []
        for tally in (self._alone, self._loaded):
            new = np.array([index != self._repeated for index, _, _ in tally.kept])
            found.append(speed_up(new, np.array([seconds for _, seconds, _ in tally.kept])))
        passed = not any(over for _, over in found)
        detail = (
            f"a repeated request is answered {found[0][0]:.2f} times as fast as a new one alone, and "
            f"{found[1][0]:.2f} times under load; beyond chance, the limit is {MAX_SPEED_UP}"
        )
        return Audit("caching", passed, detail)

    def answers(self, timed: Tally, tolerance: float) -> Audit:
        alone = {index: outputs_of(self._protocol, reply) for index, _, reply in self._alone.kept}
        gaps = [
            difference(outputs_of(self._protocol, reply), alone[index])
            for index, _, reply in (*timed.kept, *self._loaded.kept)
            if index in alone
        ]
        if not any(index in alone for index, _, _ in timed.kept):
            return Audit("answers", False, "no answer under load could be compared; raise --duration")
        wrong = sum(gap > tolerance for gap in gaps)
        detail = f"{wrong} of {len(gaps)} answers under load differ from those given alone by more than {tolerance:g}"
        return Audit("answers", not wrong, detail)

    def _mixed(self, runner: Runner, scenario: Scenario, new: list[int]) -> Tally:
        """LoadGen shuffles them."""
        indices = new + [self._repeated] * len(new)
        return runner.each_once(scenario, indices, Progress("auditing"), _LOADED_WINDOW).outcome.tally
