"""Makes requests from a user's file: whole requests as they are, and the rows of a table by grouping them."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from freshrank.checkpoints.storage.location import open_store
from freshrank.files.columns import Wanted, holds_log, read_file, read_log_files
from freshrank.files.requests import Arrays
from freshrank.files.source import open_source
from freshrank.loadgen.spec import Counts
from freshrank.prediction_log.listing import log_files
from session_group.errors import SettingsError
from session_group.plan import Port
from session_group.tensors import Array, quote

MAX_REQUESTS = 2**17


@dataclass(frozen=True)
class Grouping:
    """Rows with one value of `column` are a request; failing that, runs of equal `shared` inputs; else any rows."""

    column: str | None = None
    shared: frozenset[str] = frozenset()
    counts: Counts | None = None  # cuts groups into pieces of this size
    usual: int = 64  # the size when there is nothing else to go by
    seed: int = 0


def load_requests(
    path: Path,
    ports: Sequence[Port],
    label: str | None,
    grouping: Grouping,
    limit: int | None = None,
    optional: Collection[str] = (),
) -> tuple[list[Arrays], list[Array] | None, tuple[str, ...]]:
    """The requests, their labels if there is a `label` column, and notes on what was left out.

    A request has those of the `optional` inputs that the file gives for it.
    """
    try:
        wanted = Wanted(tuple(ports), label, grouping.column, frozenset(optional))
        records, notes = _read(path, wanted, limit)
        if isinstance(records, list):
            if grouping.column or grouping.counts:
                raise ValueError("it holds whole requests, so --group-by and --candidates do not apply")
            found: Iterator[Arrays] = (_with_first_axes(request, ports) for request in records)
        else:
            found = _grouped(records, grouping)
        requests = list(islice(found, limit or MAX_REQUESTS))
        if limit is None and next(found, None) is not None:
            notes.append(f"only the first {MAX_REQUESTS} requests of the file are used; raise --samples")
        labels = [_labels(request[label], label) for request in requests] if label else None
    except ValueError as error:
        raise SettingsError(f"cannot read requests from {path}: {error}") from None
    names = [port.name for port in ports] or [name for name in requests[0] if name not in (label, grouping.column)]
    return [{name: request[name] for name in names if name in request} for request in requests], labels, tuple(notes)


def _read(path: Path, wanted: Wanted, limit: int | None) -> tuple[Arrays | list[Arrays], list[str]]:
    """A table or whole requests. A folder, in a bucket too, is a prediction log."""
    most, store = limit or MAX_REQUESTS + 1, open_store(path)
    if store.local_path is None or path.is_dir():
        return read_log_files(log_files(store), wanted, most)
    if path.is_file() and holds_log(path, wanted):  # a pipe can be opened only once
        with open_source(path) as (_, file):
            return read_log_files([("", file)], wanted, most)
    content, notes = read_file(path, wanted)
    return _as_table(content, wanted.ports) if isinstance(content, list) else content, notes


def _as_table(requests: list[Arrays], ports: Sequence[Port]) -> Arrays | list[Arrays]:
    """One set of equally long arrays is a table, and so are many records of one row each."""
    if any(request.keys() != requests[0].keys() for request in requests):
        return requests
    ports = [port for port in ports if port.name in requests[0]]
    if len(requests) == 1 and len({array.shape[:1] for array in requests[0].values()}) == 1:
        first_axes_free = all(port.shape is None or port.shape[:1] == (-1,) for port in ports)
        if first_axes_free and all(array.ndim for array in requests[0].values()):
            return requests[0]
    if ports and all(_is_row(request[port.name], port) for request in requests for port in ports):
        return {name: _column([request[name] for request in requests]) for name in requests[0]}
    return requests


def _is_row(array: Array, port: Port) -> bool:
    if not port.shape or port.shape[0] != -1:
        return False
    inner = port.shape[1:]
    fits = array.ndim == len(inner) and all(size in (-1, given) for size, given in zip(inner, array.shape, strict=True))
    return fits or (array.ndim == 0 and math.prod(inner) == 1)


def _column(cells: Sequence[Array]) -> Array:
    """An array of arrays if they differ in shape."""
    if len({cell.shape for cell in cells}) == 1 and len({cell.dtype.kind for cell in cells}) == 1:
        return np.stack(cells)
    column = np.empty(len(cells), object)
    for position, cell in enumerate(cells):
        column[position] = cell
    return column


def _with_first_axes(request: Arrays, ports: Sequence[Port]) -> Arrays:
    """A user's id and history are often written without the axis of rows."""
    ports = [port for port in ports if port.name in request]
    return request | {port.name: request[port.name][None] for port in ports if _is_row(request[port.name], port)}


def _grouped(table: Arrays, grouping: Grouping) -> Iterator[Arrays]:
    total, rng = len(next(iter(table.values()))), np.random.default_rng(grouping.seed)
    if not total:
        raise ValueError("it has no rows")
    order, counts = np.arange(total), grouping.counts
    if grouping.column:
        codes = _codes(table[grouping.column])
        order = np.argsort(codes, kind="stable")
        starts = np.flatnonzero(np.diff(codes[order])) + 1
    elif grouping.shared:
        starts = np.flatnonzero(np.any([_changes(table[name]) for name in grouping.shared], axis=0)) + 1
    else:
        starts, counts = np.empty(0, int), counts or Counts(grouping.usual, grouping.usual)
    for group in np.split(order, starts):
        while len(group):
            size = counts.draw(rng) if counts else len(group)
            rows, group = group[:size], group[size:]
            request = {name: _dense(name, column[rows], int(rows[0])) for name, column in table.items()}
            yield request | {name: request[name][:1] for name in grouping.shared if not _changes(request[name]).any()}


def _is_ragged(column: Array) -> bool:
    return column.dtype.kind == "O" and column.ndim == 1 and isinstance(column[0], np.ndarray)


def _codes(column: Array) -> Array:
    """Numbers the values in the order in which they first appear."""
    cells = [cell.tolist() for cell in column] if _is_ragged(column) else column.tolist()
    seen: dict[str, int] = {}
    return np.array([seen.setdefault(str(cell), len(seen)) for cell in cells])


def _changes(column: Array) -> Array:
    if _is_ragged(column):
        return np.asarray(np.diff(_codes(column)) != 0)
    return np.asarray((column[1:] != column[:-1]).any(axis=tuple(range(1, column.ndim))))


def _dense(name: str, cells: Array, first_row: int) -> Array:
    if not _is_ragged(cells):
        return cells
    if len({cell.shape for cell in cells}) > 1:
        raise ValueError(
            f"the request that starts at row {first_row + 1} has lists of several lengths in {quote(name)}; "
            "pad them, or name the column that tells requests apart with --group-by"
        )
    return np.stack(list(cells))


def _labels(values: Array, name: str) -> Array:
    """1 and 0, or 1 and -1."""
    flat = values.ravel()
    if flat.dtype.kind not in "biuf" or not np.isin(flat, (-1, 0, 1)).all():
        odd = next(value for value in flat.tolist() if value not in (-1, 0, 1))
        raise ValueError(f"label {quote(name)} holds {quote(str(odd))}; labels must be 0 or 1")
    return np.asarray(flat > 0)
