"""The gated delta rule, as in csrc/kernels/delta_rule.h. A program holds one head's matrix."""

import triton
import triton.language as tl

from outsize.gpu.triton.convolution import LAG, open_run, row_of, stored
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp, inverse, log
from outsize.gpu.triton.tiles import only_if

# What a forward scan writes: results, or the first or the last part of the records' gradients.
RESULTS, ERRORS, QUERIES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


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
def delta_inputs(
    qkv: tl.int64,
    a: tl.int64,
    b: tl.int64,
    records: tl.int64,
    to_qkv: tl.int64,
    to_a: tl.int64,
    to_b: tl.int64,
    to_rates: tl.int64,
    rates: tl.int64,
    biases: tl.int64,
    key_heads: tl.int32,
    heads: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    block: tl.constexpr,
    backward: tl.constexpr,
):
    """For one token and key head. Going `backward`, `records` are their gradients."""
    token, key_head, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, block)
    group, size = heads // key_heads, 2 * key_dim + value_dim + 2
    row = token * (2 * key_heads * key_dim + heads * value_dim)
    record = at(records, tl.float32) + (token * heads + key_head * group) * size
    for side in tl.static_range(2):
        own = row + (side * key_heads + key_head) * key_dim + i
        x = tl.load(at(qkv, tl.float32) + own, i < key_dim, 0)
        scale = inverse(tl.sqrt_rn(tl.sum(x * x) + 1e-6))
        factor = scale if side else tl.div_rn(scale, tl.sqrt_rn(key_dim.to(tl.float32)))
        slopes = tl.zeros((block,), tl.float32)
        for turn in range(group):
            if backward:
                slopes += tl.load(record + turn * size + side * key_dim + i, i < key_dim, 0)
            else:
                tl.store(record + turn * size + side * key_dim + i, x * factor, i < key_dim)
        if backward:
            slopes = (slopes - x * (tl.sum(slopes * x) * scale * scale)) * factor
            tl.store(at(to_qkv, tl.float32) + own, slopes, i < key_dim)
    for turn in range(group):
        head = key_head * group + turn
        place, values = token * heads + head, record + turn * size + 2 * key_dim
        rate, argument, decay, strength = _gates(a, b, rates, biases, place, head)
        at_values, inside = row + 2 * key_heads * key_dim + head * value_dim + i, i < value_dim
        if backward:
            tl.store(at(to_qkv, tl.float32) + at_values, tl.load(values + i, inside, 0), inside)
            slope, to_strength = tl.load(values + value_dim), tl.load(values + value_dim + 1)
            tl.store(at(to_a, tl.float32) + place, -slope * rate * _sigmoid(argument))
            tl.store(at(to_b, tl.float32) + place, to_strength * strength * (1 - strength))
            tl.store(at(to_rates, tl.float32) + place, slope * decay)
        else:
            tl.store(values + i, tl.load(at(qkv, tl.float32) + at_values, inside, 0), inside)
            tl.store(values + value_dim, decay)
            tl.store(values + value_dim + 1, strength)


@triton.jit
def _field(record, slot, places, inside, in_ring, is_kept, pages, page_floats, table):
    """Part of a record, from the batch or from the ring. If it `is_kept`, it goes to the ring."""
    old, kept = only_if(in_ring, inside), only_if(is_kept, inside)
    values = tl.load(stored(pages, page_floats, table, slot + places, old, 0), old, 0)
    values = tl.where(old, values, tl.load(record + places, inside & ~old, 0))
    tl.store(stored(pages, page_floats, table, slot + places, kept, 1), values, kept)
    return values


@triton.jit
def scan(
    records: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    heads: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    runs: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    page_table: tl.int64,
    pages: tl.int64,
    page_floats: tl.int32,
    offset: tl.int32,
    block: tl.constexpr,
    writes: tl.constexpr,
):
    first, trunk, start, end, table, taken, firm = open_run(
        runs, tl.program_id(0), positions, table_starts, page_table
    )
    head, i, both = tl.program_id(1), tl.arange(0, block), tl.arange(0, 2)
    kept, keys, values = key_dim + value_dim + 2, i < key_dim, i < value_dim
    origin = offset + head * (key_dim * value_dim + LAG * kept)
    places, inside = origin + i[:, None] * value_dim + i[None, :], keys[:, None] & values[None, :]
    known = only_if(taken > 0, inside)
    matrix = tl.load(stored(pages, page_floats, table, places, known, 0), known, 0)
    for position in range(taken, end):
        if position == firm:
            tl.store(stored(pages, page_floats, table, places, inside, 1), matrix, inside)
        place = row_of(position, first, trunk, start) * heads + head
        record = at(records, tl.float32) + place * (key_dim + kept) + key_dim
        slot = origin + key_dim * value_dim + (position + 0 * head) % LAG * kept
        where = (table != 0) & (position < start), position >= firm, pages, page_floats, table
        k = _field(record, slot, i, keys, where[0], where[1], pages, page_floats, table)
        v = _field(record, slot, key_dim + i, values, where[0], where[1], pages, page_floats, table)
        gates = _field(
            record, slot, kept - 2 + both, both < 2, where[0], where[1], pages, page_floats, table
        )
        decay, strength = tl.split(gates)
        matrix *= exp(decay)
        error = v - tl.sum(matrix * k[:, None], 0)
        own, to = only_if(position >= start, i >= 0), at(out, tl.float32) + place * (key_dim + kept)
        if writes == QUERIES:
            to_value = tl.load(to + 2 * key_dim + i, own & values, 0)
            to_key = tl.load(to + key_dim + i, own & keys, 0) - tl.sum(
                matrix * to_value[None, :], 1
            )
            tl.store(to + key_dim + i, to_key, own & keys)
        matrix += k[:, None] * (error * strength)[None, :]
        result = tl.sum(matrix * tl.load(record - key_dim + i, own & keys, 0)[:, None], 0)
        if writes == RESULTS:
            tl.store(at(out, tl.float32) + place * value_dim + i, result, own & values)
        else:
            slopes = tl.load(at(gradient, tl.float32) + place * value_dim + i, own & values, 0)
            if writes == ERRORS:
                tl.store(to + 2 * key_dim + i, error, own & values)
                tl.store(to + key_dim + kept - 2, tl.sum(result * slopes), position >= start)
            else:
                tl.store(to + i, tl.sum(matrix * slopes[None, :], 1), own & keys)
    if end == firm:
        tl.store(stored(pages, page_floats, table, places, inside, 1), matrix, inside)


@triton.jit
def _back(records, gradient, out, heads, key_dim, value_dim, run, slopes, later, i):
    keys, values, size = i < key_dim, i < value_dim, 2 * key_dim + value_dim + 2
    first, end = tl.load(run), tl.load(run + 1)
    for turn in range(end - first):
        place = (end - 1 - turn).to(tl.int64) * heads + tl.program_id(1)
        record, to = at(records, tl.float32) + place * size, at(out, tl.float32) + place * size
        q, k = tl.load(record + i, keys, 0), tl.load(record + key_dim + i, keys, 0)
        v, error = (
            tl.load(record + 2 * key_dim + i, values, 0),
            tl.load(to + 2 * key_dim + i, values, 0),
        )
        decay, strength = exp(tl.load(record + size - 2)), tl.load(record + size - 1)
        own = tl.load(at(gradient, tl.float32) + place * value_dim + i, values, 0)
        slopes += q[:, None] * own[None, :]
        to_change = tl.sum(slopes * k[:, None], 0)
        later += (tl.load(to + size - 2) - strength * tl.sum(to_change * v)).to(tl.float64)
        tl.debug_barrier()
        tl.store(to + key_dim + i, tl.sum(slopes * error[None, :], 1) * strength, keys)
        tl.store(to + 2 * key_dim + i, to_change * strength, values)
        tl.store(to + size - 2, later.to(tl.float32))
        tl.store(to + size - 1, tl.sum(to_change * error))
        slopes = (slopes - k[:, None] * (to_change * strength)[None, :]) * decay
    return slopes, later


@triton.jit
def scan_back(
    records: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    heads: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    runs: tl.int64,
    trunks: tl.int64,
    block: tl.constexpr,
):
    """A trunk's branches, and then the trunk. `trunks` has each one's run, and then their end."""
    i, own = tl.arange(0, block), at(trunks, tl.int32) + tl.program_id(0)
    nothing, zero = tl.zeros((block, block), tl.float32), tl.full((), 0, tl.float64)
    total, later, trunk = nothing, zero, tl.load(own)
    for number in range(trunk + 1, tl.load(own + 1)):
        run = at(runs, tl.int32) + 4 * number
        slopes, share = _back(
            records, gradient, out, heads, key_dim, value_dim, run, nothing, zero, i
        )
        total += slopes
        later += share
    run = at(runs, tl.int32) + 4 * trunk
    _back(records, gradient, out, heads, key_dim, value_dim, run, total, later, i)
