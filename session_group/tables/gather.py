"""The kernel that does all of a batch's lookups in one call.

Lookups are laid side by side in blocks, each of which becomes an input of the dense graph. A lookup can ask for
its rows' addresses instead of their values, with 0 for a row of zeros: that is how a GPU reads its own copy.
For a remote table it gets row numbers instead, with -1 for zeros, and its caller then supplies the addresses.
"""

from session_group import native
from session_group.native import BYTES, INT, MATRIX, VECTOR, inlined, kernel
from session_group.tables import gil
from session_group.tables.formats import HALF, PLAIN
from session_group.tables.rows import DIRECTORY, HEAD, NUMBERED_HEADS, PREVIOUS, ROW_BYTES, SHIFT, SIZE, resolve
from session_group.tensors import Array

# A lookup's columns. FALLBACK is the row for unknown ids, REFUSE or ZEROS. FORM is a row format's code or ADDRESSES.
# SUPPLIED is where the addresses of a remote table's rows are. The kernel fills in the last two, which count its ids.
TABLE, SOURCE, ID_BYTES, PER_ROW, BLOCK, OFFSET, FALLBACK, FORM, ITEM_BYTES, SUPPLIED, COUNT, UNKNOWN = range(12)
REFUSE, ZEROS = -1, -2
ADDRESSES = -1
# A source of ids.
ADDRESS, LENGTH = range(2)
# A block. The kernel fills in the last two.
STRIDE, START, ROWS = range(3)
# What the kernel returns.
DONE, NEEDS_ROOM, UNKNOWN_ID, WRONG_SHAPE = range(4)
TILE = 32  # ids of each lookup that are fetched together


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


@inlined
def _find_heads(table: Array, lookup: Array, ids: int, count: int, tile: Array, detail: Array) -> int:
    """Fills `tile` with the addresses of the ids' heads. Returns how many are unknown, or -1 if one is refused."""
    heads, size, id_bytes, unknown = table[HEAD], table[SIZE], lookup[ID_BYTES], 0
    for i in range(count):
        given = native.load64(ids + i * 8) if id_bytes == 8 else native.load32(ids + i * 4)
        row = given + size if given < 0 else given
        if not 0 <= row < size:
            row = lookup[FALLBACK]
            if row == REFUSE or row >= size:
                detail[1] = given
                return -1
            unknown += 1
        tile[i] = 0 if row == ZEROS else heads + row * 8
        native.prefetch(tile[i])
    return unknown


@inlined
def _find_rows(table: Array, epoch: int, form: int, count: int, tile: Array) -> None:
    """Replaces the address of each head by that of its row."""
    directory, previous, shift, row_bytes = table[DIRECTORY], table[PREVIOUS], table[SHIFT], table[ROW_BYTES]
    for i in range(count):
        if tile[i]:
            tile[i] = row = resolve(tile[i], directory, previous, shift, row_bytes, epoch)
            if form != ADDRESSES:
                for line in range(row & -64, row + min(row_bytes, 256), 64):  # the processor foresees the rest
                    native.prefetch(line)


@inlined
def _find_remote_rows(supplied: int, first: int, count: int, tile: Array) -> None:
    for i in range(count):
        tile[i] = native.load64(supplied + (first + i) * 8) if supplied else (tile[i] - NUMBERED_HEADS) >> 3


@inlined
def _write_rows(lookup: Array, out: int, stride: int, first: int, count: int, tile: Array) -> None:
    form, size, per_row = lookup[FORM], lookup[ITEM_BYTES], lookup[PER_ROW]
    row, place = first // per_row, first % per_row
    target, left = out + lookup[OFFSET] + row * stride + place * size, per_row - place
    for i in range(count):
        if form == ADDRESSES:
            native.store64(target, tile[i])
        else:
            _write_values(target, tile[i], form, size)
        target, left = target + size, left - 1
        if not left:
            target, left = target + stride - per_row * size, per_row


@kernel(MATRIX, INT, MATRIX, MATRIX, MATRIX, BYTES, MATRIX, INT, VECTOR, release_gil=False)
def gather(
    tables: Array,
    epoch: int,
    lookups: Array,
    sources: Array,
    blocks: Array,
    out: Array,
    tiles: Array,
    short_bytes: int,
    detail: Array,
) -> int:
    """`tiles` is room for `TILE` numbers for each lookup. The GIL is released to write more than `short_bytes`.

    `detail` is (unknown ids) when done, (bytes) when `out` is too small, and else (lookup, id).
    """
    needed = longest = 0
    for k in range(len(lookups)):
        lookup, block = lookups[k], blocks[lookups[k, BLOCK]]
        count = sources[lookup[SOURCE], LENGTH] >> (3 if lookup[ID_BYTES] == 8 else 2)
        if lookup[OFFSET] == 0:
            block[START], block[ROWS] = needed, count // lookup[PER_ROW]
            needed += native.aligned(block[ROWS] * block[STRIDE])
        if count != block[ROWS] * lookup[PER_ROW]:
            detail[0] = k
            return WRONG_SHAPE
        lookup[COUNT], lookup[UNKNOWN], longest = count, 0, max(longest, count)
    if needed > len(out):
        detail[0] = needed
        return NEEDS_ROOM

    # Each pass covers a tile of every lookup, so that the cache misses of the heads, and then of the rows, overlap.
    thread, detail[0] = gil.release_if(needed > short_bytes), 0
    for first in range(0, longest, TILE):
        for k in range(len(lookups)):
            lookup = lookups[k]
            ids, count = sources[lookup[SOURCE], ADDRESS] + first * lookup[ID_BYTES], min(TILE, lookup[COUNT] - first)
            unknown = _find_heads(tables[lookup[TABLE]], lookup, ids, count, tiles[k], detail)
            if unknown < 0:
                detail[0] = k
                gil.restore(thread)
                return UNKNOWN_ID
            lookup[UNKNOWN] += unknown
            detail[0] += unknown
        for k in range(len(lookups)):
            lookup, count = lookups[k], min(TILE, lookups[k, COUNT] - first)
            if tables[lookup[TABLE], DIRECTORY]:
                _find_rows(tables[lookup[TABLE]], epoch, lookup[FORM], count, tiles[k])
            else:
                _find_remote_rows(lookup[SUPPLIED], first, count, tiles[k])
        for k in range(len(lookups)):
            block, count = blocks[lookups[k, BLOCK]], min(TILE, lookups[k, COUNT] - first)
            _write_rows(lookups[k], native.address(out) + block[START], block[STRIDE], first, count, tiles[k])
    gil.restore(thread)
    return DONE
