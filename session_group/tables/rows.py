"""Kernels for copy-on-write rows.

`head[row]` packs (epoch, slot). A slot links to the entry that it replaced, and a reader at some epoch follows
those links while the entry is newer than it. A table is described to a kernel by one row of these columns.
"""

from typing import Any

from session_group import native
from session_group.native import BYTES, INT, READ_BYTES, READ_VECTOR, VECTOR, inlined, kernel
from session_group.tensors import Array

HEAD, SIZE, DIRECTORY, PREVIOUS, SHIFT, ROW_BYTES = range(6)
NUMBERED_HEADS = 8  # with no directory, for a remote or cached table: a head's address just tells the row's number
EMPTY = -1  # the head of a row that was never written
SLOT_MASK = 2**32 - 1
MAX_EPOCH = 2**31 - 1
_AHEAD = 8


@inlined
def _in_chunks(directory: int, shift: int, slot: int, size: int) -> Any:
    return native.load64(directory + (slot >> shift) * 8) + (slot & ((1 << shift) - 1)) * size


@inlined
def find_entry(head: int, previous: int, shift: int, epoch: int) -> Any:
    """A row's entry at `epoch`, given the address of its head. No other value of its table ever has that entry."""
    entry = native.load_acquire(head)
    while entry >> 32 > epoch:
        entry = native.load64(_in_chunks(previous, shift, entry & SLOT_MASK, 8))
    return entry


@inlined
def entry_address(entry: int, directory: int, shift: int, row_bytes: int) -> Any:
    return _in_chunks(directory, shift, entry & SLOT_MASK, row_bytes)


@inlined
def resolve(head: int, directory: int, previous: int, shift: int, row_bytes: int, epoch: int) -> Any:
    """The address of a row's values at `epoch`, given the address of its head."""
    return entry_address(find_entry(head, previous, shift, epoch), directory, shift, row_bytes)


@kernel(READ_VECTOR, INT, READ_VECTOR, BYTES)
def read_rows(table: Array, epoch: int, ids: Array, out: Array) -> None:
    size = table[ROW_BYTES]
    for i in range(len(ids)):
        row = resolve(table[HEAD] + ids[i] * 8, table[DIRECTORY], table[PREVIOUS], table[SHIFT], size, epoch)
        native.copy(native.address(out) + i * size, row, size)


@kernel(READ_VECTOR, INT, READ_VECTOR, READ_VECTOR, READ_BYTES, VECTOR)
def write_rows(table: Array, epoch: int, ids: Array, slots: Array, values: Array, replaced: Array) -> None:
    """The head is stored last and with release order, so a reader that sees it sees the link and the values."""
    size, shift = table[ROW_BYTES], table[SHIFT]
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            native.prefetch(table[HEAD] + ids[i + _AHEAD] * 8)
            native.prefetch(_in_chunks(table[DIRECTORY], shift, slots[i + _AHEAD], size))
            native.prefetch(_in_chunks(table[PREVIOUS], shift, slots[i + _AHEAD], 8))
        head = table[HEAD] + ids[i] * 8
        replaced[i] = native.load64(head)
        native.copy(_in_chunks(table[DIRECTORY], shift, slots[i], size), native.address(values) + i * size, size)
        native.store64(_in_chunks(table[PREVIOUS], shift, slots[i], 8), replaced[i])
        native.store_release(head, epoch << 32 | slots[i])


@kernel(VECTOR, READ_VECTOR, READ_VECTOR)
def restore_heads(head: Array, ids: Array, replaced: Array) -> None:
    for i in range(len(ids)):
        native.store_release(native.address(head) + ids[i] * 8, replaced[i])
