"""What one session has on its GPU, whichever graph it runs: a stream, the dense weights and the cache of hot rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from session_group.backends.device import Device, DeviceTensor, Memory
from session_group.tables.store import Table
from session_group.tensors import Shape

if TYPE_CHECKING:
    from session_group.backends.cuda.row_cache import RowCaches


@dataclass(frozen=True, eq=False)
class DeviceWeights:
    """One version's dense weights, packed. They never change, and their memory is used again once this is gone."""

    copies: Sequence[Memory]  # one for each GPU
    size: int
    places: Mapping[str, tuple[int, np.dtype[Any], Shape]]
    identity: object = field(default_factory=object)  # lets a session remember them without keeping their memory


class SessionContext:
    def __init__(self, device: Device, gpu: int, place: int, tables: Mapping[str, Table], cache_bytes: int) -> None:
        self.device, self.gpu, self.place, self.tables = device, gpu, place, tables
        self.stream = device.stream()
        self.weights: dict[str, DeviceTensor] = {}  # at the same addresses for every version
        self.failure: str | None = None  # once set, nothing on the device can be trusted
        self.caches: RowCaches | None = None
        if any(table.home.cached for table in tables.values()):
            from session_group.backends.cuda import row_cache  # other models do not load its kernels

            self.caches = row_cache.RowCaches(tables, cache_bytes, device, self.stream)
        self._memory: Memory | None = None
        self._loaded: object = None

    def load(self, dense: DeviceWeights) -> None:
        if self._memory is None:
            memory = self._memory = self.device.allocate(dense.size)
            self.weights = {n: DeviceTensor(memory.ptr + at, t, shape) for n, (at, t, shape) in dense.places.items()}
        if dense.identity is not self._loaded:
            self.stream.copy(self._memory.ptr, dense.copies[self.place - 1].ptr, dense.size)
            self._loaded = dense.identity
