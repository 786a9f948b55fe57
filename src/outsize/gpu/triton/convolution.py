"""A recurrent layer's convolution, and the records that are made of its results, as in
csrc/kernels/convolution.h and delta_inputs.h. Its state is a ring of the latest inputs."""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp, inverse, log
from outsize.gpu.triton.states import LAG, SOURCE, TARGET, open_run, row_of, stored, whole_run
from outsize.gpu.triton.strips import AHEAD, prefetch, retire
from outsize.gpu.triton.variants import unspecialised

# A program's tokens. No convolution looks back as far, so only a run's first one reads the ring.
TOKENS = tl.constexpr(8)
COLUMNS = tl.constexpr(32)  # A program's, going back.


@triton.jit
def _sigmoid(x):
    return inverse(1 + exp(-x))


@triton.jit
def _gates(a, b, rates, biases, place, head):
    """The rate, the argument of its softplus, the decay's logarithm and the strength."""
    x = tl.load(at(a, tl.float32) + place) + tl.load(at(biases, tl.float32) + head)
    rate, small = exp(tl.load(at(rates, tl.float32) + head)), exp(x)
    softplus = tl.where(x > 20, x, tl.where(x < -7, small - small * small * 0.5, log(1 + small)))
    return rate, x, -rate * softplus, _sigmoid(tl.load(at(b, tl.float32) + place))


@triton.jit
def _norm(x, is_key, key_dim: tl.constexpr):
    """One over a query's or a key's length, and what it is multiplied by."""
    scale = inverse(tl.sqrt_rn(tl.sum(x * x) + 1e-6))
    return scale, tl.where(is_key, scale, scale * key_dim**-0.5)


@triton.jit
def _taps(taps, column, inside, width: tl.constexpr):
    weights = ()
    for tap in tl.static_range(width):
        weights += (tl.load(at(taps, tl.float32) + column * width + tap, inside, 0),)
    return weights


@triton.jit
def _convolved(window, weights):
    total = window[0] * weights[0]
    for tap in tl.static_range(1, len(weights)):
        total = tl.fma(window[tap], weights[tap], total)
    return total


@triton.jit
def _but_first(values):
    rest = ()
    for n in tl.static_range(1, len(values)):
        rest += (values[n],)
    return rest


@triton.jit
def _slot(position, width: tl.constexpr):
    return position % tl.full((), LAG + width - 1, tl.int32)


@triton.jit
def _input(x, columns, position, run, state, origin, i, count, width: tl.constexpr):
    """Some columns of a position, from the batch or from the ring. `x` and `origin` are those of
    their first."""
    pointers = x + row_of(position, run) * columns + i
    if (state[0] != 0) & (position >= 0) & (position < run[2]):
        slot = origin + _slot(position, width) * columns
        pointers = stored(state, SOURCE, slot, i, count)
    return tl.load(pointers, i < tl.where(position < 0, 0, count), 0)


@unspecialised
def delta_inputs(
    x: tl.int64,
    a: tl.int64,
    b: tl.int64,
    convolved: tl.int64,
    records: tl.int64,
    taps: tl.int64,
    rates: tl.int64,
    biases: tl.int64,
    tiles: tl.int64,
    runs: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    page_table: tl.int64,
    pages: tl.int64,
    page_floats: tl.int32,
    offset: tl.int32,
    key_heads: tl.int32,
    heads: tl.int32,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
):
    """For one head's query, key or value. A tile is a run, and how far into it the tokens start."""
    tile, part, i = (
        at(tiles, tl.int32) + 2 * tl.program_id(0),
        tl.program_id(1),
        tl.arange(0, block),
    )
    run, table, _, firm = open_run(runs, tl.load(tile), positions, table_starts, page_table)
    base, end, state = run[2] + tl.load(tile + 1), run[3], (table, pages, page_floats)
    head, group = part - 2 * key_heads, heads // key_heads
    first = tl.where(head < 0, part * key_dim, 2 * key_heads * key_dim + head * value_dim)
    count, columns = (
        tl.where(head < 0, key_dim, value_dim),
        2 * key_heads * key_dim + heads * value_dim,
    )
    own, inside, origin = at(x, tl.float32) + first, i < count, offset + first
    size: tl.constexpr = 2 * key_dim + value_dim + 2
    weights, before = _taps(taps, first + i, inside, width), ()
    for tap in tl.static_range(1 - width, 0):
        before += (_input(own, columns, base + tap, run, state, origin, i, count, width),)
    for position in range(base, tl.minimum(base + TOKENS, end)):
        row = row_of(position, run)
        window = before + (tl.load(own + row * columns + i, inside, 0),)  # noqa: RUF005
        total, before = _convolved(window, weights), _but_first(window)
        values, record = total * _sigmoid(total), at(records, tl.float32) + row * heads * size
        if head < 0:
            side, key_head = part // key_heads, part % key_heads
            scaled = values * _norm(values, side > 0, key_dim)[1]
            for turn in range(key_head * group, (key_head + 1) * group):
                tl.store(record + turn * size + side * key_dim + i, scaled, inside)
        else:
            _rate, _x, decay, strength = _gates(a, b, rates, biases, row * heads + head, head)
            tl.store(record + head * size + 2 * key_dim + i, values, inside)
            tl.store(record + head * size + size - 2, decay)
            tl.store(record + head * size + size - 1, strength)
        tl.store(at(convolved, tl.float32) + row * columns + first + i, values, inside)
    if (table != 0) & (base == run[2]):
        tl.debug_barrier()
        for position in range(tl.maximum(0, firm + 1 - width), end):
            kept = _input(own, columns, position, run, state, origin, i, count, width)
            slot = origin + _slot(position, width) * columns
            tl.store(stored(state, TARGET, slot, i, count), kept, inside)


@triton.jit
def delta_inputs_gradient(
    qkv: tl.int64,
    a: tl.int64,
    b: tl.int64,
    gradient: tl.int64,
    to_qkv: tl.int64,
    to_a: tl.int64,
    to_b: tl.int64,
    to_rates: tl.int64,
    rates: tl.int64,
    biases: tl.int64,
    key_heads: tl.int32,
    heads: tl.int32,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    block: tl.constexpr,
):
    """From the records' to that of the convolution's results, for one token and key head."""
    token, key_head, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, block)
    group, size = heads // key_heads, 2 * key_dim + value_dim + 2
    row = token * (2 * key_heads * key_dim + heads * value_dim)
    record = at(gradient, tl.float32) + (token * heads + key_head * group) * size
    for side in range(2):
        own = row + (side * key_heads + key_head) * key_dim + i
        x = tl.load(at(qkv, tl.float32) + own, i < key_dim, 0)
        scale, factor = _norm(x, side > 0, key_dim)
        slopes = tl.zeros((block,), tl.float32)
        for turn in range(group):
            slopes += tl.load(record + turn * size + side * key_dim + i, i < key_dim, 0)
        slopes = (slopes - x * (tl.sum(slopes * x) * scale * scale)) * factor
        tl.store(at(to_qkv, tl.float32) + own, slopes, i < key_dim)
    for turn in range(group):
        head = key_head * group + turn
        place, values = token * heads + head, record + turn * size + 2 * key_dim
        rate, argument, decay, strength = _gates(a, b, rates, biases, place, head)
        at_values, inside = row + 2 * key_heads * key_dim + head * value_dim + i, i < value_dim
        tl.store(at(to_qkv, tl.float32) + at_values, tl.load(values + i, inside, 0), inside)
        slope, to_strength = tl.load(values + value_dim), tl.load(values + value_dim + 1)
        tl.store(at(to_a, tl.float32) + place, -slope * rate * _sigmoid(argument))
        tl.store(at(to_b, tl.float32) + place, to_strength * strength * (1 - strength))
        tl.store(at(to_rates, tl.float32) + place, slope * decay)


@triton.jit
def _earlier(matrix, columns, position, run, column):
    """Pointers to some columns of a position that may lie before the first, and which there are."""
    pointers = at(matrix, tl.float32) + row_of(position, run) * columns + column
    return pointers, column < tl.where(position < 0, 0, columns)


@triton.jit(do_not_specialize=["count"])
def convolve_gradient(
    x: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    taps: tl.int64,
    to_taps: tl.int64,
    columns: tl.int32,
    runs: tl.int64,
    count: tl.int32,
    width: tl.constexpr,
):
    """A thread takes a column through all the tokens, since its taps' gradients are each one chain.
    It holds the inputs that are in the window, and their `shares` of the gradient so far."""
    own = tl.program_id(0) * COLUMNS
    column = own + tl.arange(0, COLUMNS)
    inside, summed = column < columns, column < tl.where(to_taps != 0, columns, 0)
    weights, sums = _taps(taps, column, inside, width), _taps(to_taps, column, summed, width)
    for number in range(count):
        run, before, shares = whole_run(runs, number), (), ()
        for tap in tl.static_range(1 - width, 0):
            pointers, known = _earlier(x, columns, run[2] + tap, run, column)
            before += (tl.load(pointers, known, 0),)
            shares += (tl.load(_earlier(out, columns, run[2] + tap, run, column)[0], known, 0),)
        for first in range(run[2], run[3], AHEAD):
            ahead, left = (row_of(first, run) + AHEAD) * columns + own, run[3] - first - AHEAD
            fetched = (
                prefetch(at(x, tl.float32) + ahead, columns, left, columns - own, COLUMNS),
                prefetch(at(gradient, tl.float32) + ahead, columns, left, columns - own, COLUMNS),
            )
            for position in range(first, tl.minimum(first + AHEAD, run[3])):
                place = (run[0] + position - run[2]).to(tl.int64) * columns + column
                window = before + (tl.load(at(x, tl.float32) + place, inside, 0),)  # noqa: RUF005
                total = _convolved(window, weights)
                sigmoid, slope = (
                    _sigmoid(total),
                    tl.load(at(gradient, tl.float32) + place, inside, 0),
                )
                slope *= sigmoid * (1 + total * (1 - sigmoid))
                more, added = (), ()
                for tap in tl.static_range(width):
                    share = shares[tap] if tap < width - 1 else tl.zeros_like(slope)
                    more += (tl.fma(slope, weights[tap], share),)
                    added += (tl.fma(slope, window[tap], sums[tap]),)
                oldest, wanted = _earlier(out, columns, position + 1 - width, run, column)
                tl.store(oldest, more[0], wanted)
                before, shares, sums = _but_first(window), _but_first(more), added
            retire(fetched, out, run[0])
        for tap in tl.static_range(width - 1):
            pointers, known = _earlier(out, columns, run[3] + (tap + 1 - width), run, column)
            tl.store(pointers, shares[tap], known)
        tl.debug_barrier()
    for tap in tl.static_range(width):
        tl.store(at(to_taps, tl.float32) + column * width + tap, sums[tap], summed)
