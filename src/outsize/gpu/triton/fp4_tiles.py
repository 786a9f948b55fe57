"""From four-bit floats to tiles, as in csrc/kernels/fp4_layouts.h."""

import triton
import triton.language as tl

from outsize.gpu.triton.codes import looked_up, low_half, numbers
from outsize.gpu.triton.lines import read_field, read_words, read_words_at, sides, slots

MXFP4, NVFP4, NVFP4_SCALED = numbers("mxfp4 nvfp4 nvfp4_scaled")


@triton.jit
def _tile(words, scales, run: tl.constexpr):
    """Twice an E2M1 value is an integer, which the table has with 16 added."""
    table = [tl.full((), word, tl.int32) for word in (0x13121110, 0x1C181614, 0xD0E0F10, 0x4080A0C)]
    return looked_up(words, table, [scale * 0.5 for scale in scales], 16, run)


@triton.jit
def _e4m3(bits):
    """Without a sign."""
    return low_half((bits & 127) << 7) * 256


@triton.jit
def _mxfp4(panels, size, start):
    """Rows take turns two bytes at a time."""
    half, side = slots(8)
    halves = read_words_at(panels, size, start + 1 + 8 * side + half, tl.uint16)
    words = ()
    for i in tl.static_range(0, 8, 2):
        words += (halves[i].to(tl.int32) | (halves[i + 1].to(tl.int32) << 16),)
    exponent = read_field(panels, size, start, sides(panels), 8) & 255
    return _tile(words, ((exponent << 23).to(tl.float32, bitcast=True),), 1)


@triton.jit
def _nvfp4(panels, size, start):
    """In GGUF, a scale that would be NaN counts as zero."""
    both = read_field(panels, size, start, 0, 32) >> (16 * sides(panels))
    scales = [tl.where((bits & 255) == 127, 0, _e4m3(bits)) for bits in (both, both >> 8)]
    return _tile(read_words(panels, size, start + 2, 8, 4), scales, 8)


@triton.jit
def _divided(values, divisor):
    """Rounded as by `div_rn`, which calls a function, and so makes Hopper wait for each `wgmma`.
    Newton's method gives the inverse, and the remainder corrects each quotient."""
    bits = divisor.to(tl.int32, bitcast=True)
    inverse = (0x7EF311C7 - bits).to(tl.float32, bitcast=True)
    for _ in tl.static_range(4):
        inverse = tl.fma(tl.fma(-divisor, inverse, 1.0), inverse, inverse)
    # Just below a power of two, it ends one short.
    short = ((bits & 0x7FFFFF) == 0x7FFFFF).to(tl.int32)
    inverse = (inverse.to(tl.int32, bitcast=True) | short).to(tl.float32, bitcast=True)
    return [tl.fma(tl.fma(-divisor, x * inverse, x), inverse, x * inverse) for x in values]


@triton.jit
def _nvfp4_scaled(panels, size, start, quarter):
    """The fifth word is a factor, or minus a divisor."""
    both = read_field(panels, size, start, quarter, 32) >> (16 * sides(panels))
    last = read_field(panels, size, start, 4, 32).to(tl.float32, bitcast=True)
    factor, divisor = tl.where(last < 0, 1, last), tl.where(last < 0, -last, 1)
    scales = _divided([_e4m3(bits) * factor for bits in (both, both >> 8)], divisor)
    return _tile(read_words(panels, size, start + 10 + 16 * quarter, 8, 4), scales, 8)


@triton.jit
def load_fp4_tile(panels, size, block, quarter, format: tl.constexpr):
    if format == MXFP4:
        tile = _mxfp4(panels, size, (4 * block + quarter) * 17)
    elif format == NVFP4:
        tile = _nvfp4(panels, size, (4 * block + quarter) * 18)
    else:
        tile = _nvfp4_scaled(panels, size, block * 74, quarter)
    return tile
