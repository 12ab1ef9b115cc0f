"""Memory that is used again, since freeing device or pinned memory waits for the whole device."""

from collections.abc import Mapping
from typing import NamedTuple

from session_group.backends.device import Device, Memory
from session_group.tensors import Array


class Buffers(NamedTuple):
    """Pinned memory, and device memory that is at least as large."""

    host: Array
    device: Memory
    device_bytes: int

    @classmethod
    def on(cls, device: Device, host_bytes: int, device_bytes: int) -> "Buffers":
        return cls(device.pinned(host_bytes), device.allocate(device_bytes), device_bytes)


class GrowingBuffers:
    """Sizes are powers of two. The outgrown ones are kept, and add up to less than the newest."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._host: list[Array] = []
        self._memory: list[tuple[Memory, int]] = []

    def at_least(self, host_bytes: int, device_bytes: int) -> Buffers:
        if not self._host or len(self._host[-1]) < host_bytes:
            self._host.append(self._device.pinned(_power_of_two(host_bytes)))
        if not self._memory or self._memory[-1][1] < device_bytes:
            self._memory.append((self._device.allocate(size := _power_of_two(device_bytes)), size))
        return Buffers(self._host[-1], *self._memory[-1])


def lay_out(sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """An aligned offset for each, and the size of all."""
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name], end = end, end + -(-size // 256) * 256
    return offsets, end


def _power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()
