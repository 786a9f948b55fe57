"""From any weight format's bytes to tiles of 64 columns. docs/formats.md has the layouts."""

import triton
import triton.language as tl

from outsize.gpu.triton.codebook_tiles import IQ1_S, IQ4_XS, load_codebook_tile
from outsize.gpu.triton.codes import numbers
from outsize.gpu.triton.fp4_tiles import MXFP4, NVFP4, NVFP4_SCALED, load_fp4_tile
from outsize.gpu.triton.fp8_tiles import FP8, FP8_G32, load_fp8_tile
from outsize.gpu.triton.gguf_tiles import Q2_0, Q4_0, TQ2_0, load_gguf_tile
from outsize.gpu.triton.lines import at, read_lines, read_pairs
from outsize.gpu.triton.scaled_tiles import load_scaled_tile
from outsize.gpu.triton.variants import unspecialised

F32, F16, BF16, Q8, Q4, Q4Z = numbers("f32 f16 bf16 q8 q4 q4z")
DEPTH = tl.constexpr(64)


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
    if kind == "f32" or kind == "rounded":
        x = x.to(tl.float32)
    if kind == "rounded":
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def load_tile(panels, size, block, quarter, codebook, format: tl.constexpr):
    """64 columns of some `panels`, each of `size` units of 32 bytes, in fp32 or the format's own
    16 bits. They are a `quarter` of a `block` of 256 columns. `codebook` is the address of the
    format's table, if it has one.

    It is fastest with a warp for each panel. Where `quarter` is a constant, the four tiles of a
    block share the loads that they have in common.
    """
    pair = 4 * block + quarter
    if format == F32:
        tile = read_lines(panels, size, pair * 128, 64, tl.float32)
    elif format == F16:
        tile = read_lines(panels, size, pair * 64, 64, tl.float16)
    elif format == BF16:
        tile = read_pairs(panels, size, pair * 64, tl.bfloat16)
    elif format == FP8 or format == FP8_G32:
        tile = load_fp8_tile(panels, size, pair, format)
    elif format == MXFP4 or format == NVFP4 or format == NVFP4_SCALED:
        tile = load_fp4_tile(panels, size, block, quarter, format)
    elif format >= IQ1_S and format <= IQ4_XS:
        tile = load_codebook_tile(panels, size, block, quarter, codebook, format)
    elif (format >= Q4_0 and format <= TQ2_0) or format == Q2_0:
        tile = load_gguf_tile(panels, size, block, quarter, format)
    else:
        tile = load_scaled_tile(panels, size, pair, format)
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


@unspecialised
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
