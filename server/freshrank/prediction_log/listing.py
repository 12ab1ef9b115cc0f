"""Finds the files of a log in a folder or a bucket."""

import io
from collections.abc import Iterator
from typing import IO

from freshrank.checkpoints.storage.store import Store, View
from freshrank.files.requests import MAX_FILE_BYTES
from session_group.errors import SettingsError

_MAX_DEPTH = 3  # the whole log, a model's folder, an hour's


def log_files(store: Store) -> Iterator[tuple[str, IO[bytes]]]:
    """The `.parquet` files with their names, newest first within each model. Each is read only when its turn comes."""
    for name in _names(store.view(), "", _MAX_DEPTH):
        if len(data := store.read(name, MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise SettingsError(f"{store}/{name} is over the limit of {MAX_FILE_BYTES} bytes")
        yield name, io.BytesIO(data)


def _names(view: View, prefix: str, depth: int) -> Iterator[str]:
    for name in sorted(view.names(prefix.rstrip("/")), reverse=True):
        if name.startswith("."):
            continue
        if name.lower().endswith(".parquet") and view.stat(prefix + name):
            yield prefix + name
        elif depth > 1:
            yield from _names(view, f"{prefix}{name}/", depth - 1)
