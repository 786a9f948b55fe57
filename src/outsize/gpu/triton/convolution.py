"""A recurrent layer's convolution, as in csrc/kernels/convolution.h, and its states in pages."""

import triton
import triton.language as tl

from outsize import _native
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp, inverse
from outsize.gpu.triton.tiles import only_if

LAG, TAPS, COLUMNS = tl.constexpr(_native.STATE_LAG), tl.constexpr(8), tl.constexpr(128)


@triton.jit
def open_run(runs, number, positions, table_starts, page_table):
    """Its first row, its trunk's, its positions' start and end, the address of its table, and how
    many tokens its state has taken in and is to have. With no table, that address is 0."""
    record = at(runs, tl.int32) + 4 * number
    first, trunk, start = tl.load(record), tl.load(record + 2), tl.load(record + 3)
    table, taken, firm = page_table.to(tl.int64), 0 * first, 0 * first + (1 << 30)
    if page_table != 0:
        start = tl.load(at(positions, tl.int32) + first)
        table += 4 * tl.load(at(table_starts, tl.int32) + first)
        taken, firm = tl.load(at(table, tl.int32) - 1), tl.load(at(table, tl.int32) - 2)
    return first, trunk, start, start + tl.load(record + 1) - first, table, taken, firm


@triton.jit
def row_of(position, first, trunk, start):
    return tl.where(position < start, trunk + position, first + position - start).to(tl.int64)


@triton.jit
def stored(pages, page_floats, table, places, wanted, side: tl.constexpr):
    """Pointers to floats of a state: on side 0 where it is read, and on side 1 written."""
    page = tl.load(at(table, tl.int32) - 3 - side - 2 * (places // page_floats), wanted, 0)
    return at(pages, tl.float32) + page.to(tl.int64) * page_floats + places % page_floats


@triton.jit
def _inputs(x, columns, column, seen, wanted, first, trunk, start, table, ring):
    """A row of each of the positions `seen`."""
    pages, page_floats, offset, slots = ring
    wanted = wanted & (seen >= 0) & (column < columns)
    in_ring = only_if(table != 0, wanted & (seen < start))
    places = offset + tl.maximum(seen, 0) % slots * columns + column
    old = tl.load(stored(pages, page_floats, table, places, in_ring, 0), in_ring, 0)
    rows = at(x, tl.float32) + row_of(seen, first, trunk, start) * columns + column
    return tl.where(in_ring, old, tl.load(rows, wanted & ~in_ring, 0))


@triton.jit
def convolve(
    x: tl.int64,
    taps: tl.int64,
    out: tl.int64,
    columns: tl.int32,
    width: tl.int32,
    runs: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    page_table: tl.int64,
    pages: tl.int64,
    page_floats: tl.int32,
    offset: tl.int32,
):
    first, trunk, start, end, table, _, firm = open_run(
        runs, tl.program_id(0), positions, table_starts, page_table
    )
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    ring, turns = (pages, page_floats, offset, LAG + width - 1), tl.arange(0, 32)[:, None]
    for base in range(start, end, 32):
        own, sums = base + turns, tl.zeros((32, COLUMNS), tl.float32)
        for tap in range(width):
            seen = own + tap + 1 - width
            values = _inputs(x, columns, column, seen, own < end, first, trunk, start, table, ring)
            sums += values * tl.load(
                at(taps, tl.float32) + column * width + tap, column < columns, 0
            )
        results = at(out, tl.float32) + row_of(own, first, trunk, start) * columns + column
        tl.store(results, tl.div_rn(sums, 1 + exp(-sums)), (own < end) & (column < columns))
    if table != 0:
        kept = tl.maximum(0, firm + 1 - width) + turns
        values = _inputs(x, columns, column, kept, kept < end, first, trunk, start, table, ring)
        tl.debug_barrier()
        places, wanted = (
            offset + kept % ring[3] * columns + column,
            (kept < end) & (column < columns),
        )
        tl.store(stored(pages, page_floats, table, places, wanted, 1), values, wanted)


@triton.jit
def convolve_gradient(
    x: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    taps: tl.int64,
    to_taps: tl.int64,
    columns: tl.int32,
    width: tl.int32,
    runs: tl.int64,
    count: tl.int32,
):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tap = tl.arange(0, TAPS)[:, None]
    inside = (tap < width) & (column < columns)
    weights = tl.load(at(taps, tl.float32) + column * width + tap, inside, 0)
    totals, summed = at(to_taps, tl.float32) + column * width + tap, only_if(to_taps != 0, inside)
    sums = tl.load(totals, summed, 0)
    for number in range(count):
        first, trunk, start, end, _, _, _ = open_run(runs, number, 0 * runs, 0 * runs, 0 * runs)
        for position in range(start, end):
            seen = position + tap + 1 - width
            places, wanted = (
                row_of(seen, first, trunk, start) * columns + column,
                inside & (seen >= 0),
            )
            values = tl.load(at(x, tl.float32) + places, wanted, 0)
            total = tl.sum(values * weights, 0)[None, :]
            sigmoid = inverse(1 + exp(-total))
            own = (
                at(gradient, tl.float32) + row_of(position, first, trunk, start) * columns + column
            )
            slope = tl.load(own, column < columns, 0) * sigmoid * (1 + total * (1 - sigmoid))
            shares = tl.load(at(out, tl.float32) + places, wanted & (tap < width - 1), 0)
            tl.store(at(out, tl.float32) + places, shares + slope * weights, wanted)
            tl.debug_barrier()
            sums += slope * values
    tl.store(totals, sums, summed)
