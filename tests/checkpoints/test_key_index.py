import numpy as np

from freshrank.checkpoints.format.free_rows import FreeRows
from freshrank.checkpoints.format.key_index import _MIXER, KeyIndex


def test_the_index_agrees_with_a_dictionary_as_keys_leave_move_and_return():
    random, index, truth = np.random.default_rng(0), KeyIndex(40), {}
    one_hash = (np.arange(1, 9, dtype=np.uint64) * np.uint64(pow(int(_MIXER), -1, 2**64))).view(np.int64)
    codes = np.array([0, -(2**63), 2**63 - 1, *one_hash, *random.integers(-(2**62), 2**62, 49)])
    for step in range(600):
        if step == 300:
            index.grow(20)
        leaving = [code for code in truth if random.random() < 0.05]
        index.remove(np.array([truth.pop(code) for code in leaving], np.int64))
        new = random.permutation([code for code in codes.tolist() if code not in truth]).astype(np.int64)
        rows = random.permutation(np.flatnonzero(~index.used))
        if count := min(len(new), len(rows), random.integers(40 if step % 50 == 0 else 4)):
            index.add(new[:count], rows[:count])
            truth.update(zip(new[:count].tolist(), rows[:count].tolist(), strict=True))
        assert index.find(codes).tolist() == [truth.get(code, -1) for code in codes.tolist()]


def test_free_rows_keep_their_order_whichever_are_taken():
    random, free, truth = np.random.default_rng(0), FreeRows(30), []
    for step in range(400):
        freed = random.permutation(sorted(set(range(30)).difference(truth))).astype(np.int64)[: random.integers(5)]
        free.add(freed)
        count = random.integers(5)
        taken = free.oldest(count) if step % 3 else random.choice(30, count, replace=False)
        truth += freed.tolist()
        assert free.oldest(count).tolist() == truth[:count]
        free.discard(taken)
        truth = [row for row in truth if row not in taken]
        assert free.all().tolist() == truth
