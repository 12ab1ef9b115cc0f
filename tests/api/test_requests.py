"""Requests of every shape keep to their own answers, on every transport."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.api import models
from tests.api.calls import infer


def test_concurrent_requests_get_their_own_rows_outputs_and_ids(server, transport):
    def check(number):
        items, history = np.arange((1, 3, 7)[number % 3]) + number, np.arange(1 + number % 2) + number
        chosen = [(), ("seen",), ("score",), ("seen", "score")][number // 6]
        outcome = infer(
            server, transport, "history", {"history": history[None], "item_id": items}, f"r{number}", chosen
        )
        seen = np.full((len(items), 1), models.scores(history).sum())
        expected = {"score": seen + models.scores(items), "seen": seen}
        assert (outcome.id, tuple(outcome.outputs)) == (f"r{number}", chosen or tuple(expected))
        for name, array in outcome.outputs.items():
            assert array.shape == expected[name].shape
            np.testing.assert_allclose(array, expected[name], rtol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(check, range(24)))) == 24


def test_minus_one_is_the_last_row_and_ids_outside_the_table_are_named(server, transport):
    rows = len(models.TABLE)
    last = infer(server, transport, "ranker", {"item_id": [-1]}).outputs["score"]
    np.testing.assert_allclose(last, models.scores([rows - 1]), rtol=1e-6)
    for outside in (rows, -rows - 1, 2**63 - 1):
        outcome = infer(server, transport, "ranker", {"item_id": [0, outside]})
        assert (outcome.code, f"id {outside} " in outcome.error) == ("INVALID_ARGUMENT", True), outcome


def test_no_candidates_give_an_empty_result_and_no_history_a_normal_score(server, transport):
    nobody = infer(server, transport, "history", {"history": [[1]], "item_id": np.empty(0, np.int64)})
    assert nobody.outputs["score"].shape == (0, 1)
    newcomer = infer(server, transport, "history", {"history": np.empty((1, 0), np.int64), "item_id": [4, 5]})
    np.testing.assert_allclose(newcomer.outputs["score"], models.scores([4, 5]), rtol=1e-6)
