"""Finds the TensorRT libraries that ONNX Runtime's provider is linked against."""

import ctypes
from contextlib import suppress
from importlib import import_module, metadata

from session_group.errors import DeviceError

MAJOR = 10
LIBRARIES = tuple(f"lib{name}.so.{MAJOR}" for name in ("nvinfer", "nvonnxparser", "nvinfer_plugin"))
_WHEEL, _OTHER_CUDA_WHEEL = "tensorrt-cu13-libs", "tensorrt-cu12-libs"
_FIX = f"install Freshrank's `tensorrt` extra, or put TensorRT {MAJOR} for CUDA 13 on LD_LIBRARY_PATH"


def load_tensorrt() -> int:
    """Returns the library's version number. Once loaded here, the libraries are found by the provider too."""
    wheels = installed_wheels()
    if wheels.get(_WHEEL, "").startswith(f"{MAJOR}.") and len(wheels) == 1:
        with suppress(ImportError):
            import_module("tensorrt_libs")  # which loads them from a folder that the system does not search
    try:
        libraries = [ctypes.CDLL(name) for name in LIBRARIES]
    except OSError as error:
        if wheels:
            found = " and ".join(f"{name} {version}" for name, version in wheels.items())
            raise DeviceError(
                f"ONNX Runtime needs TensorRT {MAJOR} for CUDA 13 alone, and finds {found} ({error}); "
                f"uninstall that, and {_FIX}"
            ) from None
        raise DeviceError(f"TensorRT is not installed ({error}); {_FIX}") from None
    return int(libraries[0].getInferLibVersion())


def installed_wheels() -> dict[str, str]:
    return {name: version for name in (_WHEEL, _OTHER_CUDA_WHEEL) if (version := _installed(name))}


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
