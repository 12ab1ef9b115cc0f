"""Memory that is a mapped file on local disk. The files have no names, so nothing is ever left behind."""

import mmap
import os
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np

from session_group import native
from session_group.errors import CapacityError
from session_group.native import INT, READ_VECTOR, kernel
from session_group.tensors import Array

_PAGE = mmap.PAGESIZE
_WILL_NEED = mmap.MADV_WILLNEED
_HEADROOM_BYTES = 64 * 2**20
_QUIET_BATCHES = 16


class Disk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.used_bytes = 0

    def check(self, size: int, what: str) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            free = max(0, shutil.disk_usage(self._folder).free - _HEADROOM_BYTES)
        except OSError as error:
            raise CapacityError(f"{what}: the state folder {self._folder} cannot be used: {error.strerror}") from None
        if size > free:
            raise CapacityError(f"{what}: {size} bytes are needed in {self._folder}, and {free} are free")

    def allocate(self, size: int, what: str, touch: bool = True) -> Array:
        """Zeroed bytes. The space is reserved first, since a write to a hole on a full disk kills the process."""
        self.check(size, what)
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                os.posix_fallocate(file.fileno(), 0, max(size, 1))
                mapping = mmap.mmap(file.fileno(), max(size, 1))
        except OSError as error:
            raise CapacityError(f"{what}: {size} bytes are needed in {self._folder}: {error.strerror}") from None
        mapping.madvise(mmap.MADV_RANDOM)  # or each miss would read its neighbours too
        self.used_bytes += size
        return np.frombuffer(mapping, np.uint8, size)

    def release(self, array: Array) -> None:
        self.used_bytes -= array.nbytes


def unmap(array: Array) -> None:
    """Leaves an array's pages to the page cache, from which they are mapped again when they are read."""
    _advise(np.array([array.ctypes.data]), array.nbytes, mmap.MADV_DONTNEED)


class ReadAhead:
    """Asks for all of a batch's pages at once, so that the disk works on them together. Used by one thread.

    Asking costs a system call a row, so it stops while this thread's batches find everything in the page cache.
    """

    def __init__(self) -> None:
        self._blocks = self._quiet = 0

    def is_wanted(self) -> bool:
        blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        self._quiet = self._quiet + 1 if blocks == self._blocks else 0
        self._blocks = blocks
        return self._quiet < _QUIET_BATCHES

    @staticmethod
    def ask(addresses: Array, size: int) -> None:
        _advise(np.unique(addresses), size, _WILL_NEED)


@kernel(READ_VECTOR, INT, INT)
def _advise(addresses: Array, size: int, advice: int) -> None:
    for address in addresses:
        if address:
            native.madvise(address & -_PAGE, (address & (_PAGE - 1)) + size, advice)
