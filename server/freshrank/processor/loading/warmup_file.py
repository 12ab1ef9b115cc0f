"""Reads the requests that the setting `warmup_file` names: a file of requests, or a prediction log."""

from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from freshrank.checkpoints.reading.repository import Listing
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.store import Store
from freshrank.files.requests import MAX_FILE_BYTES, Arrays, is_parquet, read_logged_requests, read_requests
from freshrank.prediction_log.listing import log_files
from session_group.errors import SettingsError
from session_group.tensors import quote


class WarmupFile(NamedTuple):
    where: str
    requests: list[Arrays]
    is_log: bool


def read_warmup(name: str, store: Store | None, listing: Listing | None, anywhere: bool, most: int) -> WarmupFile:
    """`name` is in the model's folder, unless `anywhere` is set: only the operator's own flag may name any file."""
    path = PurePosixPath(name)
    if store and listing and not (path.is_absolute() or ".." in path.parts):
        if listing.file_stamp(name):
            return _from_file(store.read(name, MAX_FILE_BYTES + 1), f"{store}/{name}", most)
        if listing.view.names(str(path)):
            return _from_folder(store.child(str(path)), most)
    if not anywhere:
        raise SettingsError(f"setting warmup_file: {quote(name)} is not a file in the model's folder")
    named = open_store(name)
    if named.local_path is None or named.local_path.is_dir():
        return _from_folder(named, most)
    return _from_file(_read(named.local_path), name, most)


def for_inputs(requests: Sequence[Arrays], inputs: Collection[str]) -> dict[int, Arrays]:
    """A log's requests as one export takes them, by their positions.

    A log also has outputs, and what other exports took. Requests from before an input was added are left out.
    """
    narrowed = [{name: array for name, array in request.items() if name in inputs} for request in requests]
    most = max(map(len, narrowed))
    return {position: request for position, request in enumerate(narrowed) if len(request) == most}


def _from_file(data: bytes, where: str, most: int) -> WarmupFile:
    return WarmupFile(where, read_requests(data, where, most), is_parquet(data))


def _from_folder(store: Store, most: int) -> WarmupFile:
    return WarmupFile(str(store), read_logged_requests(log_files(store), str(store), most), True)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"setting warmup_file: cannot read {path}: {error.strerror}") from None
