"""The CUDA backend: a copy of the tables and of each version's dense weights on every GPU that the group uses."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from session_group.backends.cuda.buffers import lay_out
from session_group.backends.cuda.context import DeviceWeights, SessionContext
from session_group.backends.cuda.executor import CudaExecutor
from session_group.backends.device import Device, Memory
from session_group.backends.interface import Executor, PartExecutor
from session_group.backends.tensorrt.provider import Engines
from session_group.options import GroupOptions
from session_group.plan import CLIPPED, Part, Plan
from session_group.scheduling.placement import Placement
from session_group.tables.store import Table
from session_group.tensors import Array

_PIECE_BYTES = 2**24
_CACHE_SHARE = 4  # the sessions' hot rows take at most one part in this many of what the tables leave free


class CudaBackend:
    tolerance = 1e-3  # matrix products use TF32

    def __init__(
        self, plan: Plan, options: GroupOptions, placements: Sequence[Placement], open_device: Callable[[int], Device]
    ) -> None:
        self._plan, self._options = plan, options
        self._engines = Engines(plan, options) if options.backend == "tensorrt" else None
        self._session_gpus = [placement.gpu or 0 for placement in placements]
        self._gpus = list(dict.fromkeys(self._session_gpus))
        self.mirrors = [_GpuMirror(open_device(gpu)) for gpu in self._gpus]
        self._spare_weights: dict[int, list[list[Memory]]] = {}  # by size, since cudaFree waits for the whole device

    def free_device_bytes(self) -> int:
        return min(mirror.device.free_bytes() for mirror in self.mirrors)

    def prepare(self, weights: Mapping[str, Array]) -> DeviceWeights:
        offsets, size = lay_out({name: array.nbytes for name, array in weights.items()})
        packed = np.zeros(size, np.uint8)
        for name, array in weights.items():
            packed[offsets[name] : offsets[name] + array.nbytes] = array.reshape(-1).view(np.uint8)
        spare = self._spare_weights.setdefault(size, [])
        copies = spare.pop() if spare else [mirror.device.allocate(size) for mirror in self.mirrors]
        places = {name: (offsets[name], array.dtype, array.shape) for name, array in weights.items()}
        weakref.finalize(prepared := DeviceWeights(copies, size, places), spare.append, copies)
        for mirror, memory in zip(self.mirrors, copies, strict=True):
            mirror.write(memory.ptr, packed)
        return prepared

    def open(self, session: int, tables: Mapping[str, Table]) -> Executor:
        plan, options, gpu = self._plan, self._options, self._session_gpus[session]
        device = self.mirrors[mirror := self._gpus.index(gpu)].device
        cache_bytes = min(options.hot_rows_bytes, device.free_bytes() // _CACHE_SHARE) // self._session_gpus.count(gpu)
        context = SessionContext(device, gpu, 1 + mirror, tables, cache_bytes)
        outputs = [port.name for port in plan.outputs]
        if plan.lowering and plan.lowering.counts_clipped:
            outputs.append(CLIPPED)
        if not (side := plan.items) or options.item_store_bytes < side.entry_bytes or self._engines:
            inputs = (*plan.dense_inputs, *(view for block in plan.blocks for view in block.views))
            return CudaExecutor(plan, Part(plan.dense, b"", inputs, None), outputs, context, options, self._engines)
        item = CudaExecutor(plan, side.item, list(side.kept), context, options)
        rest = CudaExecutor(plan, side.rest, outputs, context, options)
        one_user = CudaExecutor(plan, side.one_user, outputs, context, options) if side.one_user else None
        feeds = item.inputs, rest.inputs, one_user.inputs if one_user else ()
        return PartExecutor(side, item, rest, one_user, feeds=feeds)


class _GpuMirror:
    """The updater's side of one GPU. It has its own stream, so updates never queue behind batches."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._stream = device.stream()
        self._scratch: Memory | None = None
        self._scratch_bytes = 0

    def allocate(self, size: int) -> Memory:
        return self.device.allocate(size)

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
            try:
                self._stream.upload(self._scratch.ptr, targets)
                self._stream.upload(self._scratch.ptr + targets.nbytes, values)
                self._stream.scatter(self._scratch.ptr, self._scratch.ptr + targets.nbytes, len(values), row_bytes)
            finally:
                self._stream.wait()  # what is queued reads the caller's arrays
