"""From plain integers and their scales to tiles, as in csrc/kernels/rotated_layouts.h and
scaled_layouts.h."""

import triton
import triton.language as tl

from outsize.gpu.triton.codes import TOP_BITS, bit_fields, dequantise, numbers, read_f16
from outsize.gpu.triton.lines import read_field, read_words, sides

Q8, Q4, Q4Z, INT4_G32, INT8_G32, INT8_G128 = numbers("q8 q4 q4z int4_g32 int8_g32 int8_g128")
UINT4_G32, UINT4_G64, UINT4_G128 = numbers("uint4_g32 uint4_g64 uint4_g128")
UINT8_G32, UINT8_G128 = numbers("uint8_g32 uint8_g128")


@triton.jit
def _nibbles(panels, size, start, step):
    return bit_fields(read_words(panels, size, start, step, 4), 4, 1)


@triton.jit
def _signed_bytes(panels, size, start):
    return [word ^ TOP_BITS for word in read_words(panels, size, start, 16, 8)]


@triton.jit
def _float(words):
    return words.to(tl.float32, bitcast=True)


@triton.jit
def _word_scale(panels, size, start, line):
    """An fp32 whose lowest byte is the zero point."""
    word = read_field(panels, size, start, line, 32)
    return _float(word & -256), (word & 255).to(tl.float32)


@triton.jit
def _short_scale(panels, size, start, run):
    """The top 16 bits of a `run`'s scale, and a byte with its next four over the zero point."""
    rest = read_field(panels, size, start, 2, 16) >> (8 * run)
    top = read_field(panels, size, start, run, 16) << 16
    return _float(top | ((rest & 240) << 8)), (rest & 15).to(tl.float32)


@triton.jit
def load_scaled_tile(panels, size, pair, format: tl.constexpr):
    """Every scale is short enough that its product with the zero point is exact."""
    side, wide, second = sides(panels), pair // 2, pair % 2  # A wide block has 128 columns.
    if format == Q8:
        quads = read_words(panels, size, pair * 34 + 2, 16, 8)
        scale, zero = read_f16(panels, size, pair * 34, side), 128.0
    elif format == Q4:
        quads = _nibbles(panels, size, pair * 20 + 2, 10)
        scale = read_f16(panels, size, pair * 20, 10 * side)
    elif format == Q4Z:
        quads = _nibbles(panels, size, pair * 18 + 2, 8)
        scale = read_f16(panels, size, pair * 18, side)
        zero = ((scale.to(tl.int32, bitcast=True) >> 13) & 63).to(tl.float32) * 0.125
    elif format == INT4_G32:
        quads = _nibbles(panels, size, pair * 18 + 2, 8)
        scale, zero = _float(read_field(panels, size, pair * 18, side, 16) << 16), 8.0
    elif format == INT8_G32:
        quads = _signed_bytes(panels, size, pair * 34 + 2)
        scale, zero = _float(read_field(panels, size, pair * 34, side, 16) << 16), 128.0
    elif format == INT8_G128:
        quads = _signed_bytes(panels, size, wide * 66 + 2 + 32 * second)
        scale, zero = _float(read_field(panels, size, wide * 66, 0, 32)), 128.0
    elif format == UINT4_G32:
        quads = _nibbles(panels, size, pair * 19 + 3, 8)
        scale, zero = _short_scale(panels, size, pair * 19, side)
    elif format == UINT4_G64:
        quads = _nibbles(panels, size, wide * 35 + 3 + 16 * second, 8)
        scale, zero = _short_scale(panels, size, wide * 35, second)
    elif format == UINT4_G128:
        quads = _nibbles(panels, size, wide * 34 + 2 + 16 * second, 8)
        scale, zero = _word_scale(panels, size, wide * 34, 0)
    elif format == UINT8_G32:
        quads = read_words(panels, size, pair * 36 + 2, 18, 8)
        scale, zero = _word_scale(panels, size, pair * 36, 9 * side)
    else:
        tl.static_assert(format == UINT8_G128, "This format has no unpacker for a GPU.")
        quads = read_words(panels, size, wide * 66 + 2 + 32 * second, 16, 8)
        scale, zero = _word_scale(panels, size, wide * 66, 0)
    offset = read_f16(panels, size, pair * 20, 10 * side + 1) if format == Q4 else scale * -zero
    return dequantise(quads, (scale,), (offset,))
