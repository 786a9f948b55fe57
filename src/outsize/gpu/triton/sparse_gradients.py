"""The gradient of sparse attention, with weights made again from their scores.

One kernel sums each token's queries over the entries that it saw, and another each block of entries
over the tokens that saw any of them. That makes the weights twice, but needs no atomics.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.entries import (
    DIMS,
    HEADS,
    entries_at,
    head_rows,
    places_below,
    selection_of,
)
from outsize.gpu.triton.kv_pages import KEYS, quantised, saturated
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import inverse, softmax_exp
from outsize.gpu.triton.sparse_attention import own_heads
from outsize.gpu.triton.states import row_of, whole_run
from outsize.gpu.triton.tiles import F16, Q8, operand
from outsize.gpu.triton.variants import unspecialised


@triton.jit
def _cached(rows, held, first, dim, format: tl.constexpr):
    """[entries, DIMS], as the cache rounds them."""
    column = first + tl.arange(0, DIMS)[None, :]
    x = saturated(tl.load(rows[:, None] + column, held[:, None] & (column < dim), 0), format)
    if format == F16:
        x = x.to(tl.float16).to(tl.float32)
    if format == Q8:
        codes, scales = quantised(tl.reshape(x, (KEYS * DIMS // 32, 32)))
        x = tl.reshape(codes * scales, (KEYS, DIMS))
    return x


@triton.jit
def _products(
    matrix, query, present, dim, rows, held, rows_dim, format: tl.constexpr, kind: tl.constexpr
):
    sums = tl.zeros((HEADS, KEYS), tl.float32)
    for first in range(0, dim, DIMS):
        places, wanted = head_rows(matrix, query, present, first, dim)
        right = operand(tl.trans(_cached(rows, held, first, rows_dim, format)), kind)
        sums = tl.dot(
            operand(tl.load(places, wanted, 0), kind), right, sums, input_precision="ieee"
        )
    return sums


@triton.jit
def _slopes(
    given, dims, query, present, keys, held, format: tl.constexpr, score_kind: tl.constexpr,
    kind: tl.constexpr,
):  # fmt: skip
    """[heads, entries]: the weights, and the gradients of the products that they come from."""
    queries, softmax, gradient, means, scale, heads = given
    key_dim, value_dim, own_dim = dims
    values, rounded = (
        keys + tl.where(own_dim > 0, key_dim, 0),
        tl.where(own_dim > 0, own_dim, key_dim),
    )
    scores = _products(queries, query, present, key_dim, keys, held, key_dim, format, score_kind)
    to_weights = _products(gradient, query, present, value_dim, values, held, rounded, format, kind)
    state = at(softmax, tl.float32) + 2 * query
    largest, total = tl.load(state, present, 0), tl.load(state + 1, present, 1)
    weights = softmax_exp(scores * scale - largest[:, None], score_kind) * inverse(total)[:, None]
    weights = tl.where(present[:, None] & held[None, :], weights, 0)
    mean = tl.load(at(means, tl.float32) + query + query // heads * heads, present, 0)
    return weights, weights * (to_weights - mean[:, None]) * scale


@unspecialised
def sparse_query_gradient(
    queries: tl.int64, softmax: tl.int64, gradient: tl.int64, means: tl.int64, scale: tl.float32,
    heads: tl.int32, group: tl.int32, rows: tl.int64, key_dim: tl.int32, value_dim: tl.int32,
    own_dim: tl.int32, ratio: tl.int32, window: tl.int32, chosen: tl.int64, columns: tl.int32,
    span: tl.int32, runs: tl.int64, numbers: tl.int64, out: tl.int64,
    format: tl.constexpr, score_kind: tl.constexpr, kind: tl.constexpr,
):  # fmt: skip
    """Adds to `out`, for some of the heads of one token and KV head."""
    token = tl.program_id(0)
    query, present, _head = own_heads(heads, group)
    given, dims = (queries, softmax, gradient, means, scale, heads), (key_dim, value_dim, own_dim)
    run = whole_run(runs, tl.load(at(numbers, tl.int32) + token))
    selection, end = selection_of(chosen, columns, span, token), run[2] + token - run[0] + 1
    high = places_below(selection, end // ratio)
    for origin in range(tl.where(window > 0, tl.maximum(0, end - window), 0), high, KEYS):
        place = origin + tl.arange(0, KEYS)
        held = place < high
        row = row_of((entries_at(selection, place, held) + 1) * ratio - 1, run)
        keys = at(rows, tl.float32) + (row * (heads // group) + tl.program_id(1)) * (
            key_dim + own_dim
        )
        _weights, slopes = _slopes(
            given, dims, query, present, keys, held, format, score_kind, kind
        )
        for first in range(0, key_dim, DIMS):
            places, wanted = head_rows(out, query, present, first, key_dim)
            k, sums = _cached(keys, held, first, key_dim, format), tl.load(places, wanted, 0)
            sums = tl.dot(operand(slopes, kind), operand(k, kind), sums, input_precision="ieee")
            tl.store(places, sums, wanted)
        tl.debug_barrier()


@triton.jit
def _spread(out, held, factors, matrix, query, present, dim, kind: tl.constexpr):
    """out += factors.T @ some queries' rows."""
    left = operand(tl.trans(factors), kind)
    for first in range(0, dim, DIMS):
        places, wanted = head_rows(matrix, query, present, first, dim)
        column, right = first + tl.arange(0, DIMS)[None, :], tl.load(places, wanted, 0)
        own, inside = out[:, None] + column, held[:, None] & (column < dim)
        sums = tl.dot(left, operand(right, kind), tl.load(own, inside, 0), input_precision="ieee")
        tl.store(own, sums, inside)
    tl.debug_barrier()


@unspecialised
def sparse_row_gradient(
    queries: tl.int64, softmax: tl.int64, gradient: tl.int64, means: tl.int64, scale: tl.float32,
    heads: tl.int32, group: tl.int32, rows: tl.int64, key_dim: tl.int32, value_dim: tl.int32,
    own_dim: tl.int32, ratio: tl.int32, window: tl.int32, chosen: tl.int64, columns: tl.int32,
    span: tl.int32, runs: tl.int64, heirs: tl.int64, blocks: tl.int64, out: tl.int64,
    format: tl.constexpr, score_kind: tl.constexpr, kind: tl.constexpr,
):  # fmt: skip
    """Adds to `out`, for one KV head. A block is a run's number, and its first entry."""
    given, dims = (queries, softmax, gradient, means, scale, heads), (key_dim, value_dim, own_dim)
    block, kv_head = at(blocks, tl.int32) + 2 * tl.program_id(0), tl.program_id(1)
    number, origin = tl.load(block), tl.load(block + 1)
    own, entry = whole_run(runs, number), origin + tl.arange(0, KEYS)
    last = (entry + 1) * ratio - 1
    offsets = (row_of(last, own) * (heads // group) + kv_head) * (key_dim + own_dim)
    keys, to_keys = at(rows, tl.float32) + offsets, at(out, tl.float32) + offsets
    to_values = to_keys + tl.where(own_dim > 0, key_dim, 0)
    for heir in range(number, tl.load(at(heirs, tl.int32) + number)):
        run = whole_run(runs, heir)
        shared = last < tl.where(heir == number, own[3], run[2])
        end = tl.where(window > 0, tl.minimum(run[3], origin + KEYS + window), run[3])
        for position in range(tl.maximum(run[2], (origin + 1) * ratio - 1), end):
            token = row_of(position, run)
            selection = selection_of(chosen, columns, span, token)
            held = (
                shared & (last <= position) & (last > tl.where(window > 0, position - window, -1))
            )
            held &= places_below(selection, entry + 1) > places_below(selection, entry)
            if tl.max(held.to(tl.int32)) != 0:
                for first in range(0, group, HEADS):
                    within = first + tl.arange(0, HEADS)
                    query, present = token * heads + kv_head * group + within, within < group
                    weights, slopes = _slopes(
                        given, dims, query, present, keys, held, format, score_kind, kind
                    )
                    _spread(to_keys, held, slopes, queries, query, present, key_dim, kind)
                    _spread(to_values, held, weights, gradient, query, present, value_dim, kind)
