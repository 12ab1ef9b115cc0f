"""A peer's process: started in a folder of its own, kept to loopback, and always ended."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HOST = "127.0.0.1"
_WAIT_S = 180
_STOP_S = 10
_POLL_S = 0.02
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH")  # no variable may retune a peer or turn on tracing
# PR_SET_PDEATHSIG survives exec, so the peer is told to stop even if the benchmark is killed.
_TIED = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


class PeerError(Exception):
    """A peer cannot be measured. The others still are."""


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log: Path
    started: float

    def wait_for(self, condition: Callable[[], bool], what: str) -> float:
        """The seconds from the start of the process until the condition held."""
        while not condition():
            if (status := self.process.poll()) is not None:
                raise self._failure(f"it exited with status {status} before it was {what}")
            if time.monotonic() > self.started + _WAIT_S:
                raise self._failure(f"it was not {what} after {_WAIT_S} s")
            time.sleep(_POLL_S)
        return time.monotonic() - self.started

    def check_loopback(self) -> None:
        for process in (parent := psutil.Process(self.process.pid), *parent.children(recursive=True)):
            for one in process.net_connections():
                if one.status == psutil.CONN_LISTEN and one.laddr and not is_loopback(one.laddr.ip):
                    raise PeerError(f"it listens on {one.laddr.ip}:{one.laddr.port}, which is not loopback")

    def _failure(self, what: str) -> PeerError:
        return PeerError(f"{what}. Its log ends:\n{self.log.read_text(errors='replace')[-2000:].rstrip()}")


@contextmanager
def child(command: Sequence[str | Path], folder: Path, env: Mapping[str, str] | None = None) -> Iterator[Child]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    started = time.monotonic()
    with (folder / "log.txt").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _TIED, *command],
            cwd=folder,
            env={**inherited, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield Child(process, folder / "log.txt", started)
    finally:
        _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    """Its children are awaited too, so that none runs on into the next peer's turn."""
    below = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for one in below:
            with suppress(psutil.Error):
                one.kill()
        process.wait()
        psutil.wait_procs(below, 1)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"
