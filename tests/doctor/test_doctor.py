"""The doctor's child processes, with the CPU backend, the stand-in device and a stand-in for NVIDIA's driver."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from freshrank.doctor import software
from freshrank.doctor.child import Check
from freshrank.doctor.report import examine, run_checks
from freshrank.doctor.trials import run_trial
from session_group.backends.cuda.executor import CudaExecutor
from session_group.backends.select import has_nvidia_driver, open_backend
from session_group.errors import NotOnDeviceError
from session_group.group import SessionGroup
from tests.support.host_device import Machine

DRIVER = """
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int cuDriverGetVersion(int *version) { *version = setting("VERSION", 13010); return 0; }
int cuInit(unsigned flags) { if (setting("CRASH", 0)) abort(); sleep(setting("HANG", 0)); return setting("INIT", 0); }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_OF_THE_TEST"; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, device ? "Old" : "New", size); return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)80 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 9 - 2 * device : 0; return 0; }
"""
ON_THE_STAND_IN = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from freshrank.doctor import child, software
from tests.support.host_device import Machine
software.load_tensorrt = lambda: 101302
child.main(Machine().backend)
"""


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in driver needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def driver(driver_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder), prepend=os.pathsep)


def doctor(*arguments):
    command = [sys.executable, "-m", "freshrank", "doctor", "--timeout", "300", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)


def install(folder, **versions):
    for name, version in versions.items():
        (info := folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.mark.full
def test_a_driver_that_crashes_is_a_finding_and_the_cpu_is_still_tried(driver, monkeypatch):
    monkeypatch.setenv("CRASH", "1")
    result = doctor("--json")
    findings = json.loads(result.stdout)["findings"]
    before, crash = (finding for finding in findings if finding["name"] == "driver")
    assert (result.returncode, before["detail"], crash["detail"]) == (1, "for CUDA 13.1", "the check crashed: Aborted")
    assert "check_driver" in crash["output"]
    trials = {finding["name"]: finding["status"] for finding in findings[-5:]}
    assert trials == {"ranker": "ok", "delta": "ok"} | dict.fromkeys(("capture", "engine", "INT8 engine"), "skipped")


@pytest.mark.full
def test_a_machine_without_a_gpu_has_no_problem_and_is_told_what_one_needs():
    if has_nvidia_driver():
        pytest.skip("this machine has a driver")
    result = doctor()
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "Problems: none")
    assert "fix: to use a GPU, install an NVIDIA driver" in result.stdout
    assert "there is no GPU 3" in doctor("--gpu", "3").stderr


@pytest.mark.full
def test_with_a_gpu_and_its_libraries_every_trial_runs_on_it(driver, tmp_path, monkeypatch):
    install(tmp_path, cupy_cuda13x="13.6.0")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    found = {finding.name: finding for finding in examine(0, 300, (sys.executable, "-c", ON_THE_STAND_IN))}
    assert found["TensorRT"].detail == "10.13.2"
    for name in ("ranker", "capture", "delta", "engine", "INT8 engine"):
        assert found[name].status == "ok", found[name]
        assert ("cuda:0, TensorRT has" if "engine" in name else "cuda:0") in found[name].detail


@pytest.mark.parametrize(
    ("setting", "wanted"),
    [
        ("VERSION=12040", [("problem", "for CUDA 12.4"), ("ok", "New, 80 GiB"), ("problem", "capability 7.0")]),
        ("CRASH=1", [("ok", "for CUDA 13.1"), ("problem", "the check crashed")]),
        ("INIT=100", [("ok", "for CUDA 13.1"), ("missing", "sees none")]),
        ("INIT=803", [("ok", "for CUDA 13.1"), ("problem", "cuInit fails with CUDA_ERROR_OF_THE_TEST (803)")]),
    ],
)
def test_what_the_driver_says_comes_with_a_fix(driver, monkeypatch, setting, wanted):
    monkeypatch.setenv(*setting.split("="))
    for finding, (status, words) in zip(run_checks([Check("driver")], time.monotonic() + 60), wanted, strict=True):
        assert (finding.status, bool(finding.fix)) == (status, status != "ok")
        assert words in finding.detail


def test_a_check_that_hangs_is_ended():
    (finding,) = run_checks([Check("ranker")], time.monotonic(), (sys.executable, "-c", "import time; time.sleep(600)"))
    assert (finding.status, finding.detail) == ("problem", "the check did not end in time")


@pytest.mark.full
def test_a_driver_that_hangs_leaves_time_to_try_the_cpu(driver, monkeypatch):
    monkeypatch.setenv("HANG", "600")
    found = {finding.name: finding for finding in examine(None, 40)}
    assert found["driver"].detail == "the check did not end in time"
    assert (found["ranker"].status, found["delta"].status) == ("ok", "ok")


def test_a_hung_check_ends_by_itself_if_the_doctor_is_gone(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("HANG", "600")
    command = [sys.executable, "-m", "freshrank.doctor.child", '{"name": "driver"}', tmp_path, "1"]
    assert subprocess.run(command, timeout=20, check=False).returncode == -signal.SIGALRM


def test_mismatched_libraries_are_problems(tmp_path, monkeypatch):
    install(tmp_path, onnxruntime="1.32", onnxruntime_gpu="1.32", cupy_cuda12x="13.6", tensorrt_cu13_libs="11.4")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("session_group.backends.tensorrt.libraries.LIBRARIES", ("libnvinfer.so.absent",))
    problems = {finding.name: finding for finding in software.check_software() if finding.status == "problem"}
    for name, seen in (("ONNX Runtime", "onnxruntime 1.32"), ("CuPy", "cupy-cuda12x"), ("TensorRT", "libs 11.4")):
        assert seen in problems[name].detail
        assert "uninstall" in problems[name].fix


@pytest.mark.parametrize(("has_driver", "status"), [(True, "problem"), (False, "missing")])
def test_a_library_for_another_cuda_matters_only_beside_a_driver(tmp_path, monkeypatch, has_driver, status):
    install(tmp_path, some_library_cu12="9.1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(software, "has_nvidia_driver", lambda: has_driver)
    assert software._library("it", "libabsent.so.9", "some-library-cu13", "9.", "some-library-cu12").status == status


def test_the_int8_engine_is_tried_on_the_stand_in(tmp_path):
    finding = run_trial("INT8 engine", "tensorrt", 0, tmp_path, Machine().backend)
    assert (finding.status, "TensorRT has" in finding.detail) == ("ok", True), finding


@pytest.mark.parametrize(("count", "words"), [(0, "scores differ"), (1, "ran in FP32")])
def test_an_int8_engine_that_miscounts_clipped_values_is_a_problem(tmp_path, monkeypatch, count, words):
    def miscounting(executor, version, feeds):
        score, clipped = run(executor, version, feeds)
        return [score, 0 * clipped + count]

    def started(group):
        start(group)  # first, since the load's own check may refuse such an engine
        monkeypatch.setattr(CudaExecutor, "run", miscounting)

    run, start = CudaExecutor.run, SessionGroup.start
    monkeypatch.setattr(SessionGroup, "start", started)
    finding = run_trial("INT8 engine", "tensorrt", 0, tmp_path, Machine().backend)
    assert (finding.status, words in finding.detail) == ("problem", True), finding


def test_a_gpu_that_leaves_every_request_to_the_cpu_is_a_problem(tmp_path, monkeypatch):
    def start_then_refuse(group, start=SessionGroup.start):
        start(group)
        monkeypatch.setattr(CudaExecutor, "run", Mock(side_effect=NotOnDeviceError("no kernel")))

    monkeypatch.setattr(SessionGroup, "start", start_then_refuse)
    finding = run_trial("ranker", "cuda", 0, tmp_path, Machine().backend)
    assert (finding.status, "ran on the CPU" in finding.detail) == ("problem", True), finding


def test_a_failed_capture_and_a_lost_delta_are_problems(tmp_path, monkeypatch):
    finding = run_trial("capture", "cuda", 0, tmp_path, Machine(capture="fails").backend)
    assert (finding.status, "uncaptured" in finding.detail) == ("problem", True)
    monkeypatch.setattr(SessionGroup, "apply", lambda *_: None)
    finding = run_trial("delta", "cpu", 0, tmp_path, open_backend)
    assert (finding.status, "scores differ" in finding.detail) == ("problem", True)
