"""A cache of entries, laid out as in csrc/kernels/entries.h, and the entries that a token sees."""

import triton
import triton.language as tl

from outsize.gpu.triton.kv_pages import quantised, saturated
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.tiles import F16, Q8
from outsize.gpu.triton.variants import unspecialised

HEADS, DIMS = tl.constexpr(16), tl.constexpr(64)  # So many are multiplied at a time.


@triton.jit
def part_bytes(dim, format: tl.constexpr):
    """Of a row's key, or of its value."""
    each: tl.constexpr = 32 if format == F16 else 64
    return tl.cdiv(dim, 32) * 36 if format == Q8 else tl.cdiv(dim, 16) * each


@triton.jit
def paged_rows(pages, token, kv_head, entry, held):
    """The addresses of some entries' rows."""
    table_starts, table, cache, page_stride, row_bytes, ratio = pages
    last, own = (entry + 1) * ratio - 1, tl.load(at(table_starts, tl.int32) + token)
    page = tl.load(at(table, tl.int32) + own + last // 16, held, 0).to(tl.int64)
    return (
        cache + page * page_stride + (kv_head * tl.cdiv(16, ratio) + last % 16 // ratio) * row_bytes
    )


@triton.jit
def entries_at(selection, place, wanted):
    """Those at some places in the list of all that a token might see."""
    chosen, _, span = selection
    choice = place // span
    if chosen != 0:
        choice = tl.load(at(chosen, tl.float32) + choice, wanted, -1).to(tl.int32)
    return choice * span + place % span


@triton.jit
def places_below(selection, bound):
    """How many of that list lie below each bound."""
    chosen, columns, span = selection
    low = bound
    if chosen != 0:
        low, high, left = 0 * bound, 0 * bound + columns * span, columns * span
        while left > 0:
            middle, is_open = (low + high) // 2, low < high
            entry = entries_at(selection, middle, is_open)
            is_below = is_open & (entry >= 0) & (entry < bound)
            low = tl.where(is_below, middle + 1, low)
            high = tl.where(is_open & ~is_below, middle, high)
            left //= 2
    return low


@triton.jit
def selection_of(chosen, columns, span, token):
    own = chosen + 4 * token.to(tl.int64) * columns
    return tl.where(chosen != 0, own, 0 * own), columns, span


@triton.jit
def head_rows(matrix, query, present, first, dim):
    """Pointers to DIMS columns of some queries' rows, and which of them exist."""
    column = first + tl.arange(0, DIMS)[None, :]
    return at(matrix, tl.float32) + query[:, None] * dim + column, present[:, None] & (column < dim)


@triton.jit
def _write(x, row, size, format: tl.constexpr):
    for first in range(0, size, 128):
        dim = first + tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)[None, :]
        values = saturated(tl.load(x + dim, dim < size, 0), format)
        if format == Q8:
            codes, scales = quantised(values)
            group, wanted = row + dim // 32 * 36, dim < tl.cdiv(size, 32) * 32
            tl.store(at(group + 4 + dim % 32, tl.int8), codes.to(tl.int8), wanted)
            tl.store(at(group, tl.float32), scales, wanted & (dim % 32 == 0))
        else:
            places = at(row, tl.float16 if format == F16 else tl.float32) + dim
            tl.store(places, values.to(places.dtype.element_ty), dim < tl.cdiv(size, 16) * 16)


@unspecialised
def write_entries(
    rows: tl.int64, positions: tl.int64, table_starts: tl.int64, table: tl.int64, cache: tl.int64,
    page_stride: tl.int32, row_bytes: tl.int32, ratio: tl.int32, start: tl.int32, until: tl.int32,
    key_dim: tl.int32, own_dim: tl.int32, format: tl.constexpr,
):  # fmt: skip
    """For one token and KV head. `own_dim` is 0 unless a value follows the key."""
    token, kv_head = tl.program_id(0), tl.program_id(1)
    end = tl.load(at(positions, tl.int32) + token) + 1
    if (end <= until) & (end % ratio == 0):
        pages = table_starts, table, cache, page_stride, row_bytes, ratio
        row = paged_rows(pages, token, kv_head, end // ratio - 1, end > 0)
        number = token.to(tl.int64) * tl.num_programs(1) + kv_head
        x = at(rows, tl.float32) + number * (key_dim + own_dim)
        _write(x, row, key_dim, format)
        _write(x + key_dim, row + part_bytes(key_dim, format), own_dim, format)
