"""Completes warm-up requests that hold keys in place of features, since planning needs whole requests."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from freshrank.checkpoints.reading.features import read_inputs, read_schemas, set_store
from freshrank.checkpoints.reading.repository import Listing, ModelFolder
from freshrank.checkpoints.storage.store import Store
from freshrank.files.requests import Arrays
from session_group.errors import SettingsError
from session_group.features.fills import filled_shape, find_fills
from session_group.options import Fill
from session_group.plan import Port
from session_group.tensors import quote


def with_features(store: Store, requests: Sequence[Arrays], named: Mapping[str, Fill]) -> list[Arrays]:
    """They are only samples, so a key that is not stored, perhaps no longer, gets the features of another."""
    ports, whole = read_inputs(store) or {}, [dict(request) for request in requests]
    fills = find_fills(list(ports.values()), read_schemas(store), named)
    pending = dict(fills)
    while pending:  # a set at a time, and again if its keys are filled from a later one
        key = next(iter(pending.values())).key
        own = {name: fill for name, fill in pending.items() if fill.key == key and fill.by not in pending}
        pending = {name: fill for name, fill in pending.items() if name not in own}
        if any(name not in request and fill.by in request for name, fill in own.items() for request in whole):
            folder = ModelFolder(set_store(store, key))
            folder.read(partial(_fill, folder, key, own, ports, whole))
    only_keys = {fill.by for fill in fills.values()}.difference(ports)
    return [{name: array for name, array in request.items() if name not in only_keys} for request in whole]


def _fill(
    folder: ModelFolder,
    key: str,
    fills: Mapping[str, Fill],
    ports: Mapping[str, Port],
    requests: Sequence[Arrays],
    listing: Listing,
) -> None:
    if (version := folder.newest_sound(listing, listing.highest)) is None:
        return
    with folder.replay(listing, version) as replay:
        book, schema = replay.schema.books[key], replay.schema.features
        stand_in = book.keyed_rows()[:1].sum()
        for name, fill in fills.items():
            if not (schema and (column := schema.by_name.get(fill.column))):
                continue
            table = replay.rows(column.table, 0, replay.schema.size(book))
            stored = table.view(column.dtype).reshape(len(table), *column.shape)
            for request in (request for request in requests if name not in request and fill.by in request):
                keys = request[fill.by]
                if keys.size and keys.dtype.kind not in ("OU" if book.kind == "string" else "iu"):
                    raise SettingsError(f"input {quote(fill.by)} of a warm-up request must hold {book.kind} keys")
                rows = book.find(keys.ravel().astype(object if book.kind == "string" else np.int64))
                values = stored[np.where(rows < 0, stand_in, rows)]
                values = np.strings.decode(values).astype(object) if column.is_text else values
                request[name] = values.reshape(filled_shape(keys.shape, column, ports[name]))
