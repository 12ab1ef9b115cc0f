import numpy as np
import onnx
import pytest
from onnx import TensorProto

from session_group.accuracy.auc import auc
from session_group.backends.select import why_no_gpu
from session_group.delta import Delta, Rows
from session_group.errors import ReplanError, SettingsError
from tests.session_group.holding import held
from tests.support.calls import call, send
from tests.support.host_device import Machine
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, weights_of, with_weights

USER = ("user_id", "history")
MODEL = ranker(width=16, hidden=64)
EXAMPLES = [ranking_request(seed, 20) for seed in range(40)]


def error(got, wanted):
    return np.abs(got["score"] - wanted["score"]).mean()


def deep(sensitive=False):
    """Three layers. If `sensitive`, the second hides its signal behind two huge columns that cancel."""
    net = Net()
    rows = net.Gather(net.weight("table", 99, 31), net.input("id", np.int64, "batch"))
    x = net.Concat(rows, net.input("count", np.float32, "batch", 1), axis=1)
    for name in ("first", "second", "third"):
        x = net.Relu(net.linear(name, x, 32, 32))
    if sensitive:
        net.initializers["first.weight"][1] = net.initializers["first.weight"][0]
        net.initializers["first.bias"][1] = net.initializers["first.bias"][0]
        net.initializers["second.weight"][:, :2] = [500, -500]
    return net.model(score=net.Sigmoid(net.linear("head", x, 32, 1)))


def deep_request(count=1.0):
    return {"id": np.arange(12), "count": np.full((12, 1), count, np.float32)}


@pytest.mark.parametrize("examples", [(), EXAMPLES])
def test_int8_is_close_and_a_score_never_depends_on_its_batch_mates(serve, examples):
    group = serve(MODEL, shared_inputs=USER, precision="int8", examples=examples, max_score_error=0.03)
    lowering = group.plan.lowering
    assert sorted(lowering.layers.values()) == ["fp32: it is too small to gain", "int8 by row", "int8 by row"]
    assert lowering.gate.requests == (40 if examples else 1)
    request = ranking_request(99, 20)
    alone = call(group.submit, request)
    assert 0 < error(alone, reference(MODEL, request)) < 0.01
    extreme = ranking_request(5, 20) | {"price": np.full((20, 1), 1e6, np.float32)}
    with held(group, request):
        together, _ = send(group.submit, request), send(group.submit, extreme)
    assert_close(together.result(), alone, 1e-6)


def test_without_labels_at_most_1024_rows_are_judged(planned):
    examples = [ranking_request(seed, 2) for seed in range(600)]
    assert planned(MODEL, precision="int8", examples=examples)[0].lowering.gate.requests == 512


def test_only_the_sensitive_layer_goes_back_to_fp32(serve):
    group = serve(deep(sensitive=True), precision="int8")
    levels = [level.partition(":")[0] for level in group.plan.lowering.layers.values()]
    assert levels == ["int8 by row", "fp32", "int8 by row", "fp32"]
    assert error(call(group.submit, deep_request()), reference(deep(sensitive=True), deep_request())) < 0.01


def test_a_gate_that_nothing_passes_leaves_all_in_fp32(serve):
    group = serve(deep(), precision="int8", table_precision="int8", max_score_error=1e-9)
    assert (group.plan.lowering.tables, group.plan.lowering.verdict.mean_error) == ({}, 0)
    assert_close(call(group.submit, deep_request()), reference(deep(), deep_request()))


def test_with_labels_the_auc_decides(planned):
    random = np.random.default_rng(0)
    labels = [random.random(20) < reference(MODEL, example)["score"][:, 0] for example in EXAMPLES]
    choices = {"precision": "int8", "examples": EXAMPLES, "max_score_error": 1e-9, "min_auc_share": 0.99}
    lowering = planned(MODEL, labels=labels, **choices)[0].lowering
    assert 0.99 <= lowering.verdict.auc_share != 1
    assert "int8 by row" in lowering.layers.values()
    with pytest.raises(SettingsError, match="20 rows and 3 labels"):
        planned(MODEL, labels=[label[:3] for label in labels], **choices)


def test_auc_counts_ties_as_half():
    assert auc(np.array([0.1, 0.5, 0.5, 0.9]), np.array([0, 0, 1, 1])) == 0.875
    assert auc(np.array([0.1, 0.5]), np.array([1, 1])) is None


def test_deltas_are_converted_and_one_that_fails_the_gate_takes_a_layer_back_to_fp32(serve):
    group = serve(deep(), precision="int8", table_precision="int8")
    dense, table = {"third.weight": -weights_of(deep())["third.weight"]}, weights_of(deep())["table"][::-1].copy()
    group.apply(2, 1, Delta({"table": Rows(np.arange(99), table, 99)}, dense))
    before = call(group.submit, deep_request())
    assert 0 < error(before, reference(with_weights(deep(), table=table, **dense), deep_request())) < 0.01
    group.apply(3, 2, Delta(weights=weights_of(deep(sensitive=True))))
    assert 0 < error(call(group.submit, deep_request()), reference(deep(sensitive=True), deep_request())) < 0.01


@pytest.mark.parametrize(("precision", "row_bytes"), [("fp16", 32), ("int8", 20)])
def test_tables_in_low_precision_take_less_memory_and_roll_back_exactly(serve, precision, row_bytes):
    group, request = serve(MODEL, table_precision=precision), ranking_request(candidates=40)
    assert group.table_sizes()["item"] == (80, 80 * row_bytes)
    first = call(group.submit, request)
    assert 0 < error(first, reference(MODEL, request)) < 0.01
    group.apply(2, 1, Delta({"item": Rows(np.arange(80), weights_of(ranker(5, width=16))["item"], 80)}))
    assert error(call(group.submit, request), first) > 0.01
    group.apply(3, 1, Delta())
    assert_close(call(group.submit, request), first, 0)


def test_a_row_that_fp16_cannot_hold_asks_for_a_new_plan(serve):
    rows = Rows(np.array([0]), np.full((1, 16), 1e5, np.float32), 80)
    with pytest.raises(ReplanError, match="FP16 cannot hold"):
        serve(MODEL, table_precision="fp16").apply(2, 1, Delta({"item": rows}))


@pytest.mark.parametrize("where", ["host", "gpu"])
def test_a_raw_count_of_70000_is_answered_rightly_under_fp16(serve, where):
    if where == "gpu" and why_no_gpu():
        pytest.skip(f"no GPU: {why_no_gpu()}")
    weight = weights_of(deep())["first.weight"]
    weight[:, -1] *= 1e-4
    model = with_weights(deep(), **{"first.weight": weight})
    group = serve(model, Machine() if where == "host" else None, backend="cuda", precision="fp16")
    assert list(group.plan.lowering.layers.values())[:3] == ["fp16"] * 3
    request = deep_request()
    request["count"][3] = 70_000
    got, wanted = call(group.submit, request), reference(model, request)
    assert_close(got, wanted, 5e-3)
    assert got["score"][3] == pytest.approx(wanted["score"][3], abs=1e-5)
    assert group.sessions[0].exact_rows == 1


def test_only_the_columns_that_reach_a_layer_as_numbers_are_limited(serve):
    net = Net()
    packed = net.input("x", np.float32, "batch", 3)
    ids, flag, count = (net.Slice(packed, *(net.constant([at]) for at in (n, n + 1, 1))) for n in range(3))
    rows = net.Flatten(net.Gather(net.weight("table", 30_000, 30), net.Cast(ids, to=TensorProto.INT64)))
    mask = net.Cast(net.Greater(flag, net.constant(0, np.float32)), to=TensorProto.FLOAT)
    model = net.model(score=net.Sigmoid(net.linear("first", net.Concat(rows, mask, count, axis=1), 32, 32)))
    group = serve(model, precision="int8", examples=[{"x": np.ones((4, 3), np.float32)}])
    request = {"x": np.array([[29_000, 1, 1], [1, 500, 1], [1, 1, 500]], np.float32)}
    call(group.submit, {"x": np.ones((1, 3), np.float32)})
    before = group.sessions[0].exact_rows
    assert_close(call(group.submit, request), reference(model, request), 0.02)
    assert group.sessions[0].exact_rows == before + 1


def test_the_gate_refuses_fp16_for_a_layer_that_overflows_on_the_users_requests(planned):
    layers = planned(deep(), precision="fp16", examples=[deep_request(70_000)])[0].lowering.layers
    assert layers["first.weight [32 x 32]"].startswith("fp32")


@pytest.mark.parametrize(("precision", "kind"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)])
def test_half_precision_layers_are_chained_without_casts_in_a_valid_graph(planned, precision, kind):
    plan, _ = planned(deep(), precision=precision)
    model = onnx.shape_inference.infer_shapes(onnx.ModelProto.FromString(plan.dense.model), True, True)
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    steps = [(node.op_type, types.get(node.output[0])) for node in model.graph.node if node.op_type in ("Gemm", "Relu")]
    assert steps[:5] == [("Gemm", kind), ("Relu", kind)] * 2 + [("Gemm", kind)]
    assert 0 < plan.lowering.verdict.mean_error < 0.01


def test_bf16_on_a_gpu(serve):
    if why_no_gpu():
        pytest.skip(f"no GPU: {why_no_gpu()}")
    group = serve(deep(), backend="cuda", precision="bf16")
    assert error(call(group.submit, deep_request()), reference(deep(), deep_request())) < 0.01
