"""A short causal convolution, as in csrc/kernels/convolution.h. Its state is a ring of the latest
inputs. A `window` holds every input from the oldest tap's on, whatever the dilation."""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp, inverse
from outsize.gpu.triton.states import LAG, SOURCE, TARGET, open_run, row_of, stored, whole_run
from outsize.gpu.triton.strips import AHEAD, prefetch, retire
from outsize.gpu.triton.variants import unspecialised

# A program's columns, going forwards and back.
BLOCK, COLUMNS = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def _tap(taps, column, columns, tap: tl.constexpr, width: tl.constexpr, dynamic: tl.constexpr):
    place = (width - 1 - tap) * columns + column if dynamic else column * width + tap
    return at(taps, tl.float32) + place


@triton.jit
def _taps(taps, column, columns, inside, width: tl.constexpr, dynamic: tl.constexpr):
    weights = ()
    for tap in tl.static_range(width):
        weights += (tl.load(_tap(taps, column, columns, tap, width, dynamic), inside, 0),)
    return weights


@triton.jit
def _taps_of_token(fixed, token_taps, row, heads, column, columns, dynamic: tl.constexpr):
    weights = ()
    for tap in tl.static_range(len(fixed)):
        weight = fixed[tap]
        if dynamic:
            place = (row * heads + column // (columns // heads) + 1) * len(fixed) - 1 - tap
            weight += tl.load(at(token_taps, tl.float32) + place, column < columns, 0)
        weights += (weight,)
    return weights


@triton.jit
def _bias(bias, column, columns):
    return tl.load(at(bias, tl.float32) + column, column < tl.where(bias != 0, columns, 0), 0)


@triton.jit
def _convolved(window, weights, total, dilation: tl.constexpr):
    for tap in tl.static_range(len(weights)):
        total = tl.fma(window[tap * dilation], weights[tap], total)
    return total


@triton.jit
def _but_first(values):
    rest = ()
    for n in tl.static_range(1, len(values)):
        rest += (values[n],)
    return rest


@triton.jit
def _slot(position, reach: tl.constexpr):
    return position % tl.full((), LAG + reach, tl.int32)


@triton.jit
def _input(x, columns, position, run, state, origin, i, count, reach: tl.constexpr):
    """Some columns of a position, from the batch or from the ring. `x` and `origin` are those of
    their first."""
    pointers = x + row_of(position, run) * columns + i
    if (state[0] != 0) & (position >= 0) & (position < run[2]):
        slot = origin + _slot(position, reach) * columns
        pointers = stored(state, SOURCE, slot, i, count)
    return tl.load(pointers, i < tl.where(position < 0, 0, count), 0)


@unspecialised
def convolve(
    x: tl.int64,
    token_taps: tl.int64,
    out: tl.int64,
    taps: tl.int64,
    bias: tl.int64,
    tiles: tl.int64,
    runs: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    page_table: tl.int64,
    pages: tl.int64,
    page_floats: tl.int32,
    offset: tl.int32,
    columns: tl.int32,
    heads: tl.int32,
    width: tl.constexpr,
    dilation: tl.constexpr,
    dynamic: tl.constexpr,
    silu: tl.constexpr,
    tokens: tl.constexpr,
):
    """A tile is a run, and how far into it some `tokens` start. No tap looks back further than so
    many, so only a run's first tile reads the ring, and may write it."""
    reach: tl.constexpr = (width - 1) * dilation
    tile, first = at(tiles, tl.int32) + 2 * tl.program_id(0), tl.program_id(1) * BLOCK
    run, table, _, firm = open_run(runs, tl.load(tile), positions, table_starts, page_table)
    base, end, state = run[2] + tl.load(tile + 1), run[3], (table, pages, page_floats)
    i, count = tl.arange(0, BLOCK), tl.minimum(columns - first, BLOCK)
    own, inside, origin = at(x, tl.float32) + first, i < count, offset + first
    fixed, before = _taps(taps, first + i, columns, inside, width, dynamic), ()
    shift = _bias(bias, first + i, columns)
    for back in tl.static_range(-reach, 0):
        before += (_input(own, columns, base + back, run, state, origin, i, count, reach),)
    for position in range(base, tl.minimum(base + tokens, end)):
        row = row_of(position, run)
        window = before + (tl.load(own + row * columns + i, inside, 0),)  # noqa: RUF005
        weights = _taps_of_token(fixed, token_taps, row, heads, first + i, columns, dynamic)
        total, before = _convolved(window, weights, shift, dilation), _but_first(window)
        if silu:
            total *= inverse(1 + exp(-total))
        tl.store(at(out, tl.float32) + row * columns + first + i, total, inside)
    if (table != 0) & (base == run[2]):
        tl.debug_barrier()
        for position in range(tl.maximum(0, firm - reach), end):
            kept = _input(own, columns, position, run, state, origin, i, count, reach)
            slot = origin + _slot(position, reach) * columns
            tl.store(stored(state, TARGET, slot, i, count), kept, inside)


@triton.jit
def _earlier(matrix, columns, position, run, column):
    """Pointers to some columns of a position that may lie before the first, and which there are."""
    pointers = at(matrix, tl.float32) + row_of(position, run) * columns + column
    return pointers, column < tl.where(position < 0, 0, columns)


@unspecialised
def convolve_gradient(
    x: tl.int64,
    token_taps: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    to_sums: tl.int64,
    taps: tl.int64,
    bias: tl.int64,
    to_taps: tl.int64,
    runs: tl.int64,
    count: tl.int32,
    columns: tl.int32,
    heads: tl.int32,
    width: tl.constexpr,
    dilation: tl.constexpr,
    dynamic: tl.constexpr,
    silu: tl.constexpr,
):
    """A thread takes a column through all the tokens, since its taps' gradients are each one chain.
    It holds the inputs that are in the window, and their `shares` of the gradient so far."""
    reach: tl.constexpr = (width - 1) * dilation
    own = tl.program_id(0) * COLUMNS
    column = own + tl.arange(0, COLUMNS)
    inside, summed = column < columns, column < tl.where(to_taps != 0, columns, 0)
    fixed, shift = (
        _taps(taps, column, columns, inside, width, dynamic),
        _bias(bias, column, columns),
    )
    kept = tl.where(to_sums != 0, columns, 0)
    sums = _taps(to_taps, column, columns, summed, width, dynamic)
    for number in range(count):
        run, before, shares = whole_run(runs, number), (), ()
        for back in tl.static_range(-reach, 0):
            pointers, known = _earlier(x, columns, run[2] + back, run, column)
            before += (tl.load(pointers, known, 0),)
            shares += (tl.load(_earlier(out, columns, run[2] + back, run, column)[0], known, 0),)
        for first in range(run[2], run[3], AHEAD):
            ahead, left = (row_of(first, run) + AHEAD) * columns + own, run[3] - first - AHEAD
            fetched = (
                prefetch(at(x, tl.float32) + ahead, columns, left, columns - own, COLUMNS),
                prefetch(at(gradient, tl.float32) + ahead, columns, left, columns - own, COLUMNS),
            )
            for position in range(first, tl.minimum(first + AHEAD, run[3])):
                row = (run[0] + position - run[2]).to(tl.int64)
                place = row * columns + column
                window = before + (tl.load(at(x, tl.float32) + place, inside, 0),)  # noqa: RUF005
                weights = _taps_of_token(fixed, token_taps, row, heads, column, columns, dynamic)
                slope = tl.load(at(gradient, tl.float32) + place, inside, 0)
                if silu:
                    total = _convolved(window, weights, shift, dilation)
                    sigmoid = inverse(1 + exp(-total))
                    slope *= sigmoid * (1 + total * (1 - sigmoid))
                tl.store(at(to_sums, tl.float32) + place, slope, column < kept)
                more, added = (), ()
                for n in tl.static_range(reach + 1):
                    share = shares[n] if n < reach else tl.zeros_like(slope)
                    if n % dilation == 0:
                        share = tl.fma(slope, weights[n // dilation], share)
                        added += (tl.fma(slope, window[n], sums[n // dilation]),)
                    more += (share,)
                oldest, wanted = _earlier(out, columns, position - reach, run, column)
                tl.store(oldest, more[0], wanted)
                before, shares, sums = _but_first(window), _but_first(more), added
            retire(fetched, out, run[0])
        for n in tl.static_range(reach):
            pointers, known = _earlier(out, columns, run[3] + (n - reach), run, column)
            tl.store(pointers, shares[n], known)
        tl.debug_barrier()
    for tap in tl.static_range(width):
        tl.store(_tap(to_taps, column, columns, tap, width, dynamic), sums[tap], summed)


@unspecialised
def token_taps_gradient(
    x: tl.int64,
    to_sums: tl.int64,
    out: tl.int64,
    tiles: tl.int64,
    runs: tl.int64,
    head_dim: tl.int32,
    width: tl.int32,
    dilation: tl.int32,
):
    """For one head of a tile of one token."""
    tile, head, heads = (
        at(tiles, tl.int32) + 2 * tl.program_id(0),
        tl.program_id(1),
        tl.num_programs(1),
    )
    run = whole_run(runs, tl.load(tile))
    position = run[2] + tl.load(tile + 1)
    place = row_of(position, run) * heads + head
    for tap in range(width):
        seen, sums = position - tap * dilation, tl.zeros((BLOCK,), tl.float32)
        inputs = at(x, tl.float32) + (row_of(seen, run) * heads + head) * head_dim
        for first in range(0, tl.where(seen < 0, 0, head_dim), BLOCK):
            i = first + tl.arange(0, BLOCK)
            slopes = tl.load(at(to_sums, tl.float32) + place * head_dim + i, i < head_dim, 0)
            sums = tl.fma(slopes, tl.load(inputs + i, i < head_dim, 0), sums)
        tl.store(at(out, tl.float32) + place * width + tap, tl.sum(sums))
