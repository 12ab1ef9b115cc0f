"""Stands in for a remote table while a model is planned: a few of its rows, repeated to its full shape.

The rewrites are compared with the original on these values, which need only be plausible. The repeats are mappings of
one piece of memory, so a table of any size costs little.
"""

import ctypes
import mmap
import os

import numpy as np

from session_group.errors import CapacityError
from session_group.machine import memory_file
from session_group.stored import Fetched
from session_group.tensors import Array

_SAMPLED_ROWS = 257  # a prime, so that ids which differ by a round number get different rows
_MAPPINGS = 16384  # for all tables together, well below the kernel's limit for a process
_MAP_FIXED = 0x10


def stand_in(table: Fetched, all_rows: int) -> Array:
    """`all_rows` counts the rows of every table that has one. A small table is read as it is."""
    rows = table.shape[0]
    if rows <= _SAMPLED_ROWS:
        return table.read()
    sample = table.take(np.linspace(0, rows - 1, _SAMPLED_ROWS).astype(np.int64))
    piece_rows = mmap.PAGESIZE * -(-min(rows, all_rows // _MAPPINGS + 1) // mmap.PAGESIZE)
    piece = np.resize(sample, (piece_rows, *table.shape[1:]))
    whole = np.frombuffer(mmap.mmap(-1, -(-rows // piece_rows) * piece.nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ), "u1")
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype = ctypes.c_void_p
    map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    with memory_file() as file:
        file.write(piece.data)
        file.flush()
        for at in range(whole.ctypes.data, whole.ctypes.data + len(whole), piece.nbytes):
            if map_at(at, piece.nbytes, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0) != at:
                raise CapacityError(f"a table of {rows} rows cannot be mapped: {os.strerror(ctypes.get_errno())}")
    return whole[: table.nbytes].view(table.dtype).reshape(table.shape)
