"""The stand-in for a GPU refuses what CUDA would, and so catches mistakes in the backend."""

import numpy as np
import pytest

from session_group.backends.cuda import backend, executor
from session_group.delta import Delta, Rows
from session_group.errors import DeviceError, ModelError
from tests.support.calls import call
from tests.support.host_device import Machine, _Device
from tests.support.models import echo


def test_work_is_done_late_and_only_for_the_stream_that_is_waited_for():
    device = _Device(Machine(), 0)
    writer, reader, memory, seen = device.stream(), device.stream(), device.allocate(4), np.zeros(1, np.float32)
    writer.upload(memory.ptr, np.ones(1, np.float32))
    reader.download(seen, memory.ptr)
    reader.wait()
    assert np.isnan(seen[0])
    writer.wait()
    reader.download(seen, memory.ptr)
    reader.wait()
    assert seen[0] == 1


@pytest.mark.parametrize("mistake", ["freed", "past the end", "another GPU's", "the host's"])
def test_a_replay_that_reads_a_bad_address_costs_that_gpu(mistake):
    machine = Machine()
    device, other = _Device(machine, 0), _Device(machine, 1)
    memory, stream, host = (other if "GPU" in mistake else device).allocate(8), device.stream(), device.pinned(8)
    address = host.ctypes.data if "host" in mistake else memory.ptr + (mistake == "past the end")
    replay = stream.capture(lambda: stream.download(host, address))
    if mistake == "freed":
        del memory
    replay()
    for later in (stream.wait, device.free_bytes):
        with pytest.raises(DeviceError, match="illegal memory access"):
            later()
    other.stream().wait()


def test_a_capture_allows_only_its_own_streams_work_on_pinned_memory():
    device = _Device(Machine(), 0)
    stream, other, memory = device.stream(), device.stream(), device.allocate(8)
    for work in (
        lambda: device.allocate(8),
        lambda: device.pinned(8),
        stream.wait,
        lambda: other.copy(memory.ptr, memory.ptr, 8),
        lambda: stream.upload(memory.ptr, np.zeros(1)),
    ):
        with pytest.raises(DeviceError, match="not permitted while capturing"):
            stream.capture(work)


def test_it_catches_a_delta_that_does_not_wait_for_its_copy(serve, monkeypatch):
    group = serve(echo(), Machine(), max_batch_rows=8)
    for number, value in ((2, 5), (3, 6)):
        if number == 3:
            monkeypatch.setattr(backend._GpuMirror, "write", lambda self, *data: self._stream.upload(*data))
        group.apply(
            number,
            number - 1,
            Delta(
                {"table": Rows(np.array([3]), np.ones((1, 4), np.float32), 16)}, {"gain": np.full(4, value, np.float32)}
            ),
        )
        assert (call(group.submit, {"id": np.array([3])})["dense"][0, 0] == value) == (number == 2)


def test_it_catches_a_batch_that_does_not_wait_for_its_stream(serve, monkeypatch):
    monkeypatch.setattr(executor.CudaExecutor, "_finish", lambda self: None)
    with pytest.raises(ModelError, match="disagrees with the CPU"):
        serve(echo(), Machine(), cuda_graphs=False)
