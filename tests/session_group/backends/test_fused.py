"""INT8 models whose layers run in the dense kernel, against the same arithmetic in ONNX Runtime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from freshrank.loadgen.workloads import make_request, write_model
from session_group.backends.cpu import backend
from session_group.backends.cpu.instruction_sets import INSTRUCTION_SETS, usable_instruction_sets
from session_group.backends.cpu.kernels.calling import KernelStage
from session_group.delta import Delta
from session_group.errors import TooLargeError
from session_group.graph.rewrites import precision
from tests.support.calls import call
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, weights_of, with_weights
from tests.support.shared import NAMES, Case, needs_cases

pytestmark = pytest.mark.skipif(not usable_instruction_sets(), reason="the processor has no AVX2")
INT8 = {"precision": "int8", "max_score_error": 1}


@pytest.fixture
def served_on(serve, monkeypatch):
    """With None for the instruction set, as on a processor that has none of them."""

    def start(instructions, model, **choices):
        monkeypatch.setattr(backend, "best_instruction_set", lambda: instructions)
        return serve(model, **INT8, **choices)

    return start


def stages(group):
    return ["kernel" if stage.chains else "runtime" for stage in group.plan.lowering.fusion.stages]


def assert_same_but_for_rounding(got, wanted):
    """A last bit can tip a value into the next of its 256 steps, so a few rows may differ by more."""
    for name in wanted:
        assert np.median(np.abs(got[name] - wanted[name])) < 1e-6
    assert_close(got, wanted, 0.02)


@pytest.mark.parametrize("workload", ["rank", "dcn"])
def test_a_ranker_is_one_call_with_equal_bits_on_every_instruction_set_and_any_threads(served_on, tmp_path, workload):
    path, request = (
        write_model(workload, tmp_path / "model.onnx", 50),
        make_request(workload, np.random.default_rng(0), 50, 200),
    )
    groups = [
        served_on(one, path, shared_inputs=("user_*",), sessions=1, threads=threads)
        for threads, one in enumerate(usable_instruction_sets(), 1)
    ]
    assert stages(groups[0]) == ["kernel"]
    assert {step.operation for c in groups[0].plan.lowering.fusion.stages[0].chains for step in c.steps} == {
        "concat",
        "product",
        "sigmoid",
    }
    first = call(groups[0].submit, request)
    assert 0 < np.abs(first["score"] - reference(path, request)["score"]).mean() < 0.008
    for group in groups[1:]:
        assert_close(call(group.submit, request), first, 0)


def vector(net, name):
    return net.weight(name, 40)


BETWEEN_LAYERS = {
    "leaky": lambda net, x: net.LeakyRelu(x, alpha=0.2),
    "prelu": lambda net, x: net.PRelu(x, vector(net, "slope")),
    "silu": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "tanh": lambda net, x: net.Sub(net.constant(1, np.float32), net.Tanh(x)),
    "gelu": lambda net, x: net.Gelu(x),
    "spelled gelu": lambda net, x: net.Mul(x, net.Erf(net.Div(x, net.constant(2**0.5, np.float32)))),
    "shift and scale": lambda net, x: net.Relu(
        net.Add(vector(net, "c"), net.Mul(net.Add(x, vector(net, "a")), vector(net, "b")))
    ),
    "scale after relu": lambda net, x: net.Add(net.Mul(net.Relu(x), vector(net, "a")), vector(net, "b")),
    "computed slope": lambda net, x: net.Mul(x, net.Sub(net.constant(1, np.float32), vector(net, "alpha"))),
    "square": lambda net, x: net.Mul(x, x),
    "two towers": lambda net, x: net.Add(net.linear("left", x, 40, 40), net.linear("right", x, 40, 40)),
    "layer norm": lambda net, x: net.LayerNormalization(x, vector(net, "gain"), vector(net, "shift"), epsilon=0.1),
    "batch norm": lambda net, x: net.BatchNormalization(
        x, *(vector(net, n) for n in "abc"), net.constant(np.arange(1, 41), np.float32)
    ),
    "softmax": lambda net, x: net.Softmax(x),
    "one column for all": lambda net, x: net.Mul(x, net.linear("gate", x, 40, 1)),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_what_lies_between_two_layers_is_fused_or_left_to_the_runtime(served_on, name):
    net = Net(opset=20)
    hidden = net.linear("first", net.input("x", np.float32, "batch", 21), 21, 40)
    model = net.model(y=net.linear("second", BETWEEN_LAYERS[name](net, hidden), 40, 17))
    fused, unfused = served_on(usable_instruction_sets()[0], model), served_on(None, model)
    assert stages(fused) == (
        ["kernel", "runtime", "kernel"] if name in ("softmax", "one column for all") else ["kernel"]
    )
    request = {"x": np.random.default_rng(0).random((70, 21), np.float32)}
    assert_same_but_for_rounding(call(fused.submit, request), call(unfused.submit, request))
    assert_close(call(fused.submit, request), reference(model, request), 0.1)


def sequences():
    """Layers on each position of two sequences, whose lengths the samples always make equal."""
    net = Net()
    left, right = (net.input(name, np.float32, "batch", f"{name}_length", 32) for name in ("left", "right"))
    return net.model(y=net.Add(*(net.MatMul(x, net.weight(f"{x}.weight", 32, 24)) for x in (left, right))))


@pytest.mark.parametrize("lengths", [(9, 9), (9, 1), (1, 9), (0, 0)])
def test_sequences_are_fused_and_a_broadcast_that_no_sample_showed_is_still_right(served_on, lengths):
    fused, unfused = served_on(usable_instruction_sets()[0], sequences()), served_on(None, sequences())
    assert stages(fused) == ["kernel"]
    random = np.random.default_rng(0)
    request = {name: random.random((3, n, 32), np.float32) for name, n in zip(("left", "right"), lengths, strict=True)}
    assert_close(call(fused.submit, request), call(unfused.submit, request), 1e-5)


def test_the_kernels_outputs_count_towards_a_batchs_memory(serve):
    request = {name: np.ones((1, 12_000, 32), np.float32) for name in ("left", "right")}
    with pytest.raises(TooLargeError, match="max_batch_bytes"):
        call(serve(sequences(), **INT8, max_batch_bytes=2**20).submit, request)


@pytest.mark.parametrize("instructions", [*usable_instruction_sets()[:1], None], ids=["kernel", "runtime"])
def test_a_nan_gives_nan_in_its_own_row_only(served_on, instructions):
    group, request = served_on(instructions, ranker(width=16, hidden=64)), ranking_request()
    wanted = call(group.submit, request)["score"].copy()
    request["price"][2] = wanted[2] = np.nan
    np.testing.assert_array_equal(call(group.submit, request)["score"], wanted)


def test_a_dense_delta_is_packed_as_a_fresh_load_is(serve):
    model, later = ranker(width=16, hidden=64), weights_of(ranker(3, width=16, hidden=64))
    dense = {name: later[name] for name in later if name.startswith(("hidden", "head"))}
    group, fresh = (
        serve(m, **INT8, shared_inputs=("user_id", "history")) for m in (model, with_weights(model, **dense))
    )
    group.apply(2, 1, Delta(weights=dense))
    assert stages(group) == ["runtime", "kernel"]
    assert_close(call(group.submit, ranking_request()), call(fresh.submit, ranking_request()), 0)


@needs_cases
@pytest.mark.parametrize(
    "name", [n if n in ("rechub_din", "dlrm_bag_legacy") else pytest.param(n, marks=pytest.mark.full) for n in NAMES]
)
def test_real_exports_get_the_runtimes_int8_scores(served_on, monkeypatch, name):
    monkeypatch.setattr(precision, "_SMALLEST_MATRIX", 64)  # their layers are tiny
    case = Case(name)
    choices = {"shared_inputs": case.shared, "examples": [case.inputs] * ("bag" in name)}
    fused, unfused = (served_on(one, case.path, **choices) for one in (usable_instruction_sets()[0], None))
    lowering = fused.plan.lowering
    assert fused.plan.notes == ()
    assert {layer for layer, level in lowering.layers.items() if level == "int8 by row"} <= set(lowering.fused_layers)
    with monkeypatch.context() as patch:
        patch.setattr(KernelStage, "bind", lambda *given, bind=KernelStage.bind: bind(*given) or 1 / 0)
        got = call(fused.submit, case.inputs)  # which fails if a batch falls back to the runtime
    assert_same_but_for_rounding(got, call(unfused.submit, case.inputs))
    assert_close(got, case.expected, 0.1)


@pytest.mark.full
def test_a_cache_built_for_an_older_target_serves_each_instruction_set_with_its_own_code(tmp_path):
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_CPU_NAME": "x86-64-v3",
        "NUMBA_CPU_FEATURES": "",
    }
    build = "from session_group.backends.cpu.kernels.driver import compile_every_kernel; compile_every_kernel()"
    subprocess.run([sys.executable, "-c", build], env=environment, check=True)
    built = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*run_chains*.nbc")}
    assert len(built) == len(INSTRUCTION_SETS)
    tests = ["-m", "pytest", "-q", str(Path(__file__).with_name("test_dense_kernel.py")), "-k", "exact"]
    subprocess.run([sys.executable, *tests], env=environment, check=True)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*run_chains*.nbc")} == built


def test_importing_the_processor_does_not_load_the_kernel():
    code = "import sys, freshrank.processor.processor; sys.exit('session_group.backends.cpu.kernels' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
