"""Reads the arrays of an `.npz` file. Nothing in it is ever unpickled."""

import math
import zlib
from tokenize import TokenError
from typing import IO
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

from session_group.tensors import Array, quote


def list_arrays(archive: ZipFile) -> dict[str, ZipInfo]:
    entries = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
    if not entries:
        raise ValueError("it is a zip archive with no arrays; save a workbook as CSV, and unpack other archives")
    return entries


def read_array(archive: ZipFile, entry: ZipInfo, share: float = 1) -> Array:
    """Reads the array, or only the first `share` of its rows. Raises ValueError."""
    try:
        with archive.open(entry) as file:
            array: Array = np.load(file) if share >= 1 else _first_rows(file, share)
        if array.dtype.names or array.size > entry.file_size:
            raise ValueError("it holds records or empty items")
    except (ValueError, RuntimeError, MemoryError, OverflowError, zlib.error, TokenError) as error:
        raise ValueError(
            f"array {quote(entry.filename[:-4])} cannot be read ({str(error).partition('.')[0]}); "
            "save one plain array for each input, and strings with dtype=str"
        ) from None
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _first_rows(file: IO[bytes], share: float) -> Array:
    """`np.load` cannot stop early, and the whole array may not fit in memory."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    kept, start = (int(shape[0] * share), *shape[1:]) if shape else (), file.tell()
    runs, data = math.prod(shape[1:]) if by_column else 1, bytearray()
    for run in range(runs):
        file.seek(start + run * math.prod(shape) // runs * dtype.itemsize)
        if not (part := file.read(math.prod(kept) // runs * dtype.itemsize)):
            break
        data += part
    return np.frombuffer(data, dtype).reshape(kept, order="F" if by_column else "C")
