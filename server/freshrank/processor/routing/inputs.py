"""Reads a route's key from a request's bytes, and leaves out the inputs that a model does not have.

What depends only on the layout is worked out once for it.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

from session_group.tensors import Entry, Layout, decode, skip_strings

_CACHED_LAYOUTS = 1024
_MAX_CACHED_KEY_BYTES = 2**14

# Consecutive tensors, as a number of bytes and then a number of strings, which carry their own lengths.
_Run = tuple[int, int]


def first_value(name: str, layout_key: bytes, data: bytes) -> bytes | None:
    """An input's first value as text, so that the number 7 of any type and the string "7" are one key."""
    locate = _locate if len(layout_key) <= _MAX_CACHED_KEY_BYTES else _locate.__wrapped__
    if (found := locate(name, layout_key)) is None:
        return None
    (runs, entry), start = found, 0
    for run in runs:
        start = _skip(run, data, start)
    value = decode(entry, data, start)[0].item()
    if isinstance(value, bytes):
        return value
    return b"%r" % value if isinstance(value, float) and not value.is_integer() else b"%d" % value


def keep_inputs(names: frozenset[str], layout_key: bytes, data: bytes) -> tuple[bytes, bytes]:
    """The layout's key and the data, with only the inputs in `names`."""
    divide = _divide if len(layout_key) <= _MAX_CACHED_KEY_BYTES else _divide.__wrapped__
    if (found := divide(names, layout_key)) is None:
        return layout_key, data
    kept_key, runs = found
    parts, start, view = [], 0, memoryview(data)
    for kept, run in runs:
        end = _skip(run, data, start)
        if kept:
            parts.append(view[start:end])
        start = end
    return kept_key, b"".join(parts)


@lru_cache(_CACHED_LAYOUTS)
def _locate(name: str, layout_key: bytes) -> tuple[list[_Run], Entry] | None:
    """What lies before the input, and its first value's entry."""
    layout = Layout.from_key(layout_key)
    for position, entry in enumerate(layout.entries):
        if entry.name == name and 0 not in entry.shape:
            return [run for _, run in _runs(layout, [True] * position)], entry._replace(shape=())
    return None


@lru_cache(_CACHED_LAYOUTS)
def _divide(names: frozenset[str], layout_key: bytes) -> tuple[bytes, list[tuple[bool, _Run]]] | None:
    layout = Layout.from_key(layout_key)
    if all(kept := [entry.name in names for entry in layout.entries]):
        return None
    return Layout(entry for entry in layout.entries if entry.name in names).key, list(_runs(layout, kept))


def _runs(layout: Layout, kept: list[bool]) -> Iterator[tuple[bool, _Run]]:
    """Joins neighbours that are both kept or both left out, among as many tensors as `kept` covers."""
    current, size, strings = True, 0, 0
    for keep, entry, own_size in zip(kept, layout.entries, layout.sizes, strict=False):
        if keep != current or (strings and own_size >= 0):
            yield current, (size, strings)
            current, size, strings = keep, 0, 0
        size, strings = (size + own_size, strings) if own_size >= 0 else (size, strings + math.prod(entry.shape))
    yield current, (size, strings)


def _skip(run: _Run, data: bytes, start: int) -> int:
    size, strings = run
    return skip_strings(data, start + size, strings)[0] if strings else start + size
