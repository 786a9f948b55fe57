"""A sequence's tokens in a batch and its recurrent state in pages, as in csrc/kernels/states.h."""

import triton
import triton.language as tl

from outsize import _native
from outsize.gpu.triton.lines import at

LAG = tl.constexpr(_native.STATE_LAG)
SOURCE, TARGET = tl.constexpr(-3), tl.constexpr(-4)  # The entries of a state's first pages.


@triton.jit
def whole_run(runs, number):
    """A run that has no state: its first row, its trunk's, and its positions' start and end."""
    record = at(runs, tl.int32) + 4 * number
    first, start = tl.load(record), tl.load(record + 3)
    return first, tl.load(record + 2), start, start + tl.load(record + 1) - first


@triton.jit
def open_run(runs, number, positions, table_starts, page_table):
    """The same for any run. Then the address of its table, which is 0 if it has none, and how many
    tokens its state has taken in and is to have."""
    first, trunk, start, end = whole_run(runs, number)
    table, taken, firm, count = page_table.to(tl.int64), 0 * first, start, end - start
    if page_table != 0:
        start = tl.load(at(positions, tl.int32) + first)
        table += 4 * tl.load(at(table_starts, tl.int32) + first)
        taken, firm = tl.load(at(table, tl.int32) - 1), tl.load(at(table, tl.int32) - 2)
    return (first, trunk, start, start + count), table, taken, firm


@triton.jit
def row_of(position, run):
    first, trunk, start, _ = run
    return tl.where(position < start, trunk + position, first + position - start).to(tl.int64)


@triton.jit
def stored(state, side: tl.constexpr, origin, places, span):
    """Pointers to the floats at `places` after `origin`, within a `span` that is at most a page.
    They lie in two pages at most, so no place needs a division or a lookup of its own."""
    table, pages, page_floats = state
    page = origin // page_floats
    entry, rest = at(table, tl.int32) - 2 * page + side, origin - page * page_floats
    first = tl.load(entry).to(tl.int64) * page_floats + rest
    second = tl.load(entry - 2, rest + span > page_floats, 0).to(tl.int64) - 1
    second = second * page_floats + rest
    return at(pages, tl.float32) + (tl.where(places < page_floats - rest, first, second) + places)


@triton.jit
def scattered(state, side: tl.constexpr, places, wanted):
    """The same for any places."""
    table, pages, page_floats = state
    page = tl.load(at(table, tl.int32) - 2 * (places // page_floats) + side, wanted, 0)
    return at(pages, tl.float32) + page.to(tl.int64) * page_floats + places % page_floats
