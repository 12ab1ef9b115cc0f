"""The server's end of its link to `launch`. The link needs no certificate or token, as the ports may.

The server's first message is its addresses. Then it answers each number that it is sent with a `Report`.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from freshrank.service.status import ModelStatus


class Report(NamedTuple):
    number: int
    why_not_ready: str | None
    models: list[ModelStatus]


async def answer_launcher(
    link: socket.socket,
    addresses: dict[str, str],
    why_not_ready: Callable[[], str | None],
    status: Callable[[], list[ModelStatus]],
) -> None:
    """Returns when the launcher hangs up."""
    launcher = Connection(os.dup(link.fileno()))
    with suppress(EOFError, OSError):
        try:
            launcher.send(addresses)
            while True:
                number = await asyncio.to_thread(launcher.recv)
                await asyncio.to_thread(launcher.send, Report(number, why_not_ready(), status()))
        finally:
            link.shutdown(socket.SHUT_RDWR)  # frees the waiting thread when the task is cancelled
