"""The CUDA backend: a copy of the tables and of each version's dense weights on every GPU that the group uses."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from session_group.backends.cuda.executor import CudaExecutor, DeviceWeights, lay_out
from session_group.backends.device import Device, Memory
from session_group.backends.tensorrt.provider import Engines
from session_group.options import GroupOptions
from session_group.plan import Plan
from session_group.scheduling.placement import Placement
from session_group.tables.store import Table
from session_group.tensors import Array

_PIECE_BYTES = 2**24


class CudaBackend:
    tolerance = 1e-3  # matrix products use TF32

    def __init__(
        self, plan: Plan, options: GroupOptions, placements: Sequence[Placement], open_device: Callable[[int], Device]
    ) -> None:
        self._plan, self._max_batch_rows = plan, options.max_batch_rows
        self._engines = Engines(plan, options) if options.backend == "tensorrt" else None
        self._session_gpus = [placement.gpu or 0 for placement in placements]
        self._gpus = list(dict.fromkeys(self._session_gpus))
        self.mirrors = [_GpuMirror(open_device(gpu)) for gpu in self._gpus]

    def free_device_bytes(self) -> int:
        return min(mirror.device.free_bytes() for mirror in self.mirrors)

    def prepare(self, weights: Mapping[str, Array]) -> DeviceWeights:
        offsets, size = lay_out({name: array.nbytes for name, array in weights.items()})
        packed = np.zeros(size, np.uint8)
        for name, array in weights.items():
            packed[offsets[name] : offsets[name] + array.nbytes] = array.reshape(-1).view(np.uint8)
        copies = [mirror.device.allocate(size) for mirror in self.mirrors]
        for mirror, memory in zip(self.mirrors, copies, strict=True):
            mirror.write(memory.ptr, packed)
        places = {name: (offsets[name], array.dtype, array.shape) for name, array in weights.items()}
        return DeviceWeights(copies, size, places)

    def open(self, session: int, tables: Mapping[str, Table]) -> CudaExecutor:
        mirror = self._gpus.index(gpu := self._session_gpus[session])
        device = self.mirrors[mirror].device
        return CudaExecutor(self._plan, tables, device, gpu, 1 + mirror, self._max_batch_rows, self._engines)


class _GpuMirror:
    """The updater's side of one GPU. It has its own stream, so updates never queue behind batches."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._stream = device.stream()
        self._tables: list[Memory] = []
        self._scratch: Memory | None = None
        self._scratch_bytes = 0

    def allocate(self, size: int) -> int:
        self._tables.append(self.device.allocate(size))
        return self._tables[-1].ptr

    def write(self, address: int, data: Array) -> None:
        self._stream.upload(address, data)
        self._stream.wait()

    def scatter(self, addresses: Array, rows: Array) -> None:
        row_bytes = rows.shape[1]
        step = max(1, _PIECE_BYTES // (8 + row_bytes))
        if self._scratch is None or self._scratch_bytes < step * (8 + row_bytes):
            self._scratch_bytes = max(_PIECE_BYTES, 8 + row_bytes)
            self._scratch = self.device.allocate(self._scratch_bytes)
        for start in range(0, len(rows), step):
            targets, values = addresses[start : start + step], rows[start : start + step]
            self._stream.upload(self._scratch.ptr, targets)
            self._stream.upload(self._scratch.ptr + targets.nbytes, values)
            self._stream.scatter(self._scratch.ptr, self._scratch.ptr + targets.nbytes, len(values), row_bytes)
            self._stream.wait()
