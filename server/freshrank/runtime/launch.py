"""Runs `freshrank serve` as a child process on free loopback ports."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from freshrank.runtime.child import Child
from freshrank.runtime.launcher_link import Report
from freshrank.service.status import ModelStatus
from session_group.errors import FreshrankError

STOP_TIMEOUT_S = 30
_POLL_S = 0.02
_PROBE_TIMEOUT_S = 30
_SHOWN_LOG_BYTES = 8000
_ACCESS_VARIABLES = ("FRESHRANK_TOKEN", "FRESHRANK_ADMIN_TOKEN", "FRESHRANK_TLS_")


class LaunchError(FreshrankError):
    """The server did not start or did not turn ready. The text ends with its log."""


class Server:
    """A running child. Each address is `host:port`. Threads may share it."""

    def __init__(self, process: Child, addresses: Mapping[str, str]) -> None:
        self.process, self.pid = process, process.pid
        self.http, self.grpc, self.admin = addresses["http"], addresses["grpc"], addresses["admin"]
        self._asked, self._lock = 0, threading.Lock()

    def log(self) -> str:
        """All that the server and its gateways have written so far."""
        return self.process.log()

    def status(self) -> list[ModelStatus]:
        return self.report().models

    def report(self) -> Report:
        """Raises OSError if the server has gone or does not answer in time."""
        with self._lock:
            self._asked += 1
            self.process.link.send(self._asked)
            while True:  # passes over late answers to questions that timed out
                report: Report = self.process.receive(_PROBE_TIMEOUT_S)
                if report.number == self._asked:
                    return report

    def wait_until_ready(self, timeout_s: float) -> None:
        """Fails early if the server exits or every model has failed."""
        deadline, reason = time.monotonic() + timeout_s, "it has not answered"
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                report = self.report()
                if report.why_not_ready is None:
                    return
                reason = report.why_not_ready
                if (models := report.models) and all(model.state == "failed" for model in models):
                    causes = "; ".join(f"{model.name}: {model.reason}" for model in models)
                    raise _failure(f"could load no model ({causes})", self.process)
            if time.monotonic() > deadline:
                raise _failure(f"was not ready after {timeout_s:.0f} s: {reason}", self.process)
            time.sleep(_POLL_S)
        raise _failure(f"exited with status {self.process.returncode}", self.process)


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
    arguments = ["--host=127.0.0.1", *(f"--{name}-port=0" for name in ("http", "grpc", "admin")), *flags]
    arguments += [*(f"--set={text}" for text in overrides), "--", os.fspath(path)]
    env = {**inherited, **(env or {})}
    with Child("freshrank serve", *arguments, env=env, keep_log=True, grace_s=STOP_TIMEOUT_S) as process:
        try:
            server = Server(process, process.receive(timeout_s))
        except TimeoutError:
            raise _failure(f"did not listen within {timeout_s:g} s", process) from None
        except OSError:
            raise _failure(f"exited with status {process.stop()}", process) from None
        if wait_ready:
            server.wait_until_ready(deadline - time.monotonic())
        yield server


def _failure(what: str, process: Child) -> LaunchError:
    return LaunchError(f"the server {what}. Its log:\n{process.log(_SHOWN_LOG_BYTES).rstrip()}")
