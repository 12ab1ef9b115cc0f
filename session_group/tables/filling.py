"""Copies whole tables into a new pool. It goes in pieces, so that a table far larger than memory can pass through."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from session_group.delta import count_bad_values
from session_group.stored import Stored
from session_group.tables.disk import unmap
from session_group.tables.formats import RowFormat
from session_group.tables.pool import Pool
from session_group.tensors import Array

FIRST_EPOCH = 1
_PIECE_BYTES = 2**20
_PIECES_A_TASK = 16  # so that threads seldom fault on the same huge page
_LARGE_LOAD = threading.Lock()


class Filling(NamedTuple):
    source: Stored | Array
    format: RowFormat
    heads: Array


def fill_pool(pool: Pool, tables: Sequence[Filling], on_disk: bool, threads: int) -> int:
    """Returns how many values are bad. Most of the time goes on page faults, which threads can share."""
    *first_slots, total = accumulate((table.source.shape[0] for table in tables), initial=0)
    # Memory shows as used only once it is touched, so two large loads at once could both pass the check for room.
    large = not on_disk and total * pool.row_bytes >= _PIECE_BYTES * _PIECES_A_TASK
    with _LARGE_LOAD if large else nullcontext():
        return _fill(pool, pool.first_rows(total), zip(tables, first_slots, strict=True), on_disk, threads * large)


def _fill(pool: Pool, memory: Array, places: Iterable[tuple[Filling, int]], on_disk: bool, threads: int) -> int:
    def copy(table: Filling, first_slot: int, starts: range) -> int:
        source, bad = table.source, 0
        for start in starts:
            count, slot = min(starts.step, source.shape[0] - start), first_slot + start
            values = source.rows(start, count).read() if isinstance(source, Stored) else source[start : start + count]
            bad += count_bad_values(values)
            target = memory[slot * pool.row_bytes : (slot + count) * pool.row_bytes]
            target[:] = table.format.encode(values).reshape(-1)
            pool.mirror_first_rows(slot, target)
            if on_disk:
                unmap(target)
            table.heads[start : start + count] = np.arange(slot, slot + count) | FIRST_EPOCH << 32
        return bad

    tasks = []
    for table, first_slot in places:
        rows = table.source.shape[0]
        starts = range(0, rows, max(1, _PIECE_BYTES * rows // table.source.nbytes))
        tasks += [(table, first_slot, starts[n : n + _PIECES_A_TASK]) for n in range(0, len(starts), _PIECES_A_TASK)]
    if threads <= 1:
        return sum(copy(*task) for task in tasks)
    with ThreadPoolExecutor(threads, "load") as workers:
        return sum(workers.map(copy, *zip(*tasks, strict=True)))
