"""Takes lists, NumPy arrays and PyTorch tensors as trainers hand them over. Nothing is rounded into an id."""

from typing import Any

import numpy as np

from session_group.errors import DeltaError
from session_group.tensors import Array, Shape


def as_array(what: str, given: Any, dtype: type[object] | None = None) -> Array:
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = (given.float() if "bfloat16" in str(given.dtype) else given).numpy()
    try:
        return np.asarray(given, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise DeltaError(f"{what}: {type(given).__name__} is not a rectangular array: {error}") from error


def as_values(what: str, given: Any, dtype: np.dtype[Any], shape: Shape) -> Array:
    """A copy in the model's type. A last axis of one may be left out; any other wrong shape is left for the checks."""
    array = as_array(what, given)
    if array.dtype.kind not in "biuf":
        raise DeltaError(f"{what}: the values are {array.dtype}, not numbers")
    if (*array.shape, 1) == shape or (array.shape == (0,) and shape[:1] == (0,)):
        array = array.reshape(shape)
    with np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(dtype, order="C")
    if dtype.kind != "f" and not np.array_equal(values, array):
        raise DeltaError(f"{what}: the model holds {dtype}, which cannot hold these values exactly")
    return values


def as_ids(what: str, given: Any) -> Array:
    ids = as_keys(what, given)
    if ids.dtype != np.int64:
        raise DeltaError(f"{what}: the ids are strings, but row numbers are needed; publish with keys= to use strings")
    return ids


def as_keys(what: str, given: Any) -> Array:
    """A vector of int64, or of `str` in an object array."""
    if isinstance(given, range) and max(abs(given.start), abs(given.stop)) < 2**53:
        return np.arange(given.start, given.stop, given.step, dtype=np.int64)
    if isinstance(given, set | frozenset | range) or hasattr(given, "isdisjoint"):
        given = list(given)
    # Left to itself, NumPy would turn a mixed list into strings, or large integers into floats.
    array = as_array(what, given, object if isinstance(given, list | tuple) else None)
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise DeltaError(f"{what}: ids must be a vector, not of shape {list(array.shape)}")
    array = array.reshape(-1)
    if not array.size or array.dtype.kind == "i" or (array.dtype.kind == "u" and array.max() < 2**63):
        return array.astype(np.int64)
    items = array.tolist()
    kinds = set(map(type, items))
    try:
        if all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
            return np.array([int(item) for item in items], np.int64)
        if kinds == {str}:  # they are not copied, which for millions is most of the cost
            "".join(items).encode()  # raises for a key that UTF-8 cannot hold
            return array.astype(object)
        if all(issubclass(kind, str | bytes) for kind in kinds):
            texts = ((item if isinstance(item, bytes) else item.encode()).decode() for item in items)
            return np.fromiter(texts, object, len(items))
    except OverflowError as error:
        raise DeltaError(f"{what}: an id does not fit int64; view unsigned hashes as int64") from error
    except UnicodeError as error:
        raise DeltaError(f"{what}: a key is not valid UTF-8: {error}") from error
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise DeltaError(f"{what}: ids must be all integers or all strings, not {found}")
