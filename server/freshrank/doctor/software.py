"""The processor's instruction sets, the gRPC transport, and the libraries that a GPU needs."""

import ctypes
import platform
from collections.abc import Iterator
from importlib import metadata

from freshrank import __version__
from freshrank.api.grpc.choice import choose_transport, describe_transport
from freshrank.doctor.finding import Finding
from session_group.backends.cpu.instruction_sets import usable_instruction_sets
from session_group.backends.select import has_nvidia_driver
from session_group.backends.tensorrt.libraries import installed_wheels, load_tensorrt
from session_group.errors import DeviceError
from session_group.machine import usable_cores

_EXTRA = "install Freshrank's `gpu` extra"


def check_software() -> Iterator[Finding]:
    yield Finding("Freshrank", "ok", f"{__version__}, Python {platform.python_version()}, {platform.platform()}")
    sets = ", ".join(one.name for one in usable_instruction_sets()) or "no AVX2, so INT8 layers are not fused"
    yield Finding("processor", "ok", f"{platform.machine()}, usable cores: {usable_cores()}; {sets}")
    transport = describe_transport().removeprefix("gRPC transport: ")
    yield Finding("gRPC transport", "ok" if choose_transport() == "native" else "missing", transport)
    yield _runtime()
    yield _library("CUDA", "libcudart.so.13", "nvidia-cuda-runtime", "13.", "nvidia-cuda-runtime-cu12")
    yield _library("cuDNN", "libcudnn.so.9", "nvidia-cudnn-cu13", "9.", "nvidia-cudnn-cu12")
    yield _cupy()
    yield _tensorrt()


def _runtime() -> Finding:
    found = _installed("onnxruntime-gpu", "onnxruntime")
    if len(found) > 1:
        fix = f"they overwrite each other's files; uninstall both, then {_EXTRA}"
        return Finding("ONNX Runtime", "problem", _listed(found), fix)
    if "onnxruntime-gpu" in found:
        return Finding("ONNX Runtime", "ok", _listed(found))
    detail = f"{_listed(found) or 'this build'} is not onnxruntime-gpu"
    return Finding("ONNX Runtime", "missing", detail, f"to use a GPU, uninstall it and {_EXTRA}")


def _library(name: str, file: str, wheel: str, major: str, other_cuda_wheel: str) -> Finding:
    """From its wheel, or else from the system."""
    found = _installed(wheel, other_cuda_wheel)
    if found.get(wheel, "").startswith(major):
        return Finding(name, "ok", f"{wheel} {found[wheel]}")
    try:
        ctypes.CDLL(file)
    except OSError:
        if found and has_nvidia_driver():  # else they are only another package's, such as PyTorch's
            return Finding(name, "problem", f"{_listed(found)}, but it needs the one for CUDA 13", _EXTRA)
        return Finding(name, "missing", f"there is no {file}", f"to use a GPU, {_EXTRA}")
    return Finding(name, "ok", f"the system's {file}")


def _cupy() -> Finding:
    found = _installed("cupy-cuda13x", "cupy", "cupy-cuda12x", "cupy-cuda11x")
    if not found:
        return Finding("CuPy", "missing", "it is not installed", f"to use a GPU, {_EXTRA}")
    if list(found) in (["cupy-cuda13x"], ["cupy"]):  # the second is built for the CUDA beside it
        return Finding("CuPy", "ok", _listed(found))
    fix = f"uninstall {' and '.join(found)}, then {_EXTRA}"
    return Finding("CuPy", "problem", f"{_listed(found)}, but it needs cupy-cuda13x alone", fix)


def _tensorrt() -> Finding:
    try:
        version = load_tensorrt()
    except DeviceError as error:
        detail, _, fix = str(error).rpartition("; ")
        return Finding("TensorRT", "problem" if installed_wheels() else "missing", detail, fix)
    return Finding("TensorRT", "ok", f"{version // 10000}.{version // 100 % 100}.{version % 100}")


def _installed(*names: str) -> dict[str, str]:
    return {name: found.version for name in names for found in list(metadata.distributions(name=name))[:1]}


def _listed(versions: dict[str, str]) -> str:
    return " and ".join(f"{name} {version}" for name, version in versions.items())
