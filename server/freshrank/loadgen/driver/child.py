"""Child processes that exchange Python objects with their parent, and end when it goes."""

import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import IO, Any, TypeAlias

Link: TypeAlias = "Connection[Any, Any]"


def spawn(module: str, log: IO[bytes] | None = None) -> tuple[subprocess.Popen[bytes], Link]:
    """The child has a session of its own, so that Ctrl-C reaches only the parent."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, Connection(ours.detach())


def link_to_parent() -> Link:
    return Connection(int(sys.argv[1]))
