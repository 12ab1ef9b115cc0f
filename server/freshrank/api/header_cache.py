"""Remembers what a request's header meant, so that a repeated layout costs no Python per tensor."""

from collections.abc import Hashable
from typing import Generic, TypeVar

BUDGET_BYTES = 32 * 2**20

_HEADER_COPIES = 3  # the key, the layout's key and the parsed names
_BYTES_PER_TENSOR = 256
_BYTES_PER_ITEM = 512

Value = TypeVar("Value")


class HeaderCache(Generic[Value]):
    """Bounded by an estimate of its memory, since callers choose both the number and the size of headers.

    When it is full it starts again: that costs one more parse for each layout in use, and keeps hits a bare lookup.
    """

    def __init__(self, budget_bytes: int = BUDGET_BYTES) -> None:
        self._items: dict[Hashable, Value] = {}
        self._budget_bytes = self._free_bytes = budget_bytes
        self.get = self._items.get

    def put(self, key: Hashable, value: Value, header_bytes: int, tensors: int) -> None:
        cost = _BYTES_PER_ITEM + _HEADER_COPIES * header_bytes + _BYTES_PER_TENSOR * tensors
        if cost > self._budget_bytes // 8:
            return
        if cost > self._free_bytes:
            self._items.clear()
            self._free_bytes = self._budget_bytes
        self._items[key] = value
        self._free_bytes -= cost
