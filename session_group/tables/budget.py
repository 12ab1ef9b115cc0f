"""Memory for one model's tables, checked and touched before it is used, so that running out is an error."""

import numpy as np

from session_group.errors import CapacityError
from session_group.machine import free_memory_bytes
from session_group.tensors import Array

_HEADROOM_BYTES = 64 * 2**20  # left for the requests in flight
_UNCHECKED_BYTES = 2**20  # reading the machine's counters costs more than a small array
_CACHE_LINE = 64


class Budget:
    def __init__(self, limit_bytes: int | None = None) -> None:
        self._limit_bytes = limit_bytes
        self.used_bytes = 0

    def free_bytes(self) -> int:
        free = max(0, free_memory_bytes() - _HEADROOM_BYTES)
        return free if self._limit_bytes is None else min(free, self._limit_bytes - self.used_bytes)

    def check_limit(self, size: int, what: str) -> None:
        if self._limit_bytes is not None and self.used_bytes + size > self._limit_bytes:
            raise CapacityError(
                f"{what}: {size} bytes are needed, and {max(0, self._limit_bytes - self.used_bytes)} of "
                f"memory_budget_bytes ({self._limit_bytes}) are free; raise that setting"
            )

    def check(self, size: int, what: str) -> None:
        self.check_limit(size, what)
        if size > _UNCHECKED_BYTES and size > (free := max(0, free_memory_bytes() - _HEADROOM_BYTES)):
            raise CapacityError(f"{what}: {size} bytes are needed, and {free} bytes of memory are free")

    def allocate(self, size: int, what: str, touch: bool = True) -> Array:
        """Bytes that start on a cache line, and are zeroed if `touch`. NumPy asks for huge pages for large ones."""
        self.check(size, what)
        try:
            raw = np.empty(size + _CACHE_LINE, np.uint8)
        except MemoryError:
            raise CapacityError(f"{what}: {size} bytes are needed, and the system refused them") from None
        self.used_bytes += size
        start = -raw.ctypes.data % _CACHE_LINE
        if touch:
            raw.fill(0)
        return raw[start : start + size]

    def release(self, array: Array) -> None:
        self.used_bytes -= array.nbytes
