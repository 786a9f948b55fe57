"""The delta rule's backward pass, as in csrc/kernels/delta_gradient.h: no token's matrix is kept.

Sums over a matrix's rows need strips of its columns, and sums over its columns strips of its rows.
Rows are independent too, once the first kind is known, so the passes are these:

1. `scan` gives each token's error.
2. `scan_back` gives the gradient of the change that the token made, and leaves it in v's place.
3. `scan_back`, `across` the matrix, gives a part of k's gradient.
4. `scan_across` gives the rest of that, q's, and for KIMI the terms of the decays'.
5. `finish_records` gives those of v and of the gates.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.delta_inputs import KIMI, MAMBA2
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp
from outsize.gpu.triton.states import row_of, whole_run
from outsize.gpu.triton.strips import (
    AHEAD,
    dot,
    load_pair,
    load_vector,
    own_place,
    plus_outer,
    prefetch,
    retire,
    scaled,
    scaled_apart,
    store_pair,
    zero_strip,
)

TOKENS = tl.constexpr(32)  # Those that are finished at once.


@triton.jit
def _family(trunks, number):
    """A trunk's run, and the end of its branches'."""
    own = at(trunks, tl.int32) + number
    return tl.load(own), tl.load(own + 1)


@triton.jit
def _token(buffers, place, value_dim: tl.constexpr, size: tl.constexpr):
    """Pointers to one head's record, result's gradient, record's gradient and error."""
    return (
        at(buffers[0], tl.float32) + place * size,
        at(buffers[1], tl.float32) + place * value_dim,
        at(buffers[2], tl.float32) + place * size,
        at(buffers[3], tl.float32) + place * value_dim,
    )


@triton.jit
def _prefetch(
    buffers, place, step, tokens, key_dim: tl.constexpr, value_dim: tl.constexpr,
    size: tl.constexpr, everything,
):  # fmt: skip
    record, slopes, to, error = _token(buffers, place + step * AHEAD, value_dim, size)
    tokens -= AHEAD
    fetched = (
        prefetch(record, step * size, tokens, size, size),
        prefetch(slopes, step * value_dim, tokens, value_dim, value_dim),
    )
    if everything:
        fetched += (
            prefetch(to + key_dim, step * size, tokens, key_dim + value_dim, key_dim + value_dim),
            prefetch(error, step * value_dim, tokens, value_dim, value_dim),
        )
    return fetched


@triton.jit
def _decayed(
    strip, gates, row, column,
    key_dim: tl.constexpr, rule: tl.constexpr, aligned: tl.constexpr, across: tl.constexpr,
):  # fmt: skip
    if rule != KIMI:
        strip = scaled(strip, exp(tl.load(gates)))
    elif across:
        strip = scaled_apart(strip, load_pair(gates + 2, column, key_dim, aligned), False)
    else:
        strip = scaled_apart(strip, load_vector(gates + 2, row, key_dim, aligned), True)
    return strip


@triton.jit
def _step_back(
    strip, token, row, column, key_dim: tl.constexpr, value_dim: tl.constexpr,
    rule: tl.constexpr, aligned: tl.constexpr, across: tl.constexpr,
):  # fmt: skip
    """The strip is of the matrix's gradient."""
    record, slopes, to, error = token
    gates = record + (2 * key_dim + value_dim)
    strength = tl.load(gates + 1)
    if across:
        q = load_pair(record, column, key_dim, aligned)
        k = load_pair(record + key_dim, column, key_dim, aligned)
        to_change = load_vector(to + 2 * key_dim, row, value_dim, aligned)
        strip = plus_outer(strip, load_vector(slopes, row, value_dim, aligned), q)
        to_key = scaled(dot(strip, load_vector(error, row, value_dim, aligned)), strength)
        store_pair(to + key_dim, column, tl.where(row == 0, key_dim, 0), to_key)
        if rule != MAMBA2:
            strip = plus_outer(strip, to_change, scaled(k, -strength))
    else:
        q = load_vector(record, row, key_dim, aligned)
        k = load_vector(record + key_dim, row, key_dim, aligned)
        strip = plus_outer(strip, q, load_pair(slopes, column, value_dim, aligned))
        to_change = dot(strip, k)
        store_pair(to + 2 * key_dim, column, tl.where(row == 0, value_dim, 0), to_change)
        if rule != MAMBA2:
            strip = plus_outer(strip, k, scaled(to_change, -strength))
    return _decayed(strip, gates, row, column, key_dim, rule, aligned, across)


@triton.jit
def scan_back(
    records: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    errors: tl.int64,
    runs: tl.int64,
    trunks: tl.int64,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    rule: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    aligned: tl.constexpr,
    across: tl.constexpr,
):
    """A trunk's branches, and then the trunk. `trunks` has each one's run, and then their end."""
    buffers, head, heads = (records, gradient, out, errors), tl.program_id(1), tl.num_programs(1)
    trunk, last = _family(trunks, tl.program_id(2))
    row, column = own_place(width)
    total = zero_strip(row, value_dim if across else key_dim)
    for number in range(trunk + 1, last + 1):
        first, _, start, end = whole_run(runs, tl.where(number < last, number, trunk))
        strip, place = (), (first + end - start - 1).to(tl.int64) * heads + head
        for n in tl.static_range(len(total)):
            strip += (tl.where(number < last, 0, total[n]),)
        for left in range(end - start, 0, -AHEAD):
            fetched = _prefetch(buffers, place, -heads, left, key_dim, value_dim, size, across)
            for _turn in range(tl.minimum(left, AHEAD)):
                token = _token(buffers, place, value_dim, size)
                strip = _step_back(
                    strip, token, row, column, key_dim, value_dim, rule, aligned, across
                )
                place -= heads
            retire(fetched, out, first)
        sums = ()
        for n in tl.static_range(len(total)):
            sums += (total[n] + strip[n],)
        total = sums


@triton.jit
def scan_across(
    records: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    errors: tl.int64,
    runs: tl.int64,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    rule: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    aligned: tl.constexpr,
):
    """Forwards through a branch's trunk, and then through the run itself."""
    buffers, head, heads = (records, gradient, out, errors), tl.program_id(1), tl.num_programs(1)
    run = whole_run(runs, tl.program_id(2))
    row, column = own_place(width)
    strip = zero_strip(row, value_dim)
    for half in range(2):
        low, high = half * run[2], tl.where(half == 0, run[2], run[3])
        place, written = row_of(low, run) * heads + head, tl.where(row == 0, half * key_dim, 0)
        for first in range(low, high, AHEAD):
            fetched = _prefetch(buffers, place, heads, high - first, key_dim, value_dim, size, True)
            for _ in range(tl.minimum(high - first, AHEAD)):
                record, slopes, to, error = _token(buffers, place, value_dim, size)
                gates = record + (2 * key_dim + value_dim)
                k = load_pair(record + key_dim, column, key_dim, aligned)
                so_far = load_pair(to + key_dim, column, written, False)
                strip = _decayed(strip, gates, row, column, key_dim, rule, aligned, True)
                strength = tl.load(gates + 1)
                if rule != MAMBA2:
                    less = dot(strip, load_vector(to + 2 * key_dim, row, value_dim, aligned))
                    less = scaled(less, strength)
                    to_key = so_far[0] - less[0], so_far[1] - less[1]
                    store_pair(to + key_dim, column, written, to_key)
                error = load_vector(error, row, value_dim, aligned)
                strip = plus_outer(strip, error, scaled(k, strength))
                to_query = dot(strip, load_vector(slopes, row, value_dim, aligned))
                store_pair(to, column, written, to_query)
                if rule == KIMI:
                    q, terms = load_pair(record, column, key_dim, aligned), ()
                    for n in tl.static_range(2):
                        terms += (q[n] * to_query[n] - k[n] * (so_far[n] + less[n]),)
                    store_pair(to + (size - key_dim), column, written, terms)
                place += heads
            retire(fetched, out, run[0])


@triton.jit
def finish_records(
    records: tl.int64,
    gradient: tl.int64,
    out: tl.int64,
    errors: tl.int64,
    runs: tl.int64,
    trunks: tl.int64,
    skips: tl.int64,
    to_skips: tl.int64,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    rule: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
):
    """A decay's gradient is a sum over its token and all `later` ones, branches included. It is
    kept in fp64, since its terms nearly cancel."""
    buffers, head, heads = (records, gradient, out, errors), tl.program_id(0), tl.num_programs(0)
    trunk, last = _family(trunks, tl.program_id(1))
    i, total = tl.arange(0, block)[None, :], tl.zeros((1, block if rule == KIMI else 1), tl.float64)
    for number in range(trunk + 1, last + 1):
        first, _, start, end = whole_run(runs, tl.where(number < last, number, trunk))
        later = tl.where(number < last, 0, total)
        for left in range(end - start, 0, -TOKENS):
            turn = left - 1 - tl.arange(0, TOKENS)
            place, own = (first + turn).to(tl.int64) * heads + head, turn >= 0
            record, slopes, to, error = _token(buffers, place[:, None], value_dim, size)
            keys, values = own[:, None] & (i < key_dim), own[:, None] & (i < value_dim)
            gates = 2 * key_dim + value_dim
            strength = tl.load(record + gates + 1, own[:, None], 0)
            to_change = tl.load(to + 2 * key_dim + i, values, 0)
            to_value, v = to_change * strength, tl.load(record + 2 * key_dim + i, values, 0)
            if rule == KIMI:
                terms = tl.load(to + gates + 2 + i, keys, 0)
            else:
                terms = tl.sum(tl.load(record + i, keys, 0) * tl.load(to + i, keys, 0), 1)
                terms = (terms - tl.sum(v * to_value, 1))[:, None]
            to_strength = tl.sum(to_change * tl.load(error + i, values, 0), 1)
            to_decay = (later + tl.cumsum(terms.to(tl.float64), 0)).to(tl.float32)
            later += tl.sum(terms.to(tl.float64), 0, keep_dims=True)
            if rule == MAMBA2:
                to_result = tl.load(slopes + i, values, 0)
                to_value += tl.load(at(skips, tl.float32) + head) * to_result
                tl.store(at(to_skips, tl.float32) + place, tl.sum(to_result * v, 1), own)
            tl.debug_barrier()
            tl.store(to + 2 * key_dim + i, to_value, values)
            if rule == KIMI:
                tl.store(to + gates + 2 + i, to_decay, keys)
            tl.store(to + gates, 0.0 if rule == KIMI else to_decay, own[:, None])
            tl.store(to + gates + 1, to_strength[:, None], own[:, None])
        total += later
