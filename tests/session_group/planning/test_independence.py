"""Rules about the whole list, which ordinary samples do not show, and what is still done for such a model."""

import numpy as np
import pytest
from onnx import TensorProto

from session_group.delta import Delta
from session_group.errors import InvalidRequestError, ReplanError, TooLargeError
from tests.session_group.holding import held
from tests.session_group.planning.test_bags import bag_model
from tests.support.calls import call, send
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, weights_of, with_weights

ITEMS, RARE = 5000, 4321


def listwise(rule):
    """`rule(net, user, item)` gives features from the looked-up rows of inputs user_id and item_id."""
    net = Net()
    user = net.Gather(net.weight("users", ITEMS, 4), net.input("user_id", np.int64, "batch"))
    item = net.Gather(net.weight("items", ITEMS, 4), net.input("item_id", np.int64, "batch"))
    return net.model(score=net.linear("head", rule(net, user, item), 8, 1))


def is_rare(net, name="item_id"):
    return net.Equal(name, net.constant(RARE))


def column(net, values):
    return net.Unsqueeze(net.Cast(values, to=TensorProto.FLOAT), net.constant([1]))


def running_count(net, user, item):
    return net.Sub(net.Concat(user, item, axis=1), net.CumSum(column(net, is_rare(net)), net.constant(0)))


def repeats(net, user, item):
    same = net.Equal(net.Unsqueeze("item_id", net.constant([1])), "item_id")
    copies = net.ReduceSum(net.Cast(same, to=TensorProto.FLOAT), net.constant([1]))
    return net.Div(net.Concat(user, item, axis=1), copies)


def list_size(net, user, item):
    is_long = net.Greater(net.Shape("item_id", end=1), net.constant(99))
    return net.Concat(net.Add(user, column(net, is_long)), item, axis=1)


def attention(net, user, item):
    x = net.Concat(user, item, axis=1)
    return net.Add(x, net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x))), x))


def blocked_item(net, user, item):
    return net.Compress(net.Concat(user, item, axis=1), net.Not(is_rare(net)), axis=0)


def blocked_user(net, user, item):
    kept = net.Reshape(net.NonZero(net.Not(is_rare(net, "user_id"))), net.constant([-1]))
    return net.Gather(net.Concat(user, item, axis=1), kept)


def lists():
    long = np.arange(150)
    long[[3, 70, 140]] = RARE
    return [
        {"user_id": np.array([5]), "item_id": np.array([1, RARE, 2])},
        {"user_id": np.array([RARE]), "item_id": np.array([2, 2, 7])},
        {"user_id": np.array([6, 6]), "item_id": np.array([1, 7])},
        {"user_id": np.array([8]), "item_id": long},
    ]


@pytest.mark.parametrize(
    ("rule", "node"),
    [
        (running_count, "CumSum"),
        (repeats, "Equal"),
        (list_size, "Cast"),
        (attention, "MatMul"),
        (blocked_item, "Compress"),
        (blocked_user, "NonZero"),
    ],
)
def test_a_rule_about_the_list_is_named_and_each_request_runs_alone(serve, rule, node):
    model = listwise(rule)
    tables = {name: weights_of(model)[name] for name in ("users", "items")}
    untrained = with_weights(model, **{name: table * np.float32(1e-6) for name, table in tables.items()})
    group = serve(untrained, shared_inputs=("user_id",), sessions=1, max_batch_rows=64, max_queue_s=30)
    group.apply(2, 1, Delta(weights=tables))
    with held(group, lists()[0]):
        answers = [send(group.submit, request) for request in lists()]
    for request, answer in zip(lists(), answers, strict=True):
        assert_close(answer.result(), reference(model, request))
    assert f'{node} node "' in group.plan.unbatched
    assert set(group.plan.tables) == {"users", "items"}


@pytest.mark.parametrize("use", ["trims", "divides"])
def test_a_model_that_uses_the_longest_history_in_the_batch_is_not_batched(serve, use):
    net = Net()
    history, zero, one = net.input("history", np.int64, "batch", 6), net.constant([0]), net.constant([1])
    lengths = net.ReduceSum(net.Cast(net.Greater(history, zero), to=TensorProto.INT64), one, keepdims=0)
    longest, table = net.ReduceMax(lengths), net.weight("table", 5000, 4)
    if use == "trims":
        y = net.ReduceMean(net.Gather(table, net.Slice(history, zero, longest, one)), axes=[1], keepdims=0)
    else:
        y = net.Div(net.ReduceSum(net.Gather(table, history), one, keepdims=0), net.Cast(longest, to=TensorProto.FLOAT))
    group = serve(model := net.model(y=y), sessions=1, max_queue_s=30)
    requests = [{"history": np.array([ids])} for ids in ([4, 9, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6])]
    with held(group, requests[1]):
        answers = [send(group.submit, request) for request in requests]
    for request, answer in zip(requests, answers, strict=True):
        assert_close(answer.result(), reference(model, request))
    assert "ReduceMax" in group.plan.unbatched


def test_a_delta_that_turns_an_operator_onto_the_candidate_axis_is_planned_afresh(serve):
    def summed(net, user, item):
        return net.CumSum(net.Concat(user, item, axis=1), net.constant([1], name="axis"))

    group = serve(listwise(summed))
    assert group.plan.unbatched is None
    with pytest.raises(ReplanError, match="axis"):
        group.apply(2, 1, Delta(weights={"axis": np.array([0])}))


@pytest.mark.parametrize("warmed", [False, True])
def test_one_row_is_broadcast_with_batching_turned_off(serve, warmed):
    request = ranking_request(candidates=3)
    group = serve(ranker(), batching=False, examples=[request] * warmed, max_request_rows=3)
    assert_close(call(group.submit, request), reference(ranker(), request))
    with pytest.raises(TooLargeError, match="has 4 rows; max_request_rows is 3"):
        call(group.submit, ranking_request(candidates=4))


@pytest.mark.parametrize("rule", [running_count, blocked_item])
def test_one_row_is_broadcast_in_warm_up_requests_and_whatever_the_axes_are_called(serve, rule):
    model, request = listwise(rule), lists()[0]
    for number, value in enumerate(model.graph.input):
        value.type.tensor_type.shape.dim[0].dim_param = f"unk__{number}"
    assert_close(call(serve(model, examples=[request]).submit, request), reference(model, request))


def test_one_row_is_not_broadcast_along_an_axis_that_it_never_meets(serve):
    net = Net()
    user, items = net.input("user", np.float32, "batch", 4), net.input("items", np.float32, "batch", 4)
    model = net.model(score=net.MatMul(items, net.Transpose(user)))
    request = {"user": np.ones((1, 4), np.float32), "items": np.ones((5, 4), np.float32)}
    assert_close(call(serve(model).submit, request), reference(model, request, broadcast=False))


def test_one_bag_is_broadcast_for_a_model_that_runs_alone(serve):
    group, x = serve(model := bag_model(), batching=False), np.float32([[1], [2], [3]])
    wanted = reference(model, {"ids": np.array([4, 9] * 3), "offsets": np.int32([0, 2, 4]), "x": x})
    assert_close(call(group.submit, {"ids": np.array([4, 9]), "offsets": np.int32([0]), "x": x}), wanted)
    assert group.plan.tables == ("table",)


def test_the_offsets_of_a_list_that_is_not_pooled_are_never_repeated(serve):
    model = bag_model("ReduceSum", twist=lambda net, rows, _: net.Tanh(rows))
    request = {"ids": np.array([4, 9]), "offsets": np.int32([0]), "x": np.float32([[1], [2], [3]])}
    assert_close(call(serve(model).submit, request), reference(model, request, broadcast=False))


def two_sequences():
    net = Net()
    return net, net.input("a", np.float32, "batch", "m", 4), net.input("b", np.float32, "batch", "n", 4)


def sequences(first, second):
    random = np.random.default_rng(0)
    return {"a": random.random((3, first, 4), np.float32), "b": random.random((3, second, 4), np.float32)}


def test_unequal_sequences_are_refused_even_if_only_their_last_position_is_kept(serve):
    net, a, b = two_sequences()
    model = net.model(y=net.Gather(net.MatMul(net.Add(a, b), net.weight("w", 4, 4)), net.constant(-1), axis=1))
    group = serve(model)
    assert group.plan.fused == {"one-position layer": 1}
    for request in (sequences(5, 5), sequences(1, 5), sequences(5, 1)):
        assert_close(call(group.submit, request), reference(model, request))
    with pytest.raises(InvalidRequestError):
        call(group.submit, sequences(3, 5))


def test_lengths_that_a_rewritten_node_demanded_are_still_demanded(serve):
    net, a, b = two_sequences()
    model = net.model(y=net.MatMul(net.Concat(a, b, net.Mul(a, b), axis=2), net.weight("w", 12, 2)))
    group = serve(model, shared_inputs=("a",))
    assert group.plan.fused == {"attention": 1}
    assert_close(call(group.submit, sequences(5, 5)), reference(model, sequences(5, 5)))
    with pytest.raises(InvalidRequestError, match=r'"b" has shape \[3, 5, 4\], but the model needs 1 on axis 1, as on'):
        call(group.submit, sequences(1, 5))


@pytest.mark.parametrize("axis", [0, 1], ids=["runs alone", "batched"])
def test_an_empty_sequence_cannot_be_joined_to_a_longer_one(serve, axis):
    net, a, b = two_sequences()
    group = serve(model := net.model(y=net.Softmax(net.Concat(a, b, axis=2), axis=axis)))
    assert_close(call(group.submit, sequences(0, 0)), reference(model, sequences(0, 0)))
    with pytest.raises(InvalidRequestError, match="but the model needs 0 on axis 1"):
        call(group.submit, sequences(0, 5))


def test_a_window_that_every_sample_fills_is_not_taken_for_a_fixed_size(serve):
    net = Net()
    recent = net.Slice(
        net.input("history", np.float32, "batch", "length"), *(net.constant([n]) for n in (-2, 2**62, 1))
    )
    assert [port.shape for port in serve(net.model(recent=recent)).outputs] == [(-1, -1)]
