"""Finds the scale of each INT8 layer's input for TensorRT, from one version's values for the judged requests."""

from collections.abc import Mapping

import numpy as np

from session_group.accuracy.judged_rows import JudgedRows
from session_group.accuracy.precision_gate import Run
from session_group.derived_weights import INT8_LIMIT, SMALLEST_SCALE

HEADROOM = 2.0  # a layer's range, as a multiple of the largest value that it was seen to read
_STEPS_A_DOUBLING = 4  # scales are rounded up to these, so that most deltas leave them alone


def calibrate(judged: JudgedRows, places: Mapping[str, int], layer_inputs: Run) -> dict[str, float]:
    """`places` has, for each scale, the output of `layer_inputs` that it is for."""
    largest = dict.fromkeys(places, SMALLEST_SCALE)
    for case in range(len(judged.cases)):
        values = layer_inputs(judged.feeds(case))
        for name, place in places.items():
            sizes = np.abs(values[place])
            largest[name] = float(sizes.max(where=np.isfinite(sizes), initial=largest[name]))
    return {name: _rounded_up(size * HEADROOM / INT8_LIMIT) for name, size in largest.items()}


def without_range(scales: Mapping[str, float], switches: Mapping[str, str]) -> set[str]:
    """The switches of the layers that read only zeros. They would pass the gate, and then clip every other value."""
    return {switches[name] for name, scale in scales.items() if scale < SMALLEST_SCALE}


def _rounded_up(scale: float) -> float:
    return float(np.float32(2 ** (np.ceil(np.log2(scale) * _STEPS_A_DOUBLING) / _STEPS_A_DOUBLING)))
