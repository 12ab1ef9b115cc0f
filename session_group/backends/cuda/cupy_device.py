"""The device layer on a real GPU, through CuPy and ONNX Runtime's CUDA provider."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any

import cupy
import numpy as np
import onnx
import onnxruntime
from cupy.cuda import runtime as cuda

from session_group.backends.cuda import kernels
from session_group.backends.cuda.gpu_session import GpuSession
from session_group.backends.device import CUDA, Gather, Memory
from session_group.backends.runtime import CPU, VERSION, explain, open_session, session_options
from session_group.backends.tensorrt.libraries import load_tensorrt
from session_group.errors import CapacityError, DeviceError, FreshrankError
from session_group.tensors import Array

_THREADS = 256
_NEEDS = "it needs an NVIDIA driver for CUDA 13 and the `gpu` extra"
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy does not export
_CUDA_ERRORS = (cuda.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
# Opening a session waits for the whole device, which is an error while any stream is being captured.
_OPENING_OR_CAPTURING = threading.Lock()


def check_usable(gpu: int = 0) -> None:
    """Compiles the kernels and runs a trivial graph, since a provider that is listed may still lack its libraries."""
    if CUDA not in onnxruntime.get_available_providers():
        raise DeviceError("this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in place of onnxruntime")
    try:
        count = cuda.getDeviceCount()
    except _CUDA_ERRORS as error:
        raise DeviceError(f"{explain(error)}; {_NEEDS}") from None
    if gpu >= count:
        raise DeviceError(f"there is no GPU {gpu}; this machine has {count}")
    try:
        _kernels(gpu)  # first, since NVRTC 13.0 finds its builtins only if CuPy is the one to load it
        with redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
        value = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy"]
        graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "check", value[:1], value[1:])
        model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
        with _OPENING_OR_CAPTURING:
            providers = [(CUDA, {"device_id": str(gpu)}), CPU]
            open_session(model.SerializeToString(), session_options(), providers).run(None, {"x": np.ones(1, "f")})
    except Exception as error:
        raise DeviceError(f"{explain(error)}; {_NEEDS}") from None


def count_gpus() -> int:
    with _DeviceErrors():
        return int(cuda.getDeviceCount())


class CupyDevice:
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        with _DeviceErrors():
            if gpu >= (count := cuda.getDeviceCount()):
                raise DeviceError(f"setting gpus: there is no GPU {gpu}; this machine has {count}")
            _kernels(gpu)

    def allocate(self, size: int) -> Memory:
        with self._allocating(lambda: f"GPU {self._gpu}: {size} bytes are needed, and {self.free_bytes()} are free"):
            memory: Memory = cupy.cuda.Memory(max(size, 1))
        return memory

    def free_bytes(self) -> int:
        with _DeviceErrors():
            cuda.setDevice(self._gpu)
            return int(cuda.memGetInfo()[0])

    def identity(self) -> str:
        with _DeviceErrors():
            card = cuda.getDeviceProperties(self._gpu)
            versions = cuda.driverGetVersion(), cuda.runtimeGetVersion(), load_tensorrt(), VERSION
        return repr((card["name"], card["major"], card["minor"], card["totalGlobalMem"], *versions))

    def pinned(self, size: int) -> Array:
        with self._allocating(lambda: f"{size} bytes of pinned memory are needed, and the host cannot give them"):
            # Not from CuPy's pool, which never gives memory back.
            memory = cupy.cuda.PinnedMemory(max(size, 1), cuda.hostAllocPortable)
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)

    def stream(self) -> "_Stream":
        with _DeviceErrors():
            return _Stream(self._gpu)

    @contextmanager
    def _allocating(self, shortage: Callable[[], str]) -> Iterator[None]:
        """After a fault every call fails, and that must not pass for a lack of memory."""
        try:
            cuda.setDevice(self._gpu)
            yield
        except cuda.CUDARuntimeError as error:
            full = error.status == _OUT_OF_MEMORY
            raise (CapacityError(shortage()) if full else DeviceError(str(error))) from None


@contextmanager
def _no_collection() -> Iterator[None]:
    """A collection could free an old model's memory on the thread that captures, where CUDA refuses that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _DeviceErrors:  # a class, since a generator would add a microsecond to every launch
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _CUDA_ERRORS):
            raise DeviceError(str(error)) from None


@cache
def _kernels(gpu: int) -> dict[str, Any]:
    """All are compiled and loaded at once, so that neither a request nor a delta waits for one."""
    cuda.setDevice(gpu)
    module = cupy.RawModule(code=kernels.SOURCE)
    loaded = {name: module.get_function(name) for name in kernels.NAMES}
    for kernel in loaded.values():
        kernel.compile()
    return loaded


class _Stream:
    """The current device belongs to a thread, and one thread updates every GPU, so each call selects its own."""

    def __init__(self, gpu: int) -> None:
        cuda.setDevice(gpu)
        self._gpu = gpu
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def upload(self, target: int, source: Array) -> None:
        self._transfer(target, source.ctypes.data, source.nbytes, cuda.memcpyHostToDevice)

    def download(self, target: Array, source: int) -> None:
        self._transfer(target.ctypes.data, source, target.nbytes, cuda.memcpyDeviceToHost)

    def copy(self, target: int, source: int, size: int) -> None:
        self._transfer(target, source, size, cuda.memcpyDeviceToDevice)

    def gather(self, job: Gather) -> None:
        count = job.rows * job.width
        arguments = (job.target, job.columns, count, job.width, job.addresses, job.pieces, job.given, job.given_width)
        self._launch("gather", job.item_bytes, count, arguments)

    def scatter(self, addresses: int, source: int, rows: int, row_bytes: int) -> None:
        word = min(8, row_bytes & -row_bytes)
        width = row_bytes // word
        self._launch("scatter", word, rows * width, (addresses, source, rows * width, width))

    def wait(self) -> None:
        with _DeviceErrors():
            self._stream.synchronize()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        try:
            with _OPENING_OR_CAPTURING, _no_collection():
                cuda.setDevice(self._gpu)
                # Thread-local, so that other sessions and the updater may allocate meanwhile.
                self._stream.begin_capture(cuda.streamCaptureModeThreadLocal)
                try:
                    work()
                finally:
                    graph = self._stream.end_capture()
        except (*_CUDA_ERRORS, FreshrankError) as error:
            raise DeviceError(explain(error)) from None

        def launch() -> None:
            with _DeviceErrors():
                cuda.setDevice(self._gpu)
                graph.launch(self._stream)

        return launch

    def open_session(self, model: bytes, tensorrt: Mapping[str, str] | None = None, *, tf32: bool = True) -> GpuSession:
        with _OPENING_OR_CAPTURING, _DeviceErrors():
            cuda.setDevice(self._gpu)
            return GpuSession(model, self._gpu, self._stream, tensorrt, tf32=tf32)

    def _transfer(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            with _DeviceErrors():
                cuda.setDevice(self._gpu)
                cuda.memcpyAsync(target, source, size, kind, self._stream.ptr)

    def _launch(self, name: str, word_bytes: int, count: int, arguments: tuple[int, ...]) -> None:
        if count:
            with _DeviceErrors():
                cuda.setDevice(self._gpu)
                kernel = _kernels(self._gpu)[f"{name}{word_bytes}"]
                with self._stream:
                    kernel((-(-count // _THREADS),), (_THREADS,), tuple(map(np.int64, arguments)))
