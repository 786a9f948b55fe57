"""An indexer, as in csrc/kernels/indexer.h. One kernel scores some entries, and a second merges
them into each token's best. Its row of `scores` has those of its choices, and then the new."""

import triton
import triton.language as tl

from outsize.gpu.triton.entries import DIMS, HEADS, head_rows, paged_rows
from outsize.gpu.triton.kv_pages import KEYS, read_values, saturated
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.tiles import F32, only_if, operand
from outsize.gpu.triton.variants import unspecialised

_TILE = tl.constexpr(1024)


@triton.jit
def _fresh(positions, token, ratio, top_k, low, high):
    """How many entries it sees, and how many from `low` to `high` it has to score."""
    visible = (tl.load(at(positions, tl.int32) + token) + 1) // ratio
    return visible, tl.where(visible > top_k, tl.minimum(visible, high) - low, 0)


@unspecialised
def score_entries(
    queries: tl.int64, weights: tl.int64, scores: tl.int64, stride: tl.int32, heads: tl.int32,
    dim: tl.int32, top_k: tl.int32, low: tl.int32, high: tl.int32,
    positions: tl.int64, table_starts: tl.int64, table: tl.int64, cache: tl.int64,
    page_stride: tl.int32, row_bytes: tl.int32, ratio: tl.int32,
    format: tl.constexpr, kind: tl.constexpr,
):  # fmt: skip
    """A token's programs take turns on its blocks of entries."""
    token, pages = tl.program_id(0), (table_starts, table, cache, page_stride, row_bytes, ratio)
    _, count = _fresh(positions, token, ratio, top_k, low, high)
    own = at(scores, tl.float32) + token.to(tl.int64) * stride + tl.minimum(top_k, low)
    for origin in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        place = origin + tl.arange(0, KEYS)
        held, sums = place < count, tl.zeros((HEADS, KEYS), tl.float32)
        rows = paged_rows(pages, token, 0, low + place, held)
        for first_head in range(0, heads, HEADS):
            head = first_head + tl.arange(0, HEADS)
            query, present = token.to(tl.int64) * heads + head, head < heads
            products = tl.zeros((HEADS, KEYS), tl.float32)
            for first in range(0, dim, DIMS):
                places, wanted = head_rows(queries, query, present, first, dim)
                q = operand(tl.load(places, wanted, 0), kind)
                k = operand(tl.trans(read_values(rows, held, first, DIMS, dim, format)), kind)
                products = tl.dot(q, k, products, input_precision="ieee")
            weight = tl.load(at(weights, tl.float32) + query, only_if(weights != 0, present), 1)
            sums += weight[:, None] * tl.maximum(products, 0.0)
        # The heads are added in one order, whatever the layout that the compiler picks.
        for level in tl.static_range(4):
            even, odd = tl.split(tl.permute(tl.reshape(sums, (8 >> level, 2, KEYS)), (0, 2, 1)))
            sums = even + odd
        tl.store(own + place, saturated(tl.reshape(sums, (KEYS,)), F32), held)


@triton.jit
def _ranks(scores, place, count):
    """Integers from 1 up in the order of the scores, and 0 beyond their end."""
    values = tl.load(scores + place, place < count, 0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(place < count, tl.where(bits < 0, ~bits, bits + 2147483648), 0)


@triton.jit
def _reaching(scores, count, rank):
    reached = tl.zeros((_TILE,), tl.int32)
    for origin in range(0, count, _TILE):
        reached += (_ranks(scores, origin + tl.arange(0, _TILE), count) >= rank).to(tl.int32)
    return tl.sum(reached)


@unspecialised
def keep_best(
    chosen: tl.int64, columns: tl.int32, scores: tl.int64, stride: tl.int32, top_k: tl.int32,
    low: tl.int32, high: tl.int32, is_first: tl.int32, positions: tl.int64, ratio: tl.int32,
):  # fmt: skip
    """For one token. It finds the rank of its last choice bit by bit."""
    token, kept = tl.program_id(0), tl.minimum(top_k, low)
    visible, fresh = _fresh(positions, token, ratio, top_k, low, high)
    choices = at(chosen, tl.float32) + token.to(tl.int64) * columns
    own, count = at(scores, tl.float32) + token.to(tl.int64) * stride, kept + fresh
    if is_first != 0:
        taken = tl.minimum(top_k, visible)
        for origin in range(0, columns, _TILE):
            place = origin + tl.arange(0, _TILE)
            rest = tl.where(only_if(columns > top_k, place == taken), visible, -1)
            first = tl.where(place < taken, place, rest).to(tl.float32)
            tl.store(choices + place, first, place < columns)
        tl.debug_barrier()
    if (fresh > 0) & (count > top_k):
        cut, bit = token.to(tl.int64) * 0, token.to(tl.int64) * 0 + 2147483648
        while bit > 0:
            cut = tl.where(_reaching(own, count, cut | bit) >= top_k, cut | bit, cut)
            bit //= 2
        ties, done = top_k - _reaching(own, count, cut + 1), 0 * count
        for origin in range(0, count, _TILE):
            place = origin + tl.arange(0, _TILE)
            rank, score = _ranks(own, place, count), tl.load(own + place, place < count, 0)
            old = tl.load(choices + place, place < kept, 0)
            entry = tl.where(place < kept, old, (low + place - kept).to(tl.float32))
            tied = (rank == cut).to(tl.int32)
            stays = (rank > cut) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
            to = done + tl.cumsum(stays.to(tl.int32), 0) - 1
            tl.debug_barrier()  # They move up within the row.
            tl.store(own + to, score, stays)
            tl.store(choices + to, entry, stays)
            ties -= tl.sum(tied)
            done += tl.sum(stays.to(tl.int32))
