"""From any weight format's bytes to tiles of 64 columns. docs/formats.md has the layouts."""

import triton
import triton.language as tl

from outsize.formats import layouts
from outsize.gpu.triton.gguf_tiles import load_gguf_tile

F32, F16, BF16, Q8, Q4, FP8, MXFP4, Q4Z = (
    tl.constexpr(layouts.FORMATS[name].code)
    for name in ("f32", "f16", "bf16", "q8", "q4", "fp8", "mxfp4", "q4z")
)
DEPTH = tl.constexpr(64)


@triton.jit
def at(address, kind: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(kind))


@triton.jit
def only_if(condition, mask):
    """mask & condition, for one condition. The interpreter gets that wrong."""
    return mask & (tl.full(mask.shape, 0, tl.int32) + condition.to(tl.int32) != 0)


@triton.jit
def operand(x, kind: tl.constexpr):
    """Triton's interpreter multiplies bf16 wrongly, so it gets fp32 that is rounded alike."""
    if kind == "bf16":
        x = x.to(tl.bfloat16)
    if kind == "f16":
        x = x.to(tl.float16)
    if kind == "rounded":
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def _fields(words, shifts):
    """Each word once for each shift, moved down by it."""
    return tl.reshape(words[:, :, None] >> shifts[None, None, :], (words.shape[0], DEPTH))


@triton.jit
def _repeated(scales):
    """Each of a row's scales, for its share of the columns."""
    rows: tl.constexpr = scales.shape[0]
    count: tl.constexpr = scales.shape[1]
    spread = tl.broadcast_to(scales[:, :, None], (rows, count, DEPTH // count))
    return tl.reshape(spread, (rows, DEPTH)).to(tl.float32)


@triton.jit
def _small_floats(codes, bits: tl.constexpr, place: tl.constexpr):
    """As an f16 with its magnitude at bit `place`, a code is its value times a power of two."""
    sign = ((codes >> (bits - 1)) & 1) << 15
    halves = sign | ((codes & ((1 << (bits - 1)) - 1)) << place)
    return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_tile(slab, rows, wanted, block, columns, format: tl.constexpr):
    """The `block`th 64 columns of some of a slab's `rows`, in fp32. Others read as zeros."""
    panel, lane, wanted = rows[:, None] // 16, rows[:, None] % 16, wanted[:, None]
    groups, pairs = tl.cdiv(columns, 32), tl.cdiv(columns, 64)
    both = tl.arange(0, 2)[None, :]
    if format == F32 or format == F16:
        column = block * DEPTH + tl.arange(0, DEPTH)[None, :]
        values = at(slab, tl.float32 if format == F32 else tl.float16)
        values += (panel * groups * 32 + column) * 16 + lane
        tile = tl.load(values, wanted & (column < groups * 32), 0).to(tl.float32)
    elif format == BF16:
        line = block * 32 + tl.arange(0, 32)[None, :]
        lines = at(slab, tl.uint32) + (panel * groups * 16 + line) * 16 + lane
        words = tl.load(lines, wanted & (line < groups * 16), 0)
        tile = tl.interleave(words << 16, words >> 16 << 16).to(tl.float32, bitcast=True)
    elif format == Q8:
        start = slab + (panel * pairs + block) * 1088
        scales = tl.load(at(start, tl.float16) + both * 16 + lane, wanted, 0)
        words = tl.load(at(start + 64, tl.int32) + tl.arange(0, 16)[None, :] * 16 + lane, wanted, 0)
        tile = ((_fields(words, tl.arange(0, 4) * 8) & 255) - 128) * _repeated(scales)
    elif format == Q4:
        first, line = panel * groups + 2 * block, tl.arange(0, 8)[None, :]
        halves = at(slab, tl.float16) + (first + both) * 160 + lane
        inside = wanted & (2 * block + both < groups)
        scales, offsets = tl.load(halves, inside, 0), tl.load(halves + 16, inside, 0)
        lines = at(slab, tl.int32) + (first + line // 4) * 80 + (1 + line % 4) * 16 + lane
        words = tl.load(lines, wanted & (2 * block + line // 4 < groups), 0)
        nibbles = _fields(words, tl.arange(0, 8) % 4 * 8 + tl.arange(0, 8) // 4 * 4) & 15
        tile = nibbles * _repeated(scales) + _repeated(offsets)
    elif format == Q4Z:
        start = slab + (panel * pairs + block) * 576
        scales = tl.load(at(start, tl.float16) + both * 16 + lane, wanted, 0).to(tl.float32)
        zeros = ((scales.to(tl.int32, bitcast=True) >> 13) & 63) * 0.125
        words = tl.load(at(start + 64, tl.int32) + tl.arange(0, 8)[None, :] * 16 + lane, wanted, 0)
        nibbles = _fields(words, tl.arange(0, 8) % 4 * 8 + tl.arange(0, 8) // 4 * 4) & 15
        tile = (nibbles - _repeated(zeros)) * _repeated(scales)
    elif format == FP8:
        start = slab + (panel * tl.cdiv(columns, 128) + block // 2) * 2112
        scales = tl.load(at(start, tl.float32) + lane, wanted, 0)
        line = block % 2 * 32 + tl.arange(0, 32)[None, :]
        words = tl.load(at(start + 64, tl.uint16) + line * 16 + lane, wanted, 0).to(tl.int32)
        tile = _small_floats(_fields(words, tl.arange(0, 2) * 8), 8, 7) * (scales * 256)
    elif format > Q4Z:
        tile = load_gguf_tile(slab, panel, lane, wanted, block, columns, format)
    else:
        tl.static_assert(format == MXFP4)
        start = slab + (panel * pairs + block) * 544
        exponents = tl.load(at(start, tl.uint8) + both * 16 + lane, wanted, 0).to(tl.int32)
        scales = ((exponents + 14) << 23).to(tl.float32, bitcast=True)
        lines = at(start + 32, tl.uint16) + tl.arange(0, 16)[None, :] * 16 + lane
        words = tl.load(lines, wanted, 0).to(tl.int32)
        tile = _small_floats(_fields(words, tl.arange(0, 4) * 4), 4, 9) * _repeated(scales)
    return tile


@triton.jit
def rotate_groups(x):
    """The Hadamard transform over 32, which leads to and from what `q8` and `q4` store."""
    rows: tl.constexpr = x.shape[0]
    count: tl.constexpr = rows * x.shape[1] // 32
    flat = tl.reshape(x, (count, 32))
    for _ in tl.static_range(5):  # Each round transforms the top bit, and makes it the lowest.
        low, high = tl.split(tl.permute(tl.reshape(flat, (count, 2, 16)), (0, 2, 1)))
        flat = tl.reshape(tl.join(low + high, low - high), (count, 32))
    return tl.reshape(flat, (rows, x.shape[1])) * (1 / 32)


@triton.jit
def expand(source: tl.int64, out: tl.int64, columns: tl.int32):
    """A pair of groups of a compressed slab, into the layout of bf16."""
    panel, pair, groups = tl.program_id(0), tl.program_id(1), tl.cdiv(columns, 32)
    pairs, place = tl.cdiv(groups, 2), tl.arange(0, 1024)
    start = source + tl.load(at(source, tl.uint32) + panel)
    words, values = at(start, tl.uint16), at(out, tl.uint16) + (panel * groups + 2 * pair) * 512
    inside = 2 * pair * 512 + place < groups * 512
    if tl.load(at(start, tl.int32)) == -1:
        tl.store(values + place, tl.load(words + 32 + pair * 1024 + place), inside)
    else:
        line, lane = place // 32 % 16, place % 32
        lines, carried = words + 32 + (2 * pair + place // 512) * 352 + lane, line >= 11
        first = tl.load(lines + tl.where(carried, 2 * (line - 11), line) * 32).to(tl.int32)
        second = tl.load(lines + (2 * (line - 11) + 1) * 32, carried, 0).to(tl.int32)
        sign = (tl.load(lines + 320).to(tl.int32) << (16 - line)) & 0x8000
        rest = ((first >> 10) & 0x1F) | ((second >> 5) & 0x3E0) | sign
        rest = tl.where(carried, rest, first & 0x83FF)
        tl.store(values + place, (rest + tl.load(words + lane)).to(tl.uint16), inside)
        tl.debug_barrier()
        starts = at(start + 64 + pairs * 1408, tl.int32) + pair
        patches, end = words + 32 + pairs * 704 + 2 * (pairs + 1), tl.load(starts + 1)
        number = tl.load(starts) + place
        patch = tl.load(patches + number, number < end, 0).to(tl.int32)
        target = values + (patch & 0x3FF)
        inside = (number < end) & (2 * pair * 512 + (patch & 0x3FF) < groups * 512)
        tl.store(target, (tl.load(target, inside, 0) + (patch & 0xFC00)).to(tl.uint16), inside)
