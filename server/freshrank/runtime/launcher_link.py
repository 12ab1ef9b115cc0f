"""The socket between `launch` and the server that it started. It needs no certificate or token, as the ports may.

The server's first line is its addresses. Then it answers each line, a number, with a `Report` of that number.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable

import msgspec
from msgspec import Struct

from freshrank.service.status import ModelStatus


class Report(Struct):
    number: int
    why_not_ready: str | None
    models: list[ModelStatus]


class LauncherEnd:
    """Threads may share it. Its calls raise OSError if the server has gone or does not answer in time."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._unread = b""
        self._asked = 0
        self._lock = threading.Lock()

    def addresses(self, timeout_s: float) -> dict[str, str]:
        self._link.settimeout(timeout_s)
        return msgspec.json.decode(self._line(), type=dict[str, str])

    def report(self, timeout_s: float) -> Report:
        with self._lock:
            self._asked += 1
            self._link.settimeout(timeout_s)
            self._link.sendall(b"%d\n" % self._asked)
            while (report := msgspec.json.decode(self._line(), type=Report)).number != self._asked:
                pass  # the late answer to a question that timed out
            return report

    def _line(self) -> bytes:
        while b"\n" not in self._unread:
            if not (data := self._link.recv(2**20)):
                raise ConnectionResetError("the server has exited")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line


async def answer_launcher(
    link: socket.socket,
    addresses: dict[str, str],
    why_not_ready: Callable[[], str | None],
    status: Callable[[], list[ModelStatus]],
) -> None:
    """Returns when the launcher hangs up."""
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_unix_connection(sock=link)
        with contextlib.closing(writer):
            writer.write(msgspec.json.encode(addresses) + b"\n")
            while (line := await reader.readline()) and not writer.is_closing():
                writer.write(msgspec.json.encode(Report(int(line), why_not_ready(), status())) + b"\n")
