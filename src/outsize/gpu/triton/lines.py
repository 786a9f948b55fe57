"""Reads lines of a slab's panels. A line holds one value for each of a panel's 16 rows."""

import triton
import triton.language as tl


@triton.jit
def at(address, kind: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(kind))


@triton.jit
def aligned_at(address, kind: tl.constexpr):
    """A pointer that the compiler knows to be aligned, so that it may load 16 bytes at once.

    It cannot call `at`: a hint on a call's result is lost when the call is inlined.
    """
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(kind)), 16)


@triton.jit
def floats_at(address, aligned: tl.constexpr):
    return aligned_at(address, tl.float32) if aligned else at(address, tl.float32)


@triton.jit
def read_lines(panels, size, start, count: tl.constexpr, kind: tl.constexpr):
    """[rows, count], from `start` on in each of the `panels`. What lies past `size` reads as 0.

    `start` and `size` count units of 32 bytes. The load keeps the order of memory, or Triton would
    copy it to shared memory one word at a time.
    """
    each: tl.constexpr = 256 // kind.primitive_bitwidth
    place = start[:, None] * each + tl.arange(0, 16 * count)[None, :]
    pointers = aligned_at(panels, kind)[:, None] + place
    values = tl.load(pointers) if size is None else tl.load(pointers, place < size * each, 0)
    values = tl.permute(tl.reshape(values, (panels.shape[0], count, 16)), (0, 2, 1))
    return tl.reshape(values, (16 * panels.shape[0], count))


@triton.jit
def beside(left, right):
    return tl.reshape(
        tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1])
    )


@triton.jit
def repeated(x, width: tl.constexpr):
    """Each of a row's values, over its share of `width` columns."""
    spread = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], width // x.shape[1]))
    return tl.reshape(spread, (x.shape[0], width))


@triton.jit
def low_half(words):
    """The low 16 bits as an f16, widened."""
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def dequantise(codes, scales, offsets):
    """scale * code + offset, for [rows, 16] words of four unsigned codes each.

    As an f16, a byte is its value over 2 ** 24. Widening that is exact, and is much faster than
    converting an integer.
    """
    scales, offsets = repeated(scales * 16777216.0, 16), repeated(offsets, 16)
    even, odd = codes & 0x00FF00FF, (codes >> 8) & 0x00FF00FF
    values = tl.join(
        tl.join(
            tl.fma(low_half(even), scales, offsets), tl.fma(low_half(even >> 16), scales, offsets)
        ),
        tl.join(
            tl.fma(low_half(odd), scales, offsets), tl.fma(low_half(odd >> 16), scales, offsets)
        ),
    )
    return tl.reshape(values, (codes.shape[0], 64))
