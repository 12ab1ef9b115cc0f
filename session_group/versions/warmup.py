"""Warms a session's runner and checks its answers, before the session takes a request."""

import logging
import time
from collections.abc import Mapping, Sequence

from session_group.accuracy.compare import disagreement
from session_group.errors import InvalidRequestError, ModelError
from session_group.execution.program import Program
from session_group.execution.runner import Runner
from session_group.scheduling.cost import Cost
from session_group.tables.version import Version
from session_group.tensors import Array
from session_group.versions.guards import Guards

_log = logging.getLogger(__name__)


class Warmup:
    def __init__(
        self,
        program: Program,
        examples: Sequence[Mapping[str, Array]],
        version: Version,
        guards: Guards,
        as_planned: bool,
    ) -> None:
        """Samples must get the original graph's answers or, after deltas or in low precision, the CPU's."""
        self._plan, self._version = program.plan, version
        self._examples = list(map(program.request, examples))
        self._checks = []
        for sample in program.plan.samples:
            request, wanted = program.request(sample.inputs.arrays(), "rows"), sample.outputs.arrays()
            if wanted and (program.plan.lowering or not as_planned):  # a model that answers at random has none
                wanted = guards.answer(request, version)
            self._checks.append((request, wanted))
        self.samples = sorted((request for request, _ in self._checks), key=lambda request: request.binding.rows)

    def disagreement(self, runner: Runner, tolerance: float) -> str | None:
        """Only compares, so the runner need not be warm."""
        allowed = self._plan.lowering.tolerance if self._plan.lowering else tolerance
        answers = ((runner.answer(request, self._version, "rows"), wanted) for request, wanted in self._checks)
        return next(filter(None, (disagreement(got, wanted, allowed) for got, wanted in answers)), None)

    def run(self, runner: Runner, tolerance: float, cost: Cost) -> None:
        version = self._version
        feeds = []
        for number, request in enumerate(self._examples, 1):
            try:
                if request.binding.rows:
                    feeds.append(runner.feeds(request, version, "lenient"))
            except InvalidRequestError as error:
                raise ModelError(f"warm-up request {number} fails: {error}") from None
        runner.executor.warm(version, feeds + [runner.feeds(request, version, "rows") for request, _ in self._checks])
        timings = []
        for request, wanted in self._checks:
            started = time.thread_time()  # not the clock, since all sessions warm at once
            got = runner.answer(request, version, "rows")
            timings.append((request.binding.rows, time.thread_time() - started))
            cost.guess(min(timings), max(timings))
            lowering = self._plan.lowering
            if reason := disagreement(got, wanted, lowering.tolerance if lowering else tolerance):
                if runner.executor.place:
                    where = runner.executor.describe()
                    raise ModelError(f"on {where} it disagrees with the CPU: {reason}; set backend to cpu")
                # The plan was checked with weights as inputs. With constants ONNX Runtime fuses more, and rounds anew.
                _log.warning("the model is sensitive to rounding: once its weights are folded, %s", reason)
                return
