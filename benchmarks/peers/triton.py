"""Triton with dynamic batching: the one in the `nvidia-pytriton` wheel, or one that the user runs."""

import filecmp
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import harness
from benchmarks.peers import wire
from benchmarks.peers.environments import environment
from benchmarks.peers.processes import HOST, PeerError, child, free_ports
from benchmarks.peers.servers import HOSTED, Running, Server, Settings, export
from freshrank.loadgen import workloads
from session_group.machine import usable_cores

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def choices(name: str) -> list[Settings]:
    """With no queue delay a batch is whatever is waiting. Small batches bound the latency of large requests."""
    cores, rows = usable_cores(), workloads.workload(name).candidates.most
    batch = {"max_batch_size": rows * (64 if rows == 1 else 4), "queue_delay_us": 0}
    last = {"queue_delay_us": 1000} if rows == 1 else {"threads": cores, "max_batch_size": rows * 16}
    one = {"instances": 1, "threads": 1, **batch}
    return [one | {"instances": cores}, one, one | last]


def config(name: str, settings: Settings, python_model: Path | None = None) -> str:
    """`config.pbtxt`, for the native ONNX Runtime backend unless there is a model for the Python backend to open."""
    shape = workloads.workload(name)
    parameters = {"intra_op_thread_count": settings["threads"]} | ({"path": str(python_model)} if python_model else {})
    lines = [
        f'backend: "{"python" if python_model else "onnxruntime"}"',
        f"max_batch_size: {settings['max_batch_size']}",
        f"dynamic_batching {{ max_queue_delay_microseconds: {settings['queue_delay_us']} }}",
        f"instance_group {{ kind: KIND_CPU count: {settings['instances']} }}",
        *(
            f'input {{ name: "{one}" data_type: TYPE_INT64 dims: 1 reshape {{ shape: [] }} }}'
            for one in shape.user_inputs + shape.item_inputs
        ),
        f'input {{ name: "dense" data_type: TYPE_FP32 dims: {workloads.DENSE_FEATURES} }}',
        'output { name: "score" data_type: TYPE_FP32 dims: 1 }',
        *(
            f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(str(value), ensure_ascii=False)} }} }}'
            for key, value in parameters.items()
        ),
    ]
    return "\n".join(lines) + "\n"


def write_repository(root: Path, names: list[str]) -> None:
    """The workloads, for the user's own Triton."""
    for name in names:
        workloads.write_model(name, export(root / name))
        (root / name / "config.pbtxt").write_text(config(name, choices(name)[0]))


def own(address: str, pid: int | None) -> Server:
    @contextmanager
    def attach(folder: Path, _: Settings) -> Iterator[Running]:
        yield Running(address, pid, None, f"{_about(address, folder.name)}, run by the user, with all its models")

    return Server(attach, lambda _: [{}])


@contextmanager
def _start(folder: Path, settings: Settings) -> Iterator[Running]:
    venv, address = environment("triton"), f"{HOST}:{(port := free_ports(1)[0])}"
    home = venv / "lib" / f"python{_PYTHON}" / "site-packages" / "pytriton" / "tritonserver"
    if not (stub := home / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub").exists():
        raise PeerError(f"the wheel has no Python backend for Python {_PYTHON}; use another Python, or --triton-url")
    if not (placed := home / "backends" / "python" / stub.name).exists() or not filecmp.cmp(stub, placed):
        shutil.copy(stub, placed)
    env = {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.defpath}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),  # the stub links libpython
    }
    with harness.scratch() as work, _shared_memory(work.name):
        (model := work / "models" / folder.name / "1").mkdir(parents=True)
        shutil.copy(HOSTED / "triton_model.py", model / "model.py")
        (model.parent / "config.pbtxt").write_text(config(folder.name, settings, export(folder)))
        flags = [f"--model-repository={work / 'models'}", f"--backend-directory={home / 'backends'}"]
        flags += [f"--grpc-address={HOST}", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
        flags += ["--disable-auto-complete-config", "--exit-timeout-secs=8"]
        flags += [f"--backend-config=python,shm-region-prefix-name={work.name}"]
        with child([home / "bin" / "tritonserver", *flags], work, env) as server:
            ready_s = server.wait_for(lambda: wire.is_ready(address, folder.name), "ready")
            server.check_loopback()
            caveat = "the wheel lacks the native ONNX Runtime backend, which is cheaper (see --triton-url)"
            yield Running(address, server.process.pid, ready_s, f"{_about(address, folder.name)}; {caveat}")


@contextmanager
def _shared_memory(prefix: str) -> Iterator[None]:
    """Triton leaves its regions behind unless it stops cleanly."""
    try:
        yield
    finally:
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)


def _about(address: str, model: str) -> str:
    return f"Triton {wire.version(address)}, backend {wire.metadata(address, model).platform}"


TRITON = Server(_start, choices)
