"""Finds a request's items in their feature set, which is how the item store knows where to look."""

from functools import lru_cache

from session_group.delta import key_codes
from session_group.features.sets import FeatureSets
from session_group.plan import ItemSide
from session_group.request import Request
from session_group.tensors import Array, Layout, decode

_MAX_CACHED_KEY_BYTES = 2**14


def item_rows(request: Request, side: ItemSide, sets: FeatureSets) -> Array | None:
    """For a joined request: the row of each key, or -1. None if the caller sent one of the item's inputs itself."""
    joined = request.features
    filled = joined.filled if joined else ()
    if side.key not in sets.by_key or not all(name in filled or name == side.key for name in side.inputs):
        return None
    rows: Array | None = joined.rows(side.key) if joined else None
    if rows is not None:
        return rows
    # The model reads the key alone, so the join had nothing to look up.
    if sets.by_key[side.key].remote:
        return None  # nothing may wait for the store here
    short, start = len(request.layout_key) <= _MAX_CACHED_KEY_BYTES, 0
    layout = (_layout if short else Layout.from_key)(request.layout_key)
    for entry, size in zip(layout.entries, layout.sizes, strict=True):
        if entry.name == side.key:
            keys = decode(entry, request.data, start)[0].ravel()
            return sets.by_key[side.key].find(key_codes(keys)) if keys.dtype.kind in "iuO" else None
        start = start + size if size >= 0 else decode(entry, request.data, start)[1]
    return None


_layout = lru_cache(256)(Layout.from_key)
