"""A Triton model's priority levels and limits on waiting."""

import math

import numpy as np
import pytest

from session_group.errors import UnavailableError
from session_group.scheduling.rules import QueuePolicy, QueueRules
from tests.session_group.holding import held
from tests.session_group.scheduling.test_admission import Queue
from tests.support.calls import send
from tests.support.models import echo


def queue_with(policy=None, levels=0, usual=0, by_level=None, sessions=1):
    queue = Queue(sessions)
    queue.batcher.rules = QueueRules(policy or QueuePolicy(), levels, usual, by_level or {})
    return queue


def test_background_calls_give_way_to_those_at_the_default_level():
    queue = queue_with(levels=2, usual=1)
    for name, priority in (("shadow", 255), ("background", 2), ("plain", 0), ("beyond the levels", 7)):
        queue.put(name, priority=priority)
    assert [queue.take()[0] for _ in range(3)] == [["plain", "beyond the levels"], ["background"], ["shadow"]]


def test_a_timeout_limits_only_the_wait():
    queue = queue_with(QueuePolicy(max_wait_s=0.005))
    queue.put("too long")
    queue.now += 0.004
    queue.put("in time")  # though it will run for 10 ms
    assert queue.take(after_s=0.004) == (["in time"], ["too long"])


def test_a_free_session_takes_a_request_however_short_the_timeout():
    queue = queue_with(QueuePolicy(max_wait_s=1e-6), sessions=2)
    queue.put("first")
    assert queue.take() == (["first"], [])


@pytest.mark.parametrize(
    ("allowed", "own_s", "runs"), [(True, 0.001, False), (False, 0.001, True), (True, math.inf, True)]
)
def test_a_request_may_shorten_the_wait_only_if_the_policy_allows(allowed, own_s, runs):
    queue = queue_with(QueuePolicy(1, allowed))
    queue.put("one", timeout_s=own_s)
    assert queue.take()[0] == ["one"] * runs


def test_each_level_has_its_own_size():
    queue = queue_with(QueuePolicy(max_size=3), 2, 1, {2: QueuePolicy(max_size=1)})
    assert queue.fill(priority=2) == (1, "the queue is full: max_queue_size is 1 for priority 2")
    assert queue.fill()[0] == 3


def test_a_request_that_waited_too_long_is_told_so(serve):
    group, inputs = serve(echo()), {"id": np.array([1])}
    group._batcher.rules = QueueRules(QueuePolicy(max_wait_s=1e-9), 0, 0, {})
    with held(group, inputs):
        late = send(group.submit, inputs)
    with pytest.raises(UnavailableError, match="Request timeout expired"):
        late.result(60)
