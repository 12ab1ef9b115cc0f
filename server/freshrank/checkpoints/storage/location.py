"""Opens the store that a path or a URL names."""

import re
from pathlib import Path

from freshrank.checkpoints.storage.local import LocalStore
from freshrank.checkpoints.storage.store import Store
from session_group.errors import SettingsError
from session_group.tensors import quote


def open_store(location: str | Path) -> Store:
    """A local folder or an `s3://bucket/prefix` URL. Nothing is read yet."""
    text = str(location)
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+]+)://", text):
        if scheme[1].lower() != "s3":
            raise SettingsError(f"{quote(text)} is neither a folder nor an s3:// URL")
        from freshrank.checkpoints.storage.s3 import S3Store

        return S3Store.from_url(text)
    if isinstance(location, Path) and location.parts[:1] == ("s3:",):
        return open_store("s3://" + "/".join(location.parts[1:]))  # Path folds the two slashes into one
    return LocalStore(Path(location).expanduser())
