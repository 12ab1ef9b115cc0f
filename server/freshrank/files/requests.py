"""Reads a user's file of sample requests. Types are left loose here, and converted when a model is known."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any, TypeAlias

import numpy as np

from freshrank.files import npz
from freshrank.files.prediction_log import read_log
from freshrank.files.text import decode_text
from session_group.errors import SettingsError
from session_group.tensors import Array, quote

Arrays: TypeAlias = dict[str, Array]
Keep: TypeAlias = Callable[[Sequence[str]], set[str]]  # chooses among a request's names; the rest are not read
MAX_FILE_BYTES = 2**28
# What may stand before, between and after requests: space, comments, and the fences of a Markdown code block.
GAP = r"(?:\s+|(?://|#)[^\r\n]*|/\*(?s:.*?)\*/|(?:`{3,}|~{3,})\w*)*+"
_SKIP_GAP = re.compile(GAP)
# After a gap it takes an object, since a table's header can look like a comment and its first cell like a list.
_JSON_START = re.compile(rf"\s*\[|{GAP}(?:\[\s*)?\{{")


def read_requests(data: bytes, where: str, most: int | None = None) -> list[Arrays]:
    """The first `most` requests. The format is told from the content.

    NPZ holds one request, or several under names such as `0/user_id`. JSON and JSON Lines hold requests that are
    either bodies of the inference protocol or mappings from input names to nested lists. Parquet is a prediction log.
    """
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
        if data.startswith(b"PK"):
            requests, _ = npz_requests(io.BytesIO(data), most=most)
        elif is_parquet(data):
            requests, _ = read_log([("", io.BytesIO(data))], MAX_FILE_BYTES, most)
        else:
            requests = list(islice(json_requests(decode_text(data)), most))
    except (ValueError, OSError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile) as error:
        raise SettingsError(f"cannot read requests from {where}: {error}") from None
    if not any(requests):
        raise SettingsError(f"{where} holds no request")
    return requests


def read_logged_requests(files: Iterable[tuple[str, IO[bytes]]], where: str, most: int) -> list[Arrays]:
    """At most `most` requests from the files of a prediction log, which are named and come newest first."""
    try:
        return read_log(files, MAX_FILE_BYTES, most)[0]
    except ValueError as error:
        raise SettingsError(f"cannot read requests from {where}: {error}") from None


def is_parquet(data: bytes) -> bool:
    return data.startswith(b"PAR1")


def npz_requests(
    file: IO[bytes], *, cut_rows: bool = False, keep: Keep = set, most: int | None = None
) -> tuple[list[Arrays], bool]:
    """Returns the requests, and whether they were cut short. Raises ValueError.

    A file over the limit is refused, unless `cut_rows` is set and it is a table: then its first rows are read.
    """
    with zipfile.ZipFile(file) as archive:
        members = npz.list_arrays(archive)
        numbered = all(name.partition("/")[0].isdecimal() and "/" in name for name in members)
        groups: dict[int, dict[str, zipfile.ZipInfo]] = {}
        for name, entry in members.items():
            number, _, rest = name.partition("/") if numbered else ("0", "", name)
            groups.setdefault(int(number), {})[rest] = entry
        chosen = []
        for _, group in sorted(groups.items())[:most]:
            kept = keep(list(group))
            chosen.append({name: entry for name, entry in group.items() if name in kept})
        share = MAX_FILE_BYTES / max(1, sum(entry.file_size for group in chosen for entry in group.values()))
        too_large = ValueError(f"unpacked, it is over the limit of {MAX_FILE_BYTES} bytes")
        if share < 1 and (numbered or not cut_rows):
            raise too_large
        requests = [{name: npz.read_array(archive, entry, share) for name, entry in group.items()} for group in chosen]
    if share < 1 and len({array.shape[:1] for array in requests[0].values()}) > 1:
        raise too_large
    return requests, share < 1


def looks_like_json(text: str) -> bool:
    return _JSON_START.match(text) is not None


def json_requests(text: str, keep: Keep = set) -> Iterator[Arrays]:
    """Reads one request at a time from a JSON object, a list of them, or JSON Lines. Raises ValueError."""
    decoder, position, number = json.JSONDecoder(), 0, 0
    while (position := _SKIP_GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(text, position)
        for request in value if isinstance(value, list) else [value]:
            number += 1
            try:
                yield _request(request, keep)
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                problem = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"request {number}: {problem}") from None


def _request(body: Any, keep: Keep) -> Arrays:
    if not isinstance(body, dict):
        raise TypeError("it is not an object")
    inputs, shapes = body.get("inputs"), {}
    beside = {name: value for name, value in body.items() if name != "inputs" and keep is not set}  # such as labels
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], dict):
        shapes = {str(tensor["name"]): tensor["shape"] for tensor in inputs if "shape" in tensor}
        body = beside | {str(tensor["name"]): tensor["data"] for tensor in inputs}
    elif isinstance(inputs, dict):
        body = beside | inputs
    kept = keep(list(body))
    arrays = {name: _array(name, values) for name, values in body.items() if name in kept}
    return {name: array.reshape(shapes.get(name, array.shape)) for name, array in arrays.items()}


def _array(name: str, values: Any) -> Array:
    items = np.array(values, object)
    kinds = {type(item) for item in items.flat}
    if type(None) in kinds:
        raise ValueError(f"input {quote(name)} holds a null; fill it in or drop the request")
    if kinds == {str}:
        return items
    if kinds <= {int}:
        return items.astype(np.uint64 if items.size and items.max() >= 2**63 else np.int64)
    if kinds <= {int, float} or kinds == {bool}:
        return items.astype(np.bool_ if kinds == {bool} else np.float64)
    raise ValueError(f"input {quote(name)} is not a rectangular list of numbers, of strings or of booleans")
