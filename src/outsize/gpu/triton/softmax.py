"""Log-probabilities over a vocabulary. A row is spread over programs, in parts of one size."""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp, log
from outsize.gpu.triton.variants import unspecialised

PART = tl.constexpr(2048)
_LOWEST = tl.constexpr(-3e38)  # It stands in for a peak of -inf, which could not be subtracted.


@triton.jit
def _own_part(columns):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = part * PART + tl.arange(0, PART)
    return row * columns + column, column < columns


@triton.jit
def _own_sums(sums):
    return at(sums, tl.float32) + 2 * tl.program_id(0).to(tl.int64) * tl.num_programs(1)


@unspecialised
def softmax_sums(x: tl.int64, sums: tl.int64, columns: tl.int32):
    """A part's largest value, and the sum of its exponentials over that one's."""
    places, inside = _own_part(columns)
    values = tl.load(at(x, tl.float32) + places, inside, float("-inf"))
    peak, own = tl.maximum(tl.max(values), _LOWEST), _own_sums(sums) + 2 * tl.program_id(1)
    tl.store(own, peak)
    tl.store(own + 1, tl.sum(exp(values - peak)))


@unspecialised
def log_softmax(x: tl.int64, sums: tl.int64, out: tl.int64, columns: tl.int32, parts: tl.constexpr):
    """Each program merges the row's sums for itself, in the same order. `out` may be `x`."""
    places, inside = _own_part(columns)
    values, part = tl.load(at(x, tl.float32) + places, inside, 0), tl.arange(0, parts)
    peaks = tl.load(_own_sums(sums) + 2 * part, part < tl.num_programs(1), _LOWEST)
    totals = tl.load(_own_sums(sums) + 2 * part + 1, part < tl.num_programs(1), 0)
    largest = tl.max(peaks)
    total = tl.sum(totals * exp(peaks - largest))
    log_total = tl.where(total > 0, log(total), float("nan"))
    tl.store(at(out, tl.float32) + places, values - largest - log_total, inside)
