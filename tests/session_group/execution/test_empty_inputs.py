from contextlib import closing

import numpy as np
import pytest
from onnx import helper, parser

from session_group.errors import InvalidRequestError, ModelError, TooLargeError
from session_group.group import SessionGroup, Source
from session_group.options import GroupOptions
from tests.support.calls import call
from tests.support.host_device import Machine
from tests.support.models import Net, assert_close, reference


def recurrent(kind, gates, opset=17):
    net = Net(opset=opset)
    rows = net.Gather(net.weight("table", 20, 4), net.input("history", np.int64, "batch", "length"))
    weights = net.weight("w", 1, 4 * gates, 4), net.weight("r", 1, 4 * gates, 4)
    states = getattr(net, kind)(net.Transpose(rows, perm=[1, 0, 2]), *weights, hidden_size=4)
    return net.model(y=net.ReduceMax(states, axes=[0, 1], keepdims=0))


def in_a_function(model, opset):
    """With the recurrent layer alone in a local function, which imports this operator set."""
    layer = next(node for node in model.graph.node if node.op_type in ("GRU", "LSTM"))
    imports = [helper.make_opsetid("", opset)]
    model.functions.append(helper.make_function("local", "Layer", layer.input, layer.output, [layer], imports))
    model.opset_import.append(helper.make_opsetid("local", 1))
    layer.CopyFrom(helper.make_node("Layer", layer.input, layer.output, domain="local"))
    return model


@pytest.mark.parametrize(
    ("kind", "gates", "shape", "batching"),
    [("GRU", 3, (2, 0), True), ("GRU", 3, (0, 2), False), ("LSTM", 4, (0, 2), False)],
)
def test_an_empty_input_to_a_recurrent_layer_is_an_error_not_a_crash(serve, kind, gates, shape, batching):
    group = serve(model := recurrent(kind, gates), batching=batching, shared_inputs=("history",))
    assert (group.plan.unbatched is None) == batching
    with pytest.raises(InvalidRequestError, match=f"{kind} needs an input that is not empty"):
        call(group.submit, {"history": np.zeros(shape, np.int64)})
    request = {"history": np.arange(6).reshape(2, 3)}
    assert_close(call(group.submit, request), reference(model, request))


@pytest.mark.parametrize("form", ["opset 7", "function", "function of another opset"])
@pytest.mark.parametrize(("kind", "gates", "shape"), [("GRU", 3, (2, 0)), ("LSTM", 4, (0, 2))])
def test_recurrent_layers_are_guarded_wherever_they_are(serve, kind, gates, shape, form):
    model = recurrent(kind, gates, 7 if form == "opset 7" else 17)
    model = model if form == "opset 7" else in_a_function(model, 17 if form == "function" else 16)
    group = serve(model, batching=False)
    with pytest.raises(InvalidRequestError, match=f"{kind} needs an input that is not empty"):
        call(group.submit, {"history": np.zeros(shape, np.int64)})
    request = {"history": np.arange(6).reshape(2, 3)}
    assert_close(call(group.submit, request), reference(model, request))


def test_an_empty_input_cannot_ask_for_a_huge_result(serve):
    net = Net()
    rows = net.Gather(net.weight("table", 20, 4), net.input("history", np.int64, "batch", "length"))
    group = serve(net.model(y=net.ReduceSum(rows, net.constant([1]), keepdims=0)), batching=False)
    assert call(group.submit, {"history": np.zeros((3, 0), np.int64)})["y"].shape == (3, 4)
    with pytest.raises(TooLargeError, match='input "history" is empty'):
        call(group.submit, {"history": np.zeros((2**21, 0), np.int64)})


def pooled_history(reshaped):
    """PyTorch's `view(-1, length, 4)` copies a size in place of a length of 0, which leaves the result with no rows."""
    net = Net()
    table, history = net.weight("table", 20, 4), net.input("history", np.int64, "batch", "length")
    rows, item = net.Gather(table, history), net.Gather(table, net.input("item", np.int64, "batch"))
    if reshaped:
        shape = net.Concat(net.constant([-1]), net.Shape(history, start=1), net.constant([4]), axis=0)
        rows = net.Reshape(net.Tanh(net.Flatten(rows, axis=2)), shape)
    pooled = net.ReduceSum(rows, net.constant([1]), keepdims=0)
    return net.model(y=net.linear("head", net.Concat(item, pooled, axis=1), 8, 1))


@pytest.mark.parametrize("how", ["batched", "alone", "on a GPU"])
@pytest.mark.parametrize("reshaped", [False, True])
def test_an_empty_history_is_scored_unless_the_score_would_come_from_unwritten_memory(serve, reshaped, how):
    model = pooled_history(reshaped)
    group = serve(model, Machine() if how == "on a GPU" else None, batching=how != "alone")
    usual, empty = ({"history": np.arange(length)[None], "item": np.array([7])} for length in (3, 0))
    if reshaped:
        with pytest.raises(InvalidRequestError, match="Concat cannot join an empty value to a longer one"):
            call(group.submit, empty)
    else:
        assert_close(call(group.submit, empty), reference(model, empty))
    assert_close(call(group.submit, usual), reference(model, usual))


def test_a_gpu_warms_up_with_an_empty_history_and_leaves_it_to_the_cpu(planned):
    model, machine = pooled_history(False), Machine()
    usual, empty = ({"history": np.arange(length)[None], "item": np.array([7])} for length in (3, 0))
    plan, export = planned(model, [empty, usual])
    options = GroupOptions("cuda", sessions=1, max_batch_rows=16)
    with closing(
        SessionGroup(Source(1, plan, export.tensors, warmup=[empty, usual]), options, machine.backend)
    ) as group:
        group.start()
        replays = machine.replays
        for request in (empty, usual):
            assert_close(call(group.submit, request), reference(model, request))
        assert group.sessions[0].exact_rows == 1
        assert (machine.replays - replays, group.sessions[0].device) == (1, "cuda:0")


def test_a_gpu_does_not_serve_if_only_the_cpu_could_answer_the_samples(planned):
    net = Net()
    rows = net.Gather(net.weight("table", 20, 4), net.input("history", np.int64, "batch", "length"))
    day = net.Sub(net.input("day", np.int64, "batch"), net.constant(20240101))  # so no generated request is answered
    pooled = net.ReduceSum(rows, net.constant([1]), keepdims=0)
    warmup = [{"history": np.arange(length)[None], "day": np.array([20240105])} for length in (0, 3)]
    plan, export = planned(net.model(y=net.Add(pooled, net.Gather(net.weight("days", 400, 4), day))), warmup)
    group = SessionGroup(Source(1, plan, export.tensors, warmup=warmup), GroupOptions("cuda"), Machine().backend)
    with pytest.raises(ModelError, match="no sample runs: an input is empty"):
        group.start()


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("emptied_by", ["shapes", "values"])
def test_a_value_that_the_graph_empties_is_not_joined_either(serve, emptied_by, on_gpu):
    net = Net()
    x = net.input("x", np.float32, "batch", 2)
    if emptied_by == "shapes":
        rest = net.Slice(x, *(net.constant([n]) for n in (1, 2, 0)))
    else:
        rest = net.Compress(
            x, net.Greater(net.ReduceSum(x, net.constant([1]), keepdims=0), net.constant(0, np.float32)), axis=0
        )
    model = net.model(y=net.Concat(net.ReduceMax(x, axes=[0]), rest, axis=1))
    machine, usual = Machine(), {"x": np.array([[-1, -2], [3, 4]], np.float32)}
    group = serve(model, machine if on_gpu else None)
    emptying = {"x": usual["x"][:1] if emptied_by == "shapes" else -abs(usual["x"])}
    for _ in range(2):
        assert_close(call(group.submit, usual), reference(model, usual))
        runs = machine.uncaptured_runs
        with pytest.raises(InvalidRequestError, match="Concat cannot join an empty value to a longer one"):
            call(group.submit, emptying)
        assert machine.uncaptured_runs == runs, "CUDA's Concat would read through a null pointer"


JOINS = {
    "in a branch": """n = Size(a)  m = Size(b)  fits = LessOrEqual(n, m)
        y = If<then_branch = p () => (float[] j) { j = Concat<axis = 2>(a, b) },
               else_branch = q () => (float[] k) { k = Identity(a) }>(fits)""",
    "in a function of another opset": "y = local.Join(a, b)",
}


@pytest.mark.parametrize("place", JOINS)
def test_a_concat_is_checked_wherever_it_is(serve, place):
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[N, L, 4] a, float[N, M, 4] b) => (float[] y) {{ {JOINS[place]} }}
        <domain: "local", opset_import: ["" : 16]> Join (c, d) => (e) {{ e = Concat<axis = 2>(c, d) }}""")
    group, empty = serve(model), np.ones((3, 0, 4), np.float32)
    assert call(group.submit, {"a": empty, "b": empty})["y"].shape == (3, 0, 8)
    with pytest.raises(InvalidRequestError, match="Concat cannot join an empty value to a longer one"):
        call(group.submit, {"a": empty, "b": np.ones((3, 2, 4), np.float32)})
