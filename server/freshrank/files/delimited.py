"""CSV and its relatives, as spreadsheets and data frames write them. What is ambiguous is refused, not guessed."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from session_group.tensors import Array, quote

Word: TypeAlias = Literal["int", "float", "label", "text"]
Locate: TypeAlias = Callable[[Sequence[str]], dict[str, list[int]]]

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 32
_MAX_CELL_CHARACTERS = 2**24
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), "1") | dict.fromkeys(("false", "f", "no", "n"), "0")
_PLAIN_INTEGER = re.compile(r"-?\d{1,20}", re.ASCII)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")}
_SPACED = re.compile(r"[+-]?\d{1,3}([ '\u2019\u00a0\u202f]\d{3})+([.,]\d*)?")
_ITEM = re.compile(r"[^\s,;|\[\](){}]+")
_TEXT_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;|\[\]][^,;|\[\]]*)""")


class Kind(NamedTuple):
    word: Word
    lists: bool  # a cell holds several values


class _CellError(ValueError):
    def __init__(self, position: int, cell: str, problem: str) -> None:
        super().__init__(
            f"{quote(cell)} {problem}" if cell.strip() else "the value is missing; fill it in or drop the row"
        )
        self.position = position


def read_table(text: str, locate: Locate, kind_of: Callable[[str], Kind], max_rows: int) -> dict[str, Array]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    try:
        header, located, rows, delimiter = _find_header(text, locate)
        used = sorted({at for places in located.values() for at in places})
        cells, lines = {at: list[str]() for at in used}, list[int]()
        for line, row in islice(((line, row) for line, row in rows if row != header), max_rows):
            if len(row) <= used[-1] or any(cell.strip() for cell in row[len(header) :]):
                raise ValueError(f"line {line} has {len(row)} values, and the header has {len(header)}")
            lines.append(line)
            for at in used:
                cells[at].append(row[at])
    except csv.Error as error:
        raise ValueError(str(error)) from None
    if not lines:
        raise ValueError("it has a header and no rows")
    numeric = [
        cells[at]
        for name, places in located.items()
        for at in places
        if kind_of(name).word != "text" and (len(places) > 1 or not kind_of(name).lists)
    ]
    point, table = _decimal_mark(numeric, delimiter), {}
    for name, places in located.items():
        (word, lists), parts = kind_of(name), []
        for at in places:
            try:
                parts.append(_lists(cells[at], word) if lists and len(places) == 1 else _values(cells[at], word, point))
            except _CellError as error:
                raise ValueError(f"line {lines[error.position]}, column {quote(header[at])}: {error}") from None
        table[name] = parts[0] if len(parts) == 1 else np.stack(parts, axis=1)
    return table


def parse_cells(cells: Sequence[str], word: Word, name: str) -> Array:
    try:
        return _values(cells, word, ".")
    except _CellError as error:
        raise ValueError(f"{quote(name)}: {error}") from None


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if "".join(row).strip(" \t\x1a\ufeff") and not (row[0].startswith("#") and not any(row[1:])):
            yield reader.line_num, row


def _find_header(
    text: str, locate: Locate
) -> tuple[list[str], dict[str, list[int]], Iterator[tuple[int, list[str]]], str]:
    """The first line that names every input, so that titles above it and the choice of delimiter do not matter."""
    widest, problem = 0, ValueError("it has no header")
    for delimiter in sorted(_DELIMITERS, key=text[:4096].count, reverse=True):
        rows = _rows(text, delimiter)
        for _, row in islice(rows, _HEADER_WITHIN_LINES):
            try:
                return row, locate(row), rows, delimiter
            except ValueError as error:
                if (width := sum(bool(cell.strip()) for cell in row)) > widest:
                    widest, problem = width, error
    raise problem


def _decimal_mark(columns: Sequence[Sequence[str]], delimiter: str) -> str | None:
    """None if nothing in the file shows whether 1,234 is a fraction or a thousand."""
    for cell in (cell.strip() for column in columns for cell in column if "." in cell or "," in cell):
        last = "." if cell.rfind(".") > cell.rfind(",") else ","
        if cell.count(last) > 1:
            return "," if last == "." else "."
        if not _GROUPED[last].fullmatch(cell):
            return last
    return "." if delimiter == "," else None


def _values(cells: Sequence[str], word: Word, point: str | None) -> Array:
    if word == "text":
        return np.array([cell.strip(" ") for cell in cells], object)
    values = []
    for position, cell in enumerate(cells):
        try:
            values.append(int(cell) if _PLAIN_INTEGER.fullmatch(cell) else _number(cell, word, point))
        except ValueError as error:
            raise _CellError(position, cell, str(error)) from None
    if word != "int":
        return np.array(values, float)
    dtype = np.iinfo(np.uint64 if max(values, default=0) >= 2**63 else np.int64)
    for position, value in enumerate(values):
        if not dtype.min <= value <= dtype.max:
            raise _CellError(position, cells[position], "does not fit in 64 bits")
    return np.array(values, dtype.dtype)


def _number(cell: str, word: Word, point: str | None) -> float | int:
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
    if word != "int":
        return float(number)
    if not number.is_finite() or number.adjusted() > 20 or number != number.to_integral_value():
        raise ValueError("is not a whole number of at most 64 bits")
    exponent = int(number.as_tuple().exponent)
    if (exponent > 0 and number.adjusted() >= 11) or (exponent < 0 and abs(number) >= 2**53):
        raise ValueError("has lost digits, as long ids do when they are held as floats; save the column as text")
    return int(number)


def _lists(cells: Sequence[str], word: Word) -> Array:
    """`[1, 2]`, `1 2` or `1|2`. The result is an array of arrays if their lengths differ."""
    column = np.empty(len(cells), object)
    for position, cell in enumerate(cells):
        if "..." in cell and word != "text":
            raise _CellError(position, cell, "was shortened when it was printed; save the values as a list")
        items = ["".join(item).strip() for item in _TEXT_ITEM.findall(cell)] if word == "text" else _ITEM.findall(cell)
        try:
            column[position] = _values(items, word, ".")
        except _CellError as error:
            error.position = position
            raise
    return np.stack(list(column)) if len({len(cell) for cell in column}) == 1 else column
