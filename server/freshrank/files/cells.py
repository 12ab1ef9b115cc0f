"""Converts a table's cells from text to numbers and lists. What is ambiguous is refused, not guessed."""

import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Literal, TypeAlias

import numpy as np

from session_group.tensors import Array, quote

CellType: TypeAlias = Literal["int", "float", "label", "text"]

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), "1") | dict.fromkeys(("false", "f", "no", "n"), "0")
_PLAIN_INTEGER = re.compile(r"-?\d{1,20}", re.ASCII)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")}
_SPACED = re.compile(r"[+-]?\d{1,3}([ '\u2019\u00a0\u202f]\d{3})+([.,]\d*)?")
_ITEM = re.compile(r"[^\s,;|\[\](){}]+")
_TEXT_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;|\[\]][^,;|\[\]]*)""")


class CellError(ValueError):
    """`position` is the bad cell's place in its column."""

    def __init__(self, position: int, cell: str, problem: str) -> None:
        super().__init__(
            f"{quote(cell)} {problem}" if cell.strip() else "the value is missing; fill it in or drop the row"
        )
        self.position = position


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str) -> str | None:
    """Returns "." or ",", or None if nothing in the file shows whether 1,234 is a fraction or a thousand."""
    for cell in (cell.strip() for column in columns for cell in column if "." in cell or "," in cell):
        last = "." if cell.rfind(".") > cell.rfind(",") else ","
        if cell.count(last) > 1:
            return "," if last == "." else "."
        if not _GROUPED[last].fullmatch(cell):
            return last
    return "." if delimiter == "," else None


def parse_values(cells: Sequence[str], cell_type: CellType, point: str | None = ".") -> Array:
    """Converts cells of one value each. `point` is the file's decimal mark."""
    if cell_type == "text":
        return np.array([cell.strip(" ") for cell in cells], object)
    values = []
    for position, cell in enumerate(cells):
        try:
            values.append(int(cell) if _PLAIN_INTEGER.fullmatch(cell) else _number(cell, cell_type, point))
        except ValueError as error:
            raise CellError(position, cell, str(error)) from None
    if cell_type != "int":
        return np.array(values, float)
    dtype = np.iinfo(np.uint64 if max(values, default=0) >= 2**63 else np.int64)
    for position, value in enumerate(values):
        if not dtype.min <= value <= dtype.max:
            raise CellError(position, cells[position], "does not fit in 64 bits")
    return np.array(values, dtype.dtype)


def _number(cell: str, cell_type: CellType, point: str | None) -> float | int:
    text = cell.strip().replace("\u2212", "-").removeprefix("'")
    text = _TRUTHS.get(text.lower(), text[2:-1] if text.startswith('="') and text.endswith('"') else text)
    if _SPACED.fullmatch(text):
        text = re.sub(r"[^\d.,+-]", "", text)
    if point is None and ("." in text or "," in text):
        raise ValueError("may be a fraction or have a thousands separator; save the file without separators")
    separator = "." if point == "," else ","
    if separator in text and not _GROUPED[separator].fullmatch(text):
        raise ValueError(f"is not a number with the file's decimal mark, {quote(point or '.')}")
    try:
        number = Decimal(text.replace(separator, "").replace(",", "."))
    except InvalidOperation:
        raise ValueError("is not a number") from None
    if cell_type != "int":
        return float(number)
    if not number.is_finite() or number.adjusted() > 20 or number != number.to_integral_value():
        raise ValueError("is not a whole number of at most 64 bits")
    exponent = int(number.as_tuple().exponent)
    if (exponent > 0 and number.adjusted() >= 11) or (exponent < 0 and abs(number) >= 2**53):
        raise ValueError("has lost digits, as long ids do when they are held as floats; save the column as text")
    return int(number)


def parse_lists(cells: Sequence[str], cell_type: CellType) -> Array:
    """Converts cells such as `[1, 2]`, `1 2` or `1|2`. The result is an array of arrays if their lengths differ."""
    column = np.empty(len(cells), object)
    for position, cell in enumerate(cells):
        if "..." in cell and cell_type != "text":
            raise CellError(position, cell, "was shortened when it was printed; save the values as a list")
        items = (
            ["".join(item).strip() for item in _TEXT_ITEM.findall(cell)] if cell_type == "text" else _ITEM.findall(cell)
        )
        try:
            column[position] = parse_values(items, cell_type)
        except CellError as error:
            error.position = position
            raise
    return np.stack(list(column)) if len({len(cell) for cell in column}) == 1 else column
