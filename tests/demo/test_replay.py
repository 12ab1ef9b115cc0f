"""The replay against a real server."""

import contextlib
import copy

import numpy as np
import pytest

from freshrank.demo.ranker import Ranker
from freshrank.demo.ratings import Ratings, generated
from freshrank.demo.replay import FRESH, FROZEN, Replay
from freshrank.demo.schedule import Round, as_requests, make_schedule
from freshrank.demo.workspace import open_workspace
from freshrank.runtime.launch import launch
from freshrank_client import Client
from session_group.errors import ModelError

SCHEDULE = make_schedule(generated(users=12, movies=100))


@contextlib.contextmanager
def serving():
    ranker = Ranker()
    list(ranker.fit(SCHEDULE.past, epochs=2))
    warmup = as_requests(SCHEDULE.past[-40:])
    with open_workspace(None) as workspace:
        workspace.publish(FROZEN, ranker, warmup).close()
        with (
            workspace.publish(FRESH, ranker, warmup) as publisher,
            launch(workspace.models, "--device=cpu", f"--cache-dir={workspace.scratch}/plans") as server,
            Client(server.grpc) as client,
        ):
            yield Replay(server, client, publisher, ranker), ranker, publisher, client


@pytest.mark.full
def test_a_rounds_labels_change_only_the_scores_of_later_rounds():
    first, second, third = SCHEDULE.rounds[:3]
    opposite = Ratings(second.ratings.users, second.ratings.movies, ~second.ratings.liked)
    records = []
    for middle in (second, Round(opposite, as_requests(opposite))):
        with serving() as (replay, *_):
            list(replay.run([first, middle, third]))
        records.append({model: np.concatenate(scores) for model, scores in replay.record.scores.items()})
    true, flipped = records
    cut = len(first.ratings) + len(second.ratings)
    np.testing.assert_array_equal(true[FROZEN], flipped[FROZEN])
    np.testing.assert_array_equal(true[FRESH][:cut], flipped[FRESH][:cut])
    assert np.abs(true[FRESH][cut:] - flipped[FRESH][cut:]).max() > 0.01


def test_scores_or_versions_that_are_not_the_trainers_stop_the_replay():
    request = SCHEDULE.requests[0]
    with serving() as (replay, ranker, publisher, client):
        published = copy.deepcopy(ranker.dense)
        ranker.dense["output.bias"] += 0.001
        with pytest.raises(ModelError, match="differ from the trainer's"):
            replay.score(FRESH, request)
        ranker.dense = published
        replay.score(FRESH, request)
        client.wait_for_version(FRESH, publisher.update(weights=published))
        with pytest.raises(ModelError, match="answered from version 2, not 1"):
            replay.score(FRESH, request)
