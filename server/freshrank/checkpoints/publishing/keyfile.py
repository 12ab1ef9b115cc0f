"""Reads the file that `freshrank publish --keys` names."""

import json
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from freshrank.files.npz import list_arrays, read_array
from freshrank.files.source import open_source
from session_group.errors import SettingsError
from session_group.tensors import quote


def read_keys(path: Path) -> dict[str, Any]:
    """JSON or `.npz`, by input name. Both say whether a key is a number or a string, which plain text cannot."""
    try:
        with open_source(path) as (kind, file):
            if kind == "zip":
                with ZipFile(file) as archive:
                    return {name: read_array(archive, entry) for name, entry in list_arrays(archive).items()}
            keys = json.load(file, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise SettingsError(f"{path} is not a JSON or .npz file of keys: {error}") from error
    if not isinstance(keys, dict) or not all(isinstance(value, list | dict) for value in keys.values()):
        raise SettingsError(f'{path} must give each input its keys in row order, as in {{"item_id": [null, 17, 42]}}')
    return keys


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{quote(name)} is given more than once")
        found[name] = value
    return found
