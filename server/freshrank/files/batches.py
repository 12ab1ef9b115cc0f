"""Reads a table of any size a batch of rows at a time, from Parquet, CSV or JSON Lines."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from freshrank.files.delimited import Columns, HeaderError, open_rows
from freshrank.files.requests import GAP, looks_like_json
from freshrank.files.source import open_source
from freshrank.files.text import open_table_text
from session_group.tensors import Array

Cells: TypeAlias = Sequence[Any] | Array  # text from CSV, and otherwise values, with None for a missing one
Locate: TypeAlias = Callable[[Sequence[str]], Columns]

_BATCH_ROWS = 2**14
_READ_CHARACTERS = 2**20
_MAX_RECORD_CHARACTERS = 2**24
_BETWEEN_RECORDS = re.compile(rf"(?:{GAP}[\[\],\ufeff\x1a])*+{GAP}")


class Batch(NamedTuple):
    header: Sequence[str]
    columns: Columns  # as `locate` gave them
    cells: dict[int, Cells]  # by place in the header
    unit: str  # "line" or "row"
    numbers: Sequence[int]  # of each row's line, or of the row itself
    delimiter: str | None  # None unless every cell is text
    done: float  # the share of the file that has been read


def read_batches(path: Path, locate: Locate) -> Iterator[Batch]:
    """`locate` chooses the columns from a header, or raises HeaderError. A file at fault raises ValueError."""
    with open_source(path) as (kind, file):
        if kind == "parquet":
            yield from _parquet(file, locate)
            return
        if kind != "text":
            raise ValueError("its format is not Parquet, CSV or JSON Lines; save a workbook as CSV")
        size, raw = path.stat().st_size, getattr(file, "fileobj", file)  # what gzip reads from
        with open_table_text(file) as text:
            start = text.readlines(_READ_CHARACTERS)
            read = _json if looks_like_json("".join(start)) else _delimited
            yield from read(start, text, locate, lambda: raw.tell() / max(size, 1))


def _delimited(start: list[str], text: io.TextIOBase, locate: Locate, done: Callable[[], float]) -> Iterator[Batch]:
    found = open_rows(chain(start, text), locate)
    while batch := list(islice(found.rows, _BATCH_ROWS)):
        lines, rows = zip(*batch, strict=True)
        cells: dict[int, Cells] = {at: [row[at] for row in rows] for places in found.columns.values() for at in places}
        yield Batch(found.header, found.columns, cells, "line", lines, found.delimiter, done())


def _json(start: list[str], text: io.TextIOBase, locate: Locate, done: Callable[[], float]) -> Iterator[Batch]:
    records, names = _records("".join(start), text), dict[str, None]()
    while batch := list(islice(records, _BATCH_ROWS)):
        lines, objects = zip(*batch, strict=True)
        names.update(dict.fromkeys(chain.from_iterable(objects)))
        header = list(names)
        columns = locate(header)
        cells: dict[int, Cells] = {
            at: [one.get(header[at]) for one in objects] for places in columns.values() for at in places
        }
        yield Batch(header, columns, cells, "line", lines, None, done())


def _records(buffer: str, text: io.TextIOBase) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object and its line, whether they stand one to a line or in a list."""
    decoder, line, position = json.JSONDecoder(), 1, 0
    while True:
        begin = _BETWEEN_RECORDS.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, begin)
        try:
            record, position = decoder.raw_decode(buffer, begin)
        except json.JSONDecodeError as error:
            room = _MAX_RECORD_CHARACTERS - (len(buffer) - begin)
            if more := text.read(_READ_CHARACTERS) + text.readline(room) if room > 0 else "":
                buffer, position = buffer[begin:] + more, 0
                continue
            if begin == len(buffer):
                return
            raise ValueError(
                f"line {line + buffer.count(chr(10), begin, error.pos)} is not JSON: {error.msg}"
            ) from None
        if not isinstance(record, dict):
            raise ValueError(f'line {line} is not an object; give each row as {{"column": value, ...}}')
        yield line, record
        line += buffer.count("\n", begin, position)


def _parquet(file: IO[bytes], locate: Locate) -> Iterator[Batch]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow; install Freshrank with its `parquet` extra") from None
    try:
        source = parquet.ParquetFile(file)
        header, first = source.schema_arrow.names, 1
        columns = locate(header)
        for batch in source.iter_batches(_BATCH_ROWS):
            cells = {at: _arrow_cells(pyarrow, batch.column(at)) for places in columns.values() for at in places}
            rows, first = range(first, first + batch.num_rows), first + batch.num_rows
            yield Batch(header, columns, cells, "row", rows, None, rows[-1] / source.metadata.num_rows)
    except HeaderError:
        raise
    except pyarrow.ArrowException as error:
        raise ValueError(str(error)) from None


def _arrow_cells(pyarrow: Any, column: Any) -> Cells:
    """An array where the column is rectangular and numeric, since Python's objects are many times slower."""
    items, shape = column, [len(column)]
    while hasattr(items, "value_lengths") and not (items.null_count or pyarrow.types.is_map(items.type)):
        if len(lengths := np.unique(items.value_lengths().to_numpy())) != 1:
            break
        items, shape = items.flatten(), [*shape, int(lengths[0])]
    kind = items.type
    if not items.null_count and pyarrow.types.is_primitive(kind) and not pyarrow.types.is_temporal(kind):
        values: Array = items.to_numpy(zero_copy_only=False).reshape(shape)
        return values
    cells: list[Any] = column.to_pylist()
    return cells
