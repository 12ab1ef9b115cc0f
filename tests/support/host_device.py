"""The device layer in host memory, so that all of the CUDA backend above it runs without a GPU.

Like a real stream it only queues work, and like a real capture it replays fixed addresses, so a missing wait or a
stale buffer gives wrong answers here too.
"""

import ctypes
import math

import numpy as np
import onnx
import onnxruntime

from session_group.backends.cuda import CudaBackend
from session_group.errors import CapacityError, DeviceError, InvalidRequestError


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
        self.streams = []

    def backend(self, plan, options, seats):
        return CudaBackend(plan, seats, options.max_batch_rows, lambda gpu: _Device(self, gpu))


class _Device:
    def __init__(self, machine, gpu):
        self._machine, self._gpu = machine, gpu

    def allocate(self, size):
        if size > self._machine.free_bytes:
            raise CapacityError(f"GPU {self._gpu}: {size} bytes are needed, and {self._machine.free_bytes} are free")
        return _Memory(size)

    def free_bytes(self):
        return self._machine.free_bytes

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

    def open_session(self, model):
        self.machine.sessions += 1
        return _Session(self, model)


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


class _Session:
    def __init__(self, stream, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._stream = stream
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        loops = [node for node in onnx.ModelProto.FromString(model).graph.node if node.op_type in ("Loop", "If")]
        self.why_not_capturable = f"it has a {loops[0].op_type} node" if loops else None

    def run(self, inputs):
        self._stream.wait()
        self._stream.machine.uncaptured_runs += 1
        return self._compute(inputs)

    def bind(self, inputs, outputs):
        def work():
            for target, value in zip(outputs.values(), self._compute(inputs), strict=True):
                _at(*target)[...] = value

        return lambda: self._stream.queued.append(work)

    def _compute(self, inputs):
        try:
            return self._session.run(None, {name: _at(*tensor) for name, tensor in inputs.items()})
        except Exception as error:
            raise InvalidRequestError(str(error)) from None
