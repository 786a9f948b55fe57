"""The gradient of attention, with weights made again from their scores (Dao et al., 2022).

One kernel sums each block of queries over the keys that it sees, and another each block of keys
over the queries that see it. That makes the weights twice, but needs no atomics.

A block's record holds its first position, its trunk's first block and end if it is in a branch, and
the first and the end both of the blocks of its segment that it sees and of the blocks that see it.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.attention import DIMS, relative_bias
from outsize.gpu.triton.gradients import TOKENS, block_tokens
from outsize.gpu.triton.kv_pages import quantised, saturated
from outsize.gpu.triton.lines import aligned_at, at
from outsize.gpu.triton.portable import exp, inverse, softmax_exp
from outsize.gpu.triton.tiles import F16, Q8, only_if, operand

RECORD = tl.constexpr(7)


@triton.jit
def _load(matrix, row, present, dim, size):
    places = aligned_at(matrix, tl.float32) + row[:, None] * size + dim[None, :]
    return tl.load(places, present[:, None] & (dim < size)[None, :], 0)


@triton.jit
def _store(matrix, row, present, dim, size, values):
    places = at(matrix, tl.float32) + row[:, None] * size + dim[None, :]
    tl.store(places, values, present[:, None] & (dim < size)[None, :])


@triton.jit
def _cached(matrix, row, present, dim, size, format: tl.constexpr):
    """Keys or values, as the cache rounds them."""
    x = saturated(_load(matrix, row, present, dim, size), format)
    if format == F16:
        x = x.to(tl.float16).to(tl.float32)
    if format == Q8:
        codes, scales = quantised(tl.reshape(x, (x.shape[0] * x.shape[1] // 32, 32)))
        x = tl.reshape(codes * scales, x.shape)
    return x


@triton.jit
def _product(
    left, rows, present, right, keys, held, size, format: tl.constexpr, kind: tl.constexpr
):
    sums = tl.zeros((TOKENS, TOKENS), tl.float32)
    for first in range(0, size, DIMS):
        dim = first + tl.arange(0, DIMS)
        a = operand(_load(left, rows, present, dim, size), kind)
        b = operand(tl.trans(_cached(right, keys, held, dim, size, format)), kind)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@triton.jit
def _distance(records, query_block, key_block):
    """From the first key to the first query."""
    firsts = at(records, tl.int32)
    return tl.load(firsts + RECORD * query_block) - tl.load(firsts + RECORD * key_block)


@triton.jit
def attention_means(
    out: tl.int64,
    gradient: tl.int64,
    softmax: tl.int64,
    softmax_stride: tl.int32,
    sinks: tl.int64,
    means: tl.int64,
    value_dim: tl.int32,
    to_sinks: tl.int64,
):
    """For each token: the mean gradient of each head's weights, and then each sink's gradient. With
    `to_sinks`, each query has a sink of its own, and that is where its gradient goes."""
    token, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, products = token * heads + head, tl.zeros((DIMS,), tl.float32)
    for first in range(0, value_dim, DIMS):
        dim = first + tl.arange(0, DIMS)
        slopes = tl.load(at(gradient, tl.float32) + row * value_dim + dim, dim < value_dim, 0)
        products += slopes * tl.load(
            at(out, tl.float32) + row * value_dim + dim, dim < value_dim, 0
        )
    mean, result = tl.sum(products), at(means, tl.float32) + 2 * token * heads + head
    tl.store(result, mean)
    if sinks != 0:
        state = at(softmax, tl.float32) + row * softmax_stride
        sink = tl.load(at(sinks, tl.float32) + tl.where(to_sinks != 0, row, head))
        slope = -mean * tl.div_rn(exp(sink - tl.load(state)), tl.load(state + 1))
        tl.store(result + heads, slope)
        tl.store(at(to_sinks, tl.float32) + row, slope, to_sinks != 0)


@triton.jit
def attention_gradient(
    q: tl.int64,
    k: tl.int64,
    v: tl.int64,
    softmax: tl.int64,
    softmax_stride: tl.int32,
    gradient: tl.int64,
    means: tl.int64,
    to_q: tl.int64,
    to_k: tl.int64,
    to_v: tl.int64,
    blocks: tl.int64,
    records: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    last_seen: tl.int64,
    relative: tl.int64,
    to_relative: tl.int64,
    extent: tl.int32,
    format: tl.constexpr,
    score_kind: tl.constexpr,
    kind: tl.constexpr,
    width: tl.constexpr,
    of_keys: tl.constexpr,
    biased: tl.constexpr,
):
    """A program takes a block, a head of its queries or else `of_keys`, and `width` columns."""
    own, own_head = tl.program_id(0), tl.program_id(1)
    record, dim = (
        at(records, tl.int32) + RECORD * own,
        tl.program_id(2) * width + tl.arange(0, width),
    )
    sums, value_sums = tl.zeros((TOKENS, width), tl.float32), tl.zeros((TOKENS, width), tl.float32)
    trunk = tl.load(record + 2) - tl.load(record + 1)
    first = tl.load(record + (5 if of_keys else 3))
    turns = trunk + tl.load(record + 4) - first
    if of_keys:
        turns = (tl.load(record + 6) - first) * group
    for turn in range(turns):
        if of_keys:
            query_block, key_block, head = (
                first + turn // group,
                own,
                own_head * group + turn % group,
            )
        else:
            key_block = tl.where(turn < trunk, tl.load(record + 1) + turn, first + turn - trunk)
            query_block, head = own, own_head
        distance = _distance(records, query_block, key_block)
        if (window == 0) | (distance < window + TOKENS):
            token, present = block_tokens(blocks, query_block)
            key, held = block_tokens(blocks, key_block)
            rows, keys = token * heads + head, key * (heads // group) + head // group
            ahead = distance + tl.arange(0, TOKENS)[:, None] - tl.arange(0, TOKENS)[None, :]
            position = tl.load(at(records, tl.int32) + RECORD * query_block) + tl.arange(0, TOKENS)
            last = tl.load(at(last_seen, tl.int32) + token, only_if(last_seen != 0, present), 0)
            seen = ahead >= tl.minimum(0, tl.where(last_seen != 0, position - last, 0))[:, None]
            seen &= ahead < tl.where(window > 0, window, 1 << 30)
            seen &= present[:, None] & held[None, :]
            state = at(softmax, tl.float32) + rows * softmax_stride
            scores = _product(q, rows, present, k, keys, held, key_dim, format, score_kind) * scale
            if biased:
                places, has_bias = relative_bias(relative, rows, ahead, extent)
                scores += tl.load(places, has_bias & seen, 0)
            scores = tl.where(seen, scores - tl.load(state, present, 0)[:, None], float("-inf"))
            weights = (
                softmax_exp(scores, score_kind) * inverse(tl.load(state + 1, present, 1))[:, None]
            )
            slopes = _product(gradient, rows, present, v, keys, held, value_dim, format, kind)
            slopes -= tl.load(at(means, tl.float32) + 2 * token * heads + head, present, 0)[:, None]
            if biased and not of_keys:
                places, has_bias = relative_bias(to_relative, rows, ahead, extent)
                tl.store(places, slopes * weights, only_if(tl.program_id(2) == 0, has_bias & seen))
            slopes *= weights * scale
            if of_keys:
                x = operand(_load(q, rows, present, dim, key_dim), kind)
                sums = tl.dot(operand(tl.trans(slopes), kind), x, sums, input_precision="ieee")
                x = operand(_load(gradient, rows, present, dim, value_dim), kind)
                across = operand(tl.trans(weights), kind)
                value_sums = tl.dot(across, x, value_sums, input_precision="ieee")
            else:
                x = operand(_cached(k, keys, held, dim, key_dim, format), kind)
                sums = tl.dot(operand(slopes, kind), x, sums, input_precision="ieee")
    token, present = block_tokens(blocks, own)
    rows = token * tl.num_programs(1) + own_head
    if of_keys:
        _store(to_k, rows, present, dim, key_dim, sums)
        _store(to_v, rows, present, dim, value_dim, value_sums)
    else:
        _store(to_q, rows, present, dim, key_dim, sums)
