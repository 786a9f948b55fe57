"""Chooses each token's experts, and groups the choices by expert, as csrc/routing.cpp does."""

import triton
import triton.language as tl

from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp, sigmoid, softplus
from outsize.gpu.triton.tiles import only_if
from outsize.gpu.triton.variants import unspecialised

SCANNED = tl.constexpr(2048)


@triton.jit
def _ranks(x):
    """Integers in the order of the floats, with NaN below all."""
    bits = (x + 0.0).to(tl.int32, bitcast=True)
    return tl.where(x == x, bits ^ ((bits >> 31) & 0x7FFFFFFF), -0x7FFFFFFF)


@triton.jit
def _best(ranks, free, place):
    """The highest that is `free`. Ties go to the lower place."""
    ranks = tl.where(free, ranks, -0x7FFFFFFF - 1)
    return tl.min(tl.where(free & (ranks == tl.max(ranks)), place, ranks.shape[0]))


@triton.jit
def _in_best_groups(scores, expert, experts, groups: tl.constexpr, kept: tl.constexpr):
    """Which experts are in the `kept` groups whose two best add up highest."""
    group, ranks = expert // (experts // groups), _ranks(scores)
    merits = tl.zeros(scores.shape, tl.float32)
    for number in range(groups):
        own = group == number
        first = _best(ranks, own, expert)
        pair = (expert == first) | (expert == _best(ranks, own & (expert != first), expert))
        merits = tl.where(own, tl.sum(tl.where(pair, scores, 0)), merits)
    free, ranks = expert < experts, _ranks(merits)
    for _ in range(kept):
        free &= group != _best(ranks, free, expert) // (experts // groups)
    return ~free


@triton.jit
def _score(x, root_softplus: tl.constexpr):
    return tl.sqrt_rn(softplus(x)) if root_softplus else sigmoid(x)


@unspecialised
def route(
    logits: tl.int64, per_expert: tl.int64, weights: tl.int64, chosen: tl.int64, places: tl.int64,
    sources: tl.int64, tiles: tl.int64, scale: tl.float32,
    experts: tl.constexpr, top_k: tl.constexpr, normalise: tl.constexpr, groups: tl.constexpr,
    kept: tl.constexpr, root_softplus: tl.constexpr, hashed: tl.constexpr, block: tl.constexpr,
    choices: tl.constexpr,
):  # fmt: skip
    """For one token. Unless `tiles` is 0, each choice is also made a tile of its own."""
    await_inputs()
    token, expert, turn = tl.program_id(0), tl.arange(0, block), tl.arange(0, choices)
    row = at(logits, tl.float32) + token.to(tl.int64) * (experts + top_k if hashed else experts)
    vector, free = at(per_expert, tl.float32), expert < experts
    x = tl.load(row + expert, free, float("-inf"))
    if groups:
        merits = _score(x, root_softplus) + tl.load(
            vector + expert, only_if(per_expert != 0, free), 0
        )
        if kept < groups:
            allowed = _in_best_groups(merits, expert, experts, groups, kept)
            merits = tl.where(allowed, merits, float("-inf"))
    else:
        merits = x
    ranks, picks = _ranks(merits), tl.zeros((choices,), tl.int32)
    if hashed:
        given = tl.load(row + experts + turn, turn < top_k, 0)
        picks = tl.where((given >= 0) & (given < experts), given, 0).to(tl.int32)
    else:
        for number in tl.static_range(top_k):
            best = _best(ranks, free, expert)
            free, picks = free & (expert != best), tl.where(turn == number, best, picks)

    own = tl.load(row + picks)
    if groups:
        scores = _score(own, root_softplus)
    else:
        scores = tl.div_rn(exp(own - tl.max(x)), tl.sum(exp(x - tl.max(x))))
    if normalise:
        total = tl.sum(tl.where(turn < top_k, scores, 0))
        scores = tl.div_rn(scores, total + 1e-20 if groups else total)
    if not groups:
        scores *= tl.load(vector + picks, only_if(per_expert != 0, turn < top_k), 1)
    choice, wanted = token * top_k + turn, turn < top_k
    tl.store(at(weights, tl.float32) + choice, scores * scale, wanted)
    tl.store(at(chosen, tl.int32) + choice, picks, wanted)
    if tiles != 0:
        tl.store(at(places, tl.int32) + choice, choice, wanted)
        tl.store(at(sources, tl.int32) + choice, token + 0 * turn, wanted)
        record = at(tiles, tl.int32) + 3 * choice
        tl.store(record, picks, wanted)
        tl.store(record + 1, choice, wanted)
        tl.store(record + 2, choice + 1, wanted)


@unspecialised
def group(
    chosen: tl.int64, places: tl.int64, sources: tl.int64, tiles: tl.int64, count: tl.int32,
    top_k: tl.int32, tile_tokens: tl.int32, is_sparse: tl.int32,
):  # fmt: skip
    """For one expert, among `count` choices. Its first tile follows from its first grouped row
    alone, so no program waits for another, and the tiles that it does not need are left empty."""
    await_inputs()
    expert, lanes = tl.program_id(0), tl.arange(0, SCANNED)
    earlier = tl.zeros((SCANNED,), tl.int32)
    for first in range(0, count, SCANNED):
        picks = tl.load(at(chosen, tl.int32) + first + lanes, first + lanes < count, 1 << 30)
        earlier += (picks < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, count, SCANNED):
        choice = first + lanes
        own = tl.load(at(chosen, tl.int32) + choice, choice < count, -1) == expert
        place = end + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(at(places, tl.int32) + choice, place, own)
        tl.store(at(sources, tl.int32) + place, choice // top_k, own)
        end += tl.sum(own.to(tl.int32))
    low = tl.where(is_sparse != 0, start, start // tile_tokens + expert)
    high = tl.where(is_sparse != 0, end, end // tile_tokens + expert + 1)
    for base in range(low, high, 128):
        tile = base + tl.arange(0, 128)
        record, row = at(tiles, tl.int32) + 3 * tile, start + (tile - low) * tile_tokens
        tl.store(record, expert + 0 * tile, tile < high)
        tl.store(record + 1, row, tile < high)
        tl.store(record + 2, tl.minimum(row + tile_tokens, end), tile < high)
