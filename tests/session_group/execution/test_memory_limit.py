"""`max_batch_bytes`, on self-attention over a history, whose memory grows with the square of the history's length."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest

from session_group.backends.arena import ArenaRuns
from session_group.errors import DeadlineError, TooLargeError
from session_group.request import Request
from session_group.tensors import pack
from tests.support.calls import call, send, until
from tests.support.models import Net, assert_close, reference


def attention():
    net = Net()
    table, one = net.weight("table", 80, 4), net.constant([1])
    item = net.Unsqueeze(net.Gather(table, net.input("item_id", np.int64, "batch")), one)
    x = net.Add(net.Gather(table, net.input("history", np.int64, "batch", "length")), item)
    mixed = net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x)
    return net.model(y=net.ReduceMean(mixed, axes=[1], keepdims=0))


def request_of(candidates, length):
    return {"item_id": np.arange(candidates), "history": np.arange(length)[None] % 80}


def test_a_request_that_does_not_fit_runs_in_pieces_and_fails_no_other(serve):
    group = serve(attention(), max_batch_bytes=2**22, sessions=2, max_queue_s=30, shared_inputs=("history",))
    requests = [request_of(11, 500), request_of(1, 700), request_of(5, 3)] * 3  # each long one needs most of the limit
    answers = [send(group.submit, request) for request in requests]
    wait(answers)
    for request, answer in zip(requests, answers, strict=True):
        assert_close(answer.result(), reference(attention(), request))


@pytest.mark.parametrize(("batching", "candidates", "length"), [(True, 3, 2000), (False, 11, 500)])
def test_a_request_that_cannot_be_cut_to_fit_is_refused(serve, batching, candidates, length):
    group = serve(attention(), max_batch_bytes=2**22, batching=batching)
    request = request_of(candidates, length)
    request["history"] = request["history"].repeat(candidates, 0)
    with pytest.raises(TooLargeError, match="the 4194304 bytes of memory that max_batch_bytes"):
        call(group.submit, request)
    assert_close(call(group.submit, request_of(1, 500)), reference(attention(), request_of(1, 500)))


def test_a_request_that_filled_the_limit_leaves_room_for_the_next(serve):
    net = Net()
    table, one = net.weight("table", 80, 8, scale=0.01), net.constant([1])
    history = net.Gather(table, net.input("history", np.int64, "batch", "length"))
    item = net.Unsqueeze(net.Gather(table, net.input("item_id", np.int64, "batch")), one)
    model = net.model(y=net.ReduceMax(net.Mul(history, item), axes=[1]))
    group = serve(model, shared_inputs=("history",), max_batch_bytes=2**24)
    for candidates in (32, 1, 33, 1, 32, 2):
        assert_close(call(group.submit, request := request_of(candidates, 2**14)), reference(model, request))


def test_runs_that_waited_for_one_to_have_the_memory_to_itself_then_run_together():
    attempts, arrived, together = [], [], threading.Barrier(2, timeout=5)

    def run(outputs, feeds, options):
        if options:  # only to give memory back
            return []
        if outputs == ["small"]:
            return [together.wait()]
        attempts.append(outputs)
        if len(attempts) == 1:
            raise RuntimeError("Available memory of 1 is smaller than requested bytes of 2")
        until(lambda: len(arrived) == 2)
        time.sleep(0.05)
        assert not together.n_waiting
        return []

    def small():
        until(lambda: len(attempts) == 2)
        arrived.append(None)
        return runs.run(["small"], {}, None)

    runs = ArenaRuns(run)
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(small), pool.submit(small)]
        runs.run(["large"], {}, None)
        assert sorted(other.result() for other in others) == [[0], [1]]


def test_the_memory_of_a_large_request_is_given_back(serve):
    group, process = serve(attention()), psutil.Process()
    before = process.memory_info().rss
    call(group.submit, request_of(4, 4000))  # 256 MB of attention weights
    assert process.memory_info().rss - before < 2**26


def test_the_pieces_stop_when_the_caller_leaves(serve, monkeypatch):
    group, answered = serve(attention(), max_batch_rows=2), []
    layout, data = pack(request_of(8, 3))
    request, piece = Request(layout.key, data, answered.extend), group._program.piece

    def leaving(*arguments):
        request.abandoned = True
        return piece(*arguments)

    monkeypatch.setattr(group._program, "piece", leaving)
    group.submit(request)
    assert isinstance(error := until(lambda: answered)[0].error, DeadlineError)
    assert "after 2 rows" in str(error)
