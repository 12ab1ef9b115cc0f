"""Rewrites that do less work for the same answer: one kept position, and row loops as matrices."""

import numpy as np
import pytest

from session_group.delta import Delta
from tests.support.calls import call
from tests.support.models import Net, assert_close, reference, with_weights

END = 2**63 - 1


def encoder(pick, length=5, opset=17, also_pooled=False, positions=False):
    """A step that mixes positions, then a feed-forward block with its normalisation, then `pick`."""
    net = Net(opset=opset)
    x = net.CumSum(net.input("x", np.float32, "batch", length, 4), net.constant(1))
    if positions:
        x = net.Add(x, net.weight("positions", length, 4))
    wide = net.Relu(net.Add(net.MatMul(x, net.weight("up", 4, 32)), net.weight("bias", 32)))
    y = net.Add(x, net.MatMul(wide, net.weight("down", 32, 4)))
    y = net.LayerNormalization(y, net.weight("gain", 4)) if opset >= 17 else net.Sub(y, net.ReduceMean(y, axes=[-1]))
    return net.model(kept=pick(net, y), **({"pooled": net.ReduceMax(y, axes=[1])} if also_pooled else {}))


def gather(index, axis=1):
    return lambda net, y: net.Gather(y, net.constant(index), axis=axis)


def cut(start, end):
    return lambda net, y: net.Slice(y, *(net.constant([n]) for n in (start, end, 1)))


def sequences(length, rows=6):
    return {"x": np.random.default_rng(length).standard_normal((rows, length, 4), np.float32)}


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("pick", [gather(-1), gather(2), gather([0]), cut(-1, END), cut(3, 4), cut(-2, -1)])
def test_layers_after_the_last_mixing_see_only_the_position_that_is_kept(serve, pick, opset):
    group = serve(model := encoder(pick, opset=opset, positions=True))
    assert (group.plan.fused, group.plan.notes) == ({"one-position layer": 2}, ())
    assert group.plan.widest_row_bytes == 32 * 4
    assert_close(call(group.submit, sequences(5)), reference(model, sequences(5)))


@pytest.mark.parametrize("length", [1, 2, 9])
def test_the_last_position_of_a_history_of_any_length(serve, length):
    group = serve(model := encoder(gather(-1), "length"))
    assert group.plan.fused == {"one-position layer": 2}
    assert_close(call(group.submit, sequences(length)), reference(model, sequences(length)))


@pytest.mark.parametrize(
    "model",
    [encoder(gather(-1), also_pooled=True), encoder(gather([1, 3])), encoder(cut(1, 3)), encoder(gather(0, axis=2))],
    ids=["another reader", "two positions", "a span", "a feature"],
)
def test_positions_that_are_needed_are_computed(serve, model):
    group = serve(model)
    assert (group.plan.fused, group.plan.notes) == ({}, ())
    assert_close(call(group.submit, sequences(5)), reference(model, sequences(5)))


def cross_network(stacked):
    net = Net()
    x = net.Unsqueeze(net.input("x", np.float32, "batch", 6), net.constant([2]))
    matrix = net.Gather(net.weight("w", 2, 3, 6), net.constant(1)) if stacked else net.weight("w", 3, 6)
    y = net.MatMul(matrix, x)
    return net.model(y=y, total=net.ReduceSum(y, net.constant([1]), keepdims=0), mean=net.ReduceMean(y, axes=[-2]))


@pytest.mark.parametrize("stacked", [False, True])
def test_column_products_and_sums_become_matrices_and_follow_deltas(serve, stacked):
    group = serve(model := cross_network(stacked))
    assert (group.plan.fused, group.plan.notes) == ({"row loop": 3}, ())
    random = np.random.default_rng(0)
    for rows in (1, 7):
        request = {"x": random.random((rows, 6), np.float32)}
        assert_close(call(group.submit, request), reference(model, request))
    changed = random.random((2, 3, 6) if stacked else (3, 6), np.float32)
    group.apply(2, 1, Delta(weights={"w": changed}))
    assert_close(call(group.submit, request), reference(with_weights(model, w=changed), request))


def history():
    net = Net()
    return net, net.input("x", np.float32, "batch", "length", 4)


@pytest.mark.parametrize("pick", [cut(-1, END), cut(0, 1)])
def test_a_slice_of_an_empty_history_is_empty(serve, pick):
    group = serve(model := encoder(lambda net, y: net.ReduceSum(pick(net, y), net.constant([1])), "length"))
    assert group.plan.fused == {"one-position layer": 2}
    for length in (0, 1, 7):
        assert_close(call(group.submit, sequences(length)), reference(model, sequences(length)))


@pytest.mark.parametrize(("pick", "positions"), [(gather(1), True), (cut(2, 3), False)])
def test_a_history_shorter_than_the_window_that_is_cut_from_it(serve, pick, positions):
    net, x = history()
    recent = cut(-3, END)(net, x)
    recent = net.Add(recent, net.weight("positions", 3, 4)) if positions else recent
    group = serve(model := net.model(y=pick(net, net.MatMul(recent, net.weight("w", 4, 4)))))
    for length in (1, 3, 9):
        assert_close(call(group.submit, sequences(length)), reference(model, sequences(length)))


@pytest.mark.parametrize("product", [False, True])
def test_an_axis_that_has_one_place_only_for_short_histories_is_not_flattened(serve, product):
    net, x = history()
    windows = net.MaxPool(net.Transpose(x, perm=[0, 2, 1]), kernel_shape=[4], strides=[4])
    y = net.MatMul(net.weight("w", 3, 4), windows) if product else net.ReduceSum(windows, net.constant([1]))
    group = serve(model := net.model(y=net.ReduceMax(y, axes=[2])))
    for length in (4, 20):
        assert_close(call(group.submit, sequences(length)), reference(model, sequences(length)))


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("own_weights", [False, True])
def test_a_weighted_sum_over_a_history_of_any_length(serve, keep, own_weights):
    net, x = history()
    weights = net.input("w", np.float32, "batch", "other") if own_weights else net.ReduceMax(x, axes=[2], keepdims=0)
    pooled = net.ReduceSum(net.Mul(x, net.Unsqueeze(weights, net.constant([-1]))), net.constant([1]), keepdims=keep)
    group = serve(model := net.model(y=pooled))
    assert (group.plan.fused, group.plan.notes) == ({} if own_weights else {"row loop": 1}, ())
    for length in (7, 0, 1, 7):
        request = sequences(length) | ({"w": np.ones((6, 1), np.float32)} if own_weights else {})
        assert_close(call(group.submit, request), reference(model, request))
