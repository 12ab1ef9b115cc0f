"""Memory that one gateway shares with the processor, so that a request's bytes need not cross their socket.

A block belongs to a call from when the gateway sends it until the gateway gets its outcome. So the processor must
copy whatever it keeps beyond that.
"""

import mmap
from typing import BinaryIO

from msgspec.structs import replace

from freshrank.service.interface import Call
from session_group.machine import memory_file

BLOCK_BYTES, BLOCKS = 2**17, 256  # only the pages that have been written take memory
_LEAST_BYTES = 2**12  # less than this is cheaper to send


def create_request_memory() -> BinaryIO:
    """The file that both sides open. It may then be closed."""
    file = memory_file()
    file.truncate(BLOCK_BYTES * BLOCKS)
    return file


class RequestMemory:
    """It stays mapped while any view of it is in use, whatever becomes of the other side."""

    def __init__(self, descriptor: int) -> None:
        self._view = memoryview(mmap.mmap(descriptor, BLOCK_BYTES * BLOCKS))
        self._free = [block * BLOCK_BYTES for block in reversed(range(BLOCKS))]
        self._taken: dict[int, int] = {}  # by ticket

    def put(self, call: Call) -> Call:
        """What the gateway is to send: a copy without the data, or the call itself if no block suits it."""
        if not (self._free and _LEAST_BYTES <= len(call.data) <= BLOCK_BYTES):
            return call
        start = self._taken[call.ticket] = self._free.pop()
        self._view[start : (stop := start + len(call.data))] = call.data
        return replace(call, data=b"", span=(start, stop))

    def free(self, ticket: int) -> None:
        if (start := self._taken.pop(ticket, None)) is not None:
            self._free.append(start)

    def lend(self, calls: list[Call]) -> None:
        """Gives the calls that the processor has received a view of their data."""
        for call in calls:
            if call.span:
                call.data = self._view[call.span[0] : call.span[1]]  # type: ignore[assignment]
