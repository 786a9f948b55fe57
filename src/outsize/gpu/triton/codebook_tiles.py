"""From GGUF's IQ formats to tiles, as in csrc/kernels/gguf_codebooks.h.

A nibble picks one of a codebook's values. Below four bits, an index first picks a point of a grid,
which gives the nibbles of four or eight columns, all but their signs. A word's low nibbles are its
first four columns. formats/codebooks.py makes the tables.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from outsize.gpu.triton.codes import (
    SPREADER,
    looked_up,
    low_half,
    numbers,
    read_f16,
)
from outsize.gpu.triton.lines import (
    at,
    half_word,
    one_byte,
    one_word,
    read_field,
    read_words,
    sides,
    two_words,
)

IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S = numbers("iq1_s iq1_m iq2_xxs iq2_xs iq2_s")
IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS = numbers("iq3_xxs iq3_s iq4_nl iq4_xs")
NIBBLE_BITS = tl.constexpr(0x11111111)


@triton.jit
def _tile(words, scales, codebook, values: tl.constexpr, run: tl.constexpr = 4):
    """The codebook has 8 or 16 `values`."""
    table = ()
    for i in tl.static_range(values // 4):
        table += (tl.load(at(codebook, tl.int32) + i),)
    return looked_up(words, table, scales, 128, run)


@triton.jit
def _point(codebook, index):
    pointers = at(codebook, tl.int32) + 4 + index
    if is_cuda():  # Triton would spend its pipeline's stages on a load, rather than the weights'.
        point = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1
        )
    else:
        point = tl.load(pointers)
    return point


@triton.jit
def _byte(word, i: tl.constexpr):
    return (word >> (8 * i)) & 255


@triton.jit
def _even_signs(bits):
    """Seven, each to the lowest bit of its column's nibble. The eighth makes their number even."""
    seven = (bits & 127) * SPREADER & NIBBLE_BITS
    return seven | (seven * NIBBLE_BITS & (1 << 28))


@triton.jit
def _eight_signs(bits):
    return ((bits & 127) * SPREADER & NIBBLE_BITS) | ((bits << 21) & (1 << 28))


@triton.jit
def _odd_multiple(step, bits, width: tl.constexpr):
    """A scale, from the lowest `width` of some `bits`."""
    return step * (((bits << 1) & ((2 << width) - 2)) | 1).to(tl.float32)


@triton.jit
def _iq1_s(panels, size, start, quarter, codebook):
    """Each group has 16 more bits: three for each index, three of scale, and the sign."""
    low = one_word(panels, size, start + 1, quarter)
    high = half_word(panels, size, start + 17, quarter)
    signs, words = ((high >> 15) & 1) * (4 * NIBBLE_BITS), ()
    for i in tl.static_range(4):
        words += (_point(codebook, _byte(low, i) | (((high >> (3 * i)) & 7) << 8)) | signs,)
    scale = _odd_multiple(read_f16(panels, size, start, 0) * 0.125, high >> 12, 3)
    return _tile(words, (scale,), codebook, 8)


@triton.jit
def _iq1_m(panels, size, start, quarter, codebook):
    """Each index has a nibble for its high bits and its sign. Each 16 bits of the first two words
    hold four scales, and a quarter of the f16."""
    low, words = one_word(panels, size, start + 4, quarter), ()
    high = half_word(panels, size, start + 20, quarter)
    for i in tl.static_range(4):
        point = _point(codebook, _byte(low, i) | (((high >> (4 * i)) & 7) << 8))
        words += (point + ((high >> (4 * i + 3)) & 1) * (4 * NIBBLE_BITS),)
    first, second = read_field(panels, size, start, 0, 32), read_field(panels, size, start, 1, 32)
    parts = ((first >> 12) & 0x000F000F) | ((second >> 4) & 0x0F000F00)
    step = low_half(parts | (parts >> 12)) * 0.125
    own = tl.where(quarter < 2, first, second) >> (quarter % 2 * 16 + 6 * sides(panels))
    return _tile(words, [_odd_multiple(step, bits, 3) for bits in (own, own >> 3)], codebook, 8)


@triton.jit
def _iq2_xxs(panels, size, start, quarter, codebook):
    """A group is a word of four indices, and a word of their signs and its scale."""
    indices, signs = two_words(panels, size, start + 1, quarter)
    words = ()
    for i in tl.static_range(4):
        words += (_point(codebook, _byte(indices, i)) + 4 * _even_signs(signs >> (7 * i)),)
    scale = _odd_multiple(read_f16(panels, size, start, 0) * 0.125, signs >> 28, 4)
    return _tile(words, (scale,), codebook, 8)


@triton.jit
def _iq2_scales(panels, size, start, place, quarter):
    step = read_f16(panels, size, start, 0) * 0.125
    own = one_byte(panels, size, start + place, quarter)
    return [_odd_multiple(step, bits, 4) for bits in (own, own >> 4)]


@triton.jit
def _iq2_xs(panels, size, start, quarter, codebook):
    """Sixteen bits are an index and its signs."""
    first, second = two_words(panels, size, start + 1, quarter)
    words = [
        _point(codebook, bits & 511) + 4 * _even_signs(bits >> 9)
        for bits in (first, first >> 16, second, second >> 16)
    ]
    return _tile(words, _iq2_scales(panels, size, start, 33, quarter), codebook, 8)


@triton.jit
def _iq2_s(panels, size, start, quarter, codebook):
    """The indices' low bytes, the signs, the indices' high bits, and the scales."""
    low, words = one_word(panels, size, start + 1, quarter), ()
    signs = one_word(panels, size, start + 17, quarter)
    high = one_byte(panels, size, start + 33, quarter)
    for i in tl.static_range(4):
        point = _point(codebook, _byte(low, i) | (((high >> (2 * i)) & 3) << 8))
        words += (point + 4 * _eight_signs(signs >> (8 * i)),)
    return _tile(words, _iq2_scales(panels, size, start, 37, quarter), codebook, 8)


@triton.jit
def _two_points(codebook, low, high, i: tl.constexpr):
    """A group's `i`th eight columns, from its indices' `low` bytes and their ninth bits."""
    first = _byte(low[i // 2], i % 2 * 2) | (((high >> (2 * i)) & 1) << 8)
    second = _byte(low[i // 2], i % 2 * 2 + 1) | (((high >> (2 * i + 1)) & 1) << 8)
    return _point(codebook, first) + 16 * _point(codebook, second)


@triton.jit
def _iq3_xxs(panels, size, start, quarter, codebook):
    """The indices, and then a word of signs and scale for each group. The values are halved."""
    low, words = two_words(panels, size, start + 1, quarter), ()
    signs = one_word(panels, size, start + 33, quarter)
    for i in tl.static_range(4):
        words += (_two_points(codebook, low, 0, i) + 8 * _even_signs(signs >> (7 * i)),)
    scale = _odd_multiple(read_f16(panels, size, start, 0) * 0.5, signs >> 28, 4)
    return _tile(words, (scale,), codebook, 16)


@triton.jit
def _iq3_s(panels, size, start, quarter, codebook):
    """The indices' low bytes, their ninth bits, the signs, and the scales."""
    low, words = two_words(panels, size, start + 1, quarter), ()
    high = one_byte(panels, size, start + 33, quarter)
    signs = one_word(panels, size, start + 37, quarter)
    for i in tl.static_range(4):
        words += (_two_points(codebook, low, high, i) + 8 * _eight_signs(signs >> (8 * i)),)
    own = read_field(panels, size, start + 53, 0, 32) >> (8 * quarter + 4 * sides(panels))
    return _tile(words, (_odd_multiple(read_f16(panels, size, start, 0), own, 4),), codebook, 16)


@triton.jit
def _iq4_nl(panels, size, start, codebook):
    scale = read_f16(panels, size, start, sides(panels))
    return _tile(read_words(panels, size, start + 2, 8, 4), (scale,), codebook, 16, 16)


@triton.jit
def _iq4_xs(panels, size, start, quarter, codebook):
    """Its first word is the f16 and the top two bits of each group's scale."""
    first, low = read_field(panels, size, start, 0, 32), read_field(panels, size, start, 1, 32)
    group = 2 * quarter + sides(panels)
    own = ((low >> (4 * group)) & 15) | ((first >> (12 + 2 * group)) & 48)
    scale = low_half(first) * (own - 32).to(tl.float32)
    words = read_words(panels, size, start + 4 + 16 * quarter, 8, 4)
    return _tile(words, (scale,), codebook, 16, 16)


@triton.jit
def load_codebook_tile(panels, size, block, quarter, codebook, format: tl.constexpr):
    if format == IQ1_S:
        tile = _iq1_s(panels, size, block * 25, quarter, codebook)
    elif format == IQ1_M:
        tile = _iq1_m(panels, size, block * 28, quarter, codebook)
    elif format == IQ2_XXS:
        tile = _iq2_xxs(panels, size, block * 33, quarter, codebook)
    elif format == IQ2_XS:
        tile = _iq2_xs(panels, size, block * 37, quarter, codebook)
    elif format == IQ2_S:
        tile = _iq2_s(panels, size, block * 41, quarter, codebook)
    elif format == IQ3_XXS:
        tile = _iq3_xxs(panels, size, block * 49, quarter, codebook)
    elif format == IQ3_S:
        tile = _iq3_s(panels, size, block * 55, quarter, codebook)
    elif format == IQ4_NL:
        tile = _iq4_nl(panels, size, (4 * block + quarter) * 18, codebook)
    else:
        tile = _iq4_xs(panels, size, block * 68, quarter, codebook)
    return tile
