"""Kernels whose rows are independent. A row is summed by one program, in blocks of one size."""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import inverse

BLOCK = tl.constexpr(1024)


@triton.jit
def own_row(matrix, columns):
    return at(matrix, tl.float32) + tl.program_id(0).to(tl.int64) * columns


@triton.jit
def own_columns():
    return tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def inverse_rms(x, width, epsilon, block: tl.constexpr):
    squares = tl.zeros((block,), tl.float32)
    for first in range(0, width, block):
        column = first + tl.arange(0, block)
        values = tl.load(own_row(x, width) + column, column < width, 0)
        squares += values * values
    return inverse(tl.sqrt_rn(tl.div_rn(tl.sum(squares), width.to(tl.float32)) + epsilon))


@triton.jit
def rms_norm(
    x: tl.int64,
    gain: tl.int64,
    out: tl.int64,
    epsilon: tl.float32,
    width: tl.int32,
    block: tl.constexpr,
):
    scale = inverse_rms(x, width, epsilon, block)
    for first in range(0, width, block):
        column = first + tl.arange(0, block)
        values = tl.load(own_row(x, width) + column, column < width, 0) * scale
        values *= tl.load(at(gain, tl.float32) + column, column < width, 0)
        tl.store(own_row(out, width) + column, values, column < width)


@triton.jit
def rope(
    x: tl.int64,
    table: tl.int64,
    direction: tl.float32,
    out: tl.int64,
    columns: tl.int32,
    half: tl.int32,
):
    """A row of `table` is a token's cosines, then its sines."""
    column = own_columns()
    inside, is_first = column < columns, column // half % 2 == 0
    own = tl.load(own_row(x, columns) + column, inside, 0)
    other = tl.load(own_row(x, columns) + column + tl.where(is_first, half, -half), inside, 0)
    angles = own_row(table, 2 * half) + column % half
    sine = tl.load(angles + half) * direction
    turned = own * tl.load(angles) + tl.where(is_first, -other, other) * sine
    tl.store(own_row(out, columns) + column, turned, inside)


@triton.jit
def combine(
    grouped: tl.int64,
    places: tl.int64,
    weights: tl.int64,
    out: tl.int64,
    columns: tl.int32,
    top_k: tl.int32,
):
    column, sums = own_columns(), tl.zeros((BLOCK,), tl.float32)
    for turn in range(top_k):
        choice = tl.program_id(0) * top_k + turn
        place = tl.load(at(places, tl.int32) + choice).to(tl.int64)
        values = tl.load(at(grouped, tl.float32) + place * columns + column, column < columns, 0)
        sums += values * tl.load(at(weights, tl.float32) + choice)
    tl.store(own_row(out, columns) + column, sums, column < columns)
