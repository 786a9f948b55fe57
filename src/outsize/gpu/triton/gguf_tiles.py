"""From GGUF's blocks to tiles of 64 columns, as in csrc/kernels/gguf_blocks.h."""

import triton
import triton.language as tl

from outsize.formats import layouts

Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K = (
    tl.constexpr(layouts.FORMATS[name].code)
    for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k")
)


@triton.jit
def _byte(words, lane, number, wanted):
    pointers = (words + number // 4 * 64 + lane * 4 + number % 4).to(tl.pointer_type(tl.uint8))
    return tl.load(pointers, wanted, 0).to(tl.int32)


@triton.jit
def _half(start, lane, number, wanted):
    pointers = (start + number * 32 + lane * 2).to(tl.pointer_type(tl.float16))
    return tl.load(pointers, wanted, 0).to(tl.float32)


@triton.jit
def load_gguf_tile(slab, panel, lane, wanted, block, columns, format: tl.constexpr):
    slab, column = slab.to(tl.int64), tl.arange(0, 64)[None, :]
    half, i = column // 32, column % 32
    group = block % 4 * 2 + half
    if format == Q6_K:
        start = slab + (panel * tl.cdiv(columns, 256) + block // 4) * 3360
        low = _byte(start + 32, lane, group // 4 * 64 + column, wanted) >> (group % 4 // 2 * 4)
        high = _byte(start + 32, lane, 128 + group // 4 * 32 + i, wanted) >> (group % 4 * 2)
        own = (_byte(start + 32, lane, 192 + 2 * group + i // 16, wanted) ^ 128) - 128
        tile = ((low & 15) + (high & 3) * 16 - 32) * (_half(start, lane, 0, wanted) * own)
    elif format == Q4_K or format == Q5_K:
        fifth: tl.constexpr = 32 * (format == Q5_K)
        start = slab + (panel * tl.cdiv(columns, 256) + block // 4) * 16 * (144 + fifth)
        codes = (
            _byte(start + 64, lane, 12 + fifth + block % 4 * 32 + i, wanted) >> (4 * half)
        ) & 15
        if format == Q5_K:
            codes += ((_byte(start + 64, lane, 12 + i, wanted) >> group) & 1) * 16
        first, second = (
            _byte(start + 64, lane, group % 4, wanted),
            _byte(start + 64, lane, 4 + group % 4, wanted),
        )
        third = _byte(start + 64, lane, 8 + group % 4, wanted)
        scale = tl.where(group < 4, first & 63, (third & 15) + (first >> 6) * 16)
        least = tl.where(group < 4, second & 63, (third >> 4) + (second >> 6) * 16)
        tile = (
            codes * (_half(start, lane, 0, wanted) * scale) - _half(start, lane, 1, wanted) * least
        )
    else:
        bits: tl.constexpr = 4 + (format == Q5_0 or format == Q5_1) + 4 * (format == Q8_0)
        halves: tl.constexpr = 1 + (format == Q4_1 or format == Q5_1)
        start = slab + (panel * tl.cdiv(columns, 64) + block) * 64 * (halves + 2 * bits)
        words, scale = (
            start + 64 * (halves + half * bits),
            _half(start, lane, halves * half, wanted),
        )
        if format == Q8_0:
            codes = _byte(words, lane, i, wanted) ^ 128
        else:
            codes = (_byte(words, lane, 4 * (bits - 4) + i % 16, wanted) >> (i // 16 * 4)) & 15
        if bits == 5:
            codes += ((_byte(words, lane, i // 8, wanted) >> (i % 8)) & 1) * 16
        if halves == 2:
            tile = codes * scale + _half(start, lane, 2 * half + 1, wanted)
        else:
            tile = (codes - (128 if bits == 8 else 16 if bits == 5 else 8)) * scale
    return tile
