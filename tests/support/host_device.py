"""The device layer in host memory, so that all of the CUDA backend above it runs without a GPU.

Like a real stream it only queues work, and like a real capture it replays fixed addresses, so a missing wait or a
stale buffer gives wrong answers here too. Sessions are the real ones, with the CPU provider in place of CUDA's.
"""

import ctypes
import math
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from session_group.backends.cuda.backend import CudaBackend
from session_group.backends.cuda.gpu_session import GpuSession
from session_group.backends.device import CUDA, TENSORRT
from session_group.backends.runtime import CPU
from session_group.errors import CapacityError, DeviceError, ModelError
from session_group.plan import engine_name


def _at(address, dtype, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class _Memory:
    def __init__(self, size):
        self.bytes = np.full(size + 1, 0xFF, np.uint8)
        self.ptr = self.bytes.ctypes.data


class Machine:
    """Some GPUs, and a record of what was done on them."""

    def __init__(self, free_bytes=2**32, capture="works"):
        self.free_bytes, self.capture, self.lost = free_bytes, capture, False
        self.captures = self.replays = self.uncaptured_runs = self.sessions = 0
        self.streams, self.identity = [], "a card"
        self.engine_builds = self.tensorrt_runs = 0

    def backend(self, plan, options, placements):
        return CudaBackend(plan, options, placements, lambda gpu: _Device(self, gpu))


class _Device:
    def __init__(self, machine, gpu):
        self._machine, self._gpu = machine, gpu

    def allocate(self, size):
        if size > self._machine.free_bytes:
            raise CapacityError(f"GPU {self._gpu}: {size} bytes are needed, and {self._machine.free_bytes} are free")
        return _Memory(size)

    def free_bytes(self):
        return self._machine.free_bytes

    def identity(self):
        return self._machine.identity

    def pinned(self, size):
        return np.zeros(size, np.uint8)

    def stream(self):
        self._machine.streams.append(self._gpu)
        return _Stream(self._machine)


class _Stream:
    def __init__(self, machine):
        self.machine, self.queued = machine, []

    def upload(self, target, source):
        self.copy(target, source.ctypes.data, source.nbytes)

    def download(self, target, source):
        self.copy(target.ctypes.data, source, target.nbytes)

    def copy(self, target, source, size):
        self.queued.append(lambda: ctypes.memmove(target, source, size))

    def gather(self, job):
        self.queued.append(lambda: _gather(job))

    def scatter(self, addresses, source, rows, row_bytes):
        def work():
            for row, address in enumerate(_at(addresses, np.int64, (rows,)).tolist()):
                ctypes.memmove(address, source + row * row_bytes, row_bytes)

        self.queued.append(work)

    def wait(self):
        queued, self.queued = self.queued, []
        if self.machine.lost:
            raise DeviceError("the device has fallen off the bus")
        for work in queued:
            work()

    def capture(self, work):
        if self.machine.capture == "fails once":
            self.machine.capture = "works"
            raise DeviceError("another thread waited for the device")
        if self.machine.capture == "fails":
            raise DeviceError("an operation is not permitted while capturing")
        work()
        recorded, self.queued = self.queued, []
        if self.machine.capture == "loses the upload":
            del recorded[0]
        self.machine.captures += 1

        def replay():
            self.machine.replays += 1
            self.queued.extend(recorded)

        return replay

    def open_session(self, model, tensorrt=None):
        self.machine.sessions += 1
        return _Session(self, model) if tensorrt is None else _TensorRtSession(self, model, tensorrt)


def _gather(job):
    dtype = np.dtype(f"u{job.item_bytes}")
    target, columns = _at(job.target, dtype, (job.rows, job.width)), _at(job.columns, np.int32, (job.width, 3))
    for piece in np.unique(columns[:, 0]).tolist():
        own = columns[:, 0] == piece
        places, code = columns[own, 1], columns[own, 2][0]
        if piece < 0:
            target[:, own] = _at(job.given, dtype, (job.rows, job.given_width))[:, places]
            continue
        for row, address in enumerate(_at(job.addresses, np.int64, (job.rows, job.pieces))[:, piece].tolist()):
            if not address:
                target[row, own] = 0
            elif code == 0:
                target[row, own] = _at(address, dtype, places.shape)[places]
            elif code == 1:
                target[row, own] = _at(address, np.float16, places.shape)[places].astype(np.float32).view(dtype)
            else:
                values = _at(address + 4, np.int8, places.shape)[places] * _at(address, np.float32, (1,))
                target[row, own] = values.view(dtype)


class _Session(GpuSession):
    provider, device = CPU[0], "cpu"

    def __init__(self, stream, model):
        super().__init__(model, 0, SimpleNamespace(ptr=0), None)
        self._queue, self._bound = stream, False

    def run(self, inputs):
        assert not self._bound, "this run would free pinned buffers that a captured graph reads"
        self._queue.wait()
        self._queue.machine.uncaptured_runs += 1
        self._count(inputs)
        return super().run(inputs)

    def bind(self, inputs, outputs):
        self._bound, run = True, super().bind(inputs, outputs)
        return lambda: self._queue.queued.append(lambda: (self._count(inputs), run()))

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
