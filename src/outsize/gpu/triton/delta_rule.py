"""The gated delta rule and its kin, as in csrc/kernels/delta_rule.h. A program takes a strip of a
head's columns through a run's tokens. Its bits do not depend on the strip's width.

A head's state is its matrix, and then a ring of the records that the matrix has yet to take in.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.delta_inputs import KIMI, MAMBA2
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp
from outsize.gpu.triton.states import LAG, SOURCE, TARGET, open_run, row_of, scattered, stored
from outsize.gpu.triton.strips import (
    AHEAD,
    both,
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
from outsize.gpu.triton.variants import unspecialised


@triton.jit
def _take_in(strip, k, v, decay, strength, rule: tl.constexpr):
    """Also gives the value less what the matrix recalled for its key. KIMI's `decay` is a vector of
    factors, and any other's a logarithm."""
    if rule == KIMI:
        strip = scaled_apart(strip, decay, True)
        recalled = dot(strip, k)
        error = v[0] - recalled[0], v[1] - recalled[1]
    elif rule == MAMBA2:
        strip, error = scaled(strip, exp(decay)), v
    else:
        factor, recalled = exp(decay), dot(strip, k)
        error = tl.fma(recalled[0], -factor, v[0]), tl.fma(recalled[1], -factor, v[1])
        strip = scaled(strip, factor)
    return plus_outer(strip, k, scaled(error, strength)), error


@triton.jit
def _transfer(
    strip, state, side: tl.constexpr, origin, row, column,
    key_dim: tl.constexpr, value_dim: tl.constexpr, aligned: tl.constexpr,
):  # fmt: skip
    """Reads a strip from the source, or writes it to the target."""
    read = ()
    for n in tl.static_range(0, len(strip), 2 if aligned else 1):
        own = row + (n // 4 * 16 + n // 2 % 2)
        place = own * value_dim + column + n % 2
        if aligned:
            pointers = both(stored(state, side, origin, place, key_dim * value_dim))
            if side == TARGET:
                tl.store(pointers, tl.join(strip[n], strip[n + 1]))
            else:
                read += tl.split(tl.load(pointers))
        else:
            inside = (own < key_dim) & (column + n % 2 < value_dim)
            pointers = scattered(state, side, origin + place, inside)
            if side == TARGET:
                tl.store(pointers, strip[n], inside)
            else:
                read += (tl.load(pointers, inside, 0),)
    return read


@triton.jit
def _origin(offset, head, key_dim: tl.constexpr, value_dim: tl.constexpr, size: tl.constexpr):
    return offset + head * (key_dim * value_dim + LAG * (size - key_dim))


@triton.jit
def _slot(origin, position, key_dim: tl.constexpr, value_dim: tl.constexpr, size: tl.constexpr):
    """Where a record lies in the ring, which has all of it but the query."""
    return origin + position % tl.full((), LAG, tl.int32) * (size - key_dim) + key_dim * value_dim


@triton.jit
def _waiting_vector(state, slot, first, row, key_dim: tl.constexpr, kept: tl.constexpr):
    vector = ()
    for start in tl.static_range(0, key_dim, 16):
        for n in tl.static_range(2):
            own = row + (start + n)
            vector += (tl.load(stored(state, SOURCE, slot, first + own, kept), own < key_dim, 0),)
    return vector


@triton.jit
def _take_in_waiting(
    strip, state, slot, row, column,
    key_dim: tl.constexpr, value_dim: tl.constexpr, rule: tl.constexpr, size: tl.constexpr,
):  # fmt: skip
    kept: tl.constexpr = size - key_dim
    k, v, gates = _waiting_vector(state, slot, 0, row, key_dim, kept), (), ()
    for n in tl.static_range(2):
        pointers = stored(state, SOURCE, slot, column + (key_dim + n), kept)
        v += (tl.load(pointers, column + n < value_dim, 0),)
        gates += (tl.load(stored(state, SOURCE, slot, 0 * slot + (key_dim + value_dim + n), kept)),)
    if rule == KIMI:
        decay = _waiting_vector(state, slot, kept - key_dim, row, key_dim, kept)
    else:
        decay = gates[0]
    return _take_in(strip, k, v, decay, gates[1], rule)[0]


@triton.jit
def _keep(
    records, heads, head, run, firm, state, origin,
    key_dim: tl.constexpr, value_dim: tl.constexpr, size: tl.constexpr,
):  # fmt: skip
    """Puts the records from `firm` on in the ring. That may overwrite those that were taken in."""
    kept: tl.constexpr = size - key_dim
    tl.static_assert(kept <= 512)
    i = tl.arange(0, 512)
    for position in range(firm, run[3]):
        slot = _slot(origin, position, key_dim, value_dim, size)
        own = at(records, tl.float32) + (row_of(position, run) * heads + head) * size
        own = tl.where(position < run[2], stored(state, SOURCE, slot, i, kept), own + key_dim + i)
        tl.store(stored(state, TARGET, slot, i, kept), tl.load(own, i < kept), i < kept)


@unspecialised
def keep_records(
    records: tl.int64,
    runs: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    page_table: tl.int64,
    pages: tl.int64,
    page_floats: tl.int32,
    offset: tl.int32,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    size: tl.constexpr,
):
    """It follows a scan whose heads are divided among programs, which all read the ring."""
    run, table, _, firm = open_run(runs, tl.program_id(1), positions, table_starts, page_table)
    head, heads, state = tl.program_id(0), tl.num_programs(0), (table, pages, page_floats)
    origin = _origin(offset, head, key_dim, value_dim, size)
    _keep(records, heads, head, run, firm, state, origin, key_dim, value_dim, size)


@unspecialised
def scan(
    records: tl.int64,
    out: tl.int64,
    skips: tl.int64,
    runs: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    page_table: tl.int64,
    pages: tl.int64,
    page_floats: tl.int32,
    offset: tl.int32,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    rule: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    aligned: tl.constexpr,
    errors: tl.constexpr,
):
    """Writes each token's result, or for the backward pass its `errors`. If it is `aligned`, strips
    are full, a matrix is no larger than a page, and all rows start at multiples of 8 bytes."""
    run, table, taken, firm = open_run(runs, tl.program_id(2), positions, table_starts, page_table)
    head, heads, state = tl.program_id(1), tl.num_programs(1), (table, pages, page_floats)
    origin, start, end = _origin(offset, head, key_dim, value_dim, size), run[2], run[3]
    skip = tl.load(at(skips, tl.float32) + head) if rule == MAMBA2 and not errors else 0.0
    row, column = own_place(width)
    strip, in_batch = zero_strip(row, key_dim), tl.where(table != 0, start, 0)
    if taken > 0:
        strip = _transfer(strip, state, SOURCE, origin, row, column, key_dim, value_dim, aligned)
    # The matrix is stored between the halves. With no state, the first is a branch's trunk.
    low, high = taken, tl.minimum(firm, end)
    for half in range(2):
        for position in range(low, tl.minimum(high, in_batch)):
            slot = _slot(origin, position, key_dim, value_dim, size)
            strip = _take_in_waiting(
                strip, state, slot, row, column, key_dim, value_dim, rule, size
            )
        low = tl.maximum(low, in_batch)
        place, written = row_of(low, run) * heads + head, tl.where(low < start, 0, value_dim)
        record, stride = at(records, tl.float32) + place * size, heads * size
        result = at(out, tl.float32) + place * value_dim
        for first in range(low, high, AHEAD):
            fetched = prefetch(record + stride * AHEAD, stride, high - first - AHEAD, size, size)
            for _ in range(tl.minimum(high - first, AHEAD)):
                k = load_vector(record + key_dim, row, key_dim, aligned)
                v = load_pair(record + 2 * key_dim, column, value_dim, aligned)
                q = load_vector(record, row, key_dim, aligned)
                gates = record + (2 * key_dim + value_dim)
                if rule == KIMI:
                    decay = load_vector(gates + 2, row, key_dim, aligned)
                else:
                    decay = tl.load(gates)
                strip, error = _take_in(strip, k, v, decay, tl.load(gates + 1), rule)
                answer = error if errors else dot(strip, q)
                if rule == MAMBA2 and not errors:
                    answer = tl.fma(v[0], skip, answer[0]), tl.fma(v[1], skip, answer[1])
                store_pair(result, column, tl.where(row == 0, written, 0), answer)
                record += stride
                result += heads * value_dim
            retire((fetched,), out, run[0])
        if (half == 0) & (table != 0) & (firm <= end):
            _transfer(strip, state, TARGET, origin, row, column, key_dim, value_dim, aligned)
        low, high = high, end
    if width >= value_dim:  # noqa: SIM102
        if (table != 0) & (firm < end):
            tl.debug_barrier()
            _keep(records, heads, head, run, firm, state, origin, key_dim, value_dim, size)
