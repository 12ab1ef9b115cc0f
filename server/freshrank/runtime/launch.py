"""Runs `freshrank serve` as a child process on free loopback ports."""

import contextlib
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

from freshrank.runtime.launcher_link import LauncherEnd
from freshrank.service.status import ModelStatus
from session_group.errors import FreshrankError

STOP_TIMEOUT_S = 30
_POLL_S = 0.02
_PROBE_TIMEOUT_S = 30
_SHOWN_LOG_CHARACTERS = 8000
_ACCESS_VARIABLES = ("FRESHRANK_TOKEN", "FRESHRANK_ADMIN_TOKEN", "FRESHRANK_TLS_")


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
    _link: LauncherEnd

    @property
    def pid(self) -> int:
        return self.process.pid

    def log(self) -> str:
        """All that the server and its gateways have written so far."""
        return _read(self._log)

    def status(self) -> list[ModelStatus]:
        return self._link.report(_PROBE_TIMEOUT_S).models

    def wait_until_ready(self, timeout_s: float) -> None:
        """Fails early if the server exits or every model has failed."""
        deadline, reason = time.monotonic() + timeout_s, "it has not answered"
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                report = self._link.report(_PROBE_TIMEOUT_S)
                if report.why_not_ready is None:
                    return
                reason = report.why_not_ready
                if (models := report.models) and all(model.state == "failed" for model in models):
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
    It takes tokens and TLS only from `flags` and `env`: those in our own environment are meant for another server.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(_ACCESS_VARIABLES)}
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
            env={**inherited, **(env or {})},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C reaches only the launcher, which stops the server when it is ready to
        )
        try:
            theirs.close()
            addresses = _read_addresses(link := LauncherEnd(ours), process, log, timeout_s)
            server = Server(process, addresses["http"], addresses["grpc"], addresses["admin"], log, link)
            if wait_ready:
                server.wait_until_ready(deadline - time.monotonic())
            yield server
        finally:
            ours.close()
            _await_exit(process)


def _read_addresses(
    link: LauncherEnd, process: subprocess.Popen[bytes], log: IO[bytes], timeout_s: float
) -> dict[str, str]:
    try:
        return link.addresses(timeout_s)
    except TimeoutError:
        raise _failure(f"did not listen within {timeout_s:g} s", log) from None
    except OSError:
        raise _failure(f"exited with status {_await_exit(process)}", log) from None


def _await_exit(process: subprocess.Popen[bytes]) -> int:
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_S)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def _read(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")


def _failure(what: str, log: IO[bytes]) -> LaunchError:
    return LaunchError(f"the server {what}. Its log:\n{_read(log)[-_SHOWN_LOG_CHARACTERS:].rstrip()}")
