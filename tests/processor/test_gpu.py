"""A whole processor on the stand-in for a GPU."""

import threading

import numpy as np
import pytest

from session_group.backends import cuda
from session_group.errors import DeviceError, NotOnDeviceError
from tests.support.calls import send, until
from tests.support.host_device import Machine, installed


@pytest.fixture
def machine():
    with installed(Machine()) as one:
        yield one


def test_a_model_that_tf32_rounds_too_far_runs_without_it(machine, publisher, folder, serve, caplog):
    machine.rounding[True] = 5
    served = serve(folder, "cuda_graphs=false", device="auto")
    assert (served.values(3), served.status().sessions[0].device[:6]) == ([12], "cuda:0")
    assert "is tried without TF32" in caplog.text


def test_a_model_that_still_disagrees_takes_the_cpu_unless_a_gpu_was_asked_for(
    machine, publisher, folder, serve, caplog
):
    machine.rounding = {True: 5, False: 5}
    served = serve(folder, device="auto")
    assert (served.values(3), served.status().sessions[0].device) == ([12], "cpu")
    assert "runs on the CPU, since on the GPU output" in caplog.text
    assert "even without TF32" in serve(folder, device="cuda").refusal(1).reason


def test_a_model_that_the_gpu_refuses_takes_the_cpu_unless_a_gpu_was_asked_for(machine, publisher, folder, serve):
    def refuse(call, gpu):
        if call == "run":
            raise NotOnDeviceError("no such kernel")

    machine.before = refuse
    served = serve(folder, device="auto")
    assert (served.values(3), served.status().sessions[0].device) == ([12], "cpu")
    assert "no sample runs: no such kernel" in serve(folder, device="cuda").refusal(1).reason


@pytest.mark.parametrize("works", [True, False])
def test_only_the_gpu_that_a_config_pbtxt_names_is_tried(machine, publisher, folder, serve, monkeypatch, works):
    def check_usable(gpu):
        machine.probed.append(gpu)
        if not works:
            raise DeviceError("its libraries are missing")

    monkeypatch.setattr(cuda.cupy_device, "check_usable", check_usable)
    (folder / "config.pbtxt").write_text("instance_group [{kind: KIND_GPU, gpus: [1]}]")
    served = serve(folder, "max_batch_rows=8", device="auto")
    assert (served.values(3), served.status().sessions[0].device) == ([12], "cuda:1" if works else "cpu")
    assert machine.probed[0] == 1
    assert not works or machine.probed == [1]


def test_one_batch_is_staged_run_and_copied_out_while_another_is_on_the_chosen_gpu(machine, publisher, folder, serve):
    served = serve(folder, "gpus=1", "max_batch_rows=8", device="cuda")
    assert set(machine.probed) == set(machine.streams) == {1}
    held, release = threading.Event(), threading.Event()

    def hold_the_first(call, gpu):
        if call == "wait" and not held.is_set():
            held.set()
            release.wait(60)

    machine.before, before = hold_the_first, machine.calls.copy()
    first = send(lambda request: served.processor.submit("m", request), {"id": np.array([1])})
    until(held.is_set)
    assert (served.values(3), first.done()) == ([12], False)
    release.set()
    assert first.result(60)["rows"][0, 0] == 4
    assert machine.calls - before == {"replay": 2, "wait": 2}
