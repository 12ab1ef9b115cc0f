"""MLServer, with its logging of each request, metrics and response cache off."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import harness
from benchmarks.peers import wire
from benchmarks.peers.environments import environment
from benchmarks.peers.processes import HOST, child, free_ports
from benchmarks.peers.servers import HOSTED, Running, Server, Settings, export
from session_group.machine import usable_cores

_BATCH_WAIT_S = 0.001


def choices(_: str) -> list[Settings]:
    """Workers cost a copy of each request through a queue, which pays only where there are cores to spare."""
    cores, plain = usable_cores(), {"parallel_workers": 0, "threads": 1, "max_batch_size": 0}
    workers: list[Settings] = [plain | {"parallel_workers": cores - 2}] if cores > 3 else []
    return [plain, *workers, plain | {"threads": cores}, plain | {"max_batch_size": 8}]


@contextmanager
def _start(folder: Path, settings: Settings) -> Iterator[Running]:
    venv, (grpc_port, http_port) = environment("mlserver"), free_ports(2)
    address = f"{HOST}:{grpc_port}"
    general = {
        "host": HOST,
        "grpc_port": grpc_port,
        "http_port": http_port,
        "parallel_workers": settings["parallel_workers"],
        "debug": False,
        "metrics_endpoint": None,
        "tracing_server": None,
        "cache_enabled": False,
    }
    model = {
        "name": folder.name,
        "implementation": "ranker.Ranker",
        "max_batch_size": settings["max_batch_size"],
        "max_batch_time": _BATCH_WAIT_S if settings["max_batch_size"] else 0,
        "parameters": {"uri": str(export(folder)), "extra": {"threads": settings["threads"]}},
    }
    with harness.scratch() as work:
        shutil.copy(HOSTED / "mlserver_model.py", work / "ranker.py")
        (work / "settings.json").write_text(json.dumps(general))
        (work / "model-settings.json").write_text(json.dumps(model))
        with child([venv / "bin" / "mlserver", "start", work], work) as server:
            ready_s = server.wait_for(lambda: wire.is_ready(address, folder.name), "ready")
            server.check_loopback()
            yield Running(address, server.process.pid, ready_s, f"MLServer {wire.version(address)}")


MLSERVER = Server(_start, choices)
