"""Splits CSV and its relatives into rows, as spreadsheets and data frames write them. It reads one line at a time."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import NamedTuple, TypeAlias

Row: TypeAlias = tuple[int, list[str]]  # a line number, and the cells
Columns: TypeAlias = dict[str, list[int]]  # for each wanted name, where its cells are in a row

_DELIMITERS, _RARE_DELIMITERS = ",;\t|", ("::", " ")
_HEADER_WITHIN_ROWS = 32
_MAX_CELL_CHARACTERS = 2**24
_COMMENTS = ("#", "```")
_WHOLE_NUMBER = re.compile(r"\s*[+-]?\d+([.,]0+)?\s*")


class HeaderError(ValueError):
    """A row is not the header. Of all the rows tried, the one with the fewest `missing` columns is reported."""

    def __init__(self, text: str, missing: int = 0) -> None:
        super().__init__(text)
        self.missing = missing


class Rows(NamedTuple):
    header: Sequence[str]
    columns: Columns
    delimiter: str
    rows: Iterator[Row]  # each holds every wanted column; raises ValueError at one that does not


def open_rows(lines: Iterable[str], locate: Callable[[Sequence[str]], Columns], implied: Sequence[str] = ()) -> Rows:
    """Finds the header: the first row, under any delimiter, in which `locate` finds every wanted column.

    Titles above it are passed over. A file that starts with a row of numbers may have the `implied` header instead.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    lines, ahead = tee(lines)
    start, errors = "".join(islice(ahead, _HEADER_WITHIN_ROWS)), []
    for delimiter in (*sorted(_DELIMITERS, key=start.count, reverse=True), *_RARE_DELIMITERS):
        lines, ahead = tee(lines)
        rows = _split(ahead, delimiter)
        for place, (line, row) in enumerate(islice(rows, _HEADER_WITHIN_ROWS)):
            header, width = row, sum(bool(cell.strip()) for cell in row)
            if not place and width == len(implied) and _WHOLE_NUMBER.fullmatch(row[0]):
                header, rows = list(implied), chain([(line, row)], rows)
            try:
                columns = locate(header)
                return Rows(header, columns, delimiter, _checked(rows, header, columns))
            except HeaderError as error:
                errors.append(((error.missing, delimiter == " ", -width), error))
    raise min(errors, key=lambda ranked: ranked[0])[1] if errors else ValueError("it is empty")


def _split(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == "::":  # `csv` takes only one character
        lines, delimiter = (line.replace("::", "\t") for line in lines), "\t"
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if "".join(row).strip().strip("\x1a\ufeff") and not (row[0].startswith(_COMMENTS) and not any(row[1:])):
                yield reader.line_num, row
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def _checked(rows: Iterator[Row], header: list[str], columns: Columns) -> Iterator[Row]:
    last = max(max(places) for places in columns.values())
    for line, row in rows:
        if len(row) > last and not "".join(row[len(header) :]).strip():
            if row != header:  # files that were joined repeat it
                yield line, row
        elif not row[0].startswith(_COMMENTS):
            raise ValueError(f"line {line} has {len(row)} values, and there are {len(header)} columns")
