"""Operators that combine entries along some axes: products, reductions, normalisations and whole layers."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from session_group.graph.independence.rules.elementwise import computed
from session_group.graph.independence.sizes import Size, Sizes, add, counts_rows, multiply, opaque
from session_group.graph.independence.values import ALONG_ROWS, Call, Rule, UnprovenError, Value, replaced

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_ELLIPSIS = "0123456789"  # stands for the axes behind an Einsum's dots


def _contract(call: Call, size: Size, other: Size) -> None:
    if counts_rows(size) or counts_rows(other):
        raise UnprovenError(ALONG_ROWS)
    call.same(size, other)


def _matmul(call: Call, second: int = 1) -> Value:
    """In the quantised forms, the other inputs are scales and zero points."""
    call.require_common(1, second)
    call.require_common(second + 1)
    left, right = call[0].sizes, call[second].sizes
    _contract(call, left[-1], right[-2:][0])
    return Value((*call.broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:]))


def _gemm(call: Call) -> Value:
    rows, inner = call[0].sizes[:: -1 if call.attribute("transA") else 1]
    other, columns = call[1].sizes[:: -1 if call.attribute("transB") else 1]
    _contract(call, inner, other)
    call.broadcast((rows, columns), *(bias.sizes for bias in call.given(2)))
    return Value((rows, columns))


def _einsum(call: Call) -> Value:
    given, arrow, wanted = call.attribute("equation").decode().replace(" ", "").partition("->")
    sizes: dict[str, Sizes] = {}
    for term, value in zip(given.split(","), call.given(), strict=True):
        dots = _ELLIPSIS[len(_ELLIPSIS) - (len(value.sizes) - len(term) + 3) :]
        for letter, size in zip(term.replace("...", dots), value.sizes, strict=True):
            sizes[letter] = call.broadcast(sizes.get(letter, ()), (size,))
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in sizes if given.count(letter) == 1))
    wanted = wanted.replace("...", "".join(letter for letter in _ELLIPSIS if letter in sizes))
    if any(counts_rows(size) for letter, (size,) in sizes.items() if letter not in wanted):
        raise UnprovenError(ALONG_ROWS)
    return Value(tuple(sizes[letter][0] for letter in wanted))


def _reduced(call: Call, axes: Sequence[int]) -> Value:
    gone, keep = call[0].axes(axes), call.attribute("keepdims", 1)
    return Value(tuple(1 if n in gone else size for n, size in enumerate(call[0].sizes) if keep or n not in gone))


def _reduce(call: Call) -> Value:
    everything = [] if call.attribute("noop_with_empty_axes") else range(len(call[0].sizes))
    result = _reduced(call, axes := call.numbers(1, "axes") or everything)
    if call.node.op_type == "ReduceProd" and (content := call[0].content) is not None and content.ndim == 1 and axes:
        return computed(np.full((1,) * len(result.sizes), multiply(content.flat), object), [content])
    return result


def _along(call: Call, axes: Sequence[int]) -> Value:
    """The result has the input's shape, and entries meet only along these axes."""
    call[0].axes(axes)
    call.require_common(1)
    return Value(call[0].shape)


def _from_axis(call: Call, axis: int) -> range:
    return range(axis % len(call[0].sizes), len(call[0].sizes))


def _softmax(call: Call) -> Value:
    if call.opset < 13:
        return _along(call, _from_axis(call, call.attribute("axis", 1)))
    return _along(call, [call.attribute("axis", -1)])


def _layer_normalisation(call: Call) -> Value:
    call.broadcast(*(value.sizes for value in call.given()))
    return _along(call, _from_axis(call, call.attribute("axis", -1)))


def _batch_normalisation(call: Call) -> Value:
    if call.attribute("training_mode") or len(call.node.output) > 1:
        raise UnprovenError("uses the statistics of the batch")
    return _along(call, range(1, len(call[0].sizes)))


def _top_k(call: Call) -> list[Value]:
    (axis,), count = call[0].axes([call.attribute("axis", -1)]), call.entry(1, "k")
    return [Value(replaced(call[0].sizes, axis, count))] * 2


def _windows(call: Call) -> Value:
    """A convolution or a pooling, over [batch, channels, places...]."""
    batch, channels, *places = _along(call, range(1, len(call[0].sizes))).sizes
    kernel = call.attribute("kernel_shape")
    if call.node.op_type == "Conv":
        channels, _, *kernel = call[1].sizes
    ones, pads = [1] * len(places), call.attribute("pads", [0] * 2 * len(places))
    plain = call.attribute("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID") and not call.attribute("ceil_mode")
    steps = zip(places, kernel, call.attribute("strides", ones), call.attribute("dilations", ones), strict=True)
    counts: list[Size] = []
    for axis, (size, width, stride, dilation) in enumerate(steps):
        room = add([size, *pads[axis :: len(places)], multiply([width, -dilation]), dilation - 1])
        if plain and isinstance(room, int) and room >= 0:
            counts.append(room // stride + 1)
        else:
            counts.append(add([room, 1]) if plain and stride == 1 else opaque("windows", size, call.unknown()))
    return Value((batch, channels, *counts))


def _global_pool(call: Call) -> Value:
    return _reduced(call, range(2, len(call[0].sizes)))


def _recurrent(call: Call) -> list[Value]:
    """Inputs 4 to 6 are the sequences' lengths and the first states; the others after the first are weights."""
    if call.attribute("layout"):
        raise UnprovenError("has a layout that is not followed")
    call[0].axes([0, 2])
    call.require_common(1, 4)
    call.require_common(7)
    (steps, batch, _), (directions, _, width) = call[0].sizes, call[2].sizes
    for position, axis in ((4, 0), (5, 1), (6, 1)):
        if state := call.optional(position):
            state.axes(other for other in range(len(state.sizes)) if other != axis)
            call.same(batch, state.sizes[axis])
    return [Value((steps, directions, batch, width)), *[Value((directions, batch, width))] * 2]


def _attention(call: Call) -> Value:
    query, key, value = (call[position].sizes for position in range(3))
    if call.given(4):
        raise UnprovenError("has a cache, which is not followed")
    for position in range(3):
        call[position].axes(range(1, len(query)))
    batch = call.same(call.same(query[0], key[0]), value[0])
    if mask := call.optional(3):
        mask.axes(range(-min(3, len(mask.sizes)), 0))
        call.broadcast((batch,), mask.sizes[:-3])
    return Value((batch, *query[1:-1], value[-1] if len(query) == 4 else call.unknown()))


def _by_row(call: Call) -> list[Value]:
    """A classical model over [batch, features]. A classifier gives its labels first."""
    batch, _ = _along(call, [1]).sizes
    if call.node.op_type.endswith("Classifier"):
        return [Value((batch,)), Value((batch, call.unknown()))]
    return [Value((batch, call.attribute("targets") or call.attribute("n_targets") or 1))]


def _one_hot_encoder(call: Call) -> Value:
    return Value((*call[0].sizes, len(call.attribute("cats_int64s") or call.attribute("cats_strings"))))


def _by_feature(call: Call) -> Value:
    """With one parameter for all entries, or one for each feature."""
    single = call.node.op_type != "Normalizer" and all(
        np.size(call.attribute(a.name)) == 1 for a in call.node.attribute
    )
    return _along(call, [] if single else range(len(call[0].sizes))[1:] or [0])


_CLASSICAL = ("Linear", "SVM", "TreeEnsemble")
RULES: dict[str, Rule] = {
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    "QLinearMatMul": partial(_matmul, second=3),
    "Gemm": _gemm,
    "Einsum": _einsum,
    **{f"Reduce{name}": _reduce for name in _REDUCTIONS.split()},
    **dict.fromkeys(("ArgMax", "ArgMin"), lambda call: _reduced(call, [call.attribute("axis", 0)])),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("CumSum", "CumProd"), lambda call: _along(call, call.numbers(1) or [])),
    "TopK": _top_k,
    "Trilu": lambda call: _along(call, [-2, -1]),
    "LpNormalization": lambda call: _along(call, [call.attribute("axis", -1)]),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _layer_normalisation),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LRN"), _batch_normalisation),
    **dict.fromkeys(("Conv", "AveragePool", "MaxPool", "LpPool"), _windows),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), _global_pool),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "Attention": _attention,
    **{f"ai.onnx.ml.{model}{task}": _by_row for model in _CLASSICAL for task in ("Classifier", "Regressor")},
    **{f"ai.onnx.ml.{name}": _by_feature for name in ("Scaler", "Imputer", "Normalizer")},
    "ai.onnx.ml.OneHotEncoder": _one_hot_encoder,
}
