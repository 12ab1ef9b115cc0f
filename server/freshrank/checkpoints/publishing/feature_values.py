"""Turns a column of features, as a caller or a file gives it, into the array that is stored."""

import math
from collections.abc import Sequence
from numbers import Integral, Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from freshrank.checkpoints.publishing.arrays import as_array
from session_group.delta import MAX_ABS_VALUE
from session_group.errors import DeltaError
from session_group.features.schema import MAX_TEXT_BYTES, Column
from session_group.plan import Port
from session_group.tensors import Array, Shape, datatype_of, quote

MISSING = "the value is missing; fill it in or drop the row"


class CellError(DeltaError):
    """Something is wrong in one column of the row at `position`, which counts from 0."""

    def __init__(self, column: str, position: int, problem: str) -> None:
        super().__init__(column, position, problem)
        self.column, self.position, self.problem = column, int(position), problem

    def __str__(self) -> str:
        return f"row {self.position + 1}, column {quote(self.column)}: {self.problem}"


class Lists(NamedTuple):
    """Lists of different lengths, end to end."""

    items: Array
    lengths: Array


Values: TypeAlias = Array | Lists  # numbers, or UTF-8 in a NumPy `S` array


def as_values(name: str, given: Any) -> Values:
    """From a list, an array, a tensor or a data frame's column. Raises for a missing value or a mix of types."""
    if isinstance(given, Lists):
        return given
    if not isinstance(given, list | tuple):
        array = as_array(f"column {quote(name)}", given)
        if not array.ndim:
            raise DeltaError(f"column {quote(name)} is one {type(given).__name__}; give a value for each key")
        if array.dtype.kind in "biufS":
            return array
        given = array.tolist()
    if not any(isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) for cell in given):
        return _scalars(name, given)
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in given]
    for position, cell in enumerate(cells):
        if not isinstance(cell, list | tuple):
            raise CellError(name, position, MISSING if _is_missing(cell) else f"{_shown(cell)} is not a list")
    lengths = np.fromiter(map(len, cells), np.int64, len(cells))
    try:
        items = as_values(name, [item for cell in cells for item in cell])
    except CellError as error:
        raise CellError(name, _owner(lengths, error.position), error.problem) from None
    if isinstance(items, Lists):
        odd = int(np.argmax(items.lengths != items.lengths[0]))
        raise CellError(name, _owner(lengths, odd), "its inner lists differ in length; pad them")
    if (lengths == lengths[0]).all():
        return items.reshape(len(cells), lengths[0], *items.shape[1:])
    return Lists(items, lengths)


def joined(name: str, parts: Sequence[Values]) -> Values:
    """Consecutive pieces of one column, as one."""
    arrays, start = [part.items if isinstance(part, Lists) else part for part in parts], 0
    first = next((array for array in arrays if array.size), arrays[0])
    for part, array in zip(parts, arrays, strict=True):
        if array.size and (array.dtype.kind == "S") != (first.dtype.kind == "S"):
            raise CellError(name, start, f"it is {_kind(array)}, and earlier rows are {_kind(first)}")
        start += count_of(part)
    if not any(isinstance(part, Lists) for part in parts) and len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    lists = [_as_lists(part) for part in parts]
    if len({part.items.shape[1:] for part in lists}) > 1:
        raise CellError(name, count_of(parts[0]), "the lists from here on are nested differently from earlier ones")
    items = np.concatenate([part.items if part.items.size else part.items.astype(first.dtype) for part in lists])
    return Lists(items, np.concatenate([part.lengths for part in lists]))


def count_of(values: Values) -> int:
    return len(values.lengths if isinstance(values, Lists) else values)


def new_column(name: str, values: Values, port: Port | None, padding: int | str | None) -> Column:
    """The column for these values. If the model takes it, it has the model's type and length."""
    items = values.items if isinstance(values, Lists) else values
    shape: Shape = (int(values.lengths.max()), *items.shape[1:]) if isinstance(values, Lists) else items.shape[1:]
    datatype = port.datatype if port else datatype_of(items)
    if port and port.shape and -1 not in port.shape[1:] and math.prod(shape) != math.prod(port.shape[1:]):
        shape = port.shape[1:]
    if 0 in shape:
        raise CellError(name, 0, "every list is empty, so their length is not known; pad one")
    if padding is None and datatype[0] != "F":
        padding = "" if datatype == "BYTES" else 0
    if padding is not None and isinstance(padding, str) != (datatype == "BYTES"):
        raise DeltaError(f"column {quote(name)} is {datatype}, so it cannot be padded with {padding!r}")
    text_bytes = max(1, len(padding.encode())) if isinstance(padding, str) else 0
    return Column(name, datatype, shape, text_bytes, padding)


def fitted(column: Column, values: Values) -> tuple[Column, Array]:
    """The values in the column's type and shape, and the column, which is wider if a string needs that."""
    items, lengths = values if isinstance(values, Lists) else (values, None)
    try:
        column, items = _text(column, items) if column.is_text else (column, _numbers(column, items))
    except CellError as error:
        position = error.position // max(1, math.prod(items.shape[1:]))
        raise CellError(
            column.name, position if lengths is None else _owner(lengths, position), error.problem
        ) from None
    if lengths is None and _squeezed(items.shape[1:]) == _squeezed(column.shape):
        return column, items.reshape(len(items), *column.shape)
    items, lengths = _as_lists(items if lengths is None else Lists(items, lengths))
    width, *inner = column.shape or (1,)
    wrong = (lengths != width if column.padding is None or not column.shape else lengths > width) | (
        items.shape[1:] != tuple(inner)
    )
    for position in np.flatnonzero(wrong)[:1]:
        given, held = (
            " x ".join(map(str, sizes)) for sizes in ((lengths[position], *items.shape[1:]), (width, *inner))
        )
        raise CellError(column.name, position, f"the column takes {held} value{'s' * (held != '1')}, not {given}")
    filler = column.padding.encode() if isinstance(column.padding, str) else column.padding or 0
    if not column.is_text:
        _numbers(column, np.array([filler]))
    padded = np.full((len(lengths), width, *inner), filler, column.dtype)
    padded[np.arange(width) < lengths[:, None]] = items
    return column, padded.reshape(len(lengths), *column.shape)


def _text(column: Column, items: Array) -> tuple[Column, Array]:
    if items.size and items.dtype.kind != "S":
        raise CellError(column.name, 0, f"{_shown(items.flat[0])} is a number, and the column holds strings")
    items = items.astype("S") if not items.size else items
    sizes = np.strings.str_len(items).ravel()
    for position in np.flatnonzero(sizes > MAX_TEXT_BYTES)[:1]:
        raise CellError(column.name, position, f"the string has {sizes[position]} bytes; the limit is {MAX_TEXT_BYTES}")
    if (longest := int(sizes.max(initial=0))) > column.text_bytes:
        column = Column(column.name, column.datatype, column.shape, -(-longest // 4) * 4, column.padding)
    return column, items.astype(column.dtype)


def _numbers(column: Column, items: Array) -> Array:
    """Floats may be rounded to a narrower float. Every other conversion must be exact."""
    if items.size and items.dtype.kind == "S":
        raise CellError(column.name, 0, f"{_shown(items.flat[0])} is a string, and the column holds {column.datatype}")
    with np.errstate(all="ignore"):
        numbers = items.astype(column.dtype, order="C", copy=False)
        if column.dtype.kind == "f":
            wrong = ~(np.isfinite(numbers) & (np.abs(numbers) <= np.float32(MAX_ABS_VALUE)))
        else:
            wrong = numbers != items
            if items.dtype.kind == "f":  # beyond this a float has probably been rounded already
                wrong |= np.abs(items) >= 2.0 ** (np.finfo(items.dtype).nmant + 1)
    for position in np.flatnonzero(wrong)[:1]:
        value = items.flat[position]
        bound = f" within ±{MAX_ABS_VALUE:g}" * (column.dtype.kind == "f")
        problem = MISSING if _is_missing(value) else f"{_shown(value)} is not a {column.datatype} value{bound}"
        raise CellError(column.name, position, problem)
    return numbers


def _scalars(name: str, cells: Sequence[Any]) -> Array:
    kinds = set(map(type, cells))
    if kinds and all(issubclass(kind, str | bytes) for kind in kinds):
        return _encoded(name, cells)
    if all(issubclass(kind, Number | np.bool_) and not issubclass(kind, complex) for kind in kinds):
        if not all(issubclass(kind, Integral | np.bool_) for kind in kinds):
            for position in (
                n for n, cell in enumerate(cells) if isinstance(cell, Integral) and abs(int(cell)) > 2**53
            ):
                raise CellError(name, position, f"{cells[position]} would lose digits among fractions")
            return np.array(cells, np.float64)
        try:
            return np.array(cells, np.bool_ if kinds and kinds <= {bool, np.bool_} else np.int64)
        except OverflowError:
            position = next(n for n, cell in enumerate(cells) if not -(2**63) <= cell < 2**63)
            raise CellError(name, position, f"{_shown(cells[position])} does not fit in INT64") from None
    is_text = 2 * sum(isinstance(cell, str | bytes) for cell in cells) > len(cells)
    for position, cell in enumerate(cells):
        if _is_missing(cell):
            raise CellError(name, position, MISSING)
        if not isinstance(cell, str | bytes if is_text else Number | np.bool_) or isinstance(cell, complex):
            raise CellError(name, position, f"{_shown(cell)} is not {'a string' if is_text else 'a number'}")
    raise DeltaError(f"column {quote(name)} holds values that are neither numbers nor strings")


def _encoded(name: str, cells: Sequence[str | bytes]) -> Array:
    texts = []
    for position, cell in enumerate(cells):
        try:
            text = (cell if isinstance(cell, str) else cell.decode()).encode()
        except UnicodeError:
            raise CellError(name, position, "the string is not valid UTF-8") from None
        if len(text) > MAX_TEXT_BYTES:
            raise CellError(name, position, f"the string has {len(text)} bytes; the limit is {MAX_TEXT_BYTES}")
        if text.endswith(b"\0"):
            raise CellError(name, position, "a string cannot end with a zero byte")
        texts.append(text)
    return np.array(texts, "S")


def _as_lists(values: Values) -> Lists:
    if isinstance(values, Lists):
        return values
    width, *inner = values.shape[1:] or (1,)
    return Lists(values.reshape(len(values) * width, *inner), np.full(len(values), width))


def _owner(lengths: Array, item: int) -> int:
    return int(np.searchsorted(np.cumsum(lengths), item, side="right"))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _is_missing(cell: Any) -> bool:
    return cell is None or str(cell) in ("<NA>", "NaT") or (isinstance(cell, float | np.floating) and math.isnan(cell))


def _kind(array: Array) -> str:
    return "text" if array.dtype.kind == "S" else "numeric"


def _shown(cell: Any) -> str:
    cell = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
    return quote(cell) if isinstance(cell, str) else str(cell)[:80]
