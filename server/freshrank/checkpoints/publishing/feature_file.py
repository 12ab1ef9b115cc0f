"""Reads a file of features. The model's inputs and the set's columns say what type each column should have.

A *spare* column is one that the model does not take and the set does not hold. It is stored if it can be, since a
filter or a later model may want it, and is otherwise left out with a note.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from freshrank.checkpoints.publishing.feature_values import (
    MISSING,
    CellError,
    Lists,
    Values,
    as_values,
    fitted,
    joined,
    new_column,
)
from freshrank.files import cells as text_cells
from freshrank.files.batches import Batch, Cells, read_batches
from freshrank.files.cells import CellType, decimal_mark, parse_lists, parse_values
from freshrank.files.columns import Wanted
from freshrank.files.delimited import Columns, HeaderError
from session_group.errors import DeltaError
from session_group.features.schema import FeatureSchema
from session_group.plan import Port
from session_group.tensors import Array, quote

MAX_SPARE_TEXT_BYTES = 256  # every key takes the room of the longest string
_SAMPLE_CELLS = 1000
_CODE = re.compile(r"\s*0\d+\s*")  # such as 007, which as a number would be another key


@dataclass
class FeatureFile:
    path: Path
    keys: Array = field(default_factory=lambda: np.empty(0, np.int64))
    columns: dict[str, Values] = field(default_factory=dict)
    spare: set[str] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)  # spare columns, each with the reason
    titles: dict[str, str] = field(default_factory=dict)  # each column's name as the file spells it
    unit: str = "line"
    numbers: list[Array] = field(default_factory=list)  # of the rows' lines, by batch

    def describe(self, error: CellError) -> str:
        """Says where the cell is in the file."""
        title = quote(self.titles.get(error.column, error.column))
        return f"{self.unit} {np.concatenate(self.numbers)[error.position]}, column {title}: {error.problem}"


class FeatureReader:
    """Reads one file.

    Args:
        ports: The model's input for each column that it would read; None if there is no model yet.
        schema: The set's columns, if it has any that must be kept to.
        only: The columns to read, if not all.
    """

    def __init__(
        self, key: str, ports: Mapping[str, Port] | None, schema: FeatureSchema | None, only: Collection[str] | None
    ) -> None:
        self._key, self._ports, self._only = key, ports, only
        stored = {one.name: Port(one.name, one.datatype, (-1, *one.shape)) for one in schema.columns} if schema else {}
        self._known = {**(ports or {}), **stored}
        self._types: dict[str, tuple[CellType, bool]] = {}  # with whether a cell holds a list
        self._loose: set[str] = set()
        self._point: str | None = None

    def read(self, path: Path, progress: Callable[[float], None]) -> FeatureFile:
        file, parts, rows = FeatureFile(path), dict[str, list[Values]](), 0
        try:
            for batch in read_batches(path, self._locate):
                file.unit = batch.unit
                file.numbers.append(np.array(batch.numbers))
                self._note_decimal_mark(batch)
                for name, places in batch.columns.items():
                    file.titles[name] = batch.header[places[0]]
                    if name not in file.left_out:
                        self._take(file, batch, name, parts.setdefault(name, []), rows)
                rows += len(batch.numbers)
                progress(batch.done)
            if not rows:
                raise ValueError("it has no rows")
            self._finish(file, parts)
        except CellError as error:
            raise DeltaError(f"{path}: {file.describe(error)}; nothing was published") from None
        except ValueError as error:
            raise DeltaError(f"cannot read features from {path}: {error}") from None
        return file

    def _take(self, file: FeatureFile, batch: Batch, name: str, parts: list[Values], first: int) -> None:
        places, title = batch.columns[name], None
        try:
            if first and not parts:  # a field that no earlier object had
                raise CellError(name, -first, MISSING)
            pieces = []
            for at in places:
                title = batch.header[at]
                pieces.append(self._values(name, batch.cells[at], batch.delimiter is not None, len(places) > 1))
            if len(pieces) > 1 and any(isinstance(piece, Lists) or piece.ndim > 1 for piece in pieces):
                raise CellError(name, 0, "a numbered column must have one value in each cell")
            parts.append(pieces[0] if len(pieces) == 1 else np.stack(pieces, axis=-1))
        except CellError as error:
            file.titles[name] = title or file.titles[name]
            self._fail(file, CellError(name, first + error.position, error.problem))

    def _finish(self, file: FeatureFile, parts: dict[str, list[Values]]) -> None:
        for name in [name for name in parts if name not in file.left_out]:
            try:
                values = file.columns[name] = joined(name, parts.pop(name))
                if self._is_spare(name):
                    column, file.columns[name] = fitted(new_column(name, values, None, None), values)
                    file.spare.add(name)
                    if column.text_bytes > MAX_SPARE_TEXT_BYTES:
                        file.left_out[name] = f"it has strings of over {MAX_SPARE_TEXT_BYTES} bytes"
            except CellError as error:
                self._fail(file, error)
        keys = file.columns.pop(self._key)
        file.columns = {name: values for name, values in file.columns.items() if name not in file.left_out}
        items = keys.items if isinstance(keys, Lists) else keys
        port = Port(self._key, "BYTES" if items.dtype.kind == "S" else "INT64", (-1,))
        keys = fitted(new_column(self._key, keys, port, None), keys)[1].reshape(-1)
        file.keys = np.strings.decode(keys).astype(object) if keys.dtype.kind == "S" else keys

    def _fail(self, file: FeatureFile, error: CellError) -> None:
        if not self._is_spare(error.column):
            raise error
        file.left_out[error.column] = file.describe(error).removesuffix("; fill it in or drop the row")

    def _is_spare(self, name: str) -> bool:
        """Without a model, or where columns were asked for by name, none is known to be."""
        return self._ports is not None and self._only is None and name != self._key and name not in self._known

    def _locate(self, header: Sequence[str]) -> Columns:
        """Known columns are found whatever their case, and under numbered names. Others keep their own."""
        found = Wanted((Port(self._key, "INT64", None),)).locate(header)
        if len(found[self._key]) > 1:
            raise HeaderError(f"it has no column {quote(self._key)}", 1)
        names = [self._key, *self._known, *(self._only or ())]
        present = []
        for name in dict.fromkeys(names):
            try:
                Wanted((Port(name, "INT64", None),)).locate(
                    ["" if one in names and one != name else one for one in header]
                )
            except HeaderError as error:
                if not error.missing or name in (self._only or ()):
                    raise
            else:
                present.append(Port(name, "INT64", None))
        found = Wanted(tuple(present)).locate(header)
        if self._only is not None:
            return {name: found[name] for name in (self._key, *self._only)}
        taken = {at for places in found.values() for at in places}
        for at, title in enumerate(title.strip() for title in header):
            if title and at not in taken and not title.startswith("__index_level_"):  # a data frame's own index
                if title in found and not self._is_spare(title):
                    raise HeaderError(f"it has several columns named {quote(title)}")
                found.setdefault(title, [at])
        return found

    def _note_decimal_mark(self, batch: Batch) -> None:
        if self._point is None and batch.delimiter is not None:
            kinds = {name: self._type(name, batch.cells[places[0]]) for name, places in batch.columns.items()}
            numeric = [
                batch.cells[at]
                for name, places in batch.columns.items()
                for at in places
                if kinds[name][0] != "text" and (len(places) > 1 or not kinds[name][1]) and not self._is_spare(name)
            ]
            spare = [batch.cells[batch.columns[name][0]] for name, kind in kinds.items() if kind == ("label", False)]
            self._point = decimal_mark([*numeric, *spare], batch.delimiter)  # type: ignore[list-item]

    def _type(self, name: str, cells: Cells) -> tuple[CellType, bool]:
        if name not in self._types:
            if port := self._known.get(name):
                wanted = Wanted((port,))
                sample = [cell for cell in cells[:_SAMPLE_CELLS] if isinstance(cell, str)]
                may_be_lists = name != self._key and (port.shape is None or port.datatype != "BYTES")
                lists = wanted.holds_lists(name) or (may_be_lists and _are_lists(sample))
                self._types[name] = wanted.cell_type(name), lists
            else:
                self._types[name] = _guess_type(
                    [cell for cell in cells[:_SAMPLE_CELLS] if cell.strip()], name == self._key
                )
        return self._types[name]

    def _values(self, name: str, cells: Cells, is_csv: bool, numbered: bool) -> Values:
        if not is_csv and name not in self._known:
            return as_values(
                name, ["" if cell is None else cell for cell in cells] if self._is_loose(name, cells) else cells
            )
        cell_type, lists = self._type(name, cells)
        lists = lists and not numbered
        if isinstance(cells, np.ndarray):
            return cells.astype("S") if cell_type == "text" and cells.dtype.kind in "iu" else cells
        kinds = set(map(type, cells))
        if kinds == {str} and (cell_type != "text" or lists or is_csv):
            cells = self._parse(name, cells, cell_type, lists, self._point if is_csv else ".")
        elif cell_type == "text":  # data frames make numbers of string ids
            blank = "" if self._is_loose(name, [""]) and not lists else None
            cells = [blank if cell is None else _as_text(cell) for cell in cells]
        elif str in kinds or list in kinds:  # JSON writers put large ids in quotes
            cells = [_as_number(cell, cell_type) for cell in cells]
        return as_values(name, cells)

    def _is_loose(self, name: str, cells: Cells) -> bool:
        """Whether a blank is an empty string, as it is in text that the model does not take."""
        if self._ports is None or name == self._key or name in self._ports:
            return False
        if name not in self._loose and str in map(type, cells):
            self._loose.add(name)
        return name in self._loose

    def _parse(self, name: str, cells: Sequence[str], cell_type: CellType, lists: bool, point: str | None) -> Array:
        try:
            if cell_type == "text" and not lists:
                if not self._is_loose(name, cells):
                    for position in (position for position, cell in enumerate(cells) if not cell.strip()):
                        raise CellError(name, position, MISSING)
                return parse_values(cells, "text")
            # A column of unknown type holds integers if it can.
            if cell_type == "label" and name not in self._known:
                with suppress(text_cells.CellError):
                    if not any("." in cell or "," in cell for cell in cells) or (lists and "." not in "".join(cells)):
                        return parse_lists(cells, "int") if lists else _parse_numbers(cells, "int", point)
            return parse_lists(cells, cell_type) if lists else _parse_numbers(cells, cell_type, point)
        except text_cells.CellError as error:
            raise CellError(name, error.position, str(error)) from None


def _parse_numbers(cells: Sequence[str], cell_type: CellType, point: str | None) -> Array:
    """Python's own conversions are many times quicker, and agree with `parse_values` wherever they succeed."""
    with suppress(ValueError, OverflowError):
        if cell_type == "int":
            return np.array(list(map(int, cells)), np.int64)
        if point == ".":
            return np.array(list(map(float, cells)))
    return parse_values(cells, cell_type, point)


def _guess_type(sample: Sequence[str], is_key: bool) -> tuple[CellType, bool]:
    """By what most cells hold, so that a slip in one is reported and does not turn a column of numbers into text."""
    if lists := not is_key and _are_lists(sample):
        sample = [item for cell in sample for item in parse_lists([cell], "text")[0]][:_SAMPLE_CELLS]
    numbers = sum(any(_is_number(cell, point) for point in ".,") for cell in sample)
    if is_key and (numbers < len(sample) or not all(any(map(str.isdigit, cell)) for cell in sample)):
        numbers = numbers if numbers > 0.9 * len(sample) else 0
    if any(map(_CODE.fullmatch, sample)) or 2 * numbers <= len(sample):
        return "text", lists
    return "int" if is_key else "label", lists


def _are_lists(sample: Sequence[str]) -> bool:
    return any(sample) and all(cell.strip()[:1] + cell.strip()[-1:] in ("[]", "") for cell in sample)


def _is_number(cell: str, point: str) -> bool:
    try:
        parse_values([cell], "float", point)
    except text_cells.CellError:
        return False
    return "_" not in cell  # Python reads a code such as 12_34 as 1234


def _as_text(cell: Any) -> Any:
    return list(map(_as_text, cell)) if isinstance(cell, list) else str(cell) if type(cell) is int else cell


def _as_number(cell: Any, cell_type: CellType) -> Any:
    """What is not a number stays as it is, to be reported with its row."""
    if isinstance(cell, list):
        return [_as_number(item, cell_type) for item in cell] if str in map(type, cell) else cell
    with suppress(text_cells.CellError):
        return parse_values([cell], cell_type).item() if isinstance(cell, str) else cell
    return cell
