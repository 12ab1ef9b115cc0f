import numpy as np

from freshrank.checkpoints.format.key_index import KeyIndex


def test_the_index_agrees_with_a_dictionary_as_keys_leave_move_and_return():
    random, index, truth = np.random.default_rng(0), KeyIndex(40), {}
    codes = np.array([0, -(2**63), 2**63 - 1, *random.integers(-(2**62), 2**62, 57)])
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
