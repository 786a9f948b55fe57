"""An exponential race among a row's tokens, in logarithms. Ties go to the lower token."""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import log
from outsize.gpu.triton.rowwise import own_row
from outsize.kernels import draws

GOLDEN, FIRST_FACTOR, SECOND_FACTOR = map(
    tl.constexpr, (draws.GOLDEN, draws.FIRST_FACTOR, draws.SECOND_FACTOR)
)


@triton.jit
def _noise(key, token):
    """-log(u). Winners have u near 1, where fp32 holds only 1 - u well."""
    z = key + (token + 1).to(tl.uint64) * tl.full((), GOLDEN, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((), FIRST_FACTOR, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), SECOND_FACTOR, tl.uint64)
    bits = ((z ^ (z >> 31)) >> 12).to(tl.int64)
    uniform = (bits.to(tl.float32) + 0.5) * 2.220446049250313e-16
    rest = ((0xFFFFFFFFFFFFF - bits).to(tl.float32) + 0.5) * 2.220446049250313e-16
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4))))
    return tl.where(rest < 1 / 64, series, -log(uniform))


@triton.jit
def sample(
    logits: tl.int64,
    logprobs: tl.int64,
    keys: tl.int64,
    factors: tl.int64,
    out: tl.int64,
    columns: tl.int32,
    block: tl.constexpr,
):
    """A factor is one over a temperature, or 0 for the likeliest token."""
    key, factor = tl.load(at(keys, tl.uint64) + tl.program_id(0)), tl.load(own_row(factors, 1))
    best, winners = tl.full((block,), float("-inf"), tl.float32), tl.zeros((block,), tl.int32)
    for first in range(0, columns, block):
        token = first + tl.arange(0, block)
        scores = tl.load(own_row(logits, columns) + token, token < columns, float("-inf"))
        if factor > 0:
            scores = scores * factor - log(_noise(key, token))
        winners, best = (
            tl.where(scores > best, token, winners),
            tl.where(scores > best, scores, best),
        )
    winner = tl.min(tl.where(best == tl.max(best), winners, columns - 1))
    tl.store(own_row(out, 2), winner.to(tl.float32))
    tl.store(own_row(out, 2) + 1, tl.load(own_row(logprobs, columns) + winner))
