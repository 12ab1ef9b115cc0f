"""The proof alone, on graphs over x [N, L, 4], v [N, 4] and k [N]. A shape that it gives is checked by running."""

import numpy as np
import pytest
from onnx import parser

from session_group.errors import ModelError
from session_group.graph.export import read_export
from session_group.graph.graph import Graph
from session_group.graph.independence.proof import prove
from session_group.graph.independence.sizes import ROWS, input_axis
from tests.support.models import assert_close, reference, save

HEADER = """
    <ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 2, "local" : 1]>
    g (float[N, L, 4] x, float[N, 4] v, int64[N] k) => (float[] y)
    <int64 s0 = {0}, int64 s1 = {1}, int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2}, int64[1] i4 = {4},
     int64[1] any = {-1}, int64[1] end = {9223372036854775807}, bool yes = {1}, float[4] b = {1, 2, 3, 4},
     float[4, 4] w = {1, 2, 3, 4, 5, 6, 7, 8, 1, 0, 1, 0, 2, 0, 0, 1}, float[1, 4, 2] kernel = {1, 2, 3, 4, 5, 6, 7, 8}>
    { n = Shape<end = 1>(k)  l = Shape<start = 1, end = 2>(x)  rows = Squeeze(n)  steps = Squeeze(l)
      places = Range(s0, rows, s1)  column = Unsqueeze(places, i1)  picks = Unsqueeze(k, i1)
"""
FUNCTION = """
    <domain: "local", opset_import: ["" : 18]>
    Weigh <along: int = 1> (a) => (out) { out = Softmax<axis: int = @along>(a) }
"""
LOOP = "y = Loop<body = g (int64 t, bool go{}) => (bool on, float[] out) {{ on = Identity(go) {} }}>({})"
BY_TIME = "t = Transpose<perm = [1, 0, 2]>(x)  s = Concat<axis = 0>(any, i4)  f = Reshape(t, s)  m = MatMul(f, w)"
BRANCH = """ y = If<then_branch = a () => (float[] p) {{ p = Relu(v) }},
    else_branch = c () => (float[] q) {{ q = {} }}>(big)"""
# The axis would be 1 if the result did not wrap round to 0.
WRAPS = "c = Constant<value = {}>()  p = {}  big = Cast<to = 9>(p)  axis = Cast<to = 7>(big)  y = CumSum(v, axis)"

INDEPENDENT = {
    "sequence first, and back": f"""{BY_TIME}  u = Concat<axis = 0>(l, any, i4)  r = Reshape(m, u)
        y = Transpose<perm = [1, 0, 2]>(r)""",
    "a constant for each row": """s = Concat<axis = 0>(n, i1)  c = Tile(w, s)  r = Concat<axis = 0>(n, any)
        y = Reshape(c, r)""",
    "own row by position": "y = Gather(v, places)",
    "own entry by position": "at = Concat<axis = 1>(column, picks)  y = GatherND(x, at)",
    "own entry overwritten": "at = Concat<axis = 1>(column, picks)  y = ScatterND(x, at, v)",
    "entries along a row": "y = GatherElements<axis = 1>(v, picks)",
    "the last of a joined sequence": """u = Unsqueeze(v, i1)  j = Concat<axis = 1>(x, u)  h = Slice(j, i0, any, i1)
        y = Add(h, x)""",
    "a product with the history": 'y = Einsum<equation = "...le,...e->...l">(x, v)',
    "a convolution": "t = Transpose<perm = [0, 2, 1]>(x)  y = Conv<pads = [1, 0]>(t, kernel)",
    "a classical model": "y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0, 4.0]>(v)",
    "any operator on weights": "c = EyeLike(w)  y = MatMul(v, c)",
    "a local function": "y = local.Weigh(v)",
    "a branch on the length": "big = Greater(steps, s1)" + BRANCH.format("Neg(v)"),
    "a loop over the rows": LOOP.format("", "r = Gather(x, t)  out = Softmax<axis = 0>(r)", "rows, yes"),
    "a loop over the history": LOOP.format(
        ", float[] sum", "r = Gather<axis = 1>(x, t)  out = Add(sum, r)", "steps, yes, v"
    ),
    "a scan over the history": """y = Scan<num_scan_inputs = 1, scan_input_axes = [1],
        body = g (float[] sum, float[] r) => (float[] out) { out = Add(sum, r) }>(v, x)""",
}
MIXING = {
    "sequence first, and not back": ("Reshape", f"{BY_TIME}  u = Concat<axis = 0>(n, l, i4)  y = Reshape(m, u)"),
    "rows of a fixed size": ("Reshape", "s = Concat<axis = 0>(any, i2, i4)  y = Reshape(x, s)"),
    "a table of positions": ("Gather", "y = Gather(w, places)"),
    "an entry that may be another row's": (
        "Mul",
        """s = Concat<axis = 0>(any, i4)  f = Reshape(x, s)
        first = Mul(places, steps)  at = Add(first, k)  y = Gather(f, at)""",
    ),
    "a row chosen by the request": ("Concat", "at = Concat<axis = 1>(picks, column)  y = GatherND(x, at)"),
    "a cut at the number of rows": ("Slice", "y = Slice(v, i0, n, i1)"),
    "a shift down the list": ("Pad", "p = Concat<axis = 0>(i1, i0, any, i0)  y = Pad(v, p)"),
    "a length that may be 1": ("Squeeze", "y = Squeeze(x)"),
    "a sum over the rows": ("Einsum", 'y = Einsum<equation = "ne,me->ne">(v, v)'),
    "a byte that overflows": ("CumSum", WRAPS.format("uint8 {128}", "Add(c, c)")),
    "a square that overflows": ("CumSum", WRAPS.format("int32 {65536}", "Mul(c, c)")),
    "a product that overflows": ("CumSum", WRAPS.format("int32[2] {65536, 65536}", "ReduceProd<keepdims = 0>(c)")),
    "a mask over the rows": ("Trilu", "y = Trilu(v)"),
    "batch statistics": ("BatchNormalization", "y, m, s = BatchNormalization<training_mode = 1>(v, b, b, b, b)"),
    "an unknown operator": ("MeanVarianceNormalization", "y = MeanVarianceNormalization<axes = [1]>(v)"),
    "noise": ("RandomNormal", "r = RandomNormal<shape = [4]>()  y = Add(v, r)"),
    "a local function": ("Softmax", "y = local.Weigh<along = 0>(v)"),
    "a branch on the number of rows": ("If", "big = Greater(rows, s1)" + BRANCH.format("Neg(v)")),
    "a branch that mixes": ("CumSum", "big = Greater(steps, s1)" + BRANCH.format("CumSum(v, s0)")),
    "a loop that reads the first row": ("Loop", LOOP.format("", "out = Gather(v, s0)", "rows, yes")),
    "a loop that counts its turns": ("Cast", LOOP.format("", "out = Cast<to = 1>(t)", "rows, yes")),
    "a loop that hands on a sum": ("Loop", LOOP.format(", float[] sum", "out = Add(sum, v)", "rows, yes, v")),
}


def proven(body, tmp_path):
    model = parser.parse_model(f"{HEADER} {body} }} {FUNCTION}")
    return model, prove(Graph.of(read_export(save(model, tmp_path / "model.onnx"))).pruned())


@pytest.mark.parametrize("name", INDEPENDENT)
def test_rows_that_stay_apart_are_proven_so(tmp_path, name):
    model, proof = proven(INDEPENDENT[name], tmp_path)
    assert (proof.obstacle, proof.min_rows) == (None, 1)
    random = np.random.default_rng(0)
    request = {"x": random.random((3, 5, 4), np.float32), "v": random.random((3, 4), np.float32), "k": np.arange(3)}
    together = reference(model, request)["y"]
    assert tuple({ROWS: 3, input_axis("x", 1): 5}.get(size, size) for size in proof.values["y"].shape) == together.shape
    assert_close(reference(model, {name: array[2:] for name, array in request.items()}), {"y": together[2:]})


@pytest.mark.parametrize("name", MIXING)
def test_the_node_that_may_mix_rows_is_named(tmp_path, name):
    node, body = MIXING[name]
    assert proven(body, tmp_path)[1].obstacle.startswith(f"{node} node ")


def test_a_function_that_calls_itself_is_refused(tmp_path):
    model = parser.parse_model(f"{HEADER} y = local.Weigh(v) }} {FUNCTION.replace('Softmax', 'local.Weigh')}")
    with pytest.raises(ModelError, match="local functions are not valid"):
        Graph.of(read_export(save(model, tmp_path / "model.onnx")))
