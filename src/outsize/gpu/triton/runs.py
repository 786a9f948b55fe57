"""Sums among the runs of a row's columns. ops/runs.py has their definitions."""

import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.rowwise import BLOCK, own_columns, own_row
from outsize.gpu.triton.tiles import only_if
from outsize.gpu.triton.variants import unspecialised


@unspecialised
def mix_runs(
    weights: tl.int64, x: tl.int64, out: tl.int64, inputs: tl.int32, outputs: tl.int32,
    run: tl.int32,
):  # fmt: skip
    """For some columns of one row of the result."""
    column = own_columns()
    inside, total = column < outputs * run, tl.full((BLOCK,), -0.0, tl.float32)
    for source in range(inputs):
        values = tl.load(own_row(x, inputs * run) + source * run + column % run, inside, 0)
        shares = own_row(weights, inputs * outputs) + source * outputs + column // run
        total += tl.load(shares, only_if(weights != 0, inside), 1) * values
    tl.store(own_row(out, outputs * run) + column, total, inside)


@unspecialised
def sum_row(x: tl.int64, out: tl.int64, columns: tl.int32):
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        total += tl.load(own_row(x, columns) + column, column < columns, 0)
    tl.store(at(out, tl.float32) + tl.program_id(0), tl.sum(total))


@unspecialised
def sinkhorn(
    x: tl.int64, out: tl.int64, size: tl.int32, rounds: tl.int32, epsilon: tl.float32,
    block: tl.constexpr,
):  # fmt: skip
    """For one token. A line is picked out by a sum with zeros, so that lines are added in order."""
    row, column = tl.arange(0, block)[:, None], tl.arange(0, block)[None, :]
    inside = (row < size) & (column < size)
    matrix = tl.load(own_row(x, size * size) + row * size + column, inside, 0)
    for turn in range(2 * rounds - 1):
        total = tl.zeros((block, block), tl.float32)
        for line in range(size):
            if turn % 2 == 0:
                total += tl.sum(tl.where(row == line, matrix, 0), 0)[None, :]
            else:
                total += tl.sum(tl.where(column == line, matrix, 0), 1)[:, None]
        matrix = tl.where(inside, tl.div_rn(matrix, tl.where(inside, total + epsilon, 1)), 0)
    tl.store(own_row(out, size * size) + row * size + column, matrix, inside)
