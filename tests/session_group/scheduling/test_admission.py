"""Admission and batch forming, with a clock that the test moves."""

import math
import time
from types import SimpleNamespace

import numpy as np
import pytest

from session_group.errors import DeadlineError, UnavailableError
from session_group.options import GroupOptions
from session_group.request import Request
from session_group.scheduling.batcher import Batcher
from session_group.scheduling.cost import Cost
from session_group.tensors import pack
from tests.session_group.holding import held
from tests.support.calls import until
from tests.support.models import echo


class Queue:
    """Sessions that take 10 ms over a request. If there is only one, it has just begun a batch."""

    def __init__(self, sessions=1, **options):
        self.now = 100.0
        self.batcher = Batcher(sessions, 1000, GroupOptions(**options), lambda: self.now)
        self.batcher.cost.record(1, 100, 0.010, self.now)
        if sessions == 1:
            self.put()
            self.batcher.take(0)

    def request(self, name=None, within_s=math.inf, priority=0, shape=(False,), rows=100, timeout_s=math.inf):
        request = Request(b"", b"", print, name)
        request.binding = SimpleNamespace(rows=rows, row_shapes=shape)
        request.deadline, request.priority, request.timeout_s = self.now + within_s, priority, timeout_s
        return request

    def put(self, *arguments, **options):
        self.batcher.put(request := self.request(*arguments, **options))
        return request

    def fill(self, **options):
        for count in range(10_000):
            try:
                self.put(**options)
            except UnavailableError as error:
                return count, str(error)
        raise AssertionError("the queue has no bound")

    def take(self, after_s=0.010, session=0):
        self.now += after_s
        batch = self.batcher.take(session)
        return [request.context for request in batch.requests], [request.context for request in batch.dropped]


def test_with_no_deadline_the_queue_holds_about_a_second_of_work():
    count, reason = Queue().fill()
    assert 95 <= count <= 105
    assert "max_queue_s" in reason


def test_sessions_that_have_retired_are_not_counted_on_to_empty_the_queue():
    queue = Queue(sessions=4)
    assert [queue.batcher.retire(session) for session in range(4)] == [True, True, True, False]
    assert 95 <= queue.fill()[0] <= 105


def test_a_request_that_cannot_meet_its_deadline_is_refused_at_once():
    count, reason = Queue().fill(within_s=0.1)
    assert 4 <= count <= 8
    assert "cannot meet its deadline" in reason


def test_the_latency_target_is_a_deadline_for_every_request():
    assert Queue(latency_target_ms=100).fill()[0] == Queue().fill(within_s=0.1)[0]


def test_the_number_of_requests_is_bounded_too():
    assert Queue(max_queued_requests=7).fill() == (7, "the queue is full: max_queued_requests is 7")


def test_an_urgent_request_is_admitted_past_a_full_queue_and_runs_first():
    queue = Queue()
    queue.put("background", priority=200)
    queue.fill(name="usual")
    queue.put("urgent", within_s=0.05, priority=1)
    assert queue.take()[0] == ["urgent"]
    assert set(queue.take()[0]) == {"usual"}


def test_expired_and_abandoned_requests_never_run():
    queue = Queue()
    queue.put("expired", within_s=0.05)
    queue.put("kept")
    queue.put("abandoned").abandoned = True
    assert queue.take(after_s=0.06) == (["kept"], ["expired", "abandoned"])
    assert queue.batcher.queued == 0


def test_a_batch_is_bounded_by_rows_by_shape_and_by_the_nearest_deadline():
    queue = Queue()
    for number in range(12):
        queue.put(number, shape=(number == 1,))
    assert queue.take()[0] == [0, *range(2, 11)]
    queue = Queue()
    queue.put("hurried", within_s=0.055)
    for number in range(5):
        queue.put(number)
    assert queue.take()[0] == ["hurried", 0]


@pytest.mark.parametrize(("request_s", "second"), [(0.0005, [3, 4, 5]), (0.010, [3])])
def test_a_burst_is_spread_over_the_sessions_and_a_long_batch_leaves_work_for_the_busy_ones(request_s, second):
    queue = Queue(sessions=2)
    queue.batcher.cost.row_s = request_s / 100
    for number in range(6):
        queue.put(number)
    assert [queue.take(0, session)[0] for session in (0, 1)] == [[0, 1, 2], second]


def test_a_free_session_accepts_whatever_the_estimate():
    queue = Queue(sessions=2)
    queue.batcher.cost.record(1, 100, 5, queue.now)
    queue.put("first", within_s=0.1), queue.put("second", within_s=0.1)
    with pytest.raises(UnavailableError, match="overloaded") as refusal:
        queue.put(within_s=0.1)
    assert refusal.value.retry_after_s > 1


def test_steady_one_row_traffic_does_not_price_a_long_request_out():
    queue = Queue()  # a row takes 0.1 ms
    for _ in range(5000):
        queue.put(rows=1)
        queue.take(after_s=0.001)
    queue.put("long", rows=200, within_s=0.05)
    assert queue.take(after_s=0.001) == (["long"], [])
    assert queue.batcher.cost.of(1, 1) == pytest.approx(0.001, rel=0.1)


def test_a_dropped_request_is_told_so(serve):
    group, answered = serve(echo()), []
    layout, data = pack({"id": np.array([1])})
    request = Request(layout.key, data, answered.extend)
    with held(group, {"id": np.array([1])}):
        request.deadline = time.monotonic() + 30
        group.submit(request)
        request.abandoned = True
    assert isinstance(until(lambda: answered)[0].error, DeadlineError)
    assert group.sessions[0].requests == 1


def test_a_hung_session_turns_liveness_false(serve):
    group = serve(echo(), max_batch_s=0.05)
    with held(group, {"id": np.array([1])}):
        assert "max_batch_s" in until(group.why_not_live)
    until(lambda: group.why_not_live() is None)


def test_one_quick_batch_after_a_pause_undoes_a_stall():
    cost = Cost()
    for seconds, now in ((0.010, 0), (5, 5), (0.010, 8)):
        cost.record(1, 100, seconds, now)
    assert cost.of(1, 100) == pytest.approx(0.010)


def test_a_list_is_queued_at_once_only_if_each_of_it_would_be_admitted():
    random, taken = np.random.default_rng(0), []
    for _ in range(300):
        options = {"max_queue_s": random.choice([0.05, 1]), "max_queued_requests": random.choice([8, 100])}
        options |= {"latency_target_ms": random.choice([None, 100]), "sessions": random.choice([1, 3])}
        together, alone = Queue(**options), Queue(**options)
        for _ in range(random.integers(4)):
            together.put(priority=1), alone.put(priority=1)
        counts = random.integers(200, size=random.integers(1, 7))
        asked = [{"within_s": random.choice([0.06, 0.2, math.inf]), "rows": rows} for rows in counts]
        requests = [together.request(**one) for one in asked]
        taken.append(together.batcher.put_all(requests))
        if taken[-1]:
            assert [alone.put(**one).deadline for one in asked] == [request.deadline for request in requests]
        assert together.batcher.queued == alone.batcher.queued
    assert 10 < sum(taken) < 290
