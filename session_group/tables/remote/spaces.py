"""What a remote store holds for each table and vocabulary, and how it is asked.

Every stored value starts with a stamp of 8 bytes. A row's value follows it, in the export's own type. Keys are spread
over a fixed number of buckets, all of which exist, so that a key which is not there differs from one that was lost. A
bucket has three int64 for each key: its code, its row or `NO_ROW` once removed, and its stamp. The bucket's own stamp
is that of the keys which it lacks.
"""

from typing import NamedTuple, Protocol

import numpy as np

from session_group.delta import TensorType
from session_group.tables.formats import PLAIN, RowFormat
from session_group.tensors import DTYPES, Array

STAMP_BYTES = 8
BUCKET_CODE, BUCKET_ROW, BUCKET_STAMP = range(3)
KEY_FORMAT = RowFormat(PLAIN, TensorType(DTYPES["INT64"], ()))


class Space(NamedTuple):
    name: str
    format: RowFormat  # in memory
    buckets: int = 0  # only a vocabulary has any

    @property
    def stored_bytes(self) -> int:
        return RowFormat(PLAIN, self.format.row).row_bytes


class RemoteBase(Protocol):
    """The base of one model's tables, which moves forward while it is read. Any thread may use it."""

    store_name: str

    def get(self, spaces: Array, numbers: Array, floor: int, deadline: float) -> tuple[Array, list[bytes]]:
        """The values of some rows and buckets, in any order, and for each its place among those asked for.

        Raises RemoteError if one is missing, if they may be older than version `floor`, or at the deadline.
        """


def bucket_of(codes: Array, buckets: Array | int) -> Array:
    mixed = codes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.asarray((mixed >> np.uint64(33)).astype(np.int64) % buckets)
