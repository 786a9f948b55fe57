"""Flash attention over pages, which are laid out as on the CPU (csrc/kernels/kv_pages.h).

Blocks of keys lie at fixed positions and are merged left to right. A block that a query does not
see leaves its sums as they were, so the bits are the same whichever queries share a tile.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.portable import inverse, softmax_exp
from outsize.gpu.triton.tiles import F16, Q8, at, only_if, operand

QUERIES, KEYS, DIMS = tl.constexpr(16), tl.constexpr(64), tl.constexpr(64)


@triton.jit
def _sizes(key_dim, value_dim, format: tl.constexpr):
    """The bytes of a head's keys in a page, and of one token's values."""
    if format == Q8:
        key_bytes, row_bytes = tl.cdiv(key_dim, 32) * 576, tl.cdiv(value_dim, 32) * 36
    else:
        line: tl.constexpr = 32 if format == F16 else 64
        key_bytes, row_bytes = key_dim * line, tl.cdiv(value_dim, 16) * line
    return key_bytes, row_bytes


@triton.jit
def _pages(cache, page_stride, table, table_start, position, start, wanted):
    """With no table, pages lie end to end from that of `start`."""
    page = tl.load(
        at(table, tl.int32) + table_start + position // 16, only_if(table != 0, wanted), 0
    )
    return cache + tl.where(table != 0, page, (position - start) // 16).to(tl.int64) * page_stride


@triton.jit
def _key_places(keys, slot, dim, format: tl.constexpr):
    """Of some keys' elements, and of their scales if they have any."""
    if format == Q8:
        group = keys + dim // 32 * 576
        places = at(group + (4 + dim % 32) * 16 + slot, tl.int8)
        scales = at(group + 4 * slot, tl.float32)
    else:
        places = at(keys, tl.float16 if format == F16 else tl.float32) + dim * 16 + slot
        scales = places
    return places, scales


@triton.jit
def _value_places(row, dim, format: tl.constexpr):
    if format == Q8:
        group = row + dim // 32 * 36
        places, scales = at(group + 4 + dim % 32, tl.int8), at(group, tl.float32)
    else:
        places = at(row, tl.float16 if format == F16 else tl.float32) + dim
        scales = places
    return places, scales


@triton.jit
def _read(places, scales, wanted, format: tl.constexpr):
    values = tl.load(places, wanted, 0).to(tl.float32)
    if format == Q8:
        values *= tl.load(scales, wanted, 0)
    return values


@triton.jit
def saturated(x, format: tl.constexpr):
    """NaN becomes the lowest value."""
    limit: tl.constexpr = 65504.0 if format == F16 else 1e30 if format == Q8 else 3.4028234e38
    return tl.where(x > limit, limit, tl.where(x > -limit, x, -limit))


@triton.jit
def quantised(x):
    """From [groups, 32] to codes and their scales."""
    largest = tl.broadcast_to(tl.max(tl.abs(x), 1, keep_dims=True), x.shape)
    codes = x * tl.where(largest > 1e-30, tl.div_rn(127.0, largest), 0)
    return tl.floor(codes + 0.5), tl.div_rn(largest, 127.0)


@triton.jit
def _write(places, scales, x, dim, wanted, format: tl.constexpr):
    """`x` and `dim` are [groups, 32]."""
    x = saturated(x, format)
    if format == Q8:
        codes, steps = quantised(x)
        tl.store(places, codes.to(tl.int8), wanted)
        tl.store(scales, steps, wanted & (dim % 32 == 0))
    else:
        tl.store(places, x.to(places.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=["start", "until"])
def write_kv(
    keys: tl.int64,
    values: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    table: tl.int64,
    cache: tl.int64,
    page_stride: tl.int32,
    start: tl.int32,
    until: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    format: tl.constexpr,
    groups: tl.constexpr,
):
    token, kv_head = tl.program_id(0), tl.program_id(1)
    position = tl.load(at(positions, tl.int32) + token)
    if position < until:
        key_bytes, row_bytes = _sizes(key_dim, value_dim, format)
        table_start = tl.load(at(table_starts, tl.int32) + token)
        page = _pages(cache, page_stride, table, table_start, position, start, position >= 0)
        page += kv_head * (key_bytes + 16 * row_bytes)
        dim = tl.arange(0, groups)[:, None] * 32 + tl.arange(0, 32)[None, :]
        row, slot = token.to(tl.int64) * tl.num_programs(1) + kv_head, position % 16
        x = tl.load(at(keys, tl.float32) + row * key_dim + dim, dim < key_dim, 0)
        places, scales = _key_places(page, slot, dim, format)
        _write(places, scales, x, dim, dim < key_dim, format)
        x = tl.load(at(values, tl.float32) + row * value_dim + dim, dim < value_dim, 0)
        places, scales = _value_places(page + key_bytes + slot * row_bytes, dim, format)
        _write(places, scales, x, dim, dim < tl.cdiv(value_dim, 16) * 16, format)


@triton.jit(do_not_specialize=["start", "until"])
def attend(
    queries: tl.int64,
    out: tl.int64,
    softmax: tl.int64,
    sinks: tl.int64,
    tiles: tl.int64,
    positions: tl.int64,
    table_starts: tl.int64,
    table: tl.int64,
    cache: tl.int64,
    page_stride: tl.int32,
    start: tl.int32,
    until: tl.int32,
    group: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    format: tl.constexpr,
    kind: tl.constexpr,
    width: tl.constexpr,
):
    """A program takes one of `tiles`, which is a range of one sequence's queries of a KV head,
    numbered token by token; that KV head; and `width` of its values' columns."""
    kv_head, bounds = tl.program_id(1), at(tiles, tl.int32) + 2 * tl.program_id(0)
    first, limit = tl.load(bounds), tl.load(bounds + 1)
    query = first + tl.arange(0, QUERIES)
    present, token, head = query < limit, query // group, kv_head * group + query % group
    row = token.to(tl.int64) * tl.num_programs(1) * group + head
    ends = tl.load(at(positions, tl.int32) + token, present, 0) + 1
    begins = tl.where(window > 0, ends - window, 0)
    earliest = tl.load(at(positions, tl.int32) + first // group) + 1 - window
    earliest = tl.maximum(start, tl.where(window > 0, earliest, 0))
    last = tl.minimum(until, tl.load(at(positions, tl.int32) + (limit - 1) // group) + 1)
    table_start = tl.load(at(table_starts, tl.int32) + first // group)

    dims = tl.program_id(2) * width + tl.arange(0, width)[None, :]
    results = at(out, tl.float32) + row[:, None] * value_dim + dims
    written = present[:, None] & (dims < value_dim)
    state = at(softmax, tl.float32) + 2 * (row * tl.num_programs(2) + tl.program_id(2))
    largest = tl.load(at(sinks, tl.float32) + head, only_if(sinks != 0, present), float("-inf"))
    total = tl.where(largest > float("-inf"), 1.0, 0.0)
    merged = tl.load(results, only_if(start > 0, written), 0)
    if start > 0:
        largest, total = tl.load(state, present, 0), tl.load(state + 1, present, 0)

    key_bytes, row_bytes = _sizes(key_dim, value_dim, format)
    for origin in range(earliest // KEYS * KEYS, last, KEYS):
        position = origin + tl.arange(0, KEYS)
        held, slot = (position >= earliest) & (position < last), position % 16
        pages = _pages(cache, page_stride, table, table_start, position, start, held)
        pages += kv_head * (key_bytes + 16 * row_bytes)
        scores = tl.zeros((QUERIES, KEYS), tl.float32)
        for first_dim in range(0, key_dim, DIMS):
            dim = first_dim + tl.arange(0, DIMS)
            q = at(queries, tl.float32) + row[:, None] * key_dim + dim[None, :]
            q = tl.load(q, present[:, None] & (dim < key_dim)[None, :], 0)
            places, scales = _key_places(pages[None, :], slot[None, :], dim[:, None], format)
            k = _read(places, scales, held[None, :] & (dim < key_dim)[:, None], format)
            scores = tl.dot(operand(q, kind), operand(k, kind), scores, input_precision="ieee")
        seen = (position[None, :] >= begins[:, None]) & (position[None, :] < ends[:, None])
        scores = tl.where(seen, scores * scale, float("-inf"))
        overall = tl.maximum(largest, tl.max(scores, 1))
        shift = tl.where(overall > float("-inf"), overall, 0)
        weights, kept = (
            softmax_exp(scores - shift[:, None], kind),
            softmax_exp(largest - shift, kind),
        )
        value_rows = pages + key_bytes + slot * row_bytes
        places, scales = _value_places(value_rows[:, None], dims, format)
        v = _read(places, scales, held[:, None] & (dims < value_dim), format)
        merged *= kept[:, None]
        merged = tl.dot(operand(weights, kind), operand(v, kind), merged, input_precision="ieee")
        largest, total = overall, total * kept + tl.sum(weights, 1)

    tl.store(results, merged * tl.where(ends <= until, inverse(total), 1)[:, None], written)
    tl.store(state, largest, present)
    tl.store(state + 1, total, present)
