"""Ids that the engine's own kernel computes are those that ONNX Runtime would."""

import numpy as np
import pytest

from session_group.errors import InvalidRequestError, UnknownIdError
from tests.session_group.holding import held
from tests.support.calls import call, send
from tests.support.models import Net, assert_close, reference

ROWS = 97
EXTREMES = [-(2**63), -(2**63) + 1, -ROWS, -1, 0, 1, 2**53 + 1, 2**63 - 1]


def looking_up(ids, dtype=np.int64, width=3):
    """`ids(net, user, item)` gives the ids, and the output is their rows."""
    net = Net()
    user, item = (net.input(name, dtype, "batch", width) for name in ("user", "item"))
    return net.model(rows=net.Gather(net.weight("table", ROWS, 2), ids(net, user, item)))


def bucket(net, ids):
    return net.Mod(ids, net.constant(ROWS))


def columns(net, x, start, stop):
    return net.Slice(x, *(net.constant([n]) for n in (start, stop, 1)))


HASHES = {
    "quotient": lambda net, _, item: bucket(net, net.Div(item, net.constant(7))),
    "cross": lambda net, user, item: bucket(net, net.Add(net.Mul(user, net.constant(1_000_003)), item)),
    "difference": lambda net, user, item: bucket(net, net.Sub(net.constant(5), net.Sub(item, user))),
    "offsets": lambda net, _, item: net.Add(net.Mod(item, net.constant([[9, 20, 31]])), net.constant([0, 9, 29])),
    "columns": lambda net, user, item: bucket(net, net.Mul(columns(net, user, 0, 2), columns(net, item, -2, 99))),
    "one column": lambda net, _, item: bucket(net, net.Gather(item, net.constant(-1), axis=1)),
}


@pytest.mark.parametrize("shared", [(), ("user",)])
@pytest.mark.parametrize("name", HASHES)
def test_hashes_of_any_int64_in_a_batch_of_several_users(serve, name, shared):
    group = serve(model := looking_up(HASHES[name]), shared_inputs=shared)
    assert group.plan.id_steps and not group.plan.notes
    random = np.random.default_rng(0)
    pool = np.concatenate([EXTREMES, random.integers(-(2**63), 2**63, 24)])
    requests = [{"user": random.choice(pool, (1, 3)), "item": random.choice(pool, (n, 3))} for n in (1, 40, 300)]
    with held(group, requests[0]):
        answers = [send(group.submit, request) for request in requests]
    for request, answer in zip(requests, answers, strict=True):
        assert_close(answer.result(), reference(model, request))


@pytest.mark.parametrize(("dtype", "cast"), [(np.float32, True), (np.int32, True), (np.int32, False)])
def test_columns_of_a_packed_input(serve, dtype, cast):
    def ids(net, _, item):
        return net.Cast(columns(net, item, 1, 3), to=7) if cast else columns(net, item, 1, 3)

    group = serve(model := looking_up(ids, dtype))
    assert group.plan.id_steps
    request = dict.fromkeys(("user", "item"), np.array([[1e6, 2.9, -1.9], [-1e6, -0.5, 96]]).astype(dtype))
    assert_close(call(group.submit, request), reference(model, request))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30, 2.0**63])
def test_a_float_that_is_no_integer_is_an_unknown_id(serve, value):
    group = serve(looking_up(lambda net, _, item: net.Cast(item, to=7), np.float32))
    assert group.plan.id_steps
    with pytest.raises(UnknownIdError, match='input "item"'):
        call(group.submit, dict.fromkeys(("user", "item"), np.full((1, 3), value, np.float32)))


@pytest.mark.parametrize(
    ("ids", "width"),
    [
        (lambda net, user, item: net.Mod(item, net.Add(bucket(net, user), net.constant(1))), 3),
        (lambda net, _, item: net.Mod(item, net.constant(ROWS), fmod=1), 3),
        (lambda net, _, item: bucket(net, net.Abs(item)), 3),
        (lambda net, user, item: bucket(net, net.Add(columns(net, user, 0, 1), item)), 3),
        (lambda net, _, item: bucket(net, item), "length"),
    ],
    ids=["a divisor from the request", "fmod", "another operator", "a broadcast column", "a free length"],
)
def test_other_arithmetic_stays_with_onnx_runtime(serve, ids, width):
    group = serve(model := looking_up(ids, width=width))
    assert group.plan.index_graph and not group.plan.id_steps and not group.plan.notes
    request = {"user": np.array([[5, 60, 7]]), "item": np.array([[-3, 1000, 44], [8, -200, 12]])}
    assert_close(call(group.submit, request), reference(model, request))


def test_a_request_of_another_width_never_reaches_the_kernel(serve):
    group = serve(looking_up(HASHES["columns"]))
    with pytest.raises(InvalidRequestError, match="has shape"):
        call(group.submit, dict.fromkeys(("user", "item"), np.zeros((2, 1), np.int64)))
