"""INT8 on TensorRT: its arithmetic on the CPU, and its graphs through TensorRT's own parser and builder."""

import copy
import re

import numpy as np
import onnx
import pytest

from session_group.backends.runtime import CpuGraph
from session_group.delta import Delta, Rows
from session_group.errors import ReplanError, SettingsError
from tests.session_group.accuracy.test_precision import deep, error
from tests.session_group.backends.test_tensorrt import ROWS, USER, build, build_partitions, on_tensorrt, parser
from tests.session_group.holding import held
from tests.support.calls import call, send
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, weights_of, with_weights
from tests.support.shared import NAMES, Case, needs_cases

__all__ = ["on_tensorrt", "parser"]


def request(seed, rows=12):
    random = np.random.default_rng(seed)
    return {"id": random.integers(99, size=rows), "count": random.random((rows, 1), np.float32)}


INT8 = {"precision": "int8", "examples": [request(seed) for seed in range(32)]}


def levels(plan):
    return [level.partition(":")[0] for level in plan.lowering.layers.values()]


def scales(group):
    return [group.newest.weights[name].item() for name in group.plan.lowering.calibration.scales]


def spiky():
    """The second layer has one huge input, which it ignores. That leaves no INT8 steps for the others."""
    weights = weights_of(deep())
    weights["first.bias"][0], weights["second.weight"][:, 0] = 2000, 0
    return with_weights(deep(), **weights)


def test_a_shared_ranker_is_close_and_a_score_never_depends_on_its_batch_mates(on_tensorrt):
    model, examples = ranker(width=16, hidden=64), [ranking_request(seed, 100) for seed in range(40)]
    group = on_tensorrt(model, shared_inputs=USER, precision="int8", examples=examples, max_score_error=0.03)
    assert sorted(levels(group.plan)) == ["fp32", "int8 calibrated", "int8 calibrated"]
    assert group.plan.lowering.gate.requests == 32  # though 11 have the rows that the gate needs
    one = ranking_request(99, 20)
    alone = call(group.submit, one)
    assert 1e-4 < error(alone, reference(model, one)) < 0.02
    extreme = ranking_request(5, 20) | {"price": np.full((20, 1), 1e6, np.float32)}
    with held(group, one):
        together, _ = send(group.submit, one), send(group.submit, extreme)
    assert_close(together.result(), alone, 1e-6)


def test_the_served_and_emulated_graphs_compute_what_integers_do(planned):
    net, random = Net(), np.random.default_rng(0)
    model = net.model(y=net.MatMul(net.input("x", np.float32, "batch", 3, 32), net.weight("w", 32, 16)))
    examples = [{"x": random.uniform(-1, 1, (4, 3, 32)).astype(np.float32)} for _ in range(32)]
    plan, export = planned(model, examples, precision="int8", tensorrt_rows=ROWS, max_score_error=1)
    weights = {name: rule.compute(export.array(rule.source)) for name, rule in plan.weights.items()}
    (scale,) = (weights[name] for name in plan.lowering.calibration.scales)
    assert 2 <= 127 * scale.item() < 2.4
    x, matrix = 3 * examples[0]["x"], export.array("w")  # some of which is clipped
    columns = np.abs(matrix).max(axis=0) / np.float32(127)
    sums = np.rint(x / scale).clip(-128, 127).astype(int) @ np.rint(matrix / columns).astype(int)
    for form in (plan.engine.model, plan.lowering.emulated.model):
        graph, given = CpuGraph(form, optimise=False), weights | {"x": x}
        np.testing.assert_allclose(graph.run({n: given[n] for n in graph.inputs})[0], sums * columns * scale, 1e-6)


def test_a_sensitive_layer_is_left_in_fp16_and_what_fp16_spoils_in_fp32(on_tensorrt, planned):
    group = on_tensorrt(spiky(), **INT8)
    assert levels(group.plan) == ["int8 calibrated", "fp16", "int8 calibrated", "fp32"]
    assert error(call(group.submit, request(99)), reference(spiky(), request(99))) < 0.01
    assert levels(planned(spiky(), tensorrt_rows=ROWS, max_score_error=1e-9, **INT8)[0]) == ["fp32"] * 4


def test_deltas_are_calibrated_as_a_fresh_start_would_be_with_the_same_engine(on_tensorrt):
    group, weights = on_tensorrt(deep(), **INT8), weights_of(deep())
    first, planned_scales = call(group.submit, request(99)), scales(group)
    table = {"table": 8 * weights["table"]}
    dense = {"first.weight": weights["first.weight"] / -8}
    assert levels(group.plan) == ["int8 calibrated"] * 3 + ["fp32"]

    group.apply(2, 1, Delta({"table": Rows(np.arange(99), table["table"], 99)}, dense))
    fresh = on_tensorrt(model := with_weights(deep(), **table, **dense), **INT8)
    assert scales(group) == scales(fresh) != planned_scales
    assert fresh.plan.engine.model == group.plan.engine.model
    assert_close(call(group.submit, request(99)), call(fresh.submit, request(99)), 1e-6)
    assert error(call(group.submit, request(99)), reference(model, request(99))) < 0.01

    group.apply(3, 2, Delta({"table": Rows(np.arange(99), table["table"] / 4, 99)}))  # rows alone
    fresh = on_tensorrt(with_weights(model, table=table["table"] / 4), **INT8)
    assert_close(call(group.submit, request(99)), call(fresh.submit, request(99)), 1e-6)
    group.apply(4, 1, Delta())
    assert_close(call(group.submit, request(99)), first, 0)
    with pytest.raises(ReplanError, match="other layers"):
        group.apply(5, 4, Delta(weights=weights_of(spiky())))


def test_a_layer_that_read_only_zeros_has_no_range_and_is_left_in_fp16(on_tensorrt):
    net = Net()
    rows = net.Gather(net.weight("table", 99, 32), net.input("id", np.int64, "batch"))
    model = net.model(score=net.Sigmoid(net.linear("head", net.Relu(net.linear("first", rows, 32, 32)), 32, 1)))
    table, settings = weights_of(model)["table"], {"precision": "int8", "examples": [{"id": np.arange(8)}] * 32}
    zeroed, others = with_weights(model, table=table * (np.arange(99) >= 8)[:, None]), {"id": np.arange(50, 70)}
    blind = on_tensorrt(zeroed, **settings)
    assert error(call(blind.submit, others), reference(model, others)) < 1e-3
    assert next(iter(blind.plan.lowering.layers.values())) == "fp16: it reads only zeros for the warm-up requests"
    blind.apply(2, 1, Delta(weights={"first.bias": weights_of(model)["first.bias"] / 2}))
    for group, values in ((blind, table[:8]), (on_tensorrt(model, **settings), 0 * table[:8])):
        with pytest.raises(ReplanError, match="other layers"):
            group.apply(3, 1, Delta({"table": Rows(np.arange(8), values, 99)}))


def test_an_input_that_would_be_clipped_or_is_nan_is_answered_in_fp32(on_tensorrt):
    group, odd = on_tensorrt(deep(), **INT8), request(99)
    odd["count"][:2, 0] = 7, np.nan
    before = group.sessions[0].exact_rows
    got = call(group.submit, odd)["score"]
    np.testing.assert_allclose(got[:2], reference(deep(), odd)["score"][:2], atol=1e-5)
    assert group.sessions[0].exact_rows == before + 2


LAYOUTS = ("rows", "positions", "positions first", "rows merged first", "rows merged last")
GROWN = 98  # a row that no warm-up request reads
WARNING = "an INT8 layer's input has values beyond"


def towers(layout="rows", growth=1):
    """One layer for the user's list and one for the candidate's. `layout` is that of their inputs."""
    net, sums = Net(), []
    table = net.weight("table", 99, 32)
    net.initializers["table"][GROWN] *= growth
    for name in ("seen", "tags"):
        x = net.Gather(table, net.input(name, np.int64, "batch", name))
        axis = 0 if layout in ("positions first", "rows merged last") else 1
        x = x if axis else net.Transpose(x, perm=[1, 0, 2])
        weight = net.weight(f"{name}.weight", 32, 32)
        if layout == "rows":
            sums.append(net.MatMul(net.ReduceSum(x, net.constant([1]), keepdims=0), weight))
            continue
        y = net.MatMul(net.Reshape(x, net.constant([-1, 32])) if "merged" in layout else x, weight)
        y = net.Reshape(y, net.Shape(x), allowzero=1) if "merged" in layout else y
        sums.append(net.ReduceSum(net.Tanh(y), net.constant([axis]), keepdims=0))
    return net.model(score=net.Sigmoid(net.linear("head", net.Tanh(net.Add(*sums)), 32, 1)))


def lists(seed, rows=6, length=3):
    random = np.random.default_rng(seed)
    return {"seen": random.integers(GROWN, size=(1, length)), "tags": random.integers(GROWN, size=(rows, length))}


TOWERS = {"precision": "int8", "examples": [lists(seed) for seed in range(32)], "max_score_error": 0.05}


def in_fp32(answer, model, request):
    """The rows that have plain ONNX Runtime's score."""
    return np.flatnonzero(np.abs(answer["score"] - reference(model, request)["score"]) < 1e-6).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_rows_that_a_layer_would_clip_are_answered_in_fp32(on_tensorrt, caplog, layout):
    group, grown = on_tensorrt(towers(layout), **TOWERS), towers(layout, growth=20)
    assert levels(group.plan) == ["int8 calibrated"] * 2 + ["fp32"]
    assert (group.plan.shared, group.plan.notes) == (("seen",), ())
    assert "uncaptured" not in group.sessions[0].device
    group.apply(2, 1, Delta({"table": Rows(np.array([GROWN]), weights_of(grown)["table"][GROWN:], 99)}))
    caplog.clear()  # the guards have read that row
    for length in (3, 5):  # captured on TensorRT, and uncaptured on CUDA
        requests = plain, of_user, of_candidates = [lists(seed, 6, length) for seed in (40, 41, 42)]
        of_user["seen"][0, 1] = of_candidates["tags"][[1, 5], [2, 0]] = GROWN
        before = group.sessions[0].exact_rows
        with held(group, plain):
            sent = [send(group.submit, one) for one in requests]
        exact = [in_fp32(answer.result(), grown, one) for answer, one in zip(sent, requests, strict=True)]
        assert exact == [[], [0, 1, 2, 3, 4, 5], [1, 5]]
        assert group.sessions[0].exact_rows == before + 8
    assert caplog.text.count(WARNING) == 1
    empty = lists(43, length=0)
    assert_close(call(group.submit, empty), reference(grown, empty))


def test_a_model_loads_though_its_samples_would_be_clipped_and_nan_is_not_hidden(on_tensorrt, caplog):
    table = weights_of(towers())["table"]
    table[8:] *= 20
    table[GROWN, 0] = np.nan
    examples = [{name: ids % 8 for name, ids in one.items()} for one in TOWERS["examples"]]
    group = on_tensorrt(model := with_weights(towers(), table=table), **TOWERS | {"examples": examples})
    assert WARNING in caplog.text
    odd = {"seen": examples[0]["seen"], "tags": np.array([[0, 1, 2], [0, 1, 50], [0, 1, GROWN]])}
    answer = call(group.submit, odd)
    assert in_fp32(answer, model, odd) == [1]
    assert np.isnan(answer["score"]).ravel().tolist() == [False, False, True]


def one_layer(last, **attributes):
    """Gives a model that ends with the operator `last`, and its settings."""
    net = Net()
    rows = net.Gather(net.weight("table", 99, 32), net.input("id", np.int64, "batch"))
    net.initializers["table"][GROWN] *= 20
    logit = net.linear("head", net.Tanh(net.linear("first", rows, 32, 32)), 32, 1)
    settings = {"precision": "int8", "examples": [{"id": np.arange(4) + n} for n in range(32)], "max_score_error": 0.05}
    return net.model(score=getattr(net, last)(logit, **attributes)), settings


def test_a_model_whose_rows_mix_is_answered_whole_in_fp32(on_tensorrt):
    model, settings = one_layer("Softmax", axis=0)
    group = on_tensorrt(model, **settings)
    assert group.plan.unbatched
    for last, exact in ((3, []), (GROWN, [0, 1, 2, 3])):
        one = {"id": np.array([0, 1, 2, last])}
        assert in_fp32(call(group.submit, one), model, one) == exact


def test_the_copy_that_pads_a_clipped_row_is_not_counted(on_tensorrt):
    model, settings = one_layer("Squeeze")
    group, one = on_tensorrt(model, **settings), {"id": np.array([GROWN])}
    assert group.plan.min_rows == 2
    call(group.submit, {"id": np.arange(2)})
    before = group.sessions[0].exact_rows
    assert in_fp32(call(group.submit, one), model, one) == [0]
    assert group.sessions[0].exact_rows == before + 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_nodes_that_count_clipped_values_stay_in_the_one_engine(parser, planned, layout):
    engine = planned(towers(layout), tensorrt_rows=ROWS, **TOWERS)[0].engine
    found = build_partitions(parser, engine)
    assert (len(found.partitions), found.left_out) == (1, [])
    assert [node.operator for node in found.partitions[0]].count("Less") == 2


@pytest.mark.parametrize("count", [0, 31])
def test_too_few_requests_to_calibrate_on_is_an_error(planned, count):
    with pytest.raises(SettingsError, match=f"at least 32 warm-up requests, and there are {count};"):
        planned(deep(), INT8["examples"][:count], precision="int8", tensorrt_rows=ROWS)


def test_tensorrt_fuses_the_nodes_into_int8_products(parser, planned):
    class Log(parser.library.ILogger):
        def log(self, severity, message):
            lines.extend(message.splitlines())

    lines, engine = [], planned(spiky(), tensorrt_rows=ROWS, **INT8)[0].engine
    listening = copy.copy(parser)
    listening.builder = parser.library.Builder(log := Log())
    listening.logger = log
    network, _reader = build(listening, engine, engine.model, inner=False, detailed=True)
    assert [network.get_input(n).dtype.name for n in range(network.num_inputs)].count("INT8") == 2
    operands = [re.findall(r"Datatype: (\w+)", line)[:2] for line in lines if "LayerType: gemm" in line]
    assert operands[:3] == [["Int8"] * 2, ["Half"] * 2, ["Int8"] * 2]


@needs_cases
@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in NAMES if "strings" not in name])
def test_a_real_export_builds_with_its_int8_nodes_inside(parser, planned, name):
    case = Case(name)
    plan, _ = planned(case.path, [case.inputs] * 32, shared_inputs=case.shared, precision="int8", tensorrt_rows=4096)
    assert plan.notes == ()
    operators = [node.op_type for node in onnx.ModelProto.FromString(plan.engine.model).graph.node]
    assert operators.count("QuantizeLinear") == levels(plan).count("int8 calibrated")
    assert not any("uantizeLinear" in node.operator for node in build_partitions(parser, plan.engine).left_out)
