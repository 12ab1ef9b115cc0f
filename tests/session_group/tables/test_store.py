"""Versions of rows and keys, under concurrent reads."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from session_group.delta import Delta, Keys, Rows, TensorType, Vocabulary
from session_group.errors import DeltaError, NotFoundError
from session_group.tables.budget import Budget
from session_group.tables.formats import PLAIN, RowFormat
from session_group.tables.keys import NO_ROW, KeyMap, rows_of
from session_group.tables.rows import read_rows
from session_group.tables.store import Memory, Store, Table
from session_group.tables.tiers import Home
from tests.support.calls import call, until
from tests.support.models import echo

ROWS = 3000
EVERY = {"id": np.arange(ROWS)}


def filled(value, gain=None):
    rows = Rows(np.arange(ROWS), np.full((ROWS, 4), value, np.float32), ROWS)
    return Delta({"table": rows}, {"gain": np.full(4, value if gain is None else gain, np.float32)})


def test_a_request_sees_one_version_whole_while_deltas_land_and_abort(serve):
    group = serve(echo(ROWS), sessions=2, max_batch_rows=512, max_score_drift=10**4, max_queue_s=30)
    group.apply(2, 1, filled(2))
    done, seen = threading.Event(), set()

    def read():
        while not done.is_set():
            answer = call(group.submit, EVERY)
            seen.add(answer.version)
            assert all((values == answer.version).all() for values in answer.values())

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            until(lambda: seen)
            for number in range(3, 120):
                if number % 4 == 0:
                    with pytest.raises(DeltaError, match="max_score_drift"):
                        group.apply(number, number - 1, filled(10**6))
                group.apply(number, number - 1, filled(number))
                group.retain(())
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [None, None]
    assert len(seen) > 1


def test_slots_are_reused_so_memory_levels_off(serve):
    group = serve(echo(ROWS), max_score_drift=10**4)
    before = group.table_bytes
    for number in range(2, 60):
        with pytest.raises(DeltaError):
            group.apply(number, number - 1, filled(10**6, gain=1))
        group.apply(number, number - 1, filled(number, gain=1))
        group.retain([number - 1])
    assert group.table_bytes == before
    assert call(group.submit, EVERY, version=58)["rows"].max() == 58
    with pytest.raises(NotFoundError):
        call(group.submit, EVERY, version=57)


def test_keys_that_come_and_go_do_not_fill_the_map(serve):
    vocabulary = Vocabulary(("id",), "int64", np.arange(10), np.arange(10))
    group = serve(echo(), vocabularies={"id": vocabulary})
    for number in range(2, 200):
        old = np.arange(10) + (number - 2) * 2**40
        group.apply(number, number - 1, Delta(keys={"id": Keys(old + 2**40, np.arange(10)[::-1].copy(), old)}))
        group.retain([number - 1])
        if number == 20:
            settled = group.table_bytes
    assert group.table_bytes <= settled + 4096
    assert call(group.submit, {"id": old[:1] + 2**40})["rows"][0, 0] == 36
    assert call(group.submit, {"id": old[:1]}, version=198)["rows"][0, 0] == 36


def test_a_delta_refused_before_it_is_written_frees_no_row_of_a_retained_version(serve):
    group = serve(echo(ROWS))
    group.apply(2, 1, filled(2))
    group.apply(3, 2, filled(3))
    with pytest.raises(DeltaError, match="not finite"):
        group.apply(4, 3, filled(np.nan))
    group.apply(5, 3, filled(5))
    assert (call(group.submit, EVERY, version=2)["rows"] == 2).all()
    group.apply(6, 2, Delta())
    assert (call(group.submit, EVERY)["rows"] == 2).all()


def test_a_large_table_is_whole_when_several_threads_copy_it_in(serve):
    rows = 2**20 + 70_001  # over one task's share, with a short last piece
    group = serve(echo(rows), load_threads=3)
    ids = np.concatenate([np.arange(0, rows, 997), [rows - 1]])
    np.testing.assert_array_equal(call(group.submit, {"id": ids})["rows"][:, 0], (4 * ids).astype(np.float32))


def test_a_key_given_twice_in_one_write_takes_its_last_row_and_can_be_reverted():
    keys, key_map = np.arange(1000) * 2**40, KeyMap("id", Budget(), 0)
    key_map.assign(1, keys[:600], np.arange(600))
    changes = np.concatenate([keys, keys[::2], keys[::4]]), np.repeat([7, NO_ROW, 9], [1000, 500, 250])
    undo = key_map.assign(2, *changes)
    assert rows_of(key_map.entries, 2, keys).tolist() == [9, 7, NO_ROW, 7] * 250
    before = [*range(600), *[NO_ROW] * 400]
    assert rows_of(key_map.entries, 1, keys).tolist() == before
    key_map.revert(*undo)
    assert rows_of(key_map.entries, 3, keys).tolist() == before


def test_a_view_can_be_read_after_its_store_has_gone():
    values = np.arange(2**20, dtype=np.float32).reshape(-1, 4)
    table = Table(0, RowFormat(PLAIN, TensorType(values.dtype, (4,))), Home())
    store = Store({"table": table}, {"table": values}, {}, Memory(Budget()))
    view, pool = store.first, weakref.ref(store._pools[0])
    del store
    assert pool() is not None
    got = np.empty_like(values)
    read_rows(view.tables[0, 0], view.epoch, np.arange(len(values)), got.reshape(-1).view(np.uint8))
    np.testing.assert_array_equal(got, values)
