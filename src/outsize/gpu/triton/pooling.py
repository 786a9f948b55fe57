"""A state's ring of latest rows, and pooling, as in csrc/kernels/latest_rows.h and pooling.h."""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp
from outsize.gpu.triton.states import LAG, SOURCE, TARGET, open_run, row_of, scattered, whole_run
from outsize.gpu.triton.tiles import only_if
from outsize.gpu.triton.variants import unspecialised

COLUMNS = tl.constexpr(128)


@triton.jit
def latest(source, position, column, wanted):
    """Some columns of some positions' rows, from the batch or from the state's ring."""
    x, columns, reach, run, state, offset = source
    is_stored = only_if(state[0] != 0, position + 0 * column < run[2]) & wanted
    places = offset + position % (reach - 1 + LAG) * columns + column
    old = tl.load(scattered(state, SOURCE, places, is_stored), is_stored, 0)
    own = at(x, tl.float32) + row_of(position, run) * columns + column
    return tl.where(is_stored, old, tl.load(own, wanted & ~is_stored, 0))


@unspecialised
def keep_latest(
    x: tl.int64, columns: tl.int32, reach: tl.int32, runs: tl.int64, positions: tl.int64,
    table_starts: tl.int64, page_table: tl.int64, pages: tl.int64, page_floats: tl.int32,
    offset: tl.int32,
):  # fmt: skip
    """For some columns of one slot of one run's ring."""
    run, table, _, _ = open_run(runs, tl.program_id(0), positions, table_starts, page_table)
    slot, slots = tl.program_id(1), reach - 1 + LAG
    position = run[3] - 1 - (run[3] - 1 + slots - slot) % slots
    moves = tl.load(at(table, tl.int32) + SOURCE) != tl.load(at(table, tl.int32) + TARGET)
    if (position >= run[2]) | (moves & (position >= 0)):
        column, state = (
            tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS),
            (table, pages, page_floats),
        )
        inside = column < columns
        values = latest((x, columns, reach, run, state, offset), position, column, inside)
        tl.store(scattered(state, TARGET, offset + slot * columns + column, inside), values, inside)


@triton.jit
def _input(source, shape, bias, end, position, column):
    """A position's values and gates, for the entry that has `end` positions up to its last."""
    width, ratio, parts = shape
    own, inside = ((position - end + parts * ratio) // ratio) * width + column, column < width
    gated = only_if(bias != 0, inside)
    offsets = tl.load(at(bias, tl.float32) + position % ratio * parts * width + own, gated, 0)
    gates = latest(source, position, parts * width + own, gated) + offsets
    return latest(source, position, own, inside), gates


@triton.jit
def _entry(source, shape, bias, end, column):
    """Some columns of an entry, and their softmax's largest gates and totals."""
    largest = tl.full(column.shape, float("-inf"), tl.float32)
    pooled, total = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for position in range(tl.maximum(0, end - shape[1] * shape[2]), end):
        values, gates = _input(source, shape, bias, end, position, column)
        overall = tl.maximum(largest, gates)
        kept, weight = exp(largest - overall), exp(gates - overall)
        largest, total, pooled = overall, total * kept + weight, pooled * kept + weight * values
    return tl.div_rn(pooled, total), largest, total


@unspecialised
def pool(
    x: tl.int64, bias: tl.int64, out: tl.int64, columns: tl.int32, width: tl.int32,
    ratio: tl.int32, parts: tl.int32, numbers: tl.int64, runs: tl.int64, positions: tl.int64,
    table_starts: tl.int64, page_table: tl.int64, pages: tl.int64, page_floats: tl.int32,
    offset: tl.int32,
):  # fmt: skip
    """For some columns of one token. `numbers` has each token's run."""
    token, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    number = tl.load(at(numbers, tl.int32) + token)
    run, table, _, _ = open_run(runs, number, positions, table_starts, page_table)
    end, pooled = run[2] + token - run[0] + 1, tl.zeros(column.shape, tl.float32)
    if end % ratio == 0:
        source = x, columns, parts * ratio, run, (table, pages, page_floats), offset
        pooled, _largest, _total = _entry(source, (width, ratio, parts), bias, end, column)
    tl.store(at(out, tl.float32) + token.to(tl.int64) * width + column, pooled, column < width)


@unspecialised
def pool_gradient(
    x: tl.int64, gradient: tl.int64, out: tl.int64, bias: tl.int64, columns: tl.int32,
    width: tl.int32, ratio: tl.int32, parts: tl.int32, numbers: tl.int64, runs: tl.int64,
    heirs: tl.int64,
):  # fmt: skip
    """For some columns of one part of a token's row. They go into one entry of its own run, and of
    each run that branches from that. `heirs` has the end of those, for each run."""
    token, part = tl.program_id(0), tl.program_id(2)
    column, shape = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), (width, ratio, parts)
    number, inside = tl.load(at(numbers, tl.int32) + token), column < width
    own = whole_run(runs, number)
    position = own[2] + token - own[0]
    end, none = (position // ratio + parts - part) * ratio, x.to(tl.int64) * 0
    to_values, to_gates = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for heir in range(number, tl.load(at(heirs, tl.int32) + number)):
        run = whole_run(runs, heir)
        if (run[2] < end) & (end <= run[3]) & ((heir == number) | (position < run[2])):
            source = x, columns, parts * ratio, run, (none, none, 1), 0
            pooled, largest, total = _entry(source, shape, bias, end, column)
            values, gates = _input(source, shape, bias, end, position, column)
            slope = at(gradient, tl.float32) + row_of(end - 1, run) * width + column
            share = tl.div_rn(exp(gates - largest), total) * tl.load(slope, inside, 0)
            to_values += share
            to_gates += share * (values - pooled)
    places = at(out, tl.float32) + token.to(tl.int64) * columns + part * width + column
    tl.store(places, to_values, inside)
    tl.store(places + parts * width, to_gates, only_if(bias != 0, inside))


@unspecialised
def pool_bias_gradient(
    to_inputs: tl.int64, sums: tl.int64, gates: tl.int32, ratio: tl.int32, runs: tl.int64,
    count: tl.int32,
):  # fmt: skip
    """For some of the gates of one place in a group, in token order."""
    place, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own, inside = at(sums, tl.float32) + place * gates + column, column < gates
    total = tl.load(own, inside, 0)
    for number in range(count):
        run = whole_run(runs, number)
        for position in range(run[2] + (place + ratio - run[2] % ratio) % ratio, run[3], ratio):
            row = at(to_inputs, tl.float32) + row_of(position, run) * (2 * gates)
            total += tl.load(row + gates + column, inside, 0)
    tl.store(own, total, inside)


@unspecialised
def rope_pairs(
    x: tl.int64, table: tl.int64, out: tl.int64, columns: tl.int32, head_dim: tl.int32,
    first: tl.int32, half: tl.int32, direction: tl.float32,
):  # fmt: skip
    """For some columns of one token."""
    token, column = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS),
    )
    inside, within = column < columns, column % head_dim - first
    turns, side = inside & (within >= 0) & (within < 2 * half), 1 - 2 * (within & 1)
    own, angles = at(x, tl.float32) + token * columns + column, at(table, tl.float32)
    angles += token * 2 * half + (within >> 1)
    values, other = tl.load(own, inside, 0), tl.load(own + side, turns, 0)
    sine = tl.load(angles + half, turns, 0) * direction * side.to(tl.float32)
    turned = tl.where(turns, values * tl.load(angles, turns, 0) - other * sine, values)
    tl.store(at(out, tl.float32) + token * columns + column, turned, inside)
