"""Whether two sets of answers are the same."""

from collections.abc import Mapping

import numpy as np

from session_group.tensors import Array, encode, quote


def disagreement(got: Mapping[str, Array], wanted: Mapping[str, Array], tolerance: float = 1e-5) -> str | None:
    """Says how they differ, if they do. The tolerance is absolute up to 1, and relative to the largest value above."""
    for name, expected in wanted.items():
        actual, what = got[name], f"output {quote(name)}"
        if actual.shape != expected.shape:
            return f"{what} has shape {list(actual.shape)} instead of {list(expected.shape)}"
        if expected.dtype.kind != "f":
            if encode(actual) != encode(expected):
                return f"{what} has other values"
            continue
        finite = np.isfinite(expected)
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return f"{what} is finite in other places"
        error = float(np.abs(actual[finite].astype(np.float64) - expected[finite]).max(initial=0))
        allowed = max(tolerance, 4 * float(np.finfo(expected.dtype).eps))
        if not error <= allowed * float(np.abs(expected[finite]).max(initial=1)):
            return f"{what} differs by {error:.2g}"
    return None
