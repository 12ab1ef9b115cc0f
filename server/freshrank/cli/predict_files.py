"""The two ends of `freshrank predict`: a user's file as requests, and the answers as text."""

import csv
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from freshrank.files.requests import MAX_FILE_BYTES, Arrays
from freshrank.loadgen.requests.rows import Grouping, load_requests
from freshrank.service.top_k import EXCLUDE
from freshrank_client import ModelMetadata, Prediction
from session_group.errors import SettingsError
from session_group.plan import Port
from session_group.tensors import Array, quote

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_for(model: ModelMetadata, path: Path, batch_rows: int) -> list[Arrays]:
    """Every request of the file, in order. The model's inputs say how to read each column."""
    return _from_file(path, partial(_read, _ports(model), model.optional_inputs, batch_rows))


def read_users(model: ModelMetadata, path: Path, key: str, exclude: Sequence[str]) -> list[Arrays]:
    """A request for each row, with those inputs that the file has. The server fills the others, or names them."""
    datatype = next((tensor.datatype for tensor in model.inputs if tensor.name == key), "BYTES")
    ports = [*(port for port in _ports(model) if port.name != key), Port(EXCLUDE, datatype, (-1, -1))]
    try:
        excluded = (
            np.array([text.encode() for text in exclude], object)
            if datatype == "BYTES"
            else np.array(list(map(int, exclude)), np.int64)
        )
    except (ValueError, OverflowError) as error:
        raise SettingsError(f"--exclude takes keys of {quote(key)}, which are {datatype}: {error}") from None
    requests = _from_file(path, partial(_read, ports, [port.name for port in ports], 1))
    for request in requests if exclude else ():
        request[EXCLUDE] = np.append(request.get(EXCLUDE, excluded[:0]), excluded)
    return requests


def _ports(model: ModelMetadata) -> list[Port]:
    return [Port(tensor.name, tensor.datatype, tensor.shape) for tensor in model.inputs]


def _from_file(path: Path, read: Callable[[Path], list[Arrays]]) -> list[Arrays]:
    if str(path) != "-":
        return read(path.expanduser())
    with tempfile.NamedTemporaryFile() as copy:  # some formats are read from their end
        if copy.write(sys.stdin.buffer.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise SettingsError(f"standard input is over the limit of {MAX_FILE_BYTES} bytes; split it")
        copy.flush()
        try:
            return read(Path(copy.name))
        except SettingsError as error:
            raise SettingsError(str(error).replace(copy.name, "standard input")) from None


def _read(ports: Sequence[Port], optional: Sequence[str], batch_rows: int, path: Path) -> list[Arrays]:
    try:
        requests, _, left_out = load_requests(path, ports, None, Grouping(usual=batch_rows), sys.maxsize, optional)
    except SettingsError:
        if not any(-1 in (port.shape or ())[1:] for port in ports):
            raise
        # Rows whose lists differ in length cannot share a request.
        requests, _, left_out = load_requests(path, ports, None, Grouping(usual=1), sys.maxsize, optional)
    if left_out:
        raise SettingsError(f"{quote(str(path))} is too large to send whole ({left_out[0]}); split it")
    return requests


def print_json(number: int, answer: Prediction) -> None:
    outputs = {name: _texts(array).tolist() for name, array in answer.items()}
    print(msgspec.json.encode({"request": number, "version": answer.version, "outputs": outputs}).decode())


class _Lines:
    """`csv` quotes a carriage return only if its own lines end with one, and shell tools want them not to."""

    def write(self, line: str) -> None:
        print(line.removesuffix("\r\n"))


class CsvPrinter:
    """A line for each row, numbered through the whole file, and a column for each of an output's values."""

    def __init__(self) -> None:
        self._writer = csv.writer(_Lines())
        self._widths: dict[str, int] | None = None
        self._rows = 0

    def print(self, number: int, answer: Prediction) -> None:
        arrays = {name: np.atleast_1d(_texts(array)) for name, array in answer.items()}
        widths = {name: math.prod(array.shape[1:]) for name, array in arrays.items()}
        if len({len(array) for array in arrays.values()}) > 1 or self._widths not in (None, widths):
            raise SettingsError(f"request {number}: the outputs' shapes do not make one table; use --json or --output")
        if self._widths is None:
            self._widths = widths
            names = [name if width == 1 else f"{name}_{at}" for name, width in widths.items() for at in range(width)]
            self._writer.writerow(["row", "request", "version", *map(_cell, names)])
        for rows in zip(*(array.reshape(len(array), widths[name]) for name, array in arrays.items()), strict=True):
            self._rows += 1
            self._writer.writerow([self._rows, number, answer.version, *(_cell(one) for row in rows for one in row)])


def _texts(array: Array) -> Array:
    if array.dtype != object:
        return array
    return np.array([item.decode(errors="replace") for item in array.flat], object).reshape(array.shape)


def _cell(value: object) -> str:
    """A spreadsheet must not take text for a formula. NumPy prints the fewest digits that give a number back."""
    if not isinstance(value, str):
        return str(value)
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
