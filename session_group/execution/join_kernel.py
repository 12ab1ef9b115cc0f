"""The kernel that copies a request's bytes and adds, after them, the inputs that are filled from feature sets.

It is told what to do by three matrices. `sent` has a row for each input that was sent, `steps` one for each lookup of
an input's keys in a set, and `copies` one for each input that is filled. Inputs are numbered in that order, sent and
then filled, so that a later step can take its keys from an earlier one's result.
"""

from typing import Any

import numpy as np

from session_group import native
from session_group.execution.string_keys import xxh3
from session_group.features.sets import EPOCH, KEY_SLOTS, KEYS, UNKNOWN_COUNT, record_address
from session_group.native import BYTES, MATRIX, READ_BYTES, VECTOR, inlined, kernel
from session_group.tables import gil
from session_group.tables.keys import NO_ROW, find_row, prefetch_key
from session_group.tables.rows import HEAD
from session_group.tensors import Array

SENT_BYTES, SENT_STRINGS, SENT_KEPT = range(3)
SET, SOURCE, KEY_BYTES, COUNT, REFUSES, PADDING, PADDING_CODE, COPIES_END = range(8)  # KEY_BYTES is 0 for strings
GIVEN = 8  # for a step in a remote set, the address of its keys' rows and then of their records' addresses
OFFSET, ITEMS, ITEM_BYTES, FORM, FOR_UNKNOWN, FOR_PADDING, FILLERS_END = range(7)
NO_PADDING, NAMED_PADDING, USUAL_PADDING = range(3)  # the usual is 0, -1 or "", unless the set has that key
AS_STORED, TEXT, FP64_TO_32, INT32_TO_64, INT64_TO_32 = range(5)
NOT_GIVEN, TOO_SHORT, UNKNOWN_KEY, OUT_OF_RANGE = range(-4, 0)
DETAILS = 2  # `work` starts with what a failure was about, and then has each input's address, and each key's row

_UNKNOWN, _PADDED = 0, 1  # in place of a record's address
_SHORT_BYTES = 2**17


@inlined
def _place_sent(data: Array, sent: Array, target: int, places: Array) -> int:
    """Returns where the copy ends, or 0 if the data is too short."""
    at, end = native.address(data), native.address(data) + len(data)
    for number in range(len(sent)):
        places[number] = first = at
        at += sent[number, SENT_BYTES]
        for _ in range(sent[number, SENT_STRINGS]):
            if at + 4 > end:
                return 0
            at += 4 + (native.load32(at) & 0xFFFFFFFF)
        if at > end:
            return 0
        if sent[number, SENT_KEPT]:
            native.copy(target, first, at - first)
            target += at - first
    return target


@inlined
def _find_records(step: Array, version: Array, at: int, rows: Array, records: Array) -> int:
    """Returns the position of a key that is refused, -1, or `NOT_GIVEN`. Each loop prefetches for the next."""
    for i in range(len(rows)):
        if step[KEY_BYTES]:
            records[i] = native.load64(at) if step[KEY_BYTES] == 8 else native.load32(at)
            at += step[KEY_BYTES]
        else:
            size = native.load32(at) & 0xFFFFFFFF
            records[i], at = xxh3(at + 4, size), at + 4 + size
        prefetch_key(version[KEYS], version[KEY_SLOTS], records[i])
    given = step[GIVEN]
    if not (version[KEYS] or given):
        return NOT_GIVEN
    for i in range(len(rows)):
        code = records[i]
        padded = step[PADDING] == NAMED_PADDING and code == step[PADDING_CODE]
        if padded or given:
            rows[i] = NO_ROW if padded else native.load64(given + i * 8)
        else:
            rows[i] = find_row(version[KEYS], version[KEY_SLOTS], version[EPOCH], code)
        if rows[i] != NO_ROW:
            native.prefetch(version[HEAD] + rows[i] * 8)
        elif padded or (step[PADDING] == USUAL_PADDING and (code == step[PADDING_CODE] or code == -1)):
            records[i] = _PADDED
        else:
            records[i] = _UNKNOWN
            native.store64(version[UNKNOWN_COUNT], native.load64(version[UNKNOWN_COUNT]) + 1)
            if step[REFUSES]:
                return i
    for i in range(len(rows)):
        if rows[i] != NO_ROW:
            records[i] = native.load64(given + (len(rows) + i) * 8) if given else record_address(version, rows[i])
            native.prefetch(records[i])
            native.prefetch(records[i] + 64)
    return -1


@inlined
def _convert(form: int, at: int, size: int, target: int) -> Any:
    """Writes one item, and returns where it ends, or 0 if it does not fit."""
    if form == TEXT:
        while size and not native.load_byte_as_float(at + size - 1):
            size -= 1
        native.store32(target, size)
        native.copy(target + 4, at, size)
        return target + 4 + size
    if form == INT32_TO_64:
        native.store64(target, native.load32(at))
        return target + 8
    value = native.load64(at)
    if form == FP64_TO_32:
        native.store_float(target, np.float32(np.int64(value).view(np.float64)))
    elif -(2**31) <= value < 2**31:
        native.store32(target, value)
    else:
        return 0
    return target + 4


@inlined
def _copy_column(copy: Array, records: Array, fillers: int, target: int, work: Array) -> int:
    """Returns where the input ends, or 0 with the value that does not fit in `work`."""
    offset, size, form = copy[OFFSET], copy[ITEMS] * copy[ITEM_BYTES], copy[FORM]
    for record in records:
        if record <= _PADDED:
            start, stop = copy[FOR_UNKNOWN + record], copy[FOR_PADDING + record]
            native.copy(target, fillers + start, stop - start)
            target += stop - start
        elif form != AS_STORED:
            for at in range(record + offset, record + offset + size, copy[ITEM_BYTES]):
                target = _convert(form, at, copy[ITEM_BYTES], target)
                if not target:
                    work[1] = native.load64(at)
                    return 0
        elif size == 8:
            native.store64(target, native.load64(record + offset))
            target += 8
        else:
            native.copy(target, record + offset, size)
            target += size
    return target


@inlined
def _fill(sent: int, steps: Array, copies: Array, fillers: int, versions: Array, target: int, work: Array) -> int:
    first_row, number = DETAILS + sent + len(copies), 0
    for position in range(len(steps)):
        step = steps[position]
        rows, records = work[first_row : first_row + step[COUNT]], work[len(work) - step[COUNT] :]
        refused = _find_records(step, versions[step[SET]], work[DETAILS + step[SOURCE]], rows, records)
        if refused != -1:
            work[0], work[1] = position, refused
            return UNKNOWN_KEY if refused >= 0 else NOT_GIVEN
        while number < step[COPIES_END]:
            work[DETAILS + sent + number] = target
            target = _copy_column(copies[number], records, fillers, target, work)
            if not target:
                work[0] = number
                return OUT_OF_RANGE
            number += 1
        first_row += step[COUNT]
    return target


@kernel(READ_BYTES, MATRIX, MATRIX, MATRIX, READ_BYTES, MATRIX, BYTES, VECTOR, release_gil=False)
def join(
    data: Array, sent: Array, steps: Array, copies: Array, fillers: Array, versions: Array, out: Array, work: Array
) -> int:
    """Returns the bytes written, or a failure. `work` needs room at its end for the keys of the longest step."""
    target = _place_sent(data, sent, native.address(out), work[DETAILS:])
    if not target:
        return TOO_SHORT
    thread = gil.release_if(len(out) > _SHORT_BYTES)
    end: int = _fill(len(sent), steps, copies, native.address(fillers), versions, target, work)
    gil.restore(thread)
    return end if end < 0 else end - native.address(out)
