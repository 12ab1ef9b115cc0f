"""Reads a user's file of sample requests. Types are left loose here, and converted when a model is known."""

import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from freshrank.text import decode_text
from session_group.errors import SettingsError
from session_group.tensors import Array, quote

Arrays: TypeAlias = dict[str, Array]
MAX_FILE_BYTES = 2**28


def read_requests(data: bytes, where: str) -> list[Arrays]:
    """The format is told from the content.

    NPZ holds one request, or several under names such as `0/user_id`. JSON and JSON Lines hold requests that are
    either bodies of the inference protocol or mappings from input names to nested lists.
    """
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
        requests = _from_npz(data) if data.startswith(b"PK") else list(_from_json(decode_text(data)))
    except (ValueError, OSError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile) as error:
        raise SettingsError(f"cannot read requests from {where}: {error}") from None
    if not any(requests):
        raise SettingsError(f"{where} holds no request")
    return requests


def _from_npz(data: bytes) -> list[Arrays]:
    if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_FILE_BYTES:
        raise ValueError(f"unpacked, it is over the limit of {MAX_FILE_BYTES} bytes")
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        try:
            arrays = {name: np.asarray(archive[name]) for name in archive}
        except ValueError as error:
            raise ValueError(f"{error}; save strings with dtype=str, not as objects") from None
    arrays = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in arrays.items()}
    if not all(name.partition("/")[0].isdecimal() and "/" in name for name in arrays):
        return [arrays]
    requests: dict[int, Arrays] = {}
    for name, array in arrays.items():
        number, _, rest = name.partition("/")
        requests.setdefault(int(number), {})[rest] = array
    return [requests[number] for number in sorted(requests)]


def _from_json(text: str) -> Iterator[Arrays]:
    decoder, position, number = json.JSONDecoder(), 0, 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        value, position = decoder.raw_decode(text, position)
        for request in value if isinstance(value, list) else [value]:
            number += 1
            try:
                yield _request(request)
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                problem = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"request {number}: {problem}") from None


def _request(body: Any) -> Arrays:
    if not isinstance(body, dict):
        raise TypeError("it is not an object")
    inputs = body.get("inputs")
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], dict):
        arrays = {str(tensor["name"]): _array(str(tensor["name"]), tensor["data"]) for tensor in inputs}
        return {
            name: array.reshape(t.get("shape", array.shape))
            for t, (name, array) in zip(inputs, arrays.items(), strict=True)
        }
    return {name: _array(name, values) for name, values in (inputs if isinstance(inputs, dict) else body).items()}


def _array(name: str, values: Any) -> Array:
    items = np.array(values, object)
    kinds = {type(item) for item in items.flat}
    if kinds == {str}:
        return items
    if kinds <= {int}:
        return items.astype(np.uint64 if items.size and items.max() >= 2**63 else np.int64)
    if kinds <= {int, float} or kinds == {bool}:
        return items.astype(np.bool_ if kinds == {bool} else np.float64)
    raise ValueError(f"input {quote(name)} is not a rectangular list of numbers, of strings or of booleans")
