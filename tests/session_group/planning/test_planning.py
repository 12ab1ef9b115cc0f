from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from session_group.errors import ModelError, SettingsError
from session_group.planning import planner
from tests.support.calls import call
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, save

USER = ("user_id", "history")


def test_the_users_part_of_the_first_layer_runs_once(planned):
    plan, _ = planned(ranker(width=8, hidden=16), shared_inputs=USER)
    sharing = plan.sharing
    assert (sharing.multiplies_before, sharing.multiplies_per_candidate) == (25 * 16 + 16, 9 * 16 + 16)
    assert sharing.multiplies_per_user == 16 * 16
    assert set(plan.tables) == {"user", "item"}


def test_shared_inputs_come_from_the_shapes_of_the_warm_up_requests(planned):
    assert planned(ranker(), examples=[ranking_request(1), ranking_request(2, candidates=1)])[0].shared == USER


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("user_ids", 'did you mean "user_id"'), ("price[:, 4]", "input's 1 columns"), ("history[:, 0]", "fixed number")],
)
def test_shared_inputs_that_do_not_fit_the_model(planned, pattern, message):
    with pytest.raises(SettingsError, match=message):
        planned(ranker(), shared_inputs=(pattern,))


def test_a_warm_up_request_that_fails_is_reported(planned):
    with pytest.raises(ModelError, match="warm-up request 2 fails"):
        planned(ranker(), examples=[ranking_request(), ranking_request() | {"user_id": np.array([[5, 6]])}])


def test_a_rewrite_that_disagrees_is_dropped_and_the_model_is_still_served(serve, monkeypatch):
    real = planner.split_products

    def wrong(graph, facts, user_values):
        graph, count = real(graph, facts, user_values)
        layer = next(node for node in graph.nodes if node.op_type == "Gemm")
        layer.attribute.append(helper.make_attribute("alpha", 2.0))
        return graph, count

    monkeypatch.setattr(planner, "split_products", wrong)
    group = serve(ranker(), shared_inputs=USER)
    assert "sharing with split products was dropped: output" in group.plan.notes[0]
    assert (group.plan.shared, group.plan.sharing.split_products) == (USER, 0)
    assert_close(call(group.submit, ranking_request()), reference(ranker(), ranking_request()))


@pytest.mark.parametrize("mix", ["softmax", "mean behind a saturated output", "position", "sum"])
def test_rows_that_depend_on_each_other_are_found(serve, mix):
    net = Net()
    x = net.input("x", np.float32, "batch", 3)
    if mix == "softmax":
        y = net.Softmax(x, axis=0)
    elif mix == "position":
        y = net.CumSum(x, net.constant(0))
    elif mix == "sum":
        y = net.ReduceSum(x, keepdims=0)
    else:
        y = net.Sigmoid(net.Add(net.Sub(x, net.ReduceMean(x, axes=[0])), net.constant(100, np.float32)))
    group = serve(model := net.model(y=y), max_batch_rows=2)
    request = {"x": np.float32([[1, 2, 3], [-300, 5, 6], [7, 8, 9]])}
    assert group.plan.unbatched
    assert_close(call(group.submit, request), reference(model, request))


def test_inputs_with_first_axes_of_their_own_are_left_as_they_come(serve):
    net = Net()
    query, keys = net.input("query", np.float32, "n", 4), net.input("keys", np.float32, "m", 4)
    model = net.model(y=net.MatMul(query, net.Transpose(keys)))
    request = {"query": np.ones((1, 4), np.float32), "keys": np.ones((5, 4), np.float32)}
    assert_close(call(serve(model).submit, request), reference(model, request, broadcast=False))


def test_fixed_shapes_and_scalars_are_served_with_their_tables_lifted(serve):
    net = Net()
    rows = net.Gather(net.weight("table", 9, 2, 3), net.input("ids", np.int32, 2, 2))
    group = serve(model := net.model(y=net.Mul(rows, net.input("gain", np.float32))))
    request = {"ids": np.int32([[1, -1], [8, 0]]), "gain": np.array(2, np.float32)}
    assert group.plan.tables == ("table",)
    assert_close(call(group.submit, request), reference(model, request, broadcast=False))


def test_a_model_that_accepts_no_generated_request_is_served_as_it_is(serve):
    net = Net()
    ids = net.Sub(net.input("id", np.int64, "batch"), net.constant(10**9))
    group = serve(model := net.model(y=net.Gather(net.weight("table", 4, 2), ids)))
    assert "served as it is" in group.plan.notes[0]
    request = {"id": np.array([10**9 + 3, 10**9])}
    assert_close(call(group.submit, request), reference(model, request))
    lifted = serve(model, examples=[request])
    assert (lifted.plan.tables, lifted.plan.unbatched) == (("table",), None)


def test_a_model_that_answers_at_random_is_served(serve):
    net = Net()
    x = net.Gather(net.weight("table", 9, 2), net.input("id", np.int64, "batch"))
    group = serve(net.model(y=net.Add(x, net.RandomUniformLike(x))))
    assert call(group.submit, {"id": np.array([1, 2, 3])})["y"].shape == (3, 2)


def test_a_lookup_by_ids_from_trained_weights_stays_in_the_graph(serve):
    net = Net()
    cluster = net.ArgMax(net.linear("router", net.input("x", np.float32, "batch", 4), 4, 6), axis=1, keepdims=0)
    group = serve(model := net.model(y=net.Gather(net.weight("experts", 6, 3), cluster)))
    assert "trained weights" in group.plan.tables_left["experts"]
    request = {"x": np.random.default_rng(0).random((5, 4), np.float32)}
    assert_close(call(group.submit, request), reference(model, request))


def test_a_table_in_a_constant_node_or_listed_as_an_input_is_lifted(planned):
    net = Net()
    ids, values = net.input("id", np.int64, "batch"), np.ones((300, 2), np.float32)
    held = net.Constant(value=onnx.numpy_helper.from_array(values))
    listed = net.weight(net.input("listed", np.float32, 300, 2), 300, 2)
    plan, _ = planned(net.model(y=net.Add(net.Gather(held, ids), net.Gather(listed, ids))))
    assert (set(plan.tables), [port.name for port in plan.inputs]) == ({held, "listed"}, ["id"])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_tables_of_other_float_types(serve, dtype):
    net = Net()
    table = net.constant(net.random.random((20, 3)), dtype, "table")
    group = serve(model := net.model(dtype, y=net.Gather(table, net.input("id", np.int64, "batch"))))
    assert group.plan.tables == ("table",)
    assert_close(call(group.submit, {"id": np.array([3, 19])}), reference(model, {"id": np.array([3, 19])}))


def test_a_sequence_output_is_stacked_and_a_map_input_is_refused_with_the_reason(serve, planned):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 2])
    y = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("SequenceConstruct", ["x", "x"], ["y"])], "g", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    assert call(serve(model).submit, {"x": np.ones((3, 2), np.float32)})["y"].shape == (2, 3, 2)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.STRING, x.type))
    with pytest.raises(ModelError, match='input "x" is map'):
        planned(model)


def test_an_export_that_is_cut_short_anywhere_is_an_error_not_a_crash(planned, tmp_path):
    data = save(ranker(users=300), tmp_path / "whole.onnx").read_bytes()
    for size in (0, 1, 9, 200, len(data) // 2, len(data) - 40):
        (tmp_path / "cut.onnx").write_bytes(data[:size])
        with pytest.raises(ModelError, match="not a whole ONNX model"):
            planned(tmp_path / "cut.onnx")


@pytest.mark.full
def test_a_text_encoder_is_served_batched_with_its_word_table_lifted(serve):
    path = Path(pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    group = serve(path)
    assert group.plan.unbatched is None
    assert "embeddings.word_embeddings.weight" in group.plan.tables
    ids = np.array([[101, 7592, 2088, 999, 102, 0, 0], [101, 1037, 2936, 6251, 2182, 1012, 102]])
    request = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}
    assert_close(call(group.submit, request), reference(path, request))


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_an_export_that_is_already_quantised_gets_onnx_runtimes_answers(serve, tmp_path, kind):
    from onnxruntime import quantization

    source, path = save(ranker(width=16, hidden=64), tmp_path / "float.onnx"), tmp_path / "quantised.onnx"
    request = {name: np.repeat(array, 5 // len(array), 0) for name, array in ranking_request().items()}
    if kind == "static":
        examples = iter([request])
        reader = type("Reader", (), {"get_next": lambda _: next(examples, None)})()
        quantization.quantize_static(source, path, reader, op_types_to_quantize=["Gemm"])
    else:
        quantization.quantize_dynamic(source, path)
    group = serve(path, shared_inputs=USER)
    assert bool(group.plan.unbatched) == (kind == "dynamic")  # its scales come from the whole batch
    assert_close(call(group.submit, request), reference(path, request))
    assert_close(call(group.submit, ranking_request()), reference(path, ranking_request()))


@pytest.mark.parametrize("counted", ["history", "item"])
def test_sizes_that_the_exporter_reads_once_do_not_stop_sharing(serve, counted):
    net = Net()
    history, item = net.input("history", np.int64, "batch", "length"), net.input("item", np.float32, "batch", 4)
    rows, length = net.Squeeze(net.Shape(counted, start=0, end=1)), net.Squeeze(net.Shape(history, start=1, end=2))
    places = net.Gather(net.weight("positions", 8, 4), net.Range(net.constant(0), length, net.constant(1)))
    encoded = net.Tanh(
        net.MatMul(net.Add(net.Gather(net.weight("items", 20, 4), history), places), net.weight("w", 4, 4))
    )
    shape = net.Concat(net.Reshape(rows, net.constant([1])), net.constant([-1, 4]), axis=0)
    user = net.ReduceMax(net.Reshape(encoded, shape), axes=[1], keepdims=0)
    group = serve(
        model := net.model(score=net.Mul(user, item)), shared_inputs=("history",), table_tiers={"positions": "ram"}
    )
    assert (group.plan.sharing.multiplies_per_candidate, group.plan.notes) == (0, ())
    assert group.plan.tables == ("items",) and "shape" in group.plan.tables_left["positions"]
    random = np.random.default_rng(0)
    for users, candidates, steps in ((1, 1, 1), (1, 6, 8), (5, 5, 3)):
        request = {
            "history": random.integers(20, size=(users, steps)),
            "item": random.random((candidates, 4), np.float32),
        }
        assert_close(call(group.submit, request), reference(model, request))
