"""`pad_inputs`: every answer is compared with ONNX Runtime's for the request as it was sent."""

from concurrent.futures import Future

import numpy as np
import pytest
from onnx import TensorProto

from freshrank.config.model import ModelSettings, parse_overrides
from session_group.delta import Delta, Rows, Vocabulary
from session_group.errors import DeltaError, InvalidRequestError, SettingsError
from session_group.group import SessionGroup, Source
from session_group.options import GroupOptions
from session_group.request import Request
from session_group.tensors import pack
from tests.session_group.holding import held
from tests.session_group.planning import test_bags as bags
from tests.support.calls import call
from tests.support.host_device import Machine
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, weights_of, with_weights

PADDED = {"pad_inputs": {"hist*": 0}, "pad_lengths": (8, 20)}


def attention(join="Concat", mask=True, output="score"):
    """A softmax over `hist` and `hist_age`. Ids below 2 are masked, so a list can be masked and not be padding."""
    net = Net()
    hist, age = net.input("hist", np.int32, "batch", "n"), net.input("hist_age", np.float32, "batch", "m", 2)
    table, last = net.weight("table", 30, 2), net.constant([2])
    seen, item = net.Gather(table, hist), net.Gather(table, net.input("item", np.int64, "batch"))
    logits = net.ReduceSum(net.Mul(seen, net.Unsqueeze(item, net.constant([1]))), last)
    if mask:
        is_padding = net.Unsqueeze(net.Less(hist, net.constant(2, np.int32)), last)
        logits = net.Where(is_padding, net.constant(-1e9, np.float32), logits)
    values = net.Concat(seen, age, axis=2) if join == "Concat" else net.Add(seen, age)
    weights = net.Softmax(logits, axis=1)
    if mask is True:
        weights = net.Where(is_padding, net.constant(0, np.float32), weights)
    pooled = net.ReduceSum(net.Mul(weights, values), net.constant([1]), keepdims=0)
    return net.model(y=pooled if output == "score" else weights)


def asked(length, rows=5, users=1):
    random = np.random.default_rng(length)
    return {
        "item": random.integers(30, size=rows),
        "hist_age": random.random((users, length, 2), np.float32),
        "hist": random.integers(1, 30, (users, length), np.int32),
    }


def summing():
    """It has no mask, so padding is exact only while row 0 is zero."""
    table = weights_of(ranker())["item"]
    table[0] = 0
    return with_weights(ranker(), item=table)


def batch_rows(group, requests):
    """For requests that wait together, the rows of the batch that each runs in."""
    futures = [Future() for _ in requests]
    with held(group, requests[0]):
        for inputs, future in zip(requests, futures, strict=True):
            layout, data = pack(inputs)
            group.submit(request := Request(layout.key, data, future.set_result))
            assert (request.layout_key, request.data) == (layout.key, data)  # what the prediction log reads
    return [future.result(60)[0].batch_rows for future in futures]


@pytest.mark.parametrize("shared", [(), ("hist*",)])
def test_any_length_gets_the_unpadded_answer(serve, shared):
    group = serve(attention(), shared_inputs=shared, max_batch_rows=16, **PADDED)
    for length in (1, 7, 8, 9, 20, 21):
        for rows, users in ((1, 1), (5, 1), (5, 5), (40, 1), (40, 40)):
            request = asked(length, rows, users)
            assert_close(call(group.submit, request), reference(attention(), request))
    converted = request | {"hist": request["hist"][:, :3].astype(np.int64), "hist_age": request["hist_age"][:, :3]}
    wanted = reference(attention(), converted | {"hist": request["hist"][:, :3]})
    assert_close(call(group.submit, converted), wanted)


def test_unequal_lengths_share_a_batch(serve):
    requests = [asked(length) for length in (2, 5, 8, 9, 20, 21, 22)]
    assert batch_rows(serve(attention(), sessions=1, **PADDED), requests) == [15, 15, 15, 10, 10, 5, 5]
    assert batch_rows(serve(attention(), sessions=1), requests) == [5] * 7


def test_a_gpu_replays_lengths_that_it_has_not_seen(serve):
    settings = PADDED | {"pad_lengths": (3, 8, 12, 20)}
    group = serve(attention(), machine := Machine(), shared_inputs=("hist*",), **settings)
    uncaptured, replays = machine.uncaptured_runs, machine.replays
    for length, rows in ((1, 5), (7, 5), (12, 5), (13, 70)):
        assert_close(call(group.submit, asked(length, rows)), reference(attention(), asked(length, rows)))
    assert (machine.uncaptured_runs, machine.replays) == (uncaptured, replays + 5)
    call(group.submit, asked(21))
    assert machine.uncaptured_runs == uncaptured + 1


@pytest.mark.parametrize("masked", [0, 1, -1])
def test_empty_and_wholly_masked_lists_get_the_unpadded_answer(serve, masked):
    group = serve(attention(), max_batch_rows=4, **PADDED)
    for request in (asked(0), asked(3, 4, 4), asked(3, 9, 9)):
        request["hist"][-1] = masked
        assert_close(call(group.submit, request), reference(attention(), request))
    requests = [ranking_request(length=length) for length in (0, 2, 3)]
    requests[1]["history"][:] = 0
    assert batch_rows(serve(summing(), sessions=1, **PADDED), requests) == [15] * 3


def test_lengths_that_the_model_broadcasts_or_refuses_stay_so(serve):
    group = serve(model := attention("Add"), **PADDED)
    request = asked(5) | {"hist_age": asked(1)["hist_age"]}
    assert_close(call(group.submit, request), reference(model, request))
    with pytest.raises(InvalidRequestError):
        call(group.submit, asked(5) | {"hist_age": asked(3)["hist_age"]})


def test_separate_lists_get_one_length(serve):
    net = Net()
    lists = net.input("hist_a", np.float32, "batch", "a"), net.input("hist_b", np.float32, "batch", 2, "b")
    tops = net.ReduceMax(lists[0], axes=[1]), net.ReduceMax(lists[1], axes=[2], keepdims=0)
    model, random = net.model(y=net.Concat(*tops, axis=1)), np.random.default_rng(0)
    group = serve(model, sessions=1, pad_inputs={"*": -5.5, "hist_b": -7})
    requests = [
        {"hist_a": -random.random((2, a), np.float32), "hist_b": -random.random((2, 2, b), np.float32)}
        for a, b in ((3, 20), (32, 1))
    ]
    assert batch_rows(group, requests) == [4, 4]
    for request in requests:
        assert_close(call(group.submit, request), reference(model, request))


@pytest.mark.parametrize(("kind", "padding"), [("string", ""), ("int64", -1)])
def test_keys_are_padded_with_the_padding_key(serve, kind, padding):
    rows = np.arange(1, 30)
    keys = np.array([f"key{row}" for row in range(30)], object) if kind == "string" else np.arange(30) + 100
    choices = {
        "vocabularies": {"items": Vocabulary(("hist",), kind, keys[rows], rows)},
        "pad_inputs": {"hist": padding, "hist_age": 0},
    }
    group = serve(attention(), machine := Machine(), padding_key={"hist": padding}, **choices)
    uncaptured = machine.uncaptured_runs
    for request in (asked(3), asked(17, 70, 70)):
        assert_close(call(group.submit, request | {"hist": keys[request["hist"]]}), reference(attention(), request))
    assert machine.uncaptured_runs == uncaptured
    with pytest.raises(SettingsError, match="give both settings the same key"):
        serve(attention(), **choices)


def test_a_history_is_padded_beside_a_bag(serve):
    def with_history(net, pooled):
        return net.Add(pooled, net.ReduceSum(net.input("hist", np.float32, "batch", "n"), net.constant([1])))

    group = serve(model := bags.bag_model(then=with_history), sessions=1, max_batch_rows=4, **PADDED)
    lists = {2: [1, 3], 5: [2, 2], 7: [1, 2, 3, 1, 2, 3]}
    requests = [bags.request(lengths) | {"hist": np.ones((1, n), np.float32)} for n, lengths in lists.items()]
    assert batch_rows(group, requests) == [4, 4, 6]
    for request in requests:
        rows = {"hist": request["hist"].repeat(len(request["x"]), 0)}
        assert_close(call(group.submit, request), reference(model, request | rows))


def test_low_precision_is_not_taken_for_a_fault_of_padding(serve):
    low = {"precision": "int8", "table_precision": "int8", "max_score_error": 0.1}
    request = ranking_request(length=5)
    wanted = call(serve(summing(), **low).submit, request)
    assert_close(call(serve(summing(), **low, **PADDED).submit, request), wanted, 1e-2)


def positional():
    """It adds a table of 10 positions, so longer lists fail."""
    net = Net()
    hist = net.input("hist", np.float32, "batch", "n")
    length = net.Slice(net.Shape(hist), net.constant([1]), net.constant([2]))
    places = net.Slice(net.weight("places", 10), net.constant([0]), length)
    return net.model(y=net.ReduceSum(net.Mul(hist, places), net.constant([1])))


def mean_of_large_values():
    """Generated values are small, so only a warm-up request shows that it counts the padding."""
    net = Net()
    large = net.Greater(net.input("hist", np.float32, "batch", "n"), net.constant(100, np.float32))
    return net.model(y=net.ReduceMean(net.Cast(large, to=TensorProto.FLOAT), axes=[1]))


@pytest.mark.parametrize(
    ("model", "choices", "message"),
    [
        (attention(mask=False), {}, r'"hist", "hist_age" of length 4 is padded, output "y" differs by .*; mask that'),
        (attention(mask="logits"), {}, "all of a list is masked"),
        (attention(output="weights"), {}, r"has shape \[7, 8, 1\] instead of \[7, 4, 1\]"),
        (attention(), {"pad_inputs": {"hist": 2, "hist_age": 0}}, "differs by"),
        (attention(mask=False), {"max_batch_rows": 2}, "differs by"),
        (attention(), {"pad_inputs": {"hist*": 30}}, "it fails: .*30.*check that value"),
        (positional(), {}, "of length 9 is padded, it fails: .*keep pad_lengths within"),
        (attention(), {"pad_inputs": {"hist": 0}}, '"hist_age" must be as long as "hist"; name it too'),
        (attention(), {"pad_inputs": {"item": 0}}, 'no input with one free length .* matches "item"'),
        (attention(), {"pad_inputs": {"*": 0.5}}, '"hist": 0.5 is not exactly a INT32'),
        (attention(), {"pad_inputs": {"*": ""}}, "must hold numbers"),
        (attention(), {"batching": False}, "neither batched nor captured, since batching is turned off"),
        (bags.bag_model(), {"pad_inputs": {"*": 0}}, "names no input that the model reads with a free length"),
    ],
)
def test_a_model_that_cannot_be_padded_does_not_load(serve, model, choices, message):
    with pytest.raises(SettingsError, match=f"setting pad_inputs: .*{message}"):
        serve(model, **PADDED | choices)


def test_a_warm_up_request_can_forbid_padding(planned):
    plan, export = planned(mean_of_large_values())
    SessionGroup(Source(1, plan, export.tensors), GroupOptions(**PADDED))
    with pytest.raises(SettingsError, match="of length 2 is padded"):
        SessionGroup(Source(1, plan, export.tensors, warmup=[{"hist": np.array([[500, 1]])}]), GroupOptions(**PADDED))


def test_a_delta_that_makes_padding_count_is_refused(serve):
    group, ones = serve(summing(), **PADDED), np.ones((1, 8), np.float32)
    with pytest.raises(DeltaError, match=r'padding would no longer be exact: when "history" .* differs by'):
        group.apply(2, 1, Delta({"item": Rows(np.array([0]), ones, 80)}))
    assert_close(call(group.submit, ranking_request()), reference(summing(), ranking_request()))
    assert group.apply(2, 1, Delta({"item": Rows(np.array([1]), ones, 80)})).number == 2


def test_an_empty_list_that_has_no_sound_answer_runs_as_it_is(serve):
    net = Net()
    model = net.model(y=net.ReduceMax(net.input("hist", np.float32, "batch", "n"), axes=[1]))
    empty = {"hist": np.zeros((2, 0), np.float32)}
    assert call(serve(model, pad_inputs={"hist": -1e30}).submit, empty)["y"].tolist() == [[-np.inf]] * 2


def test_the_settings_are_read_as_written():
    flags = ["pad_inputs.hist_*=0", "pad_inputs.tags=<No Tag>", "pad_inputs.bias=-0.5", "pad_lengths=50,10"]
    options = ModelSettings.of(parse_overrides(flags)).group_options("cpu", 1, None)
    assert (options.pad_inputs, options.pad_lengths) == ({"hist_*": 0, "tags": "<No Tag>", "bias": -0.5}, (50, 10))
    with pytest.raises(SettingsError, match="pad_lengths"):
        parse_overrides(["pad_lengths=2,4,8,16,32"])
