"""From GGUF's blocks to tiles of 64 columns, as in csrc/kernels/gguf_blocks.h.

Codes are put together four at a time, as the bytes of a word.
"""

import triton
import triton.language as tl

from outsize.formats import layouts
from outsize.gpu.triton.lines import beside, dequantise, read_lines

Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K = (
    tl.constexpr(layouts.FORMATS[name].code)
    for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k")
)
NIBBLES, BITS = tl.constexpr(0x0F0F0F0F), tl.constexpr(0x01010101)


@triton.jit
def _halves(panels, size, start):
    return read_lines(panels, size, start, 1, tl.float16).to(tl.float32)


@triton.jit
def _two_bytes(words, shift):
    return beside((words >> shift) & 255, (words >> (shift + 8)) & 255)


@triton.jit
def _q6_k(panels, size, block, quarter):
    start, half, second = block * 105, quarter // 2, quarter % 2
    low = read_lines(panels, size, start + 1 + 32 * half, 16, tl.int32) >> (4 * second)
    high = read_lines(panels, size, start + 65 + 16 * half, 8, tl.int32) >> (4 * second)
    codes = (low & NIBBLES) | (beside(high << 4, high << 2) & (48 * BITS))
    own = read_lines(panels, size, start + 97 + 2 * quarter, 1, tl.int32)
    own = beside(beside(own << 24, own << 16), beside(own << 8, own)) >> 24
    scales = own.to(tl.float32) * _halves(panels, size, start)
    return codes, scales, scales * -32


@triton.jit
def _q4_k(panels, size, block, quarter, fifth: tl.constexpr):
    start = block * (72 + 16 * fifth)
    both = read_lines(panels, size, start + 8 + 16 * (fifth + quarter), 8, tl.int32)
    codes = beside(both, both >> 4) & NIBBLES
    if fifth:
        high = read_lines(panels, size, start + 8, 8, tl.int32) >> (2 * quarter)
        codes |= beside(high << 4, high << 3) & (16 * BITS)
    scales = read_lines(panels, size, start + 2, 1, tl.int32)
    minima = read_lines(panels, size, start + 4, 1, tl.int32)
    rest = read_lines(panels, size, start + 6, 1, tl.int32)
    # The last four groups' six bits lie partly above those of the first four.
    later, shift = quarter // 2, 16 * (quarter % 2)
    own, other = (63 - 15 * later) * BITS, later * NIBBLES
    scales = _two_bytes(((scales >> (2 * later)) & own) | (rest & other), shift)
    minima = _two_bytes(((minima >> (2 * later)) & own) | ((rest >> 4) & other), shift)
    return (
        codes,
        scales.to(tl.float32) * _halves(panels, size, start),
        minima.to(tl.float32) * -_halves(panels, size, start + 1),
    )


@triton.jit
def _small_block(panels, size, start, bits: tl.constexpr):
    """The codes of 32 columns."""
    if bits == 8:
        codes = read_lines(panels, size, start, 8, tl.int32) ^ -0x7F7F7F80  # Each byte's top bit.
    else:
        both = read_lines(panels, size, start + 2 * (bits - 4), 4, tl.int32)
        codes = beside(both, both >> 4) & NIBBLES
        if bits == 5:  # The product sends each of four bits to a byte of its own.
            high = read_lines(panels, size, start, 1, tl.int32)
            high = beside(high, high >> 4)
            high = beside(high, high >> 8)
            codes |= ((beside(high, high >> 16) & 15) * 0x02040810) & (16 * BITS)
    return codes


@triton.jit
def _small_blocks(panels, size, pair, format: tl.constexpr):
    bits: tl.constexpr = 4 + (format == Q5_0 or format == Q5_1) + 4 * (format == Q8_0)
    halves: tl.constexpr = 1 + (format == Q4_1 or format == Q5_1)
    start = pair * (2 * halves + 4 * bits)
    codes = beside(
        _small_block(panels, size, start + 2 * halves, bits),
        _small_block(panels, size, start + 2 * (halves + bits), bits),
    )
    scales = read_lines(panels, size, start, 2 * halves, tl.float16).to(tl.float32)
    if halves == 2:
        scales, offsets = tl.split(tl.reshape(scales, (scales.shape[0], 2, 2)))
    else:
        offsets = scales * (-128 if bits == 8 else -16 if bits == 5 else -8)
    return codes, scales, offsets


@triton.jit
def load_gguf_tile(panels, size, block, quarter, format: tl.constexpr):
    if format == Q6_K:
        codes, scales, offsets = _q6_k(panels, size, block, quarter)
    elif format == Q4_K or format == Q5_K:
        codes, scales, offsets = _q4_k(panels, size, block, quarter, 1 * (format == Q5_K))
    else:
        codes, scales, offsets = _small_blocks(panels, size, 4 * block + quarter, format)
    return dequantise(codes, scales, offsets)
