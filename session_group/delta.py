"""A change to a model, in the terms of the export's own initializers, and the checks that any change must pass.

The Publisher runs these checks before it writes and the server runs them again before it applies.
"""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from session_group.errors import DeltaError
from session_group.tensors import Array, Shape, quote

MAX_ABS_VALUE = 1e15  # the product of two such values is still finite in FP32
MAX_GAP_ROWS = 2**20  # rows that one delta may add to a table without giving their values
MAX_TABLE_ROWS = 2**31 - 1


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape


@dataclass(frozen=True)
class Rows:
    """New values for some rows of one initializer. Rows that it gains and that are not given are zeros."""

    ids: Array  # int64 row numbers
    values: Array
    size: int  # the row count afterwards


@dataclass(frozen=True)
class Keys:
    """A change to one vocabulary. Keys are int64, or `str` in an object array. Removal comes first."""

    added: Array
    rows: Array  # int64: the row of each added key
    removed: Array


@dataclass(frozen=True)
class Vocabulary:
    """The keys of some inputs. A key has the same row in every table that those inputs look up."""

    inputs: tuple[str, ...]
    kind: Literal["int64", "string"]
    keys: Array
    rows: Array


@dataclass(frozen=True)
class Delta:
    rows: Mapping[str, Rows] = field(default_factory=dict)
    weights: Mapping[str, Array] = field(default_factory=dict)  # whole values, of unchanged type and shape
    keys: Mapping[str, Keys] = field(default_factory=dict)  # by vocabulary name


def key_codes(keys: Array) -> Array:
    """The int64 by which the server knows each key: the key itself, or the XXH3 hash of a string's UTF-8."""
    if keys.dtype.kind in "iu":
        return np.ascontiguousarray(keys, np.int64)
    texts = (key if isinstance(key, bytes) else key.encode() for key in keys.ravel().tolist())
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, keys.size).view(np.int64).reshape(keys.shape)


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(known)
    if close := difflib.get_close_matches(name[:200], names, 1):
        return f"did you mean {quote(close[0])}?"
    return f"there are: {', '.join(map(quote, names[:8]))}{', ...' * (len(names) > 8)}" if names else "there are none"


def check_delta(delta: Delta, types: Mapping[str, TensorType], fixed: Mapping[str, str]) -> None:
    """Refuses rows and weights that do not fit the parent's `types`. `fixed` says why a table cannot grow."""
    for name in (*delta.rows, *delta.weights):
        if name not in types:
            raise DeltaError(f"the model has no table or weight {quote(name)}; {nearest(name, types)}")
    for name, rows in delta.rows.items():
        if name in delta.weights:
            raise DeltaError(f"table {quote(name)} is given both as rows and whole")
        _check_rows(f"table {quote(name)}", rows, types[name], fixed.get(name))
    for name, values in delta.weights.items():
        _check_values(f"weight {quote(name)}", values, types[name])


def check_key_kind(name: str, keys: Keys, kind: str) -> None:
    if any(part.size and (part.dtype.kind == "i") != (kind == "int64") for part in (keys.added, keys.removed)):
        raise DeltaError(f"vocabulary {quote(name)} has {kind} keys, and the delta gives another kind")


def check_keys(name: str, keys: Keys, size: int) -> None:
    """Refuses a change to a vocabulary whose tables will have `size` rows."""
    what = f"vocabulary {quote(name)}"
    if keys.added.ndim != 1 or keys.removed.ndim != 1 or keys.added.shape != keys.rows.shape:
        raise DeltaError(f"{what}: {keys.added.size} keys come with {keys.rows.size} row numbers")
    if keys.rows.dtype != np.int64 or ((keys.rows < 0) | (keys.rows >= size)).any():
        raise DeltaError(f"{what}: a key's row is not an int64 inside its tables (0-{size - 1})")
    if (position := _repeat(key_codes(keys.added))) is not None:
        raise DeltaError(f"{what}: key {keys.added[position : position + 1].tolist()[0]!r} is given more than once")


def count_bad_values(values: Array) -> int:
    """How many values are NaN, infinite or beyond `MAX_ABS_VALUE`."""
    if values.dtype.kind != "f" or not values.size:
        return 0
    if float(values.min()) >= -MAX_ABS_VALUE and float(values.max()) <= MAX_ABS_VALUE:
        return 0
    return int(_is_bad(values).sum())


def _is_bad(values: Array) -> Array:
    return ~(np.abs(values) <= np.float32(MAX_ABS_VALUE))


def _check_rows(what: str, rows: Rows, table: TensorType, fixed: str | None) -> None:
    if not table.shape:
        raise DeltaError(f"{what} is a scalar and has no rows")
    if rows.ids.dtype != np.int64 or rows.ids.ndim != 1:
        raise DeltaError(f"{what}: ids must be a vector of int64, not {rows.ids.dtype} {list(rows.ids.shape)}")
    if rows.values.shape[:1] != rows.ids.shape:
        raise DeltaError(f"{what}: {len(rows.ids)} ids come with {(*rows.values.shape, 0)[0]} rows")
    _check_values(what, rows.values, TensorType(table.dtype, (len(rows.ids), *table.shape[1:])))
    before = table.shape[0]
    if (outside := (rows.ids < 0) | (rows.ids >= rows.size)).any():
        raise DeltaError(f"{what}: id {rows.ids[outside][0]} is outside the table (0-{rows.size - 1})")
    if (position := _repeat(rows.ids)) is not None:
        raise DeltaError(f"{what}: id {rows.ids[position]} is given more than once")
    if rows.size < before:
        raise DeltaError(f"{what} cannot shrink from {before} to {rows.size} rows; publish a full version")
    if rows.size > before:
        if fixed:
            raise DeltaError(f"{what} cannot grow from {before} to {rows.size} rows: {fixed}; export the model again")
        gap = rows.size - before - int((rows.ids >= before).sum())
        if gap > MAX_GAP_ROWS or rows.size > MAX_TABLE_ROWS:
            raise DeltaError(
                f"{what} cannot grow from {before} to {rows.size} rows: a delta may skip {MAX_GAP_ROWS} new rows, "
                f"and a table may hold {MAX_TABLE_ROWS}"
            )


def _check_values(what: str, values: Array, wanted: TensorType) -> None:
    if values.shape != wanted.shape:
        raise DeltaError(f"{what}: the values have shape {list(values.shape)}, but {list(wanted.shape)} is needed")
    if values.dtype != wanted.dtype:
        raise DeltaError(f"{what}: the values are {values.dtype}, but the model holds {wanted.dtype}")
    if count := count_bad_values(values):
        first = values[_is_bad(values)].flat[0]
        raise DeltaError(f"{what}: {count} values are not finite or are beyond ±{MAX_ABS_VALUE:g}, such as {first:g}")


def _repeat(values: Array) -> int | None:
    ordered = np.sort(values)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(np.flatnonzero(values == repeated[0])[0]) if repeated.size else None
