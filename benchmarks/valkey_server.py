"""Real Valkey servers on loopback, alone or as a cluster. The tests use them too."""

import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import redis

from benchmarks.s3_server import free_ports

MISSING = "valkey-server is neither on PATH nor in .tools/bin; `make tools` installs it"
_START_S = 60


def find_valkey() -> str | None:
    tools = Path(__file__).resolve().parents[1] / ".tools" / "bin"
    return shutil.which("valkey-server", path=tools) or shutil.which("valkey-server") or shutil.which("redis-server")


class ValkeyServer:
    """It saves nothing unless it is told to. After `kill`, `start` brings it back on the same port."""

    def __init__(self, program: str, home: Path, *flags: str, password: str | None = None) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self.port, self.bus_port = free_ports(2)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client: Any = redis.Redis("127.0.0.1", self.port, password=password, socket_timeout=_START_S)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(home), "--save", ""]
        self._command += ["--logfile", "log", *flags, *(["--requirepass", password] if password else [])]
        self._command += ["--cluster-port", str(self.bus_port)] if "--cluster-enabled" in flags else []

    def __enter__(self) -> "ValkeyServer":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command)
        _wait_for(self.client.ping)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def cluster(program: str, home: Path, shards: int = 3, standbys: bool = False) -> Iterator[Sequence[ValkeyServer]]:
    """The primaries and then, with `standbys`, one for each that takes over within a few seconds."""
    flags = "--cluster-enabled", "yes", "--cluster-node-timeout", "2000", "--repl-diskless-sync-delay", "0"
    with ExitStack() as stack:
        count = shards * (1 + standbys)
        nodes = [stack.enter_context(ValkeyServer(program, home / str(n), *flags)) for n in range(count)]
        calls = [node.client.execute_command for node in nodes]
        for n, call in enumerate(calls[:shards]):
            call("CLUSTER", "ADDSLOTSRANGE", 16384 * n // shards, 16384 * (n + 1) // shards - 1)
        for call in calls[1:]:
            call("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, nodes[0].bus_port)
        for primary, standby in zip(calls, calls[shards:], strict=False):
            _wait_for(lambda: standby("CLUSTER", "REPLICATE", primary("CLUSTER", "MYID")))  # noqa: B023
        _wait_for(lambda: all(b"cluster_state:ok" in call("CLUSTER", "INFO") for call in calls))
        _wait_for(lambda: all(node.client.info()["master_link_status"] == "up" for node in nodes[shards:]))
        _wait_for(lambda: all(call("CLUSTER", "NODES").count(b"slave") == count - shards for call in calls))
        yield nodes


def _wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline:
        with suppress(redis.RedisError):
            if condition():
                return
        time.sleep(0.02)
    raise RuntimeError("Valkey did not start")
