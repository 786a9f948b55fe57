"""From GGUF's blocks of evenly spaced codes to tiles, as in csrc/kernels/gguf_blocks.h.

`start` is where a block lies in its panel, and `quarter` which 64 of 256 columns are wanted.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.codes import (
    BITS,
    NIBBLES,
    SPREADER,
    TOP_BITS,
    bit_fields,
    centred,
    dequantise,
    numbers,
    read_f16,
)
from outsize.gpu.triton.lines import (
    one_word,
    read_field,
    read_shared,
    read_words,
    read_words_at,
    sides,
    slots,
    two_words,
)

Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q1_0, Q2_0 = numbers("q4_0 q4_1 q5_0 q5_1 q8_0 q1_0 q2_0")
Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, TQ1_0, TQ2_0 = numbers("q2_k q3_k q4_k q5_k q6_k tq1_0 tq2_0")
EVEN_BYTES = tl.constexpr(0x00FF00FF)


@triton.jit
def _field(words, shift, bits: tl.constexpr):
    """Quads of a field of each byte."""
    return [(word >> shift) & (((1 << bits) - 1) * BITS) for word in words]


@triton.jit
def _two_bits(panels, size, start, quarter):
    """Each 32 bytes hold four groups."""
    words = read_shared(panels, size, start + quarter // 2 * 16, 8)
    return _field(words, quarter % 2 * 4 + 2 * sides(panels), 2)


@triton.jit
def _under(quads, high, place: tl.constexpr):
    """With their `high` bits, which begin at bit `place`."""
    whole = ()
    for i in tl.static_range(8):
        whole += (quads[i] + high[i] * (1 << place),)
    return whole


@triton.jit
def _small_blocks(panels, size, pair, format: tl.constexpr):
    """Of 32 columns each."""
    bits: tl.constexpr = 4 + (format == Q5_0 or format == Q5_1) + 4 * (format == Q8_0)
    fields: tl.constexpr = 1 + (format == Q4_1 or format == Q5_1)
    start, side = pair * (2 * fields + 4 * bits), sides(panels)
    codes = start + 2 * fields
    if bits == 8:
        quads = [word ^ TOP_BITS for word in read_words(panels, size, codes, 16, 8)]
    else:
        quads = bit_fields(read_words(panels, size, codes + 2 * (bits - 4), 2 * bits, 4), 4, 4)
    if bits == 5:
        word, high = read_field(panels, size, codes, 5 * side, 32), ()
        for i in tl.static_range(8):
            high += (quads[i] | (((word >> (4 * i)) & 15) * (16 * SPREADER) & (16 * BITS)),)
        quads = high
    scale = read_f16(panels, size, start, fields * side)
    if fields == 2:
        offset = read_f16(panels, size, start, 2 * side + 1)
    else:
        offset = scale * (-128 if bits == 8 else -16 if bits == 5 else -8)
    return dequantise(quads, (scale,), (offset,))


@triton.jit
def _q2_k(panels, size, start, quarter):
    own = read_field(panels, size, start + 2, quarter, 32) >> (16 * sides(panels))
    step, least = read_f16(panels, size, start, 0), -read_f16(panels, size, start, 1)
    scales = [step * (bits & 15).to(tl.float32) for bits in (own, own >> 8)]
    offsets = [least * (bits & 15).to(tl.float32) for bits in (own >> 4, own >> 12)]
    return dequantise(_two_bits(panels, size, start + 10, quarter), scales, offsets)


@triton.jit
def _q3_k(panels, size, start, quarter):
    side = sides(panels)
    high = _field(read_shared(panels, size, start + 1, 8), 2 * quarter + side, 1)
    quads = _under(_two_bits(panels, size, start + 17, quarter), high, 2)
    low = read_field(panels, size, start + 49, quarter % 2, 32) >> (quarter // 2 * 4)
    top = read_field(panels, size, start + 53, 0, 32) >> (2 * quarter)
    own = ((low & NIBBLES) | ((top << 4) & (48 * BITS))) >> (16 * side)
    step = read_f16(panels, size, start, 0)
    return centred(quads, [step * ((x & 63) - 32).to(tl.float32) for x in (own, own >> 8)], 4)


@triton.jit
def _six_bits(first, rest, quarter, side):
    """The last four groups' lie partly above those of the `first` four."""
    four = tl.where(quarter < 2, first, (rest & NIBBLES) | ((first >> 2) & (48 * BITS)))
    return ((four >> (quarter % 2 * 16 + 8 * side)) & 63).to(tl.float32)


@triton.jit
def _q4_k(panels, size, start, quarter, fifth: tl.constexpr):
    side = sides(panels)
    quads = _field(read_shared(panels, size, start + 8 + 16 * (fifth + quarter), 8), 4 * side, 4)
    if fifth:
        high = _field(read_shared(panels, size, start + 8, 8), 2 * quarter + side, 1)
        quads = _under(quads, high, 4)
    _, scales, minima, rest = read_shared(panels, size, start, 4)
    scale = read_f16(panels, size, start, 0) * _six_bits(scales, rest, quarter, side)
    offset = -read_f16(panels, size, start, 1) * _six_bits(minima, rest >> 4, quarter, side)
    return dequantise(quads, (scale,), (offset,))


@triton.jit
def _q6_k(panels, size, start, quarter):
    low = _field(read_words(panels, size, start + 1 + quarter // 2 * 32, 16, 8), quarter % 2 * 4, 4)
    quads = _under(low, _two_bits(panels, size, start + 65, quarter), 4)
    own = read_field(panels, size, start + 97, quarter, 32) >> (16 * sides(panels))
    step = read_f16(panels, size, start, 0)
    return centred(quads, [step * x.to(tl.int8).to(tl.float32) for x in (own, own >> 8)], 32)


@triton.jit
def _digits(word, power):
    """A byte is a fraction of 256. This is its digit in base 3 that the `power` brings first."""
    even = ((word & EVEN_BYTES) * power & EVEN_BYTES) * 3
    odd = (((word >> 8) & EVEN_BYTES) * power & EVEN_BYTES) * 3
    return ((even >> 8) & 0x00030003) | (odd & 0x03000300)


@triton.jit
def _tq1_0(panels, size, start, quarter):
    """Runs of 8 words, 4 words and one word give all their first digits, and then their next."""
    slot, side = slots(8)
    quad = 16 * quarter + 8 * side + slot
    word = tl.where(quad < 40, slot, tl.where(quad < 60, 8 + slot % 4, 12))
    words = read_words_at(panels, size, start + 1 + 2 * word, tl.int32)
    group, quads = 2 * quarter + sides(panels), ()
    # A byte for each group: the power of its first four quads, and of its last four.
    first, last = [
        (tl.full((), powers, tl.int64) >> (8 * group)).to(tl.int32) & 255
        for powers in (0x510901511B090301, 0x001B03511B090301)
    ]
    for i in tl.static_range(8):
        quads += (_digits(words[i], first if i < 4 else tl.where(last == 0, 3 ** (i % 4), last)),)
    return centred(quads, (read_f16(panels, size, start, 0),), 1)


@triton.jit
def load_gguf_tile(panels, size, block, quarter, format: tl.constexpr):
    if format == Q2_K:
        tile = _q2_k(panels, size, block * 42, quarter)
    elif format == Q3_K:
        tile = _q3_k(panels, size, block * 55, quarter)
    elif format == Q4_K:
        tile = _q4_k(panels, size, block * 72, quarter, 0)
    elif format == Q5_K:
        tile = _q4_k(panels, size, block * 88, quarter, 1)
    elif format == Q6_K:
        tile = _q6_k(panels, size, block * 105, quarter)
    elif format == TQ1_0:
        tile = _tq1_0(panels, size, block * 27, quarter)
    elif format == TQ2_0:
        scale = read_f16(panels, size, block * 33, 0)
        tile = centred(_two_bits(panels, size, block * 33 + 1, quarter), (scale,), 1)
    elif format == Q1_0:
        quads = bit_fields((one_word(panels, size, block * 18 + 1, quarter, 9),), 1, 1)
        scale = read_f16(panels, size, block * 18 + quarter // 2 * 9, 0)
        tile = dequantise(quads, (2 * scale,), (-scale,), 8, 4)
    elif format == Q2_0:
        quads = bit_fields(two_words(panels, size, block * 36 + 1, quarter, 9), 2, 1)
        scale = read_f16(panels, size, block * 36 + quarter * 9, 0)
        tile = dequantise(quads, (scale,), (-scale,), 4, 4)
    else:
        tile = _small_blocks(panels, size, 4 * block + quarter, format)
    return tile
