"""The steps other than products: copying, quantising, arithmetic and activations. Each keeps a NaN a NaN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from session_group.backends.cpu.kernels import encoding as field
from session_group.backends.cpu.kernels.encoding import LANES, QUANTISED_START, Operation
from session_group.backends.cpu.kernels.vectors import FLOAT, FLOATS, I8, I32, I64, INTS, StepWriter, floats, ints
from session_group.derived_weights import SMALLEST_SCALE

# Adding this to a small float rounds it to an integer, which is then in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_LN2_HIGH = 355 / 512  # short enough for its multiples to be exact
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
_ERF_SLOPE, _ERF_TERMS = 0.3275911, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def write_quantise(b: StepWriter) -> None:
    """Scales each row so that its largest magnitude fills a byte. A row that is not finite gets NaN as its scale."""
    width, zero = b.field(field.WIDTH), b.sitofp(b.field(field.ZERO_POINT), FLOAT)
    share, rounder = b.fdiv(FLOAT(1), b.fsub(FLOAT(255), zero)), b.splat(b.fadd(FLOAT(_ROUNDER), zero))
    with b.count(I64(0), b.rows) as row:
        source, target, largest = b.row_address(field.DATA, row), b.row_address(field.TARGET, row), b.variable(ints(0))

        def measure(column: Any, mask: Any) -> None:
            """As integers, the bits of magnitudes are in order, with NaN above infinity."""
            bits = b.and_(b.bitcast(b.read_floats(b.offset(source, column, 4), mask), INTS), ints(2**31 - 1))
            b.store(b.llvm("smax.v16i32", INTS, b.load(largest), bits), largest)

        b.for_each_vector(width, measure)
        magnitude = b.bitcast(b.llvm("vector.reduce.smax.v16i32", I32, b.load(largest)), FLOAT)
        scale = b.fadd(b.fmul(magnitude, share), FLOAT(SMALLEST_SCALE))
        b.write(b.fadd(scale, b.fsub(scale, scale)), target)
        inverse = b.splat(b.fdiv(FLOAT(1), scale))

        def convert(column: Any, mask: Any) -> None:
            rounded = b.fadd(b.fmul(b.read_floats(b.offset(source, column, 4), mask), inverse), rounder)
            b.write(b.trunc(b.bitcast(rounded, INTS), ir.VectorType(I8, LANES)), b.add(target, column), QUANTISED_START)

        b.for_each_vector(width, convert)


def write_standardise(b: StepWriter) -> None:
    """A layer normalisation without its scale and shift. The second operand is its epsilon."""
    width = b.field(field.WIDTH)
    with b.count(I64(0), b.rows) as row:
        source, target = b.row_address(field.DATA, row), b.row_address(field.TARGET, row)

        def read(column: Any, mask: Any) -> Any:
            return b.read_floats(b.offset(source, column, 4), mask)

        mean = _row_mean(b, width, read)

        def square(column: Any, mask: Any) -> Any:
            centred = b.fsub(read(column, mask), mean)
            return b.fmul(centred, centred) if mask is None else b.select(mask, b.fmul(centred, centred), floats(0))

        epsilon = b.splat(b.read(FLOAT, b.row_address(field.DATA + 1, row)))
        inverse = b.fdiv(floats(1), b.llvm("sqrt.v16f32", FLOATS, b.fadd(_row_mean(b, width, square), epsilon)))
        b.for_each_vector(
            width, lambda at, mask: b.write(b.fmul(b.fsub(read(at, mask), mean), inverse), b.offset(target, at, 4))
        )


def _row_mean(b: StepWriter, width: Any, term: Callable[[Any, Any], Any]) -> Any:
    """In every lane."""
    sums = b.variable(floats(0))
    b.for_each_vector(width, lambda column, mask: b.store(b.fadd(b.load(sums), term(column, mask)), sums))
    total = b.load(sums)
    for distance in (8, 4, 2, 1):
        total = b.fadd(total, b.lanes(total, total, [lane ^ distance for lane in range(LANES)]))
    return b.fdiv(total, b.splat(b.sitofp(width, FLOAT)))


def write_elementwise(b: StepWriter, operation: Operation) -> None:
    count, compute = ELEMENTWISE[operation]
    width, first_column = b.field(field.WIDTH), b.field(field.COLUMN)
    with b.count(I64(0), b.rows) as row:
        target = b.offset(b.row_address(field.TARGET, row), first_column, 4)
        sources = [b.row_address(field.DATA + n, row) for n in range(count)]

        def apply(column: Any, mask: Any) -> None:
            operands = [b.read_floats(b.offset(source, column, 4), mask) for source in sources]
            b.write_floats(compute(b, *operands), b.offset(target, column, 4), mask)

        b.for_each_vector(width, apply)


def _polynomial(b: StepWriter, x: Any, terms: Sequence[float]) -> Any:
    """The constant term comes first."""
    result = floats(terms[-1])
    for term in reversed(terms[:-1]):
        result = b.multiply_add(result, x, floats(term))
    return result


def _decay(b: StepWriter, x: Any) -> Any:
    """exp(-|x|), as 2**n times a Taylor series for what is left. It is 0 where it would be subnormal."""
    x = b.fneg(b.llvm("fabs.v16f32", FLOATS, x))
    rounded = b.multiply_add(x, floats(1 / math.log(2)), floats(_ROUNDER))
    n = b.fsub(rounded, floats(_ROUNDER))
    rest = b.multiply_add(n, floats(_LN2_HIGH - math.log(2)), b.multiply_add(n, floats(-_LN2_HIGH), x))
    power = b.bitcast(b.shl(b.add(b.bitcast(rounded, INTS), ints(127)), ints(23)), FLOATS)
    result = b.fmul(_polynomial(b, rest, [1 / math.factorial(k) for k in range(8)]), power)
    return b.select(b.fcmp_ordered("<", x, floats(-87)), floats(0), result)


def _sigmoid(b: StepWriter, x: Any) -> Any:
    decay = _decay(b, x)
    return b.fdiv(b.select(b.fcmp_ordered("<", x, floats(0)), decay, floats(1)), b.fadd(floats(1), decay))


def _odd(b: StepWriter, x: Any, magnitude: Any, series: Sequence[float]) -> Any:
    """An odd function from its magnitude. Near 0, where that has lost its digits, from a series in x squared."""
    square = b.fmul(x, x)
    near = b.fmul(x, _polynomial(b, square, series))
    return b.select(b.fcmp_ordered("<", square, floats(0.01)), near, b.llvm("copysign.v16f32", FLOATS, magnitude, x))


def _tanh(b: StepWriter, x: Any) -> Any:
    decay = _decay(b, b.fadd(x, x))
    return _odd(b, x, b.fdiv(b.fsub(floats(1), decay), b.fadd(floats(1), decay)), (1, -1 / 3, 2 / 15))


def _erf(b: StepWriter, x: Any) -> Any:
    t = b.fdiv(floats(1), b.multiply_add(b.llvm("fabs.v16f32", FLOATS, x), floats(_ERF_SLOPE), floats(1)))
    magnitude = b.fsub(floats(1), b.fmul(_polynomial(b, t, _ERF_TERMS), _decay(b, b.fmul(x, x))))
    return _odd(b, x, magnitude, [2 / math.sqrt(math.pi) * term for term in (1, -1 / 3, 1 / 10)])


def _gelu(b: StepWriter, x: Any) -> Any:
    return b.fmul(x, b.multiply_add(_erf(b, b.fmul(x, floats(math.sqrt(0.5)))), floats(0.5), floats(0.5)))


# With the number of their operands.
ELEMENTWISE: dict[Operation, tuple[int, Callable[..., Any]]] = {
    Operation.COPY: (1, lambda _, x: x),
    Operation.ADD: (2, StepWriter.fadd),
    Operation.SUB: (2, StepWriter.fsub),
    Operation.MUL: (2, StepWriter.fmul),
    Operation.DIV: (2, StepWriter.fdiv),
    Operation.MULTIPLY_ADD: (3, StepWriter.multiply_add),
    Operation.RELU: (1, lambda b, x: b.at_least(x, floats(0))),
    Operation.PRELU: (2, lambda b, x, slope: b.select(b.fcmp_ordered("<", x, floats(0)), b.fmul(x, slope), x)),
    Operation.SIGMOID: (1, _sigmoid),
    Operation.TANH: (1, _tanh),
    Operation.ERF: (1, _erf),
    Operation.GELU: (1, _gelu),
}
