"""Warms a session's runner and checks its answers, before the session takes a request."""

import logging
import time
from collections.abc import Mapping, Sequence

from session_group.accuracy.compare import disagreement
from session_group.backends.interface import Feeds
from session_group.errors import InvalidRequestError, ModelError, NotOnDeviceError
from session_group.execution.ids import KeyMode
from session_group.execution.length_padding import LengthPadder
from session_group.execution.program import Program
from session_group.execution.runner import Runner
from session_group.request import Request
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
        self._forms = self._pad(program, program.padder) if program.padder else []

    def _pad(self, program: Program, padder: LengthPadder) -> list[tuple[Request, KeyMode]]:
        """Pads the requests as a caller's would be, and gives one more for each of `pad_lengths`."""
        requests: list[tuple[Request, KeyMode]] = [(request, "lenient") for request in self._examples]
        requests += [(request, "rows") for request, _ in self._checks]
        whole = [pair for pair in requests if pair[0].binding.rows and not pair[0].binding.has_empty_input]
        forms = []
        for length in padder.lengths:  # a list is cut only if none fits, since another input may give its length
            request, keys = next((pair for pair in whole if padder.longest(pair[0].binding) <= length), whole[-1])
            forms.append((program.variant(request, padder.resized(program.arrays(request, keys), length)), keys))
        if self._plan.engine and padder.longest(requests[0][0].binding) not in padder.lengths:
            _log.warning("padded requests will not run on TensorRT; give the first warm-up request one of pad_lengths")
        for request, keys in requests:
            padder.pad(request, keys)
        return forms

    def disagreement(self, runner: Runner, tolerance: float) -> str | None:
        """Only compares, so the runner need not be warm."""
        checks, refusal = self._checks_for(runner)
        allowed = self._plan.lowering.tolerance if self._plan.lowering else tolerance
        answers = ((runner.answer(request, self._version, "rows"), wanted) for request, wanted in checks)
        return refusal or next(filter(None, (disagreement(got, wanted, allowed) for got, wanted in answers)), None)

    def _checks_for(self, runner: Runner) -> tuple[list[tuple[Request, dict[str, Array]]], str | None]:
        """Those that a GPU does not leave to the CPU, where they would prove nothing. If that is none, it says why."""
        if not runner.executor.place:
            return self._checks, None
        refusals = [self._refusal(runner, runner.feeds(request, self._version, "rows")) for request, _ in self._checks]
        if refusals and all(refusals):
            return [], f"no sample runs: {refusals[0]} (samples take the shapes of the first warm-up request)"
        return [check for check, refusal in zip(self._checks, refusals, strict=True) if not refusal], None

    def _refusal(self, runner: Runner, feeds: Feeds) -> str | None:
        try:
            if runner.executor.place:
                runner.executor.run(self._version, feeds)
        except NotOnDeviceError as error:
            return str(error)
        return None

    def run(self, runner: Runner, tolerance: float, cost: Cost) -> None:
        checks, refusal = self._checks_for(runner)
        if refusal:
            raise ModelError(f"on the GPU {refusal}; set backend to cpu")
        version, feeds = self._version, []
        for number, request in enumerate(self._examples, 1):
            try:
                if request.binding.rows:
                    feeds.append(runner.feeds(request, version, "lenient"))
            except InvalidRequestError as error:
                raise ModelError(f"warm-up request {number} fails: {error}") from None
        forms = [runner.feeds(request, version, keys) for request, keys in self._forms]
        usable = [one for one in forms + feeds if not self._refusal(runner, one)]
        usable += [runner.feeds(request, version, "rows") for request, _ in checks]
        runner.executor.warm(version, usable)  # a GPU captures the first lengths that it is given
        timings = []
        for request, wanted in checks:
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
