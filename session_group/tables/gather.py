"""The kernel that does all of a batch's lookups in one call.

Lookups are laid side by side in blocks, each of which becomes an input of the dense graph. A lookup can ask for
its rows' addresses instead of their values, with 0 for a row of zeros: that is how a GPU reads its own copy.
"""

import numpy as np

from session_group import native
from session_group.native import BYTES, INT, MATRIX, VECTOR, inlined, kernel
from session_group.tables.formats import HALF, PLAIN
from session_group.tables.rows import DIRECTORY, HEAD, PREVIOUS, ROW_BYTES, SHIFT, SIZE, resolve
from session_group.tensors import Array

# A lookup's columns. FALLBACK is the row for unknown ids, REFUSE or ZEROS. FORM is a row format's code or ADDRESSES.
TABLE, SOURCE, ID_BYTES, PER_ROW, BLOCK, OFFSET, FALLBACK, FORM, ITEM_BYTES = range(9)
REFUSE, ZEROS = -1, -2
ADDRESSES = -1
# A source of ids.
ADDRESS, LENGTH = range(2)
# A block. The kernel fills in the last two.
STRIDE, START, ROWS = range(3)
# What the kernel returns.
DONE, NEEDS_ROOM, UNKNOWN_ID, WRONG_SHAPE = range(4)
_TILE = 256


@inlined
def _write_values(target: int, row: int, form: int, size: int) -> None:
    if not row:
        native.clear(target, size)
    elif form == PLAIN:
        # A copy of a size known to the compiler is a few moves, and no call.
        if size == 4:
            native.copy(target, row, 4)
        elif 32 <= size <= 256:
            for start in range(0, size - 32, 32):
                native.copy(target + start, row + start, 32)
            native.copy(target + size - 32, row + size - 32, 32)
        else:
            native.copy(target, row, size)
    elif form == HALF:
        for column in range(size // 4):
            native.store_float(target + column * 4, native.load_half(row + column * 2))
    else:
        scale = native.load_float(row)
        for column in range(size // 4):
            native.store_float(target + column * 4, native.load_byte_as_float(row + 4 + column) * scale)


@kernel(MATRIX, INT, MATRIX, MATRIX, MATRIX, BYTES, VECTOR, VECTOR)
def gather(
    tables: Array,
    epoch: int,
    lookups: Array,
    sources: Array,
    blocks: Array,
    out: Array,
    unknown: Array,
    detail: Array,
) -> int:
    """`unknown` gets each lookup's count of unknown ids.

    `detail` is (their sum) when done, (bytes) when `out` is too small, and else (lookup, id).
    """
    needed = 0
    for k in range(len(lookups)):
        lookup, block = lookups[k], blocks[lookups[k, BLOCK]]
        count = sources[lookup[SOURCE], LENGTH] // lookup[ID_BYTES]
        if lookup[OFFSET] == 0:
            block[START], block[ROWS] = needed, count // lookup[PER_ROW]
            needed += native.aligned(block[ROWS] * block[STRIDE])
        if count != block[ROWS] * lookup[PER_ROW]:
            detail[0] = k
            return WRONG_SHAPE
    if needed > len(out):
        detail[0] = needed
        return NEEDS_ROOM

    # Three passes over a tile, so that the cache misses of its heads, and then of its rows, overlap.
    tile, total = np.empty(_TILE, np.int64), 0
    for k in range(len(lookups)):
        lookup, block, table = lookups[k], blocks[lookups[k, BLOCK]], tables[lookups[k, TABLE]]
        heads, size, row_bytes = table[HEAD], table[SIZE], table[ROW_BYTES]
        directory, previous, shift = table[DIRECTORY], table[PREVIOUS], table[SHIFT]
        ids, id_bytes, per_row = sources[lookup[SOURCE], ADDRESS], lookup[ID_BYTES], lookup[PER_ROW]
        form, item_bytes = lookup[FORM], lookup[ITEM_BYTES]
        target, left = native.address(out) + block[START] + lookup[OFFSET], per_row
        unknown[k] = 0
        for first in range(0, block[ROWS] * per_row, _TILE):
            count = min(_TILE, block[ROWS] * per_row - first)
            for i in range(count):
                at = ids + (first + i) * id_bytes
                given = native.load64(at) if id_bytes == 8 else native.load32(at)
                row = given + size if given < 0 else given
                if not 0 <= row < size:
                    row = lookup[FALLBACK]
                    if row == REFUSE or row >= size:
                        detail[0], detail[1] = k, given
                        return UNKNOWN_ID
                    unknown[k] += 1
                tile[i] = 0 if row == ZEROS else heads + row * 8
                native.prefetch(tile[i])
            for i in range(count):
                if tile[i]:
                    tile[i] = resolve(tile[i], directory, previous, shift, row_bytes, epoch)
                    if form != ADDRESSES:
                        native.prefetch(tile[i])
                        native.prefetch(tile[i] + row_bytes - 1)
            for i in range(count):
                if form == ADDRESSES:
                    native.store64(target, tile[i])
                else:
                    _write_values(target, tile[i], form, item_bytes)
                target, left = target + item_bytes, left - 1
                if not left:
                    target, left = target + block[STRIDE] - per_row * item_bytes, per_row
        total += unknown[k]
    detail[0] = total
    return DONE
