"""The TensorRT backend: over host memory, through TensorRT's own parser and builder, and whole where it can run."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from session_group.backends.device import TENSORRT
from session_group.backends.select import why_no_gpu, why_no_tensorrt
from session_group.backends.tensorrt import engine_cache
from session_group.backends.tensorrt import libraries as tensorrt_libraries
from session_group.backends.tensorrt import provider as tensorrt
from session_group.backends.tensorrt.partitions import Parser, cut_out, find_partitions
from session_group.delta import Delta
from session_group.errors import DeviceError, ModelError, SettingsError
from session_group.options import GroupOptions
from session_group.plan import OWNER
from tests.support.calls import call
from tests.support.host_device import Machine, profile
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, save, weights_of, with_weights
from tests.support.shared import NAMES, Case, needs_cases

USER, LENGTH, ROWS = ("user_id", "history"), 4, 200
CHOICES = {"backend": "tensorrt", "max_batch_rows": ROWS, "tensorrt_rows": ROWS}
QUICK_CASES = ("rechub_din", "dlrm_bag_dynamo")
NUMERIC_CASES = [
    pytest.param(name, marks=() if name in QUICK_CASES else pytest.mark.full) for name in NAMES if "strings" not in name
]


def masked():
    """A mask and a shape that come from ids, under names with the characters that the provider splits at."""
    net = Net()
    ids, price = net.input("ids:0", np.int64, "batch", 3), net.input("price,eur", np.float32, "batch", 1)
    mask = net.Cast(net.Greater(net.Mod(ids, net.constant(7)), net.constant(0)), to=TensorProto.FLOAT)
    rows = net.Mul(net.Gather(net.weight("table", 20, 4), ids), net.Unsqueeze(mask, net.constant([2])))
    count = net.Slice(net.Shape(ids), net.constant([0]), net.constant([1]))
    flat = net.Reshape(rows, net.Concat(count, net.constant([12]), axis=0))
    return net.model(**{"score:0": net.Sigmoid(net.linear("head:0", net.Concat(flat, price, axis=1), 13, 1))})


def interrupted():
    """TensorRT has no Det."""
    net = Net()
    x = net.Tanh(net.linear("first", net.input("x", np.float32, "batch", 4), 4, 4))
    middle = net.Det(net.Reshape(x, net.constant([-1, 1, 2, 2])))
    return net.model(score=net.Sigmoid(net.linear("last", net.Tanh(net.linear("next", middle, 1, 4)), 4, 1)))


def ordered(order):
    """The same names whatever the order, which is a constant."""
    net = Net()
    x = net.Gather(net.input("x", np.float32, "batch", 2), net.constant(order), axis=1)
    return net.model(score=net.Tanh(net.linear("head", x, 2, 1)))


@pytest.fixture(params=["host", "gpu"])
def on_tensorrt(request, serve, tmp_path):
    if request.param == "gpu" and (reason := why_no_tensorrt()):
        pytest.skip(f"no TensorRT runtime: {reason}")
    machine = Machine() if request.param == "host" else None
    return lambda model, **choices: serve(model, machine, cache_dir=tmp_path, **CHOICES, **choices)


@pytest.fixture(scope="module")
def parser():
    if not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("there is no TensorRT parser; it is in the `tensorrt-test` extra")
    return Parser(gpu=False)


def build(parser, engine, model, *, inner, detailed=False):
    """Builds an engine under the profile that the provider would be given. Returns its network."""
    trt, network = parser.library, parser.network()
    reader = trt.OnnxParser(network, parser.logger)
    assert reader.parse(model), reader.get_error(0)
    options = tensorrt.provider_options(engine, GroupOptions(), Path(), inner=inner)
    bounds = [profile(options, bound) for bound in ("min", "opt", "max")]
    config, shapes = parser.builder.create_builder_config(), parser.builder.create_optimization_profile()
    dynamic = [t for t in map(network.get_input, range(network.num_inputs)) if t.is_shape_tensor or -1 in t.shape]
    for tensor in dynamic:
        put = shapes.set_shape_input if tensor.is_shape_tensor else shapes.set_shape
        put(tensor.name, *(list(bound[tensor.name]) for bound in bounds))
    assert inner or {tensor.name for tensor in dynamic} == bounds[0].keys()  # or the provider ignores its cache
    config.add_optimization_profile(shapes)
    if detailed:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    assert parser.builder.build_serialized_network(network, config) is not None
    return network, reader


def build_partitions(parser, engine, excluded=()):
    found = find_partitions(parser, engine.model, engine.excluded | dict.fromkeys(excluded, "asked"), 1)
    whole = onnx.ModelProto.FromString(engine.model)
    nodes = {node.name: node for node in whole.graph.node}
    for partition in found.partitions:
        build(parser, engine, cut_out(whole, [nodes[node.name] for node in partition]), inner=bool(found.left_out))
    return found


def test_every_size_other_lengths_and_a_delta_give_the_reference(on_tensorrt):
    group = on_tensorrt(ranker(), shared_inputs=USER)
    assert "TensorRT has" in group.sessions[0].device
    for rows, length in ((1, LENGTH), (129, LENGTH), (ROWS + 1, LENGTH), (5, 11), (5, LENGTH)):
        request = ranking_request(rows, rows, length)
        assert_close(call(group.submit, request), reference(ranker(), request), 2e-3)
    weights = {name: values for name, values in weights_of(ranker(2)).items() if "." in name}
    group.apply(2, 1, Delta(weights=weights))
    assert_close(call(group.submit, request), reference(with_weights(ranker(), **weights), request), 2e-3)


def test_nothing_is_built_after_ready_and_only_covered_shapes_reach_tensorrt(serve, tmp_path):
    example = ranking_request(length=6)
    group = serve(ranker(), machine := Machine(), examples=[example], cache_dir=tmp_path, sessions=2, **CHOICES)
    ready = (machine.sessions, machine.captures)
    for rows, length, runs in ((64, 6, 1), (1, 6, 1), (ROWS, 6, 1), (ROWS + 1, 6, 2), (5, LENGTH, 0), (5, 30, 0)):
        before = machine.tensorrt_runs
        call(group.submit, ranking_request(rows, rows, length))
        assert machine.tensorrt_runs == before + runs
    group.apply(2, 1, Delta(weights={"head.bias": np.ones(1, np.float32)}))
    call(group.submit, example)
    assert (machine.engine_builds, machine.sessions, machine.captures) == (1, *ready)


def test_a_split_graph_gets_inner_profiles_and_runs_uncaptured(on_tensorrt):
    group = on_tensorrt(ranker(), shared_inputs=USER, tensorrt_excluded_ops=("relu",), tensorrt_min_nodes=1)
    assert "uncaptured: it is not one TensorRT engine" in group.sessions[0].device
    request = ranking_request(candidates=9, length=LENGTH)
    assert_close(call(group.submit, request), reference(ranker(), request), 2e-3)


def test_an_unbatched_model_leaves_tensorrt_for_other_shapes(serve):
    group = serve(ranker(), machine := Machine(), batching=False, **CHOICES)
    before, request = machine.tensorrt_runs, ranking_request(candidates=1, length=30)
    assert_close(call(group.submit, request), reference(ranker(), request))
    assert (machine.tensorrt_runs, machine.engine_builds) == (before, 1)
    assert before


def test_ids_stay_outside_and_any_name_can_be_profiled(on_tensorrt):
    group = on_tensorrt(masked())
    inputs = onnx.ModelProto.FromString(group.plan.engine.model).graph.input
    assert TensorProto.INT64 not in {value.type.tensor_type.elem_type for value in inputs}
    assert (group.plan.engine.excluded, group.plan.notes) == ({}, ())
    request = {"ids:0": np.arange(15).reshape(5, 3), "price,eur": np.ones((5, 1), np.float32)}
    assert_close(call(group.submit, request), reference(masked(), request), 2e-3)


def test_operators_that_read_ids_or_have_shapes_from_data_are_excluded(planned):
    net = Net()
    ids, x = net.input("ids", np.int64, "batch"), net.input("x", np.float32, "batch", 4)
    rows = net.Gather(net.Tanh(net.weight("table", 9, 4)), net.Mod(ids, net.constant(9)))
    found = net.ReduceSum(net.Cast(net.NonZero(net.Add(rows, x)), to=TensorProto.FLOAT), keepdims=0)
    for model, operators in (
        (net.model(score=net.Add(rows, x)), {"Gather"}),
        (net.model(score=found), {"Gather", "Mod", "NonZero", "Cast", "ReduceSum", "Identity"}),
    ):
        assert planned(model, tensorrt_rows=ROWS)[0].engine.excluded.keys() == operators


def test_versions_with_one_graph_share_an_engine_and_give_their_own_scores(on_tensorrt, tmp_path):
    request = {"x": np.array([[1, -1]], np.float32)}
    other_weights = with_weights(ordered([0, 1]), **{"head.bias": np.ones(1, np.float32)})
    for model, folders in ((ordered([0, 1]), 1), (other_weights, 1), (ordered([1, 0]), 2)):
        assert_close(call(on_tensorrt(model).submit, request), reference(model, request), 2e-3)
        assert len(list((tmp_path / "engines").iterdir())) == folders


def test_the_cache_misses_for_another_gpu_profile_or_setting_and_mends_damage(serve, tmp_path):
    machine = Machine()

    def builds(**choices):
        before = machine.engine_builds
        serve(ordered([0, 1]), machine, **CHOICES | {"cache_dir": tmp_path} | choices)
        return machine.engine_builds - before

    assert (builds(), builds()) == (1, 0)
    next(tmp_path.glob("engines/*/*.engine")).write_bytes(b"damaged")
    assert (builds(), builds()) == (1, 0)
    assert builds(tensorrt_rows=300) == builds(tensorrt_workspace_bytes=2**20) == 1
    (tmp_path / "file").touch()
    assert builds(cache_dir=tmp_path / "file") == 1
    machine.identity = "another card"
    assert builds() == 1


@pytest.mark.parametrize(
    ("largest", "buckets"), [(64, [64]), (300, [300]), (1024, [256, 1024]), (4096, [256, 1024, 4096])]
)
def test_few_batch_sizes_are_captured(largest, buckets):
    assert tensorrt.tensorrt_buckets(largest) == buckets


def test_sessions_wait_for_the_build_but_not_for_each_others_captures(planned, tmp_path):
    found = []

    def open_session(model, settings):
        found.append((engine := Path(settings["trt_engine_cache_path"], "engine")).exists())
        engine.touch()
        return SimpleNamespace(nodes={TENSORRT: 1})

    stream = SimpleNamespace(open_session=open_session)
    engines = tensorrt.Engines(planned(ordered([0, 1]), tensorrt_rows=ROWS)[0], GroupOptions(cache_dir=tmp_path))
    with engines.opener(stream, "a card") as first, engines.opener(stream, "a card") as second:
        for opened in (first, second, first, second):
            opened()
    assert found == [False, True, True, True]


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_cache, "MAX_FOLDERS", 3)
    monkeypatch.setattr(engine_cache, "MAX_BYTES", 100)
    for key, size, kept in (("a", 1, 1), ("b", 1, 2), ("c", 1, 3), ("d", 1, 3), ("e", 200, 1)):
        with engine_cache.EngineCache(tmp_path).borrowed(key) as folder:
            (folder / "engine").write_bytes(bytes(size))
        assert len(list((tmp_path / "engines").iterdir())) == kept


def test_no_node_on_tensorrt_and_an_unknown_operator_are_errors(on_tensorrt):
    with pytest.raises(ModelError, match=r"no node was placed on TensorRT.*tensorrt_min_nodes \(99\)"):
        on_tensorrt(ordered([0, 1]), tensorrt_min_nodes=99)
    with pytest.raises(SettingsError, match='did you mean "Softmax"'):
        on_tensorrt(ordered([0, 1]), tensorrt_excluded_ops=("Sofmax",))


def test_the_provider_knows_every_option_library_and_error_text(planned):
    binary = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_tensorrt.so"
    if not binary.exists():
        pytest.skip("this ONNX Runtime has no TensorRT provider")
    engine = planned(ranker(), tensorrt_rows=ROWS)[0].engine
    options = tensorrt.provider_options(engine, GroupOptions(tensorrt_excluded_ops=("Relu",)), Path(), inner=True)
    assert len(options) == 10
    data = binary.read_bytes()
    for name in (*options, "device_id", "user_compute_stream", *tensorrt_libraries.LIBRARIES):
        assert name.encode() + b"\0" in data, name
    assert tensorrt.NO_PROFILE.encode() in data
    assert tensorrt.DAMAGED.encode() in data


@pytest.mark.parametrize(
    ("wheels", "message"),
    [
        ({}, "TensorRT is not installed"),
        ({"tensorrt-cu13-libs": "11.4.0"}, "needs TensorRT 10 for CUDA 13 alone, and finds tensorrt-cu13-libs 11.4.0"),
        ({"tensorrt-cu12-libs": "10.9.0"}, "finds tensorrt-cu12-libs 10.9.0"),
    ],
)
def test_a_missing_or_wrong_library_says_what_to_install(monkeypatch, wheels, message):
    monkeypatch.setattr(tensorrt_libraries, "_installed", wheels.get)
    monkeypatch.setattr(tensorrt_libraries, "LIBRARIES", ("libnvinfer.so.absent",))
    with pytest.raises(DeviceError, match=f"{message}.*`tensorrt` extra"):
        tensorrt_libraries.load_tensorrt()


def freshrank(*arguments):
    command = [sys.executable, "-m", "freshrank", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


@pytest.mark.parametrize(
    ("flags", "advice"), [(("--set", "backend=TensorRT"), "`tensorrt` extra"), (("--device", "cuda"), "`gpu` extra")]
)
@pytest.mark.full
def test_the_server_fails_at_start_without_what_was_asked_for(tmp_path, flags, advice):
    if not why_no_gpu() or importlib.util.find_spec("tensorrt_libs"):
        pytest.skip("this machine has a GPU or TensorRT")
    ports = [word for kind in ("http", "grpc", "admin") for word in (f"--{kind}-port", 0)]
    result = freshrank("serve", save(ranker(), tmp_path / "model.onnx"), *ports, *flags)
    assert result.returncode
    assert advice in " ".join(result.stderr.split())


def test_inspect_shows_the_partitions_and_why_a_node_is_left_out(parser, tmp_path, monkeypatch):
    monkeypatch.setenv("FRESHRANK_CACHE_DIR", str(tmp_path))
    arguments = ("inspect", save(interrupted(), tmp_path / "model.onnx"), "--set", "backend=tensorrt")
    text = freshrank(*arguments).stdout
    assert "TensorRT partitions: 2" in text
    assert "Det  TensorRT refuses it" in text
    report = json.loads(freshrank(*arguments, "--set", "tensorrt_excluded_ops=Tanh", "--json").stdout)["tensorrt"]
    reasons = {node["operator"]: node["reason"] for node in report["left_out"]}
    assert "tensorrt_excluded_ops" in reasons["Tanh"]
    assert "tensorrt_min_nodes" in reasons["Gemm"]


def test_without_a_parser_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(DeviceError, match="install `tensorrt-rtx`"):
        Parser(gpu=False)


def test_the_partitions_round_an_unsupported_node_build(parser, planned):
    found = build_partitions(parser, planned(interrupted(), tensorrt_rows=ROWS)[0].engine)
    assert (len(found.partitions), [node.operator for node in found.left_out]) == (2, ["Det"])


def test_a_shape_that_crosses_partitions_has_a_profile_of_its_values(parser, planned):
    found = build_partitions(parser, planned(masked(), tensorrt_rows=ROWS)[0].engine, excluded=["Concat"])
    assert len(found.partitions) == 3


@pytest.mark.parametrize(("precision", "half"), [("fp16", "HALF"), ("bf16", "BF16")])
def test_each_layer_keeps_the_precision_that_the_gate_gave_it(parser, planned, precision, half):
    plan, _ = planned(ranker(width=16, hidden=32), precision=precision, tensorrt_rows=ROWS)
    network, _reader = build(parser, plan.engine, plan.engine.model, inner=False)
    products = [layer for layer in network if layer.type == parser.library.LayerType.MATRIX_MULTIPLY]
    assert [layer.get_output(0).dtype.name for layer in products] == [half, "FLOAT"]
    options = tensorrt.provider_options(plan.engine, GroupOptions(), Path(), inner=False)
    assert not any(precision in name for name in options)


@needs_cases
@pytest.mark.parametrize("name", NUMERIC_CASES)
def test_a_real_export_builds_with_its_ids_outside(parser, planned, name):
    plan, _ = planned(Case(name).path, shared_inputs=Case(name).shared, tensorrt_rows=4096)
    assert plan.notes == ()
    found = build_partitions(parser, plan.engine)
    graph = onnx.ModelProto.FromString(plan.engine.model).graph
    ids = {v.name for v in graph.input if v.type.tensor_type.elem_type in (TensorProto.INT32, TensorProto.INT64)}
    readers = [node for node in graph.node if set(node.input) & ids - {OWNER}]
    assert {node.name for node in readers} <= {node.name for node in found.left_out}
    assert len(found.partitions) == 1 or readers
    assert all(node.operator in {reader.op_type for reader in readers} for node in found.left_out)
    assert plan.unbatched or all(node.op_type.startswith("Gather") for node in readers)


@needs_cases
@pytest.mark.parametrize("name", NUMERIC_CASES)
def test_a_real_export_gives_the_frameworks_answers(on_tensorrt, name):
    case = Case(name)
    group = on_tensorrt(case.path, shared_inputs=case.shared)
    assert_close(call(group.submit, case.inputs), case.expected, 2e-3)


@pytest.mark.parametrize("rows", [1, 2, 16])
def test_users_and_rows_are_different_axes_however_small_the_batch(serve, tmp_path, rows):
    model, choices = ranker(width=16, hidden=64), CHOICES | {"tensorrt_rows": rows, "max_batch_rows": rows}
    group = serve(model, Machine(), cache_dir=tmp_path, **choices | {"shared_inputs": ("user_id", "history")})
    assert_close(call(group.submit, request := ranking_request(length=4)), reference(model, request))
