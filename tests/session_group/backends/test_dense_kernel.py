"""The dense kernel by itself, on each instruction set, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding, ir

from session_group.backends.cpu.instruction_sets import INSTRUCTION_SETS, usable_instruction_sets
from session_group.backends.cpu.kernels.calling import KernelStage, Workspace
from session_group.backends.cpu.kernels.driver import write_steps
from session_group.derived_weights import INT8_WEIGHT_LIMIT
from session_group.plan import OWNER, Chain, Int8Layer, Layer, Operand, Step

USABLE = usable_instruction_sets()
pytestmark = pytest.mark.skipif(not USABLE, reason="the processor has no AVX2")


@pytest.fixture(params=INSTRUCTION_SETS, ids=lambda one: one.name)
def instructions(request):
    if request.param not in USABLE:
        pytest.skip(f"the processor has no {request.param.name}")
    return request.param


def run(instructions, step, values, weights, threads=1):
    operands = [one for one in step.operands if one]
    inputs, gathered = (
        {o.name: values[o.name].shape[1] for o in operands if o.kind == k} for k in ("rows", "gathered")
    )
    stage = KernelStage([Chain((step,), inputs, gathered, {"y": step.width})], weights, instructions)
    values = dict(values)
    stage.run(stage.bind(values, len(values.get("user", ()))), Workspace(threads))
    return values["y"]


def product(matrix, zero_point, *epilogue, scales=1, int8=True, relu=False):
    """The step and its weights."""
    inputs, outputs = matrix.shape
    layer = Layer("matrix", False, inputs, Int8Layer("switch", "values", "scales", zero_point))
    operands = (Operand("x", "rows"), *(epilogue or [None] * 4))
    weights = {"matrix": matrix.astype(np.float32), "values": matrix.astype(np.int8), "switch": np.array([int8])}
    weights["scales"] = np.ones(outputs, np.float32) * scales
    return Step("product", "y", outputs, operands, layer=layer, relu=relu), weights


def whole_numbers(random, rows, inputs, zero_point):
    """Rows that reach the end of their range, so that they are quantised as they are."""
    x = random.integers(-127 if zero_point else 0, 256 - zero_point, (rows, inputs))
    x[np.arange(rows), random.integers(inputs, size=rows)] = 255 - zero_point
    return x


@pytest.mark.parametrize(("zero_point", "ends"), [(0, (0, 255)), (128, (-127, 127))])
def test_sums_are_exact_with_every_value_at_an_extreme(instructions, zero_point, ends):
    random, limits = np.random.default_rng(0), (-INT8_WEIGHT_LIMIT, INT8_WEIGHT_LIMIT)
    x, matrix = random.choice(ends, (39, 1021)), random.choice(limits, (1021, 83))
    x[:2], matrix[:, :2] = np.array(ends)[:, None], limits
    step, weights = product(matrix, zero_point)
    np.testing.assert_array_equal(run(instructions, step, {"x": x.astype(np.float32)}, weights), x @ matrix)


def test_the_widest_layer_does_not_overflow(instructions):
    x, matrix = np.full((17, 2**17), 255), np.tile([-INT8_WEIGHT_LIMIT, INT8_WEIGHT_LIMIT], (2**17, 1))
    step, weights = product(matrix, 0)
    np.testing.assert_array_equal(run(instructions, step, {"x": x.astype(np.float32)}, weights), x @ matrix)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    rows=st.integers(0, 280),
    inputs=st.integers(1, 150),
    outputs=st.integers(1, 150),
    zero_point=st.sampled_from([0, 128]),
    present=st.tuples(*[st.booleans()] * 4),
    relu=st.booleans(),
    int8=st.booleans(),
    threads=st.integers(1, 3),
)
def test_any_widths_rows_and_epilogue_are_exact(rows, inputs, outputs, zero_point, present, relu, int8, threads):
    random = np.random.default_rng(0)
    x, matrix = whole_numbers(random, rows, inputs, zero_point), random.integers(-64, 65, (inputs, outputs))
    bias, user, factor, residual = (random.integers(-3, 4, (count, outputs)) for count in (1, 5, rows, rows))
    owner = random.integers(5, size=rows)
    operands = (
        Operand("bias", "weight"),
        Operand("user", "gathered"),
        Operand("factor", "rows"),
        Operand("residual", "rows"),
    )
    epilogue = (operand if wanted else None for operand, wanted in zip(operands, present, strict=True))
    step, weights = product(matrix, zero_point, *epilogue, int8=int8, relu=relu)
    exact = (x @ matrix + bias * present[0] + user[owner] * present[1]) * factor ** present[2] + residual * present[3]
    given_values = {"x": x, "user": user, "factor": factor, "residual": residual}
    values = {name: array.astype(np.float32) for name, array in given_values.items()} | {OWNER: owner}
    for instructions in USABLE:
        got = run(instructions, step, values, weights | {"bias": bias.astype(np.float32)}, threads)
        np.testing.assert_array_equal(got, np.maximum(exact, 0) if relu else exact)


@pytest.mark.parametrize("int8", [True, False])
def test_a_row_has_the_same_bits_on_every_instruction_set_and_in_every_batch(int8):
    random = np.random.default_rng(0)
    x = (random.standard_normal((137, 77)) * 10.0 ** random.integers(-6, 6, (137, 1))).astype(np.float32)
    step, weights = product(random.integers(-64, 65, (77, 101)), 128, scales=random.random(101, np.float32), int8=int8)
    alone = np.concatenate([run(USABLE[0], step, {"x": row[None]}, weights) for row in x])
    for instructions in USABLE:
        np.testing.assert_array_equal(run(instructions, step, {"x": x}, weights), alone)


@pytest.mark.parametrize("zero_point", [0, 128])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_a_row_that_is_not_finite_gives_nan_and_leaves_its_neighbours_alone(instructions, zero_point, bad):
    x = np.full((37, 35), 255 - zero_point, np.float32)
    x[np.arange(35), np.arange(35)], x[36] = bad, 0
    step, weights = product(np.ones((35, 20)), zero_point, relu=True)
    got = run(instructions, step, {"x": x}, weights)
    assert np.isnan(got[:35]).all()
    np.testing.assert_array_equal(got[35:], x[35:] @ np.ones((35, 20)))


ERF = np.vectorize(math.erf)
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
    "erf": ERF,
    "gelu": lambda x: x * (1 + ERF(x / math.sqrt(2))) / 2,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_accurate_and_equal_on_every_instruction_set(name):
    sizes = np.concatenate([np.geomspace(1e-20, 1e30, 300), np.linspace(0, 20, 2000), [np.inf, np.nan]])
    x = np.array([sizes, -sizes], np.float32)
    first, *others = (run(one, Step(name, "y", len(sizes), (Operand("x", "rows"),)), {"x": x}, {}) for one in USABLE)
    with np.errstate(invalid="ignore"):
        exact = ACTIVATIONS[name](x.astype(np.float64))
    np.testing.assert_allclose(first, exact, rtol=5e-6, atol=5e-7 if name == "gelu" else 1e-37)
    for other in others:
        np.testing.assert_array_equal(other, first)


MNEMONICS = {  # one that each must use, and one that it must not
    "AMX": ("tdpbusd", "vpmaddubsw"),
    "AVX-512 VNNI": ("vpdpbusd", "tmm"),
    "AVX-VNNI": ("{vex}\tvpdpbusd", "zmm"),
    "AVX2": ("vpmaddubsw", "vpdpbusd"),
}


@pytest.mark.parametrize("target", INSTRUCTION_SETS, ids=lambda one: one.name)
def test_each_instruction_set_compiles_to_its_own_instructions_whatever_the_modules_target(target):
    module, (wanted, unwanted) = ir.Module(), MNEMONICS[target.name]
    write_steps(module, target)
    machine = binding.Target.from_default_triple().create_target_machine("skylake-avx512", "+avx512vnni", opt=1)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert wanted in assembly
    assert unwanted not in assembly
