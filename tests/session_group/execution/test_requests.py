import os
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from session_group.delta import Delta
from session_group.errors import FreshrankError, InvalidRequestError, TooLargeError, UnknownIdError
from session_group.request import Request
from session_group.tensors import pack
from tests.session_group.holding import held
from tests.support.calls import call, send, until
from tests.support.host_device import Machine
from tests.support.models import Net, assert_close, echo, ranker, ranking_request, reference

USER = ("user_id", "history")
FORMS = st.tuples(st.integers(1, 30), st.integers(0, 2), st.booleans())


def test_any_mix_of_users_and_sizes_gets_each_request_its_own_rows(serve):
    model = ranker()
    group = serve(model, shared_inputs=USER, max_batch_rows=24, max_queue_s=30)

    @settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(FORMS, min_size=1, max_size=6))
    def check(forms):
        requests = []
        for seed, (rows, length, several_users) in enumerate(forms):
            request = ranking_request(seed, rows, length)
            if several_users:
                request["user_id"] = np.sort(np.random.default_rng(seed).integers(3, size=rows))
            requests.append(request)
        with held(group, requests[0]):
            answers = [send(group.submit, dict(reversed(request.items()))) for request in requests]
        for request, answer in zip(requests, answers, strict=True):
            assert_close(answer.result(), reference(model, request))

    check()


def test_a_one_row_input_is_broadcast_though_nothing_is_shared(serve):
    assert_close(call(serve(ranker()).submit, ranking_request()), reference(ranker(), ranking_request()))


def test_chosen_outputs_and_no_candidates(serve):
    group = serve(ranker(), shared_inputs=USER)
    assert list(call(group.submit, ranking_request(), outputs=("logit",))) == ["logit"]
    assert call(group.submit, ranking_request(candidates=0))["score"].shape == (0, 1)
    with pytest.raises(InvalidRequestError, match='no output "scores"; did you mean "score"'):
        call(group.submit, ranking_request(), outputs=("scores",))


def test_each_request_of_a_batch_gets_its_own_rows_of_narrow_wide_and_text_outputs(serve):
    net = Net()
    x, text = net.input("x", np.float32, "batch", 40), net.input("text", object, "batch", 2)
    model = net.model(narrow=net.ReduceMax(x, axes=[1]), wide=net.Neg(x))
    model.graph.node.append(helper.make_node("Identity", [text], ["same"]))
    model.graph.output.append(helper.make_tensor_value_info("same", TensorProto.STRING, None))
    group, random = serve(model, sessions=1), np.random.default_rng(0)
    chosen = [(3, ("wide",)), (1, ()), (7, ("same", "narrow")), (2, ("narrow",))]
    requests = [
        {"x": random.random((rows, 40), np.float32), "text": random.integers(10**6, size=(rows, 2)).astype(bytes)}
        for rows, _ in chosen
    ]
    with held(group, requests[0]):
        answers = [send(group.submit, one, outputs=outputs) for one, (_, outputs) in zip(requests, chosen, strict=True)]
    for request, (_, outputs), answer in zip(requests, chosen, answers, strict=True):
        wanted = {"narrow": request["x"].max(1, keepdims=True), "wide": -request["x"], "same": request["text"]}
        got = [(name, values.tolist()) for name, values in answer.result().items()]
        assert got == [(name, wanted[name].tolist()) for name in outputs or wanted]
    assert group.sessions[0].batches == 2


def test_data_may_be_any_contiguous_buffer(serve):
    group, ids = serve(echo()), np.arange(3)

    def submit_as(kind, request):
        request.data = kind(request.data)
        group.submit(request)

    def scattered(data):
        return memoryview(np.repeat(np.frombuffer(data, np.uint8), 2))[::2]

    with pytest.raises(FreshrankError, match="not one contiguous buffer"):
        call(partial(submit_as, scattered), {"id": ids})
    for kind in (bytearray, memoryview, lambda data: memoryview(bytearray(b"x" + data))[1:]):
        assert_close(call(partial(submit_as, kind), {"id": ids}), reference(echo(), {"id": ids}))


def test_a_request_that_fails_inside_the_graph_fails_alone(serve):
    net = Net()
    picked = net.GatherElements(net.input("x", np.float32, "batch", 3), net.input("at", np.int64, "batch", 1), axis=1)
    group = serve(net.model(y=picked))
    requests = [{"x": np.float32([[n, 1, 2]]), "at": np.array([[7 if n == 3 else 0]])} for n in range(8)]
    with held(group, requests[0]):
        answers = [send(group.submit, request) for request in requests]
    assert isinstance(answers.pop(3).exception(), InvalidRequestError)
    assert [answer.result()["y"].item() for answer in answers] == [0, 1, 2, 4, 5, 6, 7]
    assert group.sessions[0].batches == 2


@pytest.mark.parametrize("machine", [None, Machine], ids=["cpu", "cuda"])
@pytest.mark.parametrize("outside", [16, -17, 2**63 - 1, -(2**63)])
def test_ids_outside_a_table(serve, machine, outside):
    request, rows = {"id": np.array([-1, outside, 2])}, np.arange(64, dtype=np.float32).reshape(16, 4)
    with pytest.raises(UnknownIdError, match=f'input "id": id {outside} is outside table "table" \\(0-15\\)'):
        call(serve(echo(), machine and machine()).submit, request)
    group = serve(echo(), machine and machine(), unknown_ids={"*": "default"}, default_row={"id": 5})
    np.testing.assert_array_equal(call(group.submit, request)["rows"], rows[[15, 5, 2]])
    assert group.unknown_ids() == {"id": 1}
    zeros = call(serve(echo(), machine and machine(), unknown_ids={"id": "zeros"}).submit, request)
    np.testing.assert_array_equal(zeros["rows"], rows[[15, 5, 2]] * [[1], [0], [1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": np.zeros((4, 1), np.float32)}, 'input "price" has 4 rows and input "item_id" has 5'),
        ({"price": np.zeros((5, 2), np.float32)}, r'input "price" has shape \[5, 2\], but the model takes \[-1, 1\]'),
        ({"user_id": np.array([1.5])}, 'input "user_id": 1.5 is not exactly'),
        ({"user_id": np.float32([2**24])}, 'input "user_id": .* is not exactly'),
        ({"user_id": np.uint64([2**63])}, 'input "user_id": .* is not exactly'),
        ({"user_id": np.array(["7"])}, 'input "user_id" is BYTES'),
        ({"price": np.full((5, 1), 1e300)}, 'input "price": 1e\\+300'),
        ({"prices": np.zeros(1)}, 'no input "prices"; did you mean "price"'),
        ({"history": None}, 'lacks input "history"'),
    ],
)
def test_a_bad_request_is_refused_naming_the_input(serve, change, message):
    request = {name: array for name, array in (ranking_request() | change).items() if array is not None}
    with pytest.raises(InvalidRequestError, match=message):
        call(serve(ranker()).submit, request)


def test_other_types_and_shapes_that_lose_nothing_give_the_same_answer(serve):
    clean = ranking_request()
    loose = clean | {
        "user_id": np.array(clean["user_id"][0], np.int32),
        "item_id": clean["item_id"][:, None].astype(np.float64),
        "price": clean["price"].ravel().astype(np.float64),
    }
    assert_close(call(serve(ranker(), shared_inputs=USER).submit, loose), reference(ranker(), clean))


def test_too_many_rows_and_data_of_the_wrong_length_are_refused(serve):
    group = serve(echo(), max_request_rows=10)
    with pytest.raises(TooLargeError, match="max_request_rows is 10"):
        call(group.submit, {"id": np.zeros(11, np.int64)})
    layout, data = pack({"id": np.zeros(3, np.int64)})
    with pytest.raises(InvalidRequestError, match="need 24 bytes"):
        group.submit(Request(layout.key, data[:-8], print))


@pytest.mark.parametrize(("selection", "wanted"), [("round_robin", [2, 2, 2]), ("by_connection", [1, 5, 0])])
def test_selection_policies(serve, selection, wanted):
    group = serve(echo(), sessions=3, selection=selection)
    for connection in (4, 4, 1, 7, 4, 0):
        call(group.submit, {"id": np.array([1])}, connection=connection)
    assert [session.requests for session in group.sessions] == wanted


def test_a_free_session_takes_the_work_while_another_is_busy(serve):
    group = serve(echo(), sessions=2)
    with held(group, {"id": np.array([1])}):
        for _ in range(3):
            assert call(group.submit, {"id": np.array([2])})["rows"][0, 0] == 8


def test_sessions_and_their_pools_are_pinned_to_their_cpusets(serve):
    cpu, before = max(os.sched_getaffinity(0)), _threads()
    group = serve(ranker(), cpusets=((cpu,),), threads=2)
    assert_close(call(group.submit, ranking_request()), reference(ranker(), ranking_request()))
    session = next(one.native_id for one in threading.enumerate() if one.native_id not in before)
    assert os.sched_getaffinity(session) == {cpu}
    until(lambda: sum(os.sched_getaffinity(thread) == {cpu} for thread in _threads() - before) >= 2)


def _threads():
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


def test_tiny_requests_run_as_one_batch_on_the_callers_loop_and_large_ones_on_a_session(serve, monkeypatch):
    monkeypatch.setattr("session_group.group.largest_tiny_request", lambda *_: 80)
    group, deferred, answered = serve(echo()), [], []

    def sink(batch):
        answered.append((threading.get_ident(), batch))

    def submit(ids):
        layout, data = pack({"id": np.array(ids)})
        request = Request(layout.key, data, sink)
        request.defer = deferred.append
        group.submit(request)
        return request

    tiny, bad, abandoned = submit([1, 2]), submit([99]), submit([3])
    abandoned.abandoned = True
    assert (len(deferred), answered) == (1, [])
    while deferred:
        deferred.pop()()
    assert answered == [(threading.get_ident(), [abandoned]), (threading.get_ident(), [tiny, bad])]
    assert (tiny.results[0].array()[:, 0].tolist(), type(bad.error)) == ([4, 8], UnknownIdError)
    submit(range(11))
    assert until(lambda: answered[2:])[0][0] != threading.get_ident()
    assert [session.requests for session in group.working_sessions] == [1, 2]
    last = submit([1])
    (closing := threading.Thread(target=group.close)).start()
    until(lambda: not any(session._thread.is_alive() for session in group.sessions))
    assert closing.is_alive()  # the group outlives the request that is still pinned to it
    while deferred:
        deferred.pop()()
    closing.join()
    assert (answered[-1][1], last.results[0].array()[:, 0].tolist()) == ([last], [4])


def test_a_waiting_request_keeps_its_version_whatever_is_applied_and_dropped(serve):
    group, request = serve(echo()), {"id": np.arange(16)}
    with held(group, request):
        answer = send(group.submit, request)
        for number in range(2, 6):
            group.apply(number, number - 1, Delta(weights={"table": np.full((16, 4), number, np.float32)}))
            group.retain(())
    assert (answer.result().version, answer.result()["rows"].ravel().tolist()) == (1, list(range(64)))
    group.retain(())
    assert [version.number for version in group._history.held] == [5]


@pytest.mark.parametrize("shared", [(), ("ignored",)])
@pytest.mark.parametrize(("rows", "ignored"), [(1, 0), (1, 6), (3, 5), (9, 2)])
def test_an_input_that_the_model_ignores_may_have_any_number_of_rows(serve, rows, ignored, shared):
    net = Net()
    net.input("ignored", np.int64, "count")
    model = net.model(y=net.Tanh(net.input("x", np.float32, "batch", 2)))
    group = serve(model, max_batch_rows=4, shared_inputs=shared)
    request = {"ignored": np.arange(ignored), "x": net.random.random((rows, 2), np.float32)}
    assert group.plan.unbatched is None
    assert_close(call(group.submit, request), reference(model, request, broadcast=False))


def test_a_shared_history_that_meets_each_candidate_counts_once_for_each(serve):
    net = Net()
    table = net.constant(net.random.integers(-3, 4, (80, 8)), np.float32, "table")  # whole, so long sums are exact
    history, one = net.Gather(table, net.input("history", np.int64, "batch", "length")), net.constant([1])
    item = net.Unsqueeze(net.Gather(table, net.input("item_id", np.int64, "batch")), one)
    model = net.model(y=net.ReduceSum(net.Mul(history, item), one))
    group = serve(model, shared_inputs=("history",), max_batch_bytes=2**24)
    request = {"history": np.ones((1, 2**14), np.int64), "item_id": np.arange(32)}
    assert_close(call(group.submit, request), reference(model, request))
    request["item_id"] = np.arange(33)
    assert_close(call(group.submit, request), reference(model, request))  # in pieces
    with pytest.raises(TooLargeError, match=r'input "history" looks up 16777248 bytes of rows.*max_batch_bytes'):
        call(group.submit, request | {"history": np.ones((1, 2**19 + 1), np.int64)})
    pooled = ranking_request(candidates=33, length=64)
    assert_close(call(serve(ranker(), shared_inputs=USER).submit, pooled), reference(ranker(), pooled))
