"""Operators that work entry by entry, and with them the arithmetic that exporters do on shapes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from session_group.graph.independence import sizes
from session_group.graph.independence.sizes import ROWS, USERS, Size, may_be_negative, opaque
from session_group.graph.independence.values import MAX_CONTENT, Call, Rule, UnprovenError, Value
from session_group.tensors import Array

_PLAIN = """
    Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu Clip Cos Cosh Elu
    Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mean Mish Pow PRelu Reciprocal RegexFullMatch
    Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sum Swish Tan Tanh ThresholdedRelu
    Xor ai.onnx.ml.Binarizer ai.onnx.ml.CategoryMapper ai.onnx.ml.LabelEncoder com.microsoft.BiasGelu
    com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu
"""


def _elementwise(call: Call, compute: Callable[..., Size] | None = None) -> Value:
    shape, contents = call.broadcast(*(value.sizes for value in call.given())), [v.content for v in call.given()]
    known = [content for content in contents if content is not None]
    if compute is None or len(known) < len(contents) or math.prod(np.broadcast(*known).shape) > MAX_CONTENT:
        return Value(shape)
    return computed(np.frompyfunc(compute, len(known), 1)(*known), known)


def computed(entries: object, operands: Sequence[Array]) -> Value:
    """The result of arithmetic. Its entries are not followed if one may have overflowed 32 bits."""
    result = np.array(entries, object)
    made = set(result.flat).difference(*(operand.flat for operand in operands))
    return Value(result.shape) if any(isinstance(n, int) and abs(n) >= 2**31 for n in made) else Value.holding(result)


def _on_numbers(name: str, compute: Callable[..., int]) -> Callable[..., Size]:
    def apply(*entries: Size) -> Size:
        known = all(isinstance(entry, int) for entry in entries)
        return int(compute(*entries)) if known else opaque(name, *entries, signed=True)

    return apply


def _equal(left: Size, right: Size) -> Size:
    for one, other in ((left, right), (right, left)):
        if isinstance(one, int) and not may_be_negative(other) and (one < 0 or (one == 0 and other in (ROWS, USERS))):
            return 0
    return 1 if left == right else _on_numbers("equal", operator.eq)(left, right)


def _less(left: Size, right: Size) -> Size:
    if left == right or (isinstance(right, int) and right <= 0 and not may_be_negative(left)):
        return 0
    return _on_numbers("less", operator.lt)(left, right)


def _not(entry: Size) -> Size:
    return _on_numbers("not", operator.not_)(entry)


def _where(condition: Size, chosen: Size, other: Size) -> Size:
    if isinstance(condition, int) or chosen == other:
        return chosen if condition else other
    return opaque("where", condition, chosen, other, signed=True)


def _larger(left: Size, right: Size) -> Size:
    for one, other in ((left, right), (right, left)):
        least = 1 if one in (ROWS, USERS) else 0
        if one == other or (isinstance(other, int) and other <= least and not may_be_negative(one)):
            return max(one, other) if isinstance(one, int) and isinstance(other, int) else one
    return _on_numbers("max", max)(left, right)


def _remainder(left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int) and left >= 0 and right > 0:  # where both of Mod's forms agree
        return left % right
    return opaque("remainder", left, right, object(), signed=True)


def _absolute(entry: Size) -> Size:
    return _on_numbers("abs", abs)(entry) if may_be_negative(entry) else entry


_ON_SHAPES: dict[str, Callable[..., Size]] = {
    "Abs": _absolute,
    "Add": lambda *entries: sizes.add(entries),
    "Sub": sizes.subtract,
    "Mul": lambda *entries: sizes.multiply(entries),
    "Div": sizes.divide,
    "Mod": _remainder,
    "Neg": partial(sizes.subtract, 0),
    "Max": lambda *entries: reduce(_larger, entries),
    "Min": _on_numbers("min", lambda *entries: min(entries)),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda left, right: _less(right, left),
    "LessOrEqual": lambda left, right: _not(_less(right, left)),
    "GreaterOrEqual": lambda left, right: _not(_less(left, right)),
    "Not": _not,
    "And": _on_numbers("and", operator.and_),
    "Or": _on_numbers("or", operator.or_),
    "Where": _where,
}


def identity(call: Call) -> Value:
    call.cleared.add(0)
    return call[0]


def _cast(call: Call) -> Value:
    value, target = call[0], call.attribute("to")
    entries = [] if value.content is None else list(value.content.flat)
    fits = all(abs(entry) < 2**31 for entry in entries if isinstance(entry, int))
    if target == TensorProto.INT64 or (target == TensorProto.INT32 and fits):
        return identity(call)
    return _elementwise(call, (lambda entry: _not(_equal(entry, 0))) if target == TensorProto.BOOL else None)


def _dropout(call: Call) -> list[Value]:
    if call.numbers(2) not in (None, [0]):
        raise UnprovenError("is in training mode")
    return [replace(call[0], positions=None), Value(call[0].shape)]


def _quantise(call: Call) -> Value:
    call.require_common(1)
    if any(size != 1 for size in call[1].sizes):  # a scale for each place along an axis
        call[0].axes([call.attribute("axis", 1)] if len(call[1].sizes) == 1 else range(len(call[0].sizes)))
    return Value(call[0].shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_PLAIN.split(), _elementwise),
    **{name: partial(_elementwise, compute=compute) for name, compute in _ON_SHAPES.items()},
    "Identity": identity,
    "Cast": _cast,
    "CastLike": lambda call: Value(call[0].shape),
    "Dropout": _dropout,
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _quantise,
}
