"""Child processes that exchange Python objects with their parent over a private socket, and end when it closes."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeAlias

Link: TypeAlias = "Connection[Any, Any]"

ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # NumPy would start a thread for each core
_LINK_FLAG = "--launcher-fd="
_STANDARD_ERROR = 2


class Child(subprocess.Popen[bytes]):
    """Runs `python -m PROGRAM ARGUMENTS`. Leaving a `with` block stops it.

    Args:
        env: Its whole environment; by default ours.
        keep_log: Keep what it prints for `log`. Otherwise that goes to our standard error.
        fds: Other descriptors that it inherits.
        grace_s: How long it has to exit once its link closes. Then it is killed.
    """

    def __init__(
        self,
        program: str,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        keep_log: bool = False,
        fds: Sequence[int] = (),
        grace_s: float = 0,
    ) -> None:
        self._grace_s = grace_s
        self._log = tempfile.TemporaryFile("a+b") if keep_log else None  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with ours, theirs:
            super().__init__(
                [sys.executable, "-P", "-m", *program.split(), f"{_LINK_FLAG}{theirs.fileno()}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log or _STANDARD_ERROR,
                stderr=self._log,
                env=env,
                pass_fds=[theirs.fileno(), *fds],
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order
            )
            self.link: Link = Connection(ours.detach())

    def receive(self, timeout_s: float) -> Any:
        """Raises TimeoutError if nothing comes in time, and another OSError if the child has gone."""
        if not self.link.poll(timeout_s):
            raise TimeoutError
        try:
            return self.link.recv()
        except EOFError:
            raise ConnectionResetError("the process has exited") from None

    def log(self, last_bytes: int = sys.maxsize) -> str:
        assert self._log
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, max(0, size - last_bytes)).decode(errors="replace")

    def stop(self) -> int:
        """Returns its exit status. The log can still be read."""
        self.link.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.wait(self._grace_s)
        finally:
            if self.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
        return self.wait()

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._log:
            self._log.close()


def link_to_parent() -> Link:
    """The child's end of the link."""
    return Connection(int(sys.argv[1].removeprefix(_LINK_FLAG)))


def listen(link: Link, on_close: Callable[[], object] = lambda: os._exit(0)) -> SimpleQueue[Any]:
    """Queues the parent's messages on a thread, so that a child in the middle of a job still notices the parent go."""
    messages = SimpleQueue[Any]()

    def receive() -> None:
        with suppress(EOFError, OSError):
            while True:
                messages.put(link.recv())
        on_close()

    threading.Thread(target=receive, name="parent", daemon=True).start()
    return messages
