"""A strip of a head's matrix, held in registers, with sums whose order no layout can change.

Every tensor here has one value for each thread, which leaves Triton no layout to choose. A thread
has two columns, and two of every 16 rows, so the eight that share a column are in one warp. What a
thread has more of is a tuple: a **pair** goes with its columns, a **vector** with its rows, and a
**strip** is a pair for each of those rows.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at

AHEAD = tl.constexpr(8)  # The tokens that are fetched at once, while as many are worked on.


@triton.jit
def own_place(width: tl.constexpr):
    """Each thread's first row, and its first column, for strips of `width` along axis 0."""
    thread = tl.arange(0, 4 * width)
    return thread // 4 % 8 * 2, tl.program_id(0) * width + thread // 32 * 8 + thread % 4 * 2


@triton.jit
def both(pointers):
    """Those that are multiples of 8, each with the next."""
    return tl.multiple_of(pointers[:, None] + tl.arange(0, 2)[None, :], (8, 8))


@triton.jit
def load_pair(floats, place, count, aligned: tl.constexpr):
    """Zeros from `count` on. If `aligned`, there are none, and one load takes both."""
    if aligned:
        first, second = tl.split(tl.load(both(floats + place)))
    else:
        first = tl.load(floats + place, place < count, 0)
        second = tl.load(floats + place + 1, place + 1 < count, 0)
    return first, second


@triton.jit
def store_pair(floats, place, count, pair):
    tl.store(floats + place, pair[0], place < count)
    tl.store(floats + place + 1, pair[1], place + 1 < count)


@triton.jit
def load_vector(floats, row, count: tl.constexpr, aligned: tl.constexpr):
    vector = ()
    for first in tl.static_range(0, count, 16):
        vector += load_pair(floats + first, row, count - first, aligned)
    return vector


@triton.jit
def zero_strip(row, count: tl.constexpr):
    strip, zeros = (), tl.zeros(row.shape, tl.float32)
    for _ in tl.static_range(0, count, 16):
        strip += (zeros, zeros, zeros, zeros)
    return strip


@triton.jit
def scaled(values, factor):
    results = ()
    for n in tl.static_range(len(values)):
        results += (values[n] * factor,)
    return results


@triton.jit
def scaled_apart(strip, factors, by_row: tl.constexpr):
    """By a vector, or else by a pair."""
    results = ()
    for n in tl.static_range(len(strip)):
        results += (strip[n] * factors[n // 2 if by_row else n % 2],)
    return results


@triton.jit
def plus_outer(strip, vector, pair):
    results = ()
    for n in tl.static_range(len(strip)):
        results += (tl.fma(vector[n // 2], pair[n % 2], strip[n]),)
    return results


@triton.jit
def dot(strip, vector):
    """A pair of sums over all the rows: a chain in each thread, and then three exchanges."""
    pair = ()
    for side in tl.static_range(2):
        sums = strip[side] * vector[0]
        for n in tl.static_range(1, len(vector)):
            sums = tl.fma(strip[2 * n + side], vector[n], sums)
        for bit in tl.static_range(2, 5):
            partners = tl.reshape(sums, (sums.shape[0] >> (bit + 1), 2, 1 << bit))
            partners = tl.broadcast_to(tl.sum(partners, 1, keep_dims=True), partners.shape)
            sums = tl.reshape(partners, sums.shape)
        pair += (sums,)
    return pair


@triton.jit
def prefetch(floats, stride, tokens, count, most: tl.constexpr):
    """Brings `count` floats, at `most`, of each of some `tokens` into the L1 cache, by reading one
    in eight. Give the result to `retire`, once there has been time for it to arrive."""
    each: tl.constexpr = 64 if most > 256 else 32 if most > 128 else 16 if most > 32 else 4
    i = tl.arange(0, AHEAD * each)
    token, place = i // each, tl.minimum(i % each * 8, count - 1)
    return tl.load(floats + token * stride + place, token < tokens, 0)


@triton.jit
def retire(fetched, address, row):
    """Stores that never happen, since no `row` is negative. The compiler cannot know that, and
    would otherwise drop the loads."""
    for n in tl.static_range(len(fetched)):
        zeros = tl.zeros(fetched[n].shape, tl.int32)
        tl.store(at(address, tl.float32) + zeros, fetched[n], row + zeros < 0)
