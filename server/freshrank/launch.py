"""Runs `freshrank serve` as a child process on free loopback ports."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import msgspec

from freshrank.status import ModelStatus
from session_group.errors import FreshrankError

STOP_TIMEOUT_S = 30
_POLL_S = 0.02
_PROBE_TIMEOUT_S = 30
_SHOWN_LOG_CHARACTERS = 8000


class LaunchError(FreshrankError):
    """The server did not start or did not turn ready. The text ends with its log."""


@dataclass(frozen=True)
class Server:
    """A running child. Each address is `host:port`."""

    process: subprocess.Popen[bytes]
    http: str
    grpc: str
    admin: str
    _log: IO[bytes]

    @property
    def pid(self) -> int:
        return self.process.pid

    def log(self) -> str:
        """All that the server and its gateways have written so far."""
        return _read(self._log)

    def status(self) -> list[ModelStatus]:
        return msgspec.json.decode(_get(self.admin, "/models")[1], type=list[ModelStatus])

    def wait_until_ready(self, timeout_s: float) -> None:
        """Fails early if the server exits or every model has failed."""
        deadline, reason = time.monotonic() + timeout_s, "it has not answered"
        while self.process.poll() is None:
            with contextlib.suppress(OSError, http.client.HTTPException):
                status, body = _get(self.http, "/v2/health/ready")
                if status == 200:
                    return
                reason = msgspec.json.decode(body)["error"]
                if (models := self.status()) and all(model.state == "failed" for model in models):
                    causes = "; ".join(f"{model.name}: {model.reason}" for model in models)
                    raise _failure(f"could load no model ({causes})", self._log)
            if time.monotonic() > deadline:
                raise _failure(f"was not ready after {timeout_s:.0f} s: {reason}", self._log)
            time.sleep(_POLL_S)
        raise _failure(f"exited with status {self.process.returncode}", self._log)


@contextlib.contextmanager
def launch(
    path: str | os.PathLike[str],
    *flags: str,
    overrides: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    wait_ready: bool = True,
    timeout_s: float = 600,
) -> Iterator[Server]:
    """Serves `path` until the block ends. `flags` go to `freshrank serve`, and `overrides` are its `--set` texts.

    The child holds one end of a socket and stops when ours closes, so it goes even if this process is killed.
    """
    deadline = time.monotonic() + timeout_s
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile("a+b") as log:
        command = [sys.executable, "-P", "-m", "freshrank", "serve", "--host=127.0.0.1"]
        command += [f"--{name}-port=0" for name in ("http", "grpc", "admin")]
        command += [f"--launcher-fd={theirs.fileno()}", *flags, *(f"--set={text}" for text in overrides)]
        process = subprocess.Popen(
            [*command, "--", os.fspath(path)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(env or {})},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C reaches only the launcher, which stops the server when it is ready to
        )
        try:
            theirs.close()
            addresses = _read_addresses(ours, process, log, timeout_s)
            server = Server(process, addresses["http"], addresses["grpc"], addresses["admin"], log)
            if wait_ready:
                server.wait_until_ready(deadline - time.monotonic())
            yield server
        finally:
            ours.close()
            _await_exit(process)


def _read_addresses(
    link: socket.socket, process: subprocess.Popen[bytes], log: IO[bytes], timeout_s: float
) -> dict[str, str]:
    link.settimeout(timeout_s)
    try:
        with link.makefile("rb") as stream:
            line = stream.readline()
    except TimeoutError:
        raise _failure(f"did not listen within {timeout_s:g} s", log) from None
    if not line:
        raise _failure(f"exited with status {_await_exit(process)}", log)
    return msgspec.json.decode(line, type=dict[str, str])


def _await_exit(process: subprocess.Popen[bytes]) -> int:
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_S)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def _get(address: str, path: str) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=_PROBE_TIMEOUT_S)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()


def _read(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")


def _failure(what: str, log: IO[bytes]) -> LaunchError:
    return LaunchError(f"the server {what}. Its log:\n{_read(log)[-_SHOWN_LOG_CHARACTERS:].rstrip()}")
