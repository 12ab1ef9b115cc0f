"""Picks a backend."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

from session_group.backends.cpu.backend import CpuBackend
from session_group.backends.interface import Backend
from session_group.backends.tensorrt.libraries import load_tensorrt
from session_group.errors import DeviceError
from session_group.options import GroupOptions
from session_group.plan import Plan
from session_group.scheduling.placement import Placement


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _device_layer() -> ModuleType:
    if not has_nvidia_driver():  # before CuPy, which takes a second to import
        raise DeviceError(
            "there is no NVIDIA driver (libcuda.so.1); a GPU needs one for CUDA 13, and Freshrank's `gpu` extra"
        )
    if "CUPY_CACHE_DIR" not in os.environ:  # importing CuPy would make a folder in the home, which may be read-only
        os.environ.update(CUPY_CACHE_DIR=str(Path(__file__).parent), CUPY_CACHE_IN_MEMORY="1")
    try:
        from session_group.backends.cuda import cupy_device
    except ImportError as error:
        raise DeviceError(f"{error.name or error} cannot be imported; install Freshrank with its `gpu` extra") from None
    return cupy_device


@cache
def why_no_gpu(gpu: int = 0) -> str | None:
    """It starts CUDA on that GPU alone, which takes some of its memory."""
    try:
        _device_layer().check_usable(gpu)
    except DeviceError as error:
        return str(error)
    return None


def why_no_tensorrt(gpu: int = 0) -> str | None:
    """Gives every cause, so that all can be mended at once."""
    reasons = [why_no_gpu(gpu)]
    try:
        load_tensorrt()
    except DeviceError as error:
        reasons.append(str(error))
    return "; also, ".join(filter(None, reasons)) or None


def require_gpu(backend: str = "cuda", gpus: Sequence[int] = ()) -> None:
    """It tries the first of `gpus`, or GPU 0."""
    gpu = gpus[0] if gpus else 0
    if backend == "tensorrt" and (reason := why_no_tensorrt(gpu)):
        raise DeviceError(f"TensorRT was asked for, and cannot be used: {reason}")
    if reason := why_no_gpu(gpu):
        raise DeviceError(f"a GPU was asked for, and none can be used: {reason}")


def count_gpus() -> int:
    """It starts CUDA on none of them, so they may yet prove unusable."""
    try:
        return int(_device_layer().count_gpus())
    except DeviceError:
        return 0


def free_gpu_bytes(gpus: Sequence[int]) -> int:
    from session_group.backends.cuda.cupy_device import CupyDevice

    return min(CupyDevice(gpu).free_bytes() for gpu in gpus or (0,))


def why_cpu_only(plan: Plan) -> str | None:
    ports = [*plan.outputs, *(port for port in plan.row_inputs if port.name in plan.dense_inputs)]
    return "its dense graph takes or gives strings" if any(port.datatype == "BYTES" for port in ports) else None


def open_backend(plan: Plan, options: GroupOptions, placements: Sequence[Placement]) -> Backend:
    if options.backend == "cpu":
        return CpuBackend(plan, placements, options.max_batch_bytes)
    require_gpu(options.backend, options.gpus)
    from session_group.backends.cuda.backend import CudaBackend
    from session_group.backends.cuda.cupy_device import CupyDevice

    return CudaBackend(plan, options, placements, CupyDevice)
