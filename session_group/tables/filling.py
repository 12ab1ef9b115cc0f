"""Copies whole tables into a new pool. It goes in pieces, so that a table far larger than memory can pass through."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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


class Filling(NamedTuple):
    source: Stored | Array
    format: RowFormat
    heads: Array


def fill_pool(pool: Pool, tables: Sequence[Filling], on_disk: bool, threads: int) -> int:
    """Returns how many values are bad. Most of the time goes on page faults, which threads can share."""
    *first_slots, total = accumulate((table.source.shape[0] for table in tables), initial=0)
    memory = pool.first_rows(total)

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
    for table, first_slot in zip(tables, first_slots, strict=True):
        rows = table.source.shape[0]
        starts = range(0, rows, max(1, _PIECE_BYTES * rows // table.source.nbytes))
        tasks += [(table, first_slot, starts[n : n + _PIECES_A_TASK]) for n in range(0, len(starts), _PIECES_A_TASK)]
    if threads == 1 or memory.nbytes < _PIECE_BYTES * _PIECES_A_TASK:
        return sum(copy(*task) for task in tasks)
    with ThreadPoolExecutor(threads, "load") as workers:
        return sum(workers.map(copy, *zip(*tasks, strict=True)))
