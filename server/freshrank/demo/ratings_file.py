"""Reads a file of ratings, as MovieLens ships it or as a spreadsheet saves it."""

import io
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from freshrank.demo.ratings import Ratings
from freshrank.files.batches import read_batches
from freshrank.files.columns import Wanted
from freshrank.files.delimited import HeaderError, open_rows
from freshrank.files.source import open_source
from freshrank.files.text import decode_table
from session_group.errors import SettingsError
from session_group.plan import Port
from session_group.tensors import quote

MAX_FILE_BYTES = 64 * 2**20
MAX_RATINGS = 1_100_000  # MovieLens 1M fits
_TITLE_CHARACTERS = 200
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


def read_ratings(path: Path) -> Ratings:
    try:
        with open_source(path) as (kind, file):
            if kind != "text":
                raise ValueError("it is an archive, a workbook or Parquet; unpack it or save it as CSV")
            if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB; use a part of it")
        return _parse(decode_table(data))
    except ValueError as error:
        raise SettingsError(f"cannot read ratings from {quote(str(path))}: {error}") from None


def titles_beside(ratings: Path) -> dict[int, str]:
    """From the `movies.csv` that MovieLens ships beside its ratings. Titles are only for show, so it may be absent."""
    wanted, titles = Wanted((Port("movieId", "INT64", None), Port("title", "BYTES", None))), dict[int, str]()
    with suppress(ValueError):
        for batch in read_batches(ratings.with_name("movies.csv"), wanted.locate):
            movies, names = (batch.cells[places[0]] for places in batch.columns.values())
            titles.update(zip(map(int, movies), (str(name)[:_TITLE_CHARACTERS] for name in names), strict=True))
    return titles


def _parse(text: str) -> Ratings:
    found = open_rows(io.StringIO(text, newline=""), _locate, [column.name for column in _COLUMNS])
    columns: list[list[float]] = [[] for _ in _COLUMNS]
    for line, row in found.rows:
        if len(columns[0]) == MAX_RATINGS:
            raise ValueError(f"it is over the limit of {MAX_RATINGS:,} ratings; use a part of it")
        for column, (place,), values in zip(_COLUMNS, found.columns.values(), columns, strict=True):
            try:
                values.append(column.parse(row[place].strip()))
            except ValueError as error:
                raise ValueError(f"line {line}: {column.name} is {quote(row[place])}; it must be {error}") from None
    users, movies, stars, times = map(np.array, columns)
    if len(times) > 1 and times.min() == times.max():
        raise ValueError("every rating has the same timestamp, so there is no order to replay them in")
    return Ratings.by_time(users, movies, stars, times)


def _locate(header: Sequence[str]) -> dict[str, list[int]]:
    # RecBole writes a type after each name, as in `user_id:token`.
    names = [re.sub(r":\w+$|[\W_]", "", cell.strip().lower()) for cell in header]
    found = {column.name: next((name for name in column.spellings if name in names), "") for column in _COLUMNS}
    if missing := [column for column, name in found.items() if not name]:
        hint = f"it needs a header such as {','.join(found)}, or just those four columns in that order"
        raise HeaderError(f"it has no column {', '.join(missing)}; {hint}", len(missing))
    if repeated := [name for name in found.values() if names.count(name) > 1]:
        raise HeaderError(f"its header names the column {quote(repeated[0])} more than once")
    return {column: [names.index(name)] for column, name in found.items()}
