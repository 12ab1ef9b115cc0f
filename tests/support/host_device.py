"""The device layer in host memory, so that all of the CUDA backend above it runs without a GPU.

It is at least as strict as CUDA:
- A stream does its work only when it is waited for, whatever other streams have done meanwhile.
- A device address is not a host address. One that is freed, out of bounds or on another GPU is a fault, after which
  every call on that GPU fails. Fresh and freed memory is poisoned.
- While a thread captures, it may not allocate, wait, copy pageable memory or use another stream.
- A replay uses the addresses that were captured.

Sessions are the real ones, with the CPU provider in place of CUDA's.
"""

import itertools
import math
import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from session_group.backends import cuda, select
from session_group.backends.cuda.backend import CudaBackend
from session_group.backends.cuda.gpu_session import GpuSession
from session_group.backends.device import CUDA, TENSORRT
from session_group.backends.runtime import CPU
from session_group.errors import CapacityError, DeviceError, FreshrankError, ModelError
from session_group.plan import engine_name

_POISON = 0xFF  # NaN as a float
_OFFSET_BITS = 36
_numbers = itertools.count(2**24)  # of allocations, so high that no process could map their addresses


class _Memory:
    def __init__(self, machine, gpu, size):
        number, data = next(_numbers), np.full(size, _POISON, np.uint8)
        self.ptr, machine.blocks[gpu, number] = number << _OFFSET_BITS, data
        weakref.finalize(self, machine.free, gpu, number)


class _Pinned(np.ndarray):
    """Its views have this type too."""


class Machine:
    """Some GPUs, and a record of what was done on them."""

    def __init__(self, free_bytes=2**32, capture="works"):
        self.capture, self.lost, self.faults = capture, False, {}
        self.captures = self.replays = self.uncaptured_runs = self.sessions = 0
        self.streams, self.identity = [], "a card"
        self.engine_builds = self.tensorrt_runs = 0
        self.blocks, self.capacity, self.calls = {}, free_bytes, Counter()
        self.before = lambda call, gpu: None  # sees every call, and may block or raise
        self.rounding = {True: 0.0, False: 0.0}  # added to float outputs of uncaptured runs, with TF32 and without
        self.shapes_on_host = False  # whether a Shape node costs a copy in mid-run
        self.capturing, self.opening_or_capturing = threading.local(), threading.Lock()

    def backend(self, plan, options, placements):
        return CudaBackend(plan, options, placements, lambda gpu: _Device(self, gpu))

    def used_bytes(self, gpu=0):
        return sum(len(data) for (owner, _), data in self.blocks.copy().items() if owner == gpu)

    @property
    def free_bytes(self):
        return self.capacity - self.used_bytes()

    @free_bytes.setter
    def free_bytes(self, size):
        self.capacity = self.used_bytes() + size

    def free(self, gpu, number):
        self.calls["free"] += 1
        self.blocks.pop((gpu, number)).fill(_POISON)

    def enter(self, call, gpu, stream=None):
        """`stream` is given for a call that only queues work."""
        self.calls[call] += 1
        self.before(call, gpu)
        if self.lost or gpu in self.faults:
            raise DeviceError(self.faults.get(gpu, "the device has fallen off the bus"))
        if (captured := getattr(self.capturing, "stream", None)) and captured is not stream:
            captured.spoilt = True
            raise DeviceError(f"{call} is not permitted while capturing")

    def at(self, gpu, address, dtype, shape):
        """Only the device's own work may call it."""
        if not (size := math.prod(shape) * np.dtype(dtype).itemsize):
            return np.empty(shape, dtype)
        data, offset = self.blocks.get((gpu, address >> _OFFSET_BITS), ()), address % 2**_OFFSET_BITS
        if offset + size > len(data) or offset % np.dtype(dtype).itemsize:
            raise DeviceError(self.faults.setdefault(gpu, "an illegal memory access was encountered"))
        return np.ndarray(shape, dtype, data, offset)


@contextmanager
def installed(machine):
    """Puts it in CuPy's place, for a whole processor. `machine.probed` lists the GPUs that were tried."""
    machine.probed = []
    layer = SimpleNamespace(
        CupyDevice=partial(_Device, machine), check_usable=machine.probed.append, count_gpus=lambda: 2
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, f"{cuda.__name__}.cupy_device", layer)
        patch.setattr(cuda, "cupy_device", layer, raising=False)
        patch.setattr(select, "has_nvidia_driver", lambda: True)
        patch.setenv("CUPY_CACHE_DIR", "")
        select.why_no_gpu.cache_clear()
        try:
            yield machine
        finally:
            select.why_no_gpu.cache_clear()


class _Device:
    def __init__(self, machine, gpu):
        self._machine, self._gpu = machine, gpu

    def allocate(self, size):
        self._machine.enter("allocate", self._gpu)
        if size > (free := self._machine.capacity - self._machine.used_bytes(self._gpu)):
            raise CapacityError(f"GPU {self._gpu}: {size} bytes are needed, and {free} are free")
        return _Memory(self._machine, self._gpu, size)

    def free_bytes(self):
        self._machine.enter("free_bytes", self._gpu)
        return self._machine.capacity - self._machine.used_bytes(self._gpu)

    def identity(self):
        return self._machine.identity

    def pinned(self, size):
        self._machine.enter("pinned", self._gpu)
        memory = _Pinned(size, np.uint8)
        memory.fill(_POISON)
        return memory

    def stream(self):
        self._machine.enter("stream", self._gpu)
        self._machine.streams.append(self._gpu)
        return _Stream(self._machine, self._gpu)


class _Stream:
    def __init__(self, machine, gpu):
        self.machine, self.gpu, self.queued, self.spoilt = machine, gpu, [], False

    def at(self, address, dtype, *shape):
        return self.machine.at(self.gpu, address, dtype, shape)

    def queue(self, call, work, host=None):
        self.machine.enter(call, self.gpu, self)
        if host is not None and not isinstance(host, _Pinned):
            self.machine.enter("a copy of pageable memory", self.gpu)
        self.queued.append(work)

    def upload(self, target, source):
        self.queue("upload", lambda: np.copyto(self.at(target, np.uint8, source.nbytes), _bytes(source)), source)

    def download(self, target, source):
        self.queue("download", lambda: np.copyto(_bytes(target), self.at(source, np.uint8, target.nbytes)), target)

    def copy(self, target, source, size):
        self.queue("copy", lambda: np.copyto(self.at(target, np.uint8, size), self.at(source, np.uint8, size)))

    def gather(self, job):
        self.queue("gather", lambda: _gather(self.at, job))

    def scatter(self, addresses, source, rows, row_bytes):
        def work():
            values = self.at(source, np.uint8, rows, row_bytes)
            targets = self.at(addresses, np.int64, rows)
            for number in np.unique(targets[targets != 0] >> _OFFSET_BITS).tolist():
                own = targets >> _OFFSET_BITS == number
                places = (targets[own] % 2**_OFFSET_BITS)[:, None] + np.arange(row_bytes)
                self.at(number << _OFFSET_BITS, np.uint8, places.max() + 1)[places] = values[own]

        self.queue("scatter", work)

    def wait(self):
        self.machine.enter("wait", self.gpu)
        queued, self.queued = self.queued, []
        for work in queued:
            work()

    def capture(self, work):
        machine = self.machine
        with machine.opening_or_capturing:
            machine.enter("capture", self.gpu)
            if machine.capture == "fails once":
                machine.capture = "works"
                raise DeviceError("another thread waited for the device")
            if machine.capture == "fails":
                raise DeviceError("an operation is not permitted while capturing")
            earlier, self.queued, self.spoilt, machine.capturing.stream = self.queued, [], False, self
            try:
                work()
            except FreshrankError as error:
                raise DeviceError(str(error)) from None
            finally:
                recorded, self.queued, machine.capturing.stream = self.queued, earlier, None
        if self.spoilt:
            raise DeviceError("the operation failed due to a previous error during capture")
        if machine.capture == "loses the upload":
            del recorded[0]
        machine.captures += 1

        def replay():
            machine.enter("replay", self.gpu, self)
            machine.replays += 1
            self.queued.extend(recorded)

        return replay

    def open_session(self, model, tensorrt=None, *, tf32=True):
        self.machine.enter("open_session", self.gpu)
        with self.machine.opening_or_capturing:
            self.machine.sessions += 1
            return _Session(self, model, tf32) if tensorrt is None else _TensorRtSession(self, model, tensorrt)


def _bytes(array):
    assert array.flags.c_contiguous, "CUDA is given only an address and a size"
    return array.reshape(-1).view(np.uint8)


def _gather(at, job):
    dtype = np.dtype(f"u{job.item_bytes}")
    target, columns = at(job.target, dtype, job.rows, job.width), at(job.columns, np.int32, job.width, 3)
    for piece in np.unique(columns[:, 0]).tolist():
        own = columns[:, 0] == piece
        places, code = columns[own, 1], columns[own, 2][0]
        if piece < 0:
            target[:, own] = at(job.given, dtype, job.rows, job.given_width)[:, places]
            continue
        addresses, owners = np.unique(at(job.addresses, np.int64, job.rows, job.pieces)[:, piece], return_inverse=True)
        rows = np.zeros((len(addresses), len(places)), dtype)
        for row, address in zip(rows, addresses.tolist(), strict=True):
            if address and code == 0:
                row[:] = at(address, dtype, len(places))
            elif address and code == 1:
                row[:] = at(address, np.float16, len(places)).astype(np.float32).view(dtype)
            elif address:
                row[:] = (at(address + 4, np.int8, len(places)) * at(address, np.float32, 1)).view(dtype)
        target[:, own] = rows[owners][:, places]


class _Session(GpuSession):
    provider, device = CPU[0], "cpu"

    def __init__(self, stream, model, tf32=True):
        super().__init__(model, 0, SimpleNamespace(ptr=0), None)
        self._queue, self._bound, self._tf32 = stream, False, tf32
        if stream.machine.shapes_on_host and "Shape" in self.operators:
            self.why_not_capturable = "it has a MemcpyFromHost node"

    def run(self, inputs):
        assert not self._bound, "this run would free pinned buffers that a captured graph reads"
        machine = self._queue.machine
        machine.enter("run", self._queue.gpu)
        machine.uncaptured_runs += 1
        assert all(0 not in tensor.shape for tensor in inputs.values()), "CUDA's kernels are not safe on an empty value"
        self._count(inputs)
        outputs = super().run(self._on_host(inputs))  # without what is queued, as a node on the CPU would read them
        error = machine.rounding[self._tf32]
        return [output + error if error and output.dtype.kind == "f" else output for output in outputs]

    def bind(self, inputs, outputs):
        self._bound, run, runs = True, super().bind(self._on_host(inputs), self._on_host(outputs)), itertools.count()

        def work():
            self._on_host({**inputs, **outputs})
            self._count(inputs)
            run()

        def queue():
            if not next(runs):
                self._queue.machine.enter("the runtime's first allocation", self._queue.gpu)
            self._queue.queue("bound run", work)

        return queue

    def _on_host(self, tensors):
        at = self._queue.at
        return {name: t._replace(address=at(t.address, t.dtype, *t.shape).ctypes.data) for name, t in tensors.items()}

    def _count(self, inputs):
        pass


class _TensorRtSession(_Session):
    """Has the provider's habits that matter: its cache goes by names alone, and it wants complete profiles."""

    def __init__(self, stream, model, options):
        graph = onnx.ModelProto.FromString(model).graph
        excluded = options.get("trt_op_types_to_exclude", "").split(",")
        nodes = Counter(CUDA if node.op_type in excluded else TENSORRT for node in graph.node)
        if nodes[TENSORRT] < int(options["trt_min_subgraph_size"]):
            nodes = Counter({CUDA: len(graph.node)})
        self._least, self._most = (profile(options, bound) for bound in ("min", "max"))
        made_outside = {name for node in graph.node if node.op_type in excluded for name in node.output}
        taken = {name for node in graph.node if node.op_type not in excluded for name in node.input}
        for value in graph.value_info:
            free = any(axis.dim_param for axis in value.type.tensor_type.shape.dim)
            if free and value.name in made_outside & taken and value.name not in self._least:
                raise ModelError(f"Following input(s) has no associated shape profiles provided: {value.name}")

        engine = Path(options["trt_engine_cache_path"]) / f"{graph.name}.engine"
        if not engine.exists():
            stream.machine.engine_builds += 1
            engine.write_bytes(model)
        try:
            super().__init__(stream, engine.read_bytes())
        except ModelError:
            raise ModelError(f"TensorRT EP could not deserialize engine from cache: {engine}") from None
        self.nodes, self._name = nodes, engine_name
        self.why_not_capturable = "it is not one TensorRT engine" if nodes[CUDA] else None

    def bind(self, inputs, outputs):
        assert not self._bound, "a captured graph needs an execution context of its own"
        return super().bind(inputs, outputs)

    def _count(self, inputs):
        self._queue.machine.tensorrt_runs += 1
        for name, tensor in inputs.items():
            least, most = (bounds.get(engine_name(name), tensor.shape) for bounds in (self._least, self._most))
            if np.less(tensor.shape, least).any() or np.greater(tensor.shape, most).any():
                self._queue.machine.engine_builds += 1


def profile(options, bound):
    """Reads a profile option by the provider's rules."""
    entries = (entry.split(":") for entry in options.get(f"trt_profile_{bound}_shapes", "").split(",") if entry)
    return {name: tuple(map(int, sizes.split("x"))) for name, sizes in entries}
