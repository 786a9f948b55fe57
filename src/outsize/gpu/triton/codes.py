"""From a group's integer codes to its values, as in csrc/kernels/codes.h.

A group's 32 codes are unsigned bytes, four to a word, so they are a tuple of eight quads.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from outsize.formats.layouts import FORMATS
from outsize.gpu.triton.lines import read_field

BITS, NIBBLES = tl.constexpr(0x01010101), tl.constexpr(0x0F0F0F0F)
TOP_BITS = tl.constexpr(0x80808080 - (1 << 32))
SPREADER = tl.constexpr(0x00204081)  # Times this, a word's first four bits each begin a byte.


def numbers(names: str) -> list[tl.constexpr]:
    """What kernels know those formats by."""
    return [tl.constexpr(FORMATS[name].number) for name in names.split()]


@triton.jit
def low_half(words):
    """The low 16 bits as an f16, widened."""
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def read_f16(panels, size, start, line):
    return low_half(read_field(panels, size, start, line, 16))


@triton.jit
def bit_fields(words, bits: tl.constexpr, run: tl.constexpr):
    """Quads of the bytes' fields. Each `run` of words gives all its lowest, and then its next."""
    quads = ()
    for first in tl.static_range(0, len(words), run):
        for shift in tl.static_range(0, 8, bits):
            for i in tl.static_range(first, first + run):
                quads += ((words[i] >> shift) & (((1 << bits) - 1) * BITS),)
    return quads


@triton.jit
def _pick_bytes(first, second, nibbles):
    """The quad that the four low `nibbles`, each under 8, choose from two words' bytes."""
    if is_cuda():
        quad = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, nibbles], tl.int32, True, 1
        )
    else:
        table = (second.to(tl.int64) << 32) | first.to(tl.uint32).to(tl.int64)
        quad = tl.zeros_like(nibbles)
        for i in tl.static_range(4):
            quad |= ((table >> (8 * ((nibbles >> (4 * i)) & 7))).to(tl.int32) & 255) << (8 * i)
    return quad


@triton.jit
def joined(parts, depth: tl.constexpr = 3):
    """[groups, 2, 2, ...], in which each part has an equal share. Unlike a broadcast, joining
    leaves a group with its thread."""
    for _ in tl.static_range(depth):
        pairs = ()
        for i in tl.static_range((len(parts) + 1) // 2):
            pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = pairs
    return parts[0]


@triton.jit
def as_tile(values):
    """Of the groups' joined values. A sum of one term is free, and hides the joins from Triton,
    which would otherwise move each register of `mma.sync` into place rather than use `ldmatrix`."""
    return tl.sum(tl.reshape(values, (values.shape[0] // 2, 64, 1)), 2)


@triton.jit
def _widened(quads):
    """Each byte over 2 ** 24, which is its value as an f16. Widening that is exact, and is much
    faster than converting an integer."""
    if is_cuda():  # LLVM would take up to twice as many instructions to part the bytes.
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high;
            .reg .f16 a, b, c, d;
            prmt.b32 low, $4, 0, 0x4140;
            prmt.b32 high, $4, 0, 0x4342;
            mov.b32 {a, b}, low;
            mov.b32 {c, d}, high;
            cvt.f32.f16 $0, a;
            cvt.f32.f16 $1, b;
            cvt.f32.f16 $2, c;
            cvt.f32.f16 $3, d;
            }""",
            "=f,=f,=f,=f,r", [quads], (tl.float32, tl.float32, tl.float32, tl.float32), True, 1,
        )  # fmt: skip
    else:
        values = [low_half((quads >> shift) & 255) for shift in (0, 8, 16, 24)]
    return values


@triton.jit
def _values(codes, scales, offsets, outer: tl.constexpr, inner: tl.constexpr):
    steps, bases = joined(scales) * 16777216.0, joined(offsets)
    first, second, third, fourth = _widened(codes)
    values = tl.join(
        tl.join(tl.fma(first, steps, bases), tl.fma(third, steps, bases)),
        tl.join(tl.fma(second, steps, bases), tl.fma(fourth, steps, bases)),
    )
    if outer > 1:
        values = tl.reshape(values, (codes.shape[0], 32 // (outer * inner), outer, inner))
        values = tl.permute(values, (0, 1, 3, 2))
    return as_tile(values)


@triton.jit
def dequantise(quads, scales, offsets, outer: tl.constexpr = 1, inner: tl.constexpr = 1):
    """The tile of scale * code + offset. A group has a tuple of one or two of each. Every `outer`
    by `inner` codes are transposed into the order of their columns, which costs nothing."""
    return _values(joined(quads), scales, offsets, outer, inner)


@triton.jit
def centred(quads, scales, zero: tl.constexpr):
    """The tile of scale * (code - zero). As `zero` is a power of two, it is rounded just once."""
    return dequantise(quads, scales, [scale * -zero for scale in scales])


@triton.jit
def looked_up(words, table, scales, zero: tl.constexpr, run: tl.constexpr):
    """The same, where each nibble of four `words` picks its code from a `table` of 8 or 16 bytes,
    in words. Each `run` of bytes has its first half in the low nibbles."""
    nibbles = joined(words, 2)
    if len(table) == 2:
        codes = _pick_bytes(table[0], table[1], tl.join(nibbles, nibbles >> 16))
    else:
        low, top = nibbles & 0x77777777, ((nibbles >> 1) & 0x44444444) | 0x32103210
        low, top = tl.join(low, low >> 16), tl.join(top, top >> 16)
        first, second = _pick_bytes(table[0], table[1], low), _pick_bytes(table[2], table[3], low)
        codes = _pick_bytes(first, second, top)
    return _values(codes, scales, [scale * -zero for scale in scales], run, 2)
