"""Asks NVIDIA's driver about itself and its GPUs. It needs none of the `gpu` extra."""

import ctypes
import os
from collections.abc import Iterator

from freshrank.doctor.finding import Finding

_CUDA_MAJOR, _LEAST_CAPABILITY = 13, (7, 5)
# As cuda.h numbers them.
_NO_DEVICE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 100, 75, 76
_INSTALL = f"install an NVIDIA driver for CUDA {_CUDA_MAJOR} (580 or later); give a container `--gpus all`"


class _DriverError(Exception):
    def __init__(self, text: str, code: int) -> None:
        super().__init__(text)
        self.code = code


def check_driver() -> Iterator[Finding]:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        yield Finding("driver", "missing", str(error), f"to use a GPU, {_INSTALL}")
        return
    version, count = ctypes.c_int(), ctypes.c_int()
    try:
        _call(library, "cuDriverGetVersion", ctypes.byref(version))
        major, minor = version.value // 1000, version.value % 1000 // 10
        if major < _CUDA_MAJOR:
            yield Finding("driver", "problem", f"for CUDA {major}.{minor}, which is too old", _INSTALL)
        else:
            yield Finding("driver", "ok", f"for CUDA {major}.{minor}")
        _call(library, "cuInit", 0)
        _call(library, "cuDeviceGetCount", ctypes.byref(count))
        yield from (_describe_gpu(library, number) for number in range(count.value))
    except _DriverError as error:
        if error.code == _NO_DEVICE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            fix = (
                "give a container `--gpus all`" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}; unset it"
            )
            yield Finding("GPUs", "missing", "the driver sees none", fix)
        else:
            yield Finding("GPUs", "problem", str(error), "see what `nvidia-smi` says; after a driver upgrade, reboot")


def _describe_gpu(library: ctypes.CDLL, number: int) -> Finding:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, size = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call(library, "cuDeviceGet", ctypes.byref(device), number)
    _call(library, "cuDeviceGetName", name, len(name), device)
    _call(library, "cuDeviceTotalMem_v2", ctypes.byref(size), device)
    _call(library, "cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, device)
    _call(library, "cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, device)
    model, capability = name.value.decode(errors="replace"), f"{major.value}.{minor.value}"
    detail = f"{model}, {size.value / 2**30:.0f} GiB, compute capability {capability}"
    if (major.value, minor.value) < _LEAST_CAPABILITY:
        fix = f"CUDA {_CUDA_MAJOR} needs compute capability 7.5 or later; use another GPU, or `--device cpu`"
        return Finding(f"GPU {number}", "problem", detail, fix)
    return Finding(f"GPU {number}", "ok", detail)


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := library[function](*arguments):
        name = ctypes.c_char_p()
        library.cuGetErrorName(code, ctypes.byref(name))
        raise _DriverError(f"{function} fails with {(name.value or b'error').decode()} ({code})", code)
