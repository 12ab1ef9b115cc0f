import copy

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from freshrank.demo.export import to_onnx
from freshrank.demo.quality import Quality
from freshrank.demo.ranker import Ranker
from freshrank.demo.ratings import Ratings, generated
from freshrank.demo.schedule import MAX_CANDIDATES, MIN_RATINGS, make_schedule
from session_group.errors import SettingsError

RATINGS = generated(users=30, movies=200)


@pytest.fixture
def ranker():
    ranker = Ranker()
    assert sum(ranker.fit(RATINGS[:2000], epochs=2)) == 4000
    return ranker


def weights(ranker):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in to_onnx(ranker).graph.initializer}


def test_auc_is_the_share_of_pairs_in_order_with_ties_as_half():
    random = np.random.default_rng(0)
    scores, liked = random.integers(0, 8, 200), random.random(200) < 0.4
    pairs = [(good > other) + (good == other) / 2 for good in scores[liked] for other in scores[~liked]]
    assert Quality.of([scores], [liked]).overall == pytest.approx(np.mean(pairs))


def test_knowing_only_the_user_helps_overall_and_not_within_a_request():
    liked = [np.array([True, True, False]), np.array([True, False, False]), np.array([True])]
    assert Quality.of([np.full(3, 0.7), np.full(3, 0.3), np.full(1, 0.9)], liked) == Quality(0.75, 0.5)
    assert Quality.of([np.ones(1), np.zeros(1)], [np.array([True]), np.array([False])]) == Quality(1.0, None)


def test_every_later_rating_is_requested_once_and_rounds_follow_in_time():
    numbered = Ratings(RATINGS.users, np.arange(len(RATINGS)), RATINGS.liked)
    schedule = make_schedule(numbered)
    assert len(schedule.past) == round(0.65 * len(RATINGS))
    seen = schedule.past.movies.tolist()
    for one in schedule.rounds:
        assert all(len(set(request.users)) == 1 and len(request) <= MAX_CANDIDATES for request in one.requests)
        assert sorted(np.concatenate([request.movies for request in one.requests])) == one.ratings.movies.tolist()
        seen += one.ratings.movies.tolist()
    assert seen == list(range(len(RATINGS)))


def test_too_few_ratings_and_ratings_of_one_kind_are_refused():
    with pytest.raises(SettingsError, match=f"at least {MIN_RATINGS} ratings, and was given 199"):
        make_schedule(RATINGS[:199])
    with pytest.raises(SettingsError, match="no rating in the first 65%"):
        make_schedule(Ratings(RATINGS.users, RATINGS.movies, np.zeros(len(RATINGS), bool)))
    with pytest.raises(SettingsError, match="every rating in the last 35%"):
        make_schedule(Ratings(RATINGS.users, RATINGS.movies, np.arange(len(RATINGS)) > 10))


def test_the_export_is_valid_onnx_and_gives_the_trainers_scores(ranker):
    onnx.checker.check_model(model := to_onnx(ranker), full_check=True)
    rows = {"user_id": ranker.user.find(RATINGS.users), "movie_id": ranker.movie.find(RATINGS.movies)}
    np.testing.assert_allclose(ReferenceEvaluator(model).run(None, rows)[0][:, 0], ranker.score(RATINGS), atol=1e-6)


def test_a_step_moves_every_weight_against_the_slope_of_the_loss(ranker):
    batch, after = RATINGS[:100], copy.deepcopy(ranker)
    after.learn(batch)

    def loss():
        scores = ranker.score(batch)
        rows = [ranker.user.find(batch.users), ranker.movie.find(batch.movies)]
        decay = sum(
            np.sum(f.tables["embedding"][r] ** 2) for f, r in zip((ranker.user, ranker.movie), rows, strict=True)
        )
        return -np.log(np.where(batch.liked, scores, 1 - scores)).sum() + 0.05 * decay

    def arrays(model):
        return [*model.dense.values(), *model.user.tables.values(), *model.movie.tables.values()]

    for old, new in zip(arrays(ranker), arrays(after), strict=True):
        moved = np.flatnonzero(np.abs(new - old) > 1e-5)[:40]
        assert len(moved)
        for place in moved:
            before = loss()
            old.flat[place] += (nudge := 1e-7 * np.sign(new.flat[place] - old.flat[place]))
            assert loss() < before
            old.flat[place] -= nudge


def test_a_change_holds_everything_that_training_moved(ranker):
    expected, known = weights(ranker), len(ranker.user.rows)
    change = ranker.learn(RATINGS[2000:2600])
    assert len(ranker.user.rows) > known
    actual = weights(ranker)
    expected |= change.weights
    for name, (keys, values) in change.rows.items():
        expected[name] = np.pad(expected[name], [(0, len(actual[name]) - len(expected[name])), (0, 0)])
        expected[name][getattr(ranker, name.partition(".")[0]).find(keys)] = values
    np.testing.assert_equal(actual, expected)
