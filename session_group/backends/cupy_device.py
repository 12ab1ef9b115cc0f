"""The device layer on a real GPU, through CuPy and ONNX Runtime's CUDA provider."""

import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import onnx
import onnxruntime
from cupy.cuda import runtime as cuda

from session_group.backends.device import DeviceTensor, Gather, Memory
from session_group.backends.runtime import CPU, as_tensors, explain, open_session, session_options
from session_group.errors import CapacityError, DeviceError, FreshrankError, InvalidRequestError
from session_group.tensors import Array

_PROVIDER = "CUDAExecutionProvider"
_THREADS = 256
_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
# These copy to or from the host, or steer by values, in the middle of a run.
_NOT_CAPTURABLE = {"MemcpyFromHost", "MemcpyToHost", "If", "Loop", "Scan", "NonZero", "Compress", "Unique"}
_SOURCE = """
typedef unsigned long long Address;

extern "C" __global__ void gather(Word* target, const int* columns, long long count, long long width,
                                  const Address* addresses, long long pieces,
                                  const Word* given, long long given_width) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const int* column = columns + 3 * (i % width);
    int piece = column[0], place = column[1], format = column[2];
    const Word* row = piece < 0 ? given + i / width * given_width : (const Word*)addresses[i / width * pieces + piece];
    if (!row) {
        target[i] = 0;
    } else if (format == 0) {
        target[i] = row[place];
    } else if (format == 1) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const unsigned short*)row)[place]));
        target[i] = (Word)__float_as_uint(value);
    } else {
        target[i] = (Word)__float_as_uint(((const signed char*)row)[4 + place] * *(const float*)row);
    }
}

extern "C" __global__ void scatter(const Address* addresses, const Word* source, long long count, long long width) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) ((Word*)addresses[i / width])[i % width] = source[i];
}
"""


def check_usable() -> None:
    """Runs a trivial graph, since a provider that is listed may still lack its libraries."""
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError("this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in place of onnxruntime")
    try:
        cuda.getDeviceCount()
        onnxruntime.preload_dlls()
        value = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy"]
        graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "check", value[:1], value[1:])
        model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
        session = open_session(model.SerializeToString(), session_options(), [(_PROVIDER, {}), CPU])
        session.run(None, {"x": np.ones(1, np.float32)})
    except Exception as error:
        raise DeviceError(f"{explain(error)}; it needs an NVIDIA driver for CUDA 13 and the `gpu` extra") from None


class CupyDevice:
    def __init__(self, gpu: int) -> None:
        if gpu >= (count := cuda.getDeviceCount()):
            raise DeviceError(f"setting gpus: there is no GPU {gpu}; this machine has {count}")
        self._gpu = gpu

    def allocate(self, size: int) -> Memory:
        cuda.setDevice(self._gpu)
        try:
            memory: Memory = cupy.cuda.Memory(max(size, 1))
        except (cuda.CUDARuntimeError, MemoryError):
            raise CapacityError(
                f"GPU {self._gpu}: {size} bytes are needed, and {cuda.memGetInfo()[0]} are free"
            ) from None
        return memory

    def free_bytes(self) -> int:
        cuda.setDevice(self._gpu)
        return int(cuda.memGetInfo()[0])

    def pinned(self, size: int) -> Array:
        cuda.setDevice(self._gpu)
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)

    def stream(self) -> "_Stream":
        return _Stream(self._gpu)


class _DeviceErrors:  # a class, since a generator would add a microsecond to every launch
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cuda.CUDARuntimeError):
            raise DeviceError(str(error)) from None


@cache
def _kernel(name: str, word_bytes: int) -> Any:
    return cupy.RawKernel(f"typedef {_WORDS[word_bytes]} Word;\n{_SOURCE}", name)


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
        # Thread-local, so that other sessions and the updater may allocate meanwhile.
        self._stream.begin_capture(cuda.streamCaptureModeThreadLocal)
        try:
            try:
                work()
            finally:
                graph = self._stream.end_capture()
        except (cuda.CUDARuntimeError, FreshrankError) as error:
            raise DeviceError(explain(error)) from None

        def launch() -> None:
            with _DeviceErrors():
                graph.launch(self._stream)

        return launch

    def open_session(self, model: bytes) -> "_DenseSession":
        return _DenseSession(model, self._gpu, self._stream.ptr)

    def _transfer(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            with _DeviceErrors():
                cuda.setDevice(self._gpu)
                cuda.memcpyAsync(target, source, size, kind, self._stream.ptr)

    def _launch(self, name: str, word_bytes: int, count: int, arguments: tuple[int, ...]) -> None:
        if count:
            cuda.setDevice(self._gpu)
            with self._stream:
                _kernel(name, word_bytes)((-(-count // _THREADS),), (_THREADS,), tuple(map(np.int64, arguments)))


class _DenseSession:
    def __init__(self, model: bytes, gpu: int, stream: int) -> None:
        self._gpu = gpu
        provider = (_PROVIDER, {"device_id": str(gpu), "user_compute_stream": str(stream)})
        with tempfile.TemporaryDirectory(prefix="freshrank-") as folder:
            options = session_options()
            options.optimized_model_filepath = str(placed := Path(folder) / "placed.onnx")
            self._session = open_session(model, options, [provider, CPU])
            found = sorted(_NOT_CAPTURABLE & {node.op_type for node in onnx.load(placed).graph.node})
        self.why_not_capturable = f"it has a {found[0]} node" if found else None
        self._queue_only = onnxruntime.RunOptions()
        self._queue_only.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run(self, inputs: Mapping[str, DeviceTensor]) -> list[Array]:
        binding = self._binding(inputs)
        for output in self._session.get_outputs():
            binding.bind_output(output.name, "cpu")
        self._run(binding, None)
        return as_tensors(binding.copy_outputs_to_cpu())

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        binding = self._binding(inputs)
        for name, (address, dtype, shape) in outputs.items():
            binding.bind_output(name, "cuda", self._gpu, dtype.type, list(shape), address)
        return lambda: self._run(binding, self._queue_only)

    def _binding(self, inputs: Mapping[str, DeviceTensor]) -> Any:
        binding = self._session.io_binding()
        for name, (address, dtype, shape) in inputs.items():
            binding.bind_input(name, "cuda", self._gpu, dtype.type, list(shape), address)
        return binding

    def _run(self, binding: Any, options: Any) -> None:
        try:
            self._session.run_with_iobinding(binding, options)
        except Exception as error:
            raise InvalidRequestError(f"the model cannot run this request: {explain(error)}") from None
