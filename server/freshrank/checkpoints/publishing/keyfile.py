"""Reads the file that `freshrank publish --keys` names."""

import json
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from session_group.errors import SettingsError
from session_group.tensors import quote


def read_keys(path: Path) -> dict[str, Any]:
    """JSON or `.npz`, by input name. Both say whether a key is a number or a string, which plain text cannot."""
    try:
        if zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        keys = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)  # takes a BOM, and UTF-16
    except OSError as error:
        raise SettingsError(f"cannot read the keys in {path}: {error.strerror or error}") from error
    except (ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error, TokenError) as error:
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
