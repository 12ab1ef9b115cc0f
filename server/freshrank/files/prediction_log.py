"""The prediction log's column names, and its rows as requests.

A log is told by its columns, so it may have been through another tool, to be filtered or to gain labels.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

import numpy as np

from session_group.tensors import Array, quote

_FIXED_COLUMNS = ("request_id", "time", "model", "version")
OWN_COLUMNS = (*_FIXED_COLUMNS, "feature_versions", "route", "shadow")
OUTPUTS_KEY = b"freshrank.outputs"  # in a file's metadata: the columns that hold outputs, as JSON
_BATCH_ROWS = 256

# Takes the names that a file has. It gives the name in the file for each name to read, or raises `NotInFileError`.
Choose: TypeAlias = Callable[[Sequence[str]], Mapping[str, str]]


class NotInFileError(ValueError):
    """The file lacks a column. Others of the folder may have it, if the model's inputs have changed."""


def column_names(inputs: Sequence[str], outputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Each tensor's own name, with `input.` or `output.` in front where that is taken."""
    own, taken = {*inputs, *outputs}, set(OWN_COLUMNS)

    def free(name: str, prefix: str) -> str:
        column = name
        while column in taken or (column != name and column in own):
            column = prefix + column
        taken.add(column)
        return column

    return [free(name, "input.") for name in inputs], [free(name, "output.") for name in outputs]


@contextmanager
def open_parquet(file: IO[bytes]) -> Iterator[Any]:
    """Gives a `pyarrow.parquet.ParquetFile`. A failure to read it becomes a ValueError."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow; install Freshrank with its `parquet` extra") from None
    try:
        yield parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(str(error)) from None


def is_log(source: Any, inputs: Sequence[str] = ()) -> bool:
    """A log that has been unpacked to a row for each candidate is a plain table: its `inputs` are no longer lists."""
    schema = source.schema_arrow
    if not set(_FIXED_COLUMNS) <= set(schema.names):
        return False
    columns = _tensor_columns(schema)
    held = [schema.field(columns[name]).type for name in inputs if name in columns]
    return OUTPUTS_KEY in (schema.metadata or {}) or all(map(_is_list, held))


def read_log(
    files: Iterable[tuple[str, IO[bytes]]], max_bytes: int, most: int | None = None, choose: Choose | None = None
) -> tuple[list[dict[str, Array]], bool]:
    """Reads `files`, which are named and come newest first, until it has `most` requests or `max_bytes` of them.

    Returns the requests, oldest first, and whether it stopped for their size. Raises ValueError.
    """
    requests: list[list[dict[str, Array]]] = []
    count, size, lacking = 0, 0, None
    for name, file in files:
        requests.append([])
        try:
            for batch, batch_bytes in _batches(file, choose):
                requests[-1] += batch[: None if most is None else most - count]
                count, size = count + len(batch), size + batch_bytes
                if size > max_bytes or (most is not None and count >= most):
                    return _oldest_first(requests), size > max_bytes
        except NotInFileError as error:
            lacking = lacking or error
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if name else str(error)) from None
    if not count:
        raise lacking or ValueError("it holds no request" if requests else "it holds no .parquet file of a log")
    return _oldest_first(requests), False


def _oldest_first(files: list[list[dict[str, Array]]]) -> list[dict[str, Array]]:
    return [request for requests in reversed(files) for request in requests]


def _tensor_columns(schema: Any) -> dict[str, str]:
    """By the name of each input, or of what was joined to the log, its column."""
    outputs = json.loads((schema.metadata or {}).get(OUTPUTS_KEY, "[]"))
    columns = [column for column in schema.names if column not in OWN_COLUMNS and column not in outputs]
    return {rest if (rest := one.removeprefix("input.")) in OWN_COLUMNS else one: one for one in columns}


def _batches(file: IO[bytes], choose: Choose | None) -> Iterator[tuple[list[dict[str, Array]], int]]:
    with open_parquet(file) as source:
        if not is_log(source):
            raise ValueError(f"it is not a prediction log, which has the columns {', '.join(_FIXED_COLUMNS)}")
        columns = _tensor_columns(source.schema_arrow)
        if choose:
            columns = {name: columns[found] for name, found in choose(list(columns)).items()}
        for batch in source.iter_batches(_BATCH_ROWS, columns=list(set(columns.values()))):
            cells = {name: _cells(batch[column], column) for name, column in columns.items()}
            rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
            if choose:
                whole = [row for row in rows if not any(cell is None for cell in row.values())]
            else:
                whole = [{name: cell for name, cell in row.items() if cell is not None} for row in rows]
            yield whole, batch.nbytes


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _cells(column: Any, title: str) -> list[Any]:
    """An array for each row. None for a null, and for an empty list of lists, which does not say how wide it was."""
    absent = column.is_null().to_numpy(zero_copy_only=False)
    values, counts, axes = column.drop_null(), (~absent).astype(np.int64), []
    while _is_list(values.type) and not values.null_count:
        lengths, absent = values.value_lengths().to_numpy(), absent | (counts == 0)
        sizes = np.zeros(len(column), np.int64)
        sizes[~absent] = lengths[(counts.cumsum() - counts)[~absent]]
        if (lengths != sizes.repeat(counts)).any():
            raise ValueError(f"column {quote(title)} has lists of several lengths within one request")
        values, counts = values.flatten(), counts * sizes
        axes.append(sizes.tolist())
    if values.null_count:
        raise ValueError(f"column {quote(title)} has a null within a request; fill it in or drop the request")
    flat, ends = values.to_numpy(zero_copy_only=False), counts.cumsum()
    spans = zip(absent.tolist(), (ends - counts).tolist(), ends.tolist(), *axes, strict=True)
    return [None if missing else flat[start:end].reshape(shape) for missing, start, end, *shape in spans]
