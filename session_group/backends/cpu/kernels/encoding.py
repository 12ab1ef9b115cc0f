"""The tables of integers through which the kernel is told what to run."""

from enum import IntEnum

LANES = 16  # floats in a vector, and columns in a panel of weights. Narrower processors use two registers for one.
VECTOR_BYTES = 64
# These go through a whole chain together, so that the values between its layers stay in the cache. The number is a
# multiple of every tile's height.
BLOCK_ROWS = 96
# A quantised row is its scale and, from this offset on, its bytes.
QUANTISED_START = VECTOR_BYTES


class Operation(IntEnum):
    COPY = 0
    QUANTISE = 1
    INT8_PRODUCT = 2
    FP32_PRODUCT = 3
    ADD = 4
    SUB = 5
    MUL = 6
    DIV = 7
    MULTIPLY_ADD = 8
    RELU = 9
    PRELU = 10
    SIGMOID = 11
    TANH = 12
    ERF = 13
    GELU = 14
    STANDARDISE = 15


# The fields of a step. The first six are numbers of values, or ABSENT. A product is
# `(data · weights + bias + addend) * factor + residual`; other operations take their operands in order.
TARGET, DATA, BIAS, ADDEND, FACTOR, RESIDUAL = range(6)
OPERANDS = 6
OPERATION, WIDTH = 6, 7  # WIDTH is the number of columns that the step computes
COLUMN = 8  # where in the target a copy starts
ZERO_POINT = 9  # the byte that stands for 0 in a quantised row
# A product's weights are panels of DEPTH vectors. Each vector meets four bytes of a row: one float, or four UINT8.
# Zeros pad a panel to a multiple of LANES vectors, which AMX reads at once.
WEIGHTS, DEPTH = 10, 11
SCALES, FIRST_SUMS = 12, 13  # by column. The sums start at the value that cancels the zero point.
RELU = 14  # whether a product ends with one
FIELDS = 15
ABSENT = -1

# The fields of a value, and its kinds. Row r is at its PLACE plus STRIDE times r, or times owner[r].
KIND, PLACE, STRIDE = range(3)
FIXED = 0  # PLACE is an address
LOCAL = 1  # PLACE is an offset into the scratch memory, which holds one block of rows
BY_ROW = 2  # PLACE is the position of its address among the call's arguments
BY_OWNER = 3  # likewise

# The scratch memory starts with the address of each row of each of the running step's operands.
ROW_TABLE_BYTES = 8 * BLOCK_ROWS
