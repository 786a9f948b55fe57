"""Kernels whose rows are independent. A row is summed by one program, in blocks of one size."""

import triton
import triton.language as tl

from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.lines import at, floats_at
from outsize.gpu.triton.portable import inverse
from outsize.gpu.triton.prepared import store_prepared
from outsize.gpu.triton.tiles import only_if
from outsize.gpu.triton.variants import unspecialised

BLOCK = tl.constexpr(1024)


@triton.jit
def own_row(matrix, columns):
    return at(matrix, tl.float32) + tl.program_id(0).to(tl.int64) * columns


@triton.jit
def own_columns():
    return tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def inverse_root_mean(squares, width, epsilon):
    """[rows, 1]. Neighbours are added in pairs, round after round, so the order does not depend on
    which thread holds what, or on padding with zeros."""
    for _ in tl.static_range(16):
        if squares.shape[1] > 1:
            squares = tl.sum(tl.reshape(squares, (squares.shape[0], squares.shape[1] // 2, 2)), 2)
    return inverse(tl.sqrt_rn(tl.div_rn(squares, width) + epsilon))


@triton.jit
def inverse_rms(x, width, epsilon, block: tl.constexpr):
    squares = tl.zeros((1, block), tl.float32)
    for first in range(0, width, block):
        column = first + tl.arange(0, block)[None, :]
        values = tl.load(own_row(x, width) + column, column < width, 0)
        squares += values * values
    return tl.sum(inverse_root_mean(squares, width.to(tl.float32), epsilon))


@unspecialised
def rms_norm(
    x: tl.int64, gain: tl.int64, out: tl.int64, also: tl.int64, epsilon: tl.float32,
    width: tl.constexpr, block: tl.constexpr, aligned: tl.constexpr, to_kind: tl.constexpr,
    rotates: tl.constexpr,
):  # fmt: skip
    """`block` holds a whole run."""
    await_inputs()
    start = tl.program_id(0).to(tl.int64) * (4 * width) + tl.zeros((1,), tl.int64)
    column = tl.arange(0, block)[None, :]
    values = tl.load(floats_at(x + start, aligned)[:, None] + column, column < width, 0)
    gains = tl.load(floats_at(gain, aligned) + column, only_if(gain != 0, column < width), 1)
    values = values * inverse_root_mean(values * values, 1.0 * width, epsilon) * gains
    tl.store(floats_at(out + start, aligned)[:, None] + column, values, column < width)
    store_prepared(also + start, column, values, column < width, to_kind, rotates)


@unspecialised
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


@unspecialised
def combine(
    grouped: tl.int64, places: tl.int64, weights: tl.int64, out: tl.int64, columns: tl.int32,
    factor: tl.float32, top_k: tl.constexpr, adds: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """If it `adds`, `out` gets `factor` times the sum, on top of what it has."""
    await_inputs()
    column, sums = tl.program_id(1) * block + tl.arange(0, block), tl.zeros((block,), tl.float32)
    for turn in tl.static_range(top_k):  # Their loads are all under way at once.
        choice = tl.program_id(0) * top_k + turn
        place = tl.load(at(places, tl.int32) + choice).to(tl.int64)
        values = tl.load(at(grouped, tl.float32) + place * columns + column, column < columns, 0)
        sums += values * tl.load(at(weights, tl.float32) + choice)
    if adds:
        sums = factor * sums + tl.load(own_row(out, columns) + column, column < columns, 0)
    tl.store(own_row(out, columns) + column, sums, column < columns)
