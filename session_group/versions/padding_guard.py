"""Compares a version's padded and unpadded answers. The setting permits padding; these samples can only forbid it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from session_group.accuracy.compare import disagreement
from session_group.errors import InvalidRequestError, SettingsError, TooLargeError
from session_group.execution.ids import KeyMode
from session_group.execution.length_padding import LengthPadder, Oddity
from session_group.execution.program import Program
from session_group.execution.runner import Runner
from session_group.request import Request
from session_group.tables.version import Version
from session_group.tensors import Array, quote

_MASK = "mask that value in the model, even in a list of nothing else, or name another, or remove pad_inputs"
_SHORTEN = "check that value, name every input of that length, and keep pad_lengths within what the model takes"
_ALL_MASKED = (
    "its padding counts when all of a list is masked, as in a softmax; "
    "mask with a finite value such as -1e9 and multiply the weights by the mask afterwards, or remove pad_inputs"
)


class _Trial(NamedTuple):
    plain: Request
    padded: Request
    keys: KeyMode
    oddities: frozenset[Oddity]
    all_masked: bool


class PaddingGuard:
    """Runs on the thread that applies updates. `runner` computes in FP32, so that only padding can move a score."""

    def __init__(self, program: Program, padder: LengthPadder, runner: Runner, samples: Sequence[Request]) -> None:
        self._program, self._padder, self._runner = program, padder, runner
        generated = program.request(program.plan.samples[0].inputs.arrays(), "rows")
        if generated.binding.has_empty_input:
            raise SettingsError(
                "setting pad_inputs: to check it, put a request with no empty input first in the warm-up"
            )
        self._trials = [self._trial(generated, arrays, "rows", masked) for arrays, masked in self._lists(generated)]
        self._trials += [self._trial(one, program.arrays(one, "lenient"), "lenient", False) for one in samples]

    def objection(self, version: Version) -> str | None:
        """Why the version must not be served. If only odd requests move, those are no longer padded."""
        skipped = self._padder.skipped
        for trial in self._trials:
            if trial.oddities & skipped:
                continue
            wanted, got = (self._answer(request, version, trial.keys) for request in (trial.plain, trial.padded))
            if not (reason := _difference(trial, wanted, got)):
                continue
            # Padding that moves a sound answer for an empty list would move that of any list which the model masks.
            is_sound = not isinstance(wanted, str) and all(np.isfinite(output).all() for output in wanted.values())
            if not trial.oddities or (trial.all_masked and is_sound):
                names = ", ".join(map(quote, self._padder.inputs))
                return f"when {names} of length {self._padder.longest(trial.plain.binding)} is padded, {reason}"
            skipped |= trial.oddities
        self._padder.skipped = skipped
        return None

    def _answer(self, request: Request, version: Version, keys: KeyMode) -> dict[str, Array] | str:
        try:
            return {name: output.copy() for name, output in self._runner.answer(request, version, keys).items()}
        except (InvalidRequestError, TooLargeError) as error:
            return str(error)

    def _trial(self, sample: Request, arrays: Mapping[str, Array], keys: KeyMode, all_masked: bool) -> _Trial:
        plain, padded = (self._program.variant(sample, arrays) for _ in range(2))
        self._padder.pad(padded, keys)
        return _Trial(plain, padded, keys, self._padder.oddities(plain), all_masked)

    def _lists(self, sample: Request) -> Iterator[tuple[dict[str, Array], bool]]:
        """The sample with other lists, and whether some are empty or only padding.

        A list is cut only where it must be, since another input may give its length.
        """
        padder, arrays = self._padder, dict(self._program.arrays(sample, "rows"))
        for name, one in padder.inputs.items():  # so that no list is blank by chance
            other = np.append(arrays[name][arrays[name] != one.row_value], one.row_value == 0)[0]
            arrays[name] = np.where(arrays[name] == one.row_value, other, arrays[name])
        own = padder.longest(sample.binding)
        lengths = [max(below + 1, min(own, length - 1)) for below, length in pairwise([0, *padder.lengths])]
        yield from ((padder.resized(arrays, length), False) for length in lengths)

        arrays = padder.resized(arrays, lengths[0])
        blanks = {name: np.full_like(arrays[name], one.row_value.item()) for name, one in padder.inputs.items()}
        yield arrays | blanks, True
        yield from ((arrays | {name: blank}, True) for name, blank in blanks.items() if len(blanks) > 1)

        ties = dict.fromkeys(one.tied_to for one in padder.inputs.values())
        non_empty = {axis.input for axis in self._program.plan.non_empty}
        for tie in (None, *ties) if len(ties) > 1 else (None,):
            if tie:
                yield padder.resized(arrays, lengths[0] + 1, tie), False
            if all(tie not in (None, padder.inputs[name].tied_to) for name in non_empty & padder.inputs.keys()):
                yield padder.resized(arrays, 0, tie), True


def _difference(trial: _Trial, wanted: Mapping[str, Array] | str, got: Mapping[str, Array] | str) -> str | None:
    """An answer that is text is a failure's."""
    if isinstance(got, str):  # a warm-up request that fails either way is not this guard's concern
        return None if isinstance(wanted, str) and trial.keys != "rows" else f"it fails: {got}; {_SHORTEN}"
    reason = f"it runs, though unpadded it fails: {wanted}" if isinstance(wanted, str) else disagreement(got, wanted)
    return reason and f"{reason}; {_ALL_MASKED if trial.all_masked else _MASK}"
