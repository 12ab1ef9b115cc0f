"""Finds a model's inputs among the columns of a file, whose format is told from its content."""

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from freshrank.files.cells import CellError, CellType, decimal_mark, parse_lists, parse_values
from freshrank.files.delimited import HeaderError, open_rows
from freshrank.files.prediction_log import NotInFileError, is_log, open_parquet, read_log
from freshrank.files.requests import MAX_FILE_BYTES, Arrays, json_requests, looks_like_json, npz_requests
from freshrank.files.source import open_source
from freshrank.files.text import decode_table
from session_group.delta import nearest
from session_group.plan import Port
from session_group.tensors import DTYPES, Array, quote

_MAX_ROWS = 2**22
_PARQUET_BATCH_ROWS = 2**14
_CELL_TYPES: dict[str, CellType] = {"O": "text", "f": "float", "b": "label"}  # by NumPy's kind
_NUMBERED = re.compile(r"(.*?)[_.\[]*(\d+)\]?")


@dataclass(frozen=True)
class Wanted:
    """The columns to read: a model's inputs (every column, if none is given), a label and a grouping column."""

    ports: tuple[Port, ...]
    label: str | None = None
    group: str | None = None
    optional: frozenset[str] = frozenset()  # inputs that may be absent, provided that something else is there

    def names(self) -> list[str]:
        return list(dict.fromkeys([*(port.name for port in self.ports), *filter(None, (self.label, self.group))]))

    def locate(self, header: Sequence[str]) -> dict[str, list[int]]:
        """For each name, its column, or its numbered columns such as `dense_0`, `dense_1`. Case and spaces are free."""
        if not self.ports:
            return {name: [position] for position, name in enumerate(header)} | self._find(header)
        return self._find(header)

    def _find(self, header: Sequence[str]) -> dict[str, list[int]]:
        plain, found, names = [_plain(name) for name in header], {}, self.names()
        taken = set(map(_plain, names))
        for name in names:
            exact = [at for at, given in enumerate(header) if given == name]
            places = exact or [at for at, given in enumerate(plain) if given == _plain(name)]
            if len(places) > 1:
                raise HeaderError(f"it has {len(places)} columns named {quote(name)}")
            if not places:
                parts = [(_NUMBERED.fullmatch(given), at) for at, given in enumerate(plain) if given not in taken]
                places = [at for _, at in sorted((int(m[2]), at) for m, at in parts if m and m[1] == _plain(name))]
            found[name] = places
        if any(found.values()):
            found = {name: places for name, places in found.items() if places or name not in self.optional}
        if missing := [name for name, places in found.items() if not places]:
            raise HeaderError(f"it has no column {quote(missing[0])}; {nearest(missing[0], header)}", len(missing))
        return found

    def cell_type(self, name: str) -> CellType:
        port = next((port for port in self.ports if port.name == name), None)
        if port is None:
            return "label" if name == self.label else "text" if name == self.group else "float"
        return _CELL_TYPES.get(DTYPES[port.datatype].kind, "int")

    def holds_lists(self, name: str) -> bool:
        return any(size != 1 for port in self.ports if port.name == name for size in (port.shape or ())[1:])


def read_file(path: Path, wanted: Wanted) -> tuple[Arrays | list[Arrays], list[str]]:
    """Returns a table or a list of records, and a note if only the start of the file was read. Raises ValueError."""
    content: Arrays | list[Arrays]
    with open_source(path) as (kind, file):
        if kind == "parquet":
            content, cut = _parquet(file, wanted)
        elif kind == "zip":
            records, cut = npz_requests(file, cut_rows=True, keep=lambda names: _needed(names, wanted))
            content = [_named(record, wanted, number) for number, record in enumerate(records, 1)]
        elif kind == "text":
            content, cut = _text(file, wanted)
        else:
            raise ValueError("its format is not NPZ, JSON Lines, CSV or Parquet; save it as one of those")
    if not content:
        raise ValueError("it holds no request")
    return content, [f"only the first {MAX_FILE_BYTES // 2**20} MiB or {_MAX_ROWS} rows of the file are used"] * cut


def holds_log(path: Path, wanted: Wanted) -> bool:
    """Whether a file is for `read_log_files` in place of `read_file`. Raises ValueError."""
    with open_source(path) as (kind, file):
        if kind != "parquet":
            return False
        with open_parquet(file) as source:
            return is_log(source, [port.name for port in wanted.ports])


def read_log_files(
    files: Iterable[tuple[str, IO[bytes]]], wanted: Wanted, most: int | None
) -> tuple[list[Arrays], list[str]]:
    """As `read_file`, for the files of a prediction log, which are named and come newest first."""

    def choose(names: Sequence[str]) -> dict[str, str]:
        try:
            return {name: names[places[0]] for name, places in wanted.locate(names).items()}
        except HeaderError as error:
            raise NotInFileError(str(error)) from None

    requests, cut = read_log(files, MAX_FILE_BYTES, most, choose)
    return requests, [f"only {MAX_FILE_BYTES // 2**20} MiB of the log are used"] * cut


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff").lower())


def _needed(names: Sequence[str], wanted: Wanted) -> set[str]:
    return {names[at] for places in wanted.locate(names).values() for at in places}


def _named(record: Arrays, wanted: Wanted, number: int) -> Arrays:
    arrays = list(record.values())
    try:
        located = wanted.locate(list(record))
        return {name: _typed(_joined([arrays[at] for at in places]), name, wanted) for name, places in located.items()}
    except ValueError as error:
        raise ValueError(f"record {number}: {error}") from None


def _joined(columns: Sequence[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=-1)


def _typed(array: Array, name: str, wanted: Wanted) -> Array:
    """JSON writers put large ids in quotes, and data frames make numbers of string ids."""
    cell_type, is_text = wanted.cell_type(name), array.dtype.kind in "OUS"
    if not wanted.ports and name != wanted.label:
        return array
    if cell_type == "text" and array.dtype.kind in "iuS":
        return np.char.decode(array) if array.dtype.kind == "S" else array.astype(str)
    if cell_type != "text" and is_text:
        try:
            return parse_values(array.astype(str).ravel().tolist(), cell_type).reshape(array.shape)
        except CellError as error:
            raise ValueError(f"{quote(name)}: {error}") from None
    return array


def _text(file: IO[bytes], wanted: Wanted) -> tuple[Arrays | list[Arrays], bool]:
    data = file.read(MAX_FILE_BYTES + 1)
    if cut := len(data) > MAX_FILE_BYTES:
        data = data[: data.rfind(b"\n") + 1]
    text = decode_table(data)
    if looks_like_json(text):
        records = json_requests(text, keep=lambda names: _needed(names, wanted))
        return [_named(record, wanted, number) for number, record in enumerate(records, 1)], cut
    if not text.strip():
        return [], False
    table = _delimited(text, wanted)
    return table, cut or len(next(iter(table.values()))) == _MAX_ROWS


def _delimited(text: str, wanted: Wanted) -> Arrays:
    found = open_rows(io.StringIO(text, newline=""), wanted.locate)
    cells, lines = {at: list[str]() for places in found.columns.values() for at in places}, list[int]()
    for line, row in islice(found.rows, _MAX_ROWS):
        lines.append(line)
        for at, column in cells.items():
            column.append(row[at])
    if not lines:
        raise ValueError("it has a header and no rows")
    lists = {name for name, places in found.columns.items() if len(places) == 1 and wanted.holds_lists(name)}
    numeric = [name for name in found.columns if name not in lists and wanted.cell_type(name) != "text"]
    point = decimal_mark([cells[at] for name in numeric for at in found.columns[name]], found.delimiter)

    def parse(name: str, at: int) -> Array:
        cell_type = wanted.cell_type(name)
        try:
            return parse_lists(cells[at], cell_type) if name in lists else parse_values(cells[at], cell_type, point)
        except CellError as error:
            raise ValueError(f"line {lines[error.position]}, column {quote(found.header[at])}: {error}") from None

    return {name: _joined([parse(name, at) for at in places]) for name, places in found.columns.items()}


def _parquet(file: IO[bytes], wanted: Wanted) -> tuple[Arrays, bool]:
    with open_parquet(file) as source:
        import pyarrow

        names = source.schema_arrow.names
        located, batches, size, rows = wanted.locate(names), [], 0, 0
        for batch in source.iter_batches(_PARQUET_BATCH_ROWS, columns=sorted(_needed(names, wanted))):
            batches.append(batch)
            size, rows = size + batch.nbytes, rows + batch.num_rows
            if size > MAX_FILE_BYTES or rows >= _MAX_ROWS:
                break
        if not rows:
            return {}, False
        table = pyarrow.Table.from_batches(batches)
        columns = {
            name: _joined([_arrow(table[names[at]], names[at], name, wanted) for at in places])
            for name, places in located.items()
        }
    return columns, rows < source.metadata.num_rows


def _arrow(column: Any, title: str, name: str, wanted: Wanted) -> Array:
    if column.null_count:
        row = column.is_null().to_numpy().argmax() + 1
        raise ValueError(f"row {row}, column {quote(title)}: the value is missing; fill it in or drop the row")
    values: Array = column.to_numpy()
    if values.dtype.kind in "mM":
        values = values.astype(np.int64)
    if values.dtype.kind != "O" or not isinstance(values[0], np.ndarray):
        binary = values.dtype.kind == "O" and isinstance(values[0], bytes)
        return _typed(values.astype(bytes) if binary else values, name, wanted)
    for row, cell in enumerate(values):
        nested = cell.dtype.kind == "O" and len(cell) and isinstance(cell[0], np.ndarray)
        values[row] = _typed(np.stack(list(cell)) if nested else cell, name, wanted)
    return np.stack(list(values)) if len({cell.shape for cell in values}) == 1 else values
