"""Reads a file of ratings, as MovieLens ships it or as a spreadsheet saves it."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from freshrank.demo.ratings import Ratings
from freshrank.files.text import decode_text
from session_group.errors import SettingsError
from session_group.tensors import quote

MAX_FILE_BYTES = 64 * 2**20
MAX_RATINGS = 1_100_000  # MovieLens 1M fits
_HEADER_WITHIN_LINES = 20
_SEPARATORS = ("::", ",", ";", "\t", "|", " ")
_ID = re.compile(r"([+-]?[0-9]{1,19})(?:[.,]0{1,2})?")
_GROUPED = re.compile(r"[0-9]{1,3}(?:([,.' \u00a0\u202f])[0-9]{3})(?:\1[0-9]{3})+")


def _id(text: str) -> int:
    if not (match := _ID.fullmatch(text)) or not -(2**63) <= (value := int(match[1])) < 2**63:
        raise ValueError("a whole number of up to 64 bits, without separators")
    return value


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _stars(text: str) -> float:
    if not 0 <= (value := _number(text)) <= 5:
        raise ValueError("a number from 0 to 5")
    return value


def _time(text: str) -> float:
    if math.isfinite(value := _number(text)):
        return value
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], ""))
    try:
        moment = datetime.fromisoformat(text.removesuffix(" UTC").replace("/", "-"))
    except ValueError:
        raise ValueError("a number such as Unix seconds, or a date such as 2018-09-24 14:27:30") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


class _Column(NamedTuple):
    name: str
    spellings: tuple[str, ...]  # the earliest wins where a file has several
    parse: Callable[[str], float]


_COLUMNS = (
    _Column("userId", ("userid", "user", "uid", "customerid"), _id),
    _Column("movieId", ("movieid", "itemid", "movie", "item", "iid", "productid"), _id),
    _Column("rating", ("rating", "ratings", "stars", "score"), _stars),
    _Column("timestamp", ("timestamp", "unixtimestamp", "datetime", "ts", "ratedat", "date", "time"), _time),
)


class _Layout(NamedTuple):
    separator: str
    skipped_lines: int
    places: list[int]
    width: int


def read_ratings(path: Path) -> Ratings:
    try:
        return _parse(_read_text(path))
    except (ValueError, csv.Error) as error:
        raise SettingsError(f"cannot read ratings from {quote(str(path))}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except IsADirectoryError:
        raise ValueError("it is a folder; name the ratings file in it") from None
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB; use a part of it")
    if data.startswith((b"PK\3\4", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is an archive, a workbook or Parquet; unpack it or save it as CSV")
    try:
        return decode_text(data)
    except UnicodeError:
        return data.decode("latin-1")  # the columns that are read are ASCII in any code page


def _parse(text: str) -> Ratings:
    lines = io.StringIO(text, newline=None)
    layout = _find_layout(list(islice(lines, _HEADER_WITHIN_LINES)))
    lines.seek(0)
    columns: list[list[float]] = [[] for _ in _COLUMNS]
    for number, cells in _rows(islice(lines, layout.skipped_lines, None), layout.separator):
        line = layout.skipped_lines + number
        if not any(cells) or (cells[0].startswith(("#", "```")) and len(cells) != layout.width):
            continue
        if len(cells) <= max(layout.places) or any(cells[layout.width :]):
            raise ValueError(f"line {line} should have {layout.width} columns, and has {len(cells)}")
        if len(columns[0]) == MAX_RATINGS:
            raise ValueError(f"it is over the limit of {MAX_RATINGS:,} ratings; use a part of it")
        for column, place, values in zip(_COLUMNS, layout.places, columns, strict=True):
            try:
                values.append(column.parse(cells[place]))
            except ValueError as error:
                raise ValueError(f"line {line}: {column.name} is {quote(cells[place])}; it must be {error}") from None
    users, movies, stars, times = map(np.array, columns)
    if len(times) > 1 and times.min() == times.max():
        raise ValueError("every rating has the same timestamp, so there is no order to replay them in")
    return Ratings.by_time(users, movies, stars, times)


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its last line."""
    if separator == "::":
        lines, separator = (line.replace("::", "\t") for line in lines), "\t"
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)


def _find_layout(lines: list[str]) -> _Layout:
    """From the header, which may follow a title. With no header, four columns are taken in MovieLens's order."""
    if not any(line.strip() for line in lines):
        raise ValueError("it is empty")
    splits = [
        (number, separator, cells)
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
        for _, cells in _rows([line.rstrip()], separator)
    ]
    missing = [column.name for column in _COLUMNS]
    for number, separator, cells in splits:
        # RecBole writes a type after each name, as in `user_id:token`.
        names = [re.sub(r":\w+$|[\W_]", "", cell.lower()) for cell in cells]
        found = [next((name for name in column.spellings if name in names), "") for column in _COLUMNS]
        if all(found):
            if repeated := [name for name in found if names.count(name) > 1]:
                raise ValueError(f"line {number + 1} names the column {quote(repeated[0])} more than once")
            return _Layout(separator, number + 1, [names.index(name) for name in found], len(cells))
        absent = [column.name for column, name in zip(_COLUMNS, found, strict=True) if not name]
        missing = min(missing, absent, key=len)
    first = next((number for number, line in enumerate(lines) if line.strip() and not line.startswith("#")), 0)
    for number, separator, cells in splits:
        if number == first and len(cells) == len(_COLUMNS) and all(_ID.fullmatch(cell) for cell in cells[:2]):
            return _Layout(separator, number, list(range(len(cells))), len(cells))
    raise ValueError(
        f"it has no column {', '.join(missing)}; it needs a header such as userId,movieId,rating,timestamp "
        f"in its first {_HEADER_WITHIN_LINES} lines, or just those four columns in that order"
    )
