"""Reads and writes keys and values, in pages that are laid out as in csrc/kernels/kv_pages.h."""

import triton
import triton.language as tl

from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.lines import aligned_at, at
from outsize.gpu.triton.rowwise import inverse_root_mean
from outsize.gpu.triton.tiles import F16, Q8, only_if
from outsize.gpu.triton.variants import unspecialised

KEYS = tl.constexpr(64)  # The positions that are read at a time.


@triton.jit
def head_bytes(key_dim, value_dim, format: tl.constexpr):
    """The bytes of a head's keys in a page, and of one token's values."""
    if format == Q8:
        key_bytes, row_bytes = tl.cdiv(key_dim, 32) * 576, tl.cdiv(value_dim, 32) * 36
    else:
        line: tl.constexpr = 32 if format == F16 else 64
        key_bytes, row_bytes = key_dim * line, tl.cdiv(value_dim, 16) * line
    return key_bytes, row_bytes


@triton.jit
def page_addresses(cache, page_stride, table, table_start, position, start, wanted):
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
def _slots(pages, slot, kind: tl.constexpr):
    """Pointers to each position's first key. The compiler cannot tell that 16 share a page."""
    return tl.max_contiguous(tl.multiple_of(at(pages, kind) + slot, 16), 16)


@triton.jit
def read_keys(pages, slot, held, first, dims: tl.constexpr, key_dim, format: tl.constexpr):
    """[dims, positions], from dimension `first` on."""
    dim = first + tl.arange(0, dims)[:, None]
    wanted = held[None, :] & (dim < key_dim)
    if format == Q8:
        group = first // 32 + tl.arange(0, dims // 32)[:, None]
        scales = _slots(pages, slot, tl.float32)[None, :] + group * 144
        scales = tl.load(scales, held[None, :] & (32 * group < key_dim), 0)
        places = _slots(pages, slot, tl.int8)[None, :] + (dim // 32 * 36 + 4 + dim % 32) * 16
        keys = tl.reshape(tl.load(places, wanted, 0), (dims // 32, 32, KEYS)) * scales[:, None, :]
        keys = tl.reshape(keys, (dims, KEYS))
    else:
        places = _slots(pages, slot, tl.float16 if format == F16 else tl.float32)
        keys = tl.load(places[None, :] + dim * 16, wanted, 0)
    return keys


@triton.jit
def read_values(rows, held, first, width: tl.constexpr, value_dim, format: tl.constexpr):
    """[positions, width], from column `first` on."""
    dim = first + tl.arange(0, width)[None, :]
    if format == Q8:
        group = first // 32 + tl.arange(0, width // 32)[None, :]
        scales = at(rows, tl.float32)[:, None] + group * 9
        scales = tl.load(scales, held[:, None] & (32 * group < value_dim), 0)
        places = tl.multiple_of(at(rows, tl.int8), 4)[:, None] + dim // 32 * 36 + 4 + dim % 32
        codes = tl.load(places, held[:, None] & (dim < tl.cdiv(value_dim, 32) * 32), 0)
        values = tl.reshape(codes, (KEYS, width // 32, 32)) * scales[:, :, None]
        values = tl.reshape(values, (KEYS, width))
    else:
        places = aligned_at(rows, tl.float16 if format == F16 else tl.float32)[:, None] + dim
        values = tl.load(places, held[:, None] & (dim < tl.cdiv(value_dim, 16) * 16), 0)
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


@triton.jit
def _turned(heads, present, gain, epsilon, angles, dims: tl.constexpr, key_dim, half, normed):
    """[heads, dims]: those that `heads` point at, after `rms_norm` and `rope`."""
    dim = tl.arange(0, dims)[None, :]
    wanted, turns = present[:, None] & (dim < key_dim), dim < 2 * half
    partner = tl.where(dim < half, dim + half, dim - half)
    own, other = (
        tl.load(heads[:, None] + dim, wanted, 0),
        tl.load(heads[:, None] + partner, wanted & turns, 0),
    )
    cosine, sine = (
        tl.load(angles + dim % half, turns, 0),
        tl.load(angles + half + dim % half, turns, 0),
    )
    if normed:
        scale = inverse_root_mean(own * own, 1.0 * key_dim, epsilon)
        own = own * scale * tl.load(at(gain, tl.float32) + dim, dim < key_dim, 0)
        other = other * scale * tl.load(at(gain, tl.float32) + partner, turns, 0)
    return tl.where(turns, own * cosine + tl.where(dim < half, -other, other) * sine, own)


@unspecialised
def write_kv(
    keys: tl.int64, values: tl.int64, positions: tl.int64, table_starts: tl.int64, table: tl.int64,
    cache: tl.int64, page_stride: tl.int32, start: tl.int32, until: tl.int32,
    queries: tl.int64, turned: tl.int64, angles: tl.int64, query_gain: tl.int64,
    key_gain: tl.int64, epsilon: tl.float32,
    key_dim: tl.constexpr, value_dim: tl.constexpr, format: tl.constexpr, dims: tl.constexpr,
    half: tl.constexpr, normed: tl.constexpr, group: tl.constexpr, group_block: tl.constexpr,
):  # fmt: skip
    """For one token and KV head. With a `half` of the rotated columns, its key is first normalised
    and rotated, and so are its queries, which go to `turned`."""
    await_inputs()
    token, kv_head = tl.program_id(0), tl.program_id(1)
    row = token.to(tl.int64) * tl.num_programs(1) + kv_head
    position = tl.load(at(positions, tl.int32) + token)
    table_start = tl.load(at(table_starts, tl.int32) + token)
    dim = tl.arange(0, dims // 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    key, inside = at(keys, tl.float32) + row * key_dim, (start <= position) & (position < until)
    v = tl.load(at(values, tl.float32) + row * value_dim + dim, dim < value_dim, 0)
    page = page_addresses(cache, page_stride, table, table_start, position, start, inside)
    if half:
        own, one = at(angles, tl.float32) + token.to(tl.int64) * (2 * half), tl.arange(0, 1)
        k = _turned(key + one, one == 0, key_gain, epsilon, own, dims, key_dim, half, normed)
        k, head = tl.reshape(k, dim.shape), tl.arange(0, group_block)
        first, column = (row * group + head) * key_dim, tl.arange(0, dims)[None, :]
        heads = at(queries, tl.float32) + first
        q = _turned(heads, head < group, query_gain, epsilon, own, dims, key_dim, half, normed)
        wanted = (head < group)[:, None] & (column < key_dim)
        tl.store(at(turned, tl.float32) + first[:, None] + column, q, wanted)
    else:
        k = tl.load(key + dim, dim < key_dim, 0)
    if inside:
        key_bytes, row_bytes = head_bytes(key_dim, value_dim, format)
        page, slot = page + kv_head * (key_bytes + 16 * row_bytes), position % 16
        places, scales = _key_places(page, slot, dim, format)
        _write(places, scales, k, dim, dim < key_dim, format)
        places, scales = _value_places(page + key_bytes + slot * row_bytes, dim, format)
        _write(places, scales, v, dim, dim < tl.cdiv(value_dim, 16) * 16, format)
