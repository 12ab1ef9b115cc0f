"""The real CuPy where there is no GPU, so that every call fails as it does after a fault."""

import gc
import mmap
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

from session_group.backends.select import why_no_gpu
from session_group.errors import CapacityError, DeviceError


@pytest.fixture
def layer(monkeypatch, tmp_path):
    if not why_no_gpu():
        pytest.skip("this machine has a GPU")
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    pytest.importorskip("cupy", reason="CuPy is not installed; it is in the `test` extra")
    return import_module("session_group.backends.cuda.cupy_device")


def opened(kind):
    """As if it had been opened before the fault."""
    one = kind.__new__(kind)
    one._gpu = 0
    return one


def test_a_gpu_that_has_gone_is_a_device_error_in_every_call(layer):
    device, stream = opened(layer.CupyDevice), opened(layer._Stream)
    for call in (
        lambda: layer.CupyDevice(0),
        lambda: device.allocate(8),
        lambda: device.pinned(8),
        device.free_bytes,
        device.stream,
        device.identity,
        lambda: layer.check_usable(1),
        lambda: stream.upload(8, np.zeros(1)),
        lambda: stream.scatter(8, 8, 1, 8),
        lambda: stream.capture(print),
        lambda: stream.open_session(b""),
    ):
        with pytest.raises(DeviceError, match="cudaError"):
            call()


def test_only_a_lack_of_memory_is_a_capacity_error(layer, monkeypatch):
    def full(_):
        raise layer.cuda.CUDARuntimeError(2)

    monkeypatch.setattr(layer.cuda, "setDevice", lambda _: None)
    monkeypatch.setattr(layer.cuda, "memGetInfo", lambda: (3, 9))
    with pytest.raises(DeviceError, match="cudaError"):
        opened(layer.CupyDevice).allocate(8)
    monkeypatch.setattr(layer.cupy.cuda, "Memory", full)
    with pytest.raises(layer.cuda.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        full(8)
    with pytest.raises(CapacityError, match="8 bytes are needed, and 3 are free"):
        opened(layer.CupyDevice).allocate(8)


def test_no_collection_runs_during_a_capture(layer, monkeypatch):
    monkeypatch.setattr(layer.cuda, "setDevice", lambda _: None)
    stream, seen = opened(layer._Stream), []
    stream._stream = Mock()
    stream.capture(lambda: seen.append(gc.isenabled()))
    assert (seen, gc.isenabled()) == ([False], True)


def test_cupy_loads_the_compiler_before_the_runtime_can(layer, monkeypatch):
    order = []
    monkeypatch.setattr(layer.cuda, "getDeviceCount", lambda: 1)
    monkeypatch.setattr(layer, "_kernels", lambda _: order.append("compile"))
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: order.append("preload"))
    monkeypatch.setattr(layer, "open_session", Mock())
    layer.check_usable()
    assert order == ["compile", "preload"]


def test_cupy_has_every_name_that_only_a_gpu_would_reach(layer):
    cuda = layer.cupy.cuda
    for owner, names in (
        (layer.cuda, "hostAllocPortable streamCaptureModeThreadLocal memcpyAsync driverGetVersion runtimeGetVersion"),
        (layer.cuda, "memcpyHostToDevice memcpyDeviceToHost memcpyDeviceToDevice"),
        (cuda, "PinnedMemory PinnedMemoryPointer"),
        (cuda.Stream, "begin_capture end_capture synchronize __enter__"),
        (cuda.Graph, "launch"),
        (layer.cupy.RawKernel, "compile"),
    ):
        assert [name for name in names.split() if not hasattr(owner, name)] == []


def test_the_runtime_knows_every_option_and_error_text():
    folder = Path(onnxruntime.__file__).parent / "capi"
    if not (provider := folder / "libonnxruntime_providers_cuda.so").exists():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    for path, words in (
        (provider, (b"use_tf32\0", b"user_compute_stream\0", b"%s failure %d: ")),
        (
            next(folder.glob("onnxruntime_pybind11_state*")),
            (b"disable_synchronize_execution_providers\0", b"Failed to allocate memory"),
        ),
    ):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            assert [word for word in words if data.find(word) < 0] == []
