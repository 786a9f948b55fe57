"""Flash attention over pages, which are laid out as on the CPU (csrc/kernels/kv_pages.h).

Blocks of keys lie at fixed positions, and so do the segments that they make up. Each segment's
softmax starts afresh, and segments are merged left to right. What a query does not see leaves its
sums as they were. So the bits are the same whichever queries share a tile, and whether one program
takes all segments or many take one each (Dao et al., Flash-Decoding, 2023).
"""

import triton
import triton.language as tl

from outsize._native import SEGMENT_TOKENS
from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.lines import aligned_at, at, floats_at
from outsize.gpu.triton.portable import inverse, softmax_exp
from outsize.gpu.triton.prepared import store_prepared
from outsize.gpu.triton.rowwise import inverse_root_mean
from outsize.gpu.triton.tiles import F16, Q8, only_if, operand
from outsize.gpu.triton.variants import unspecialised

KEYS, DIMS, SEGMENT = tl.constexpr(64), tl.constexpr(64), tl.constexpr(SEGMENT_TOKENS)
MERGED = tl.constexpr(4)  # The queries that are merged at a time.
PARTIAL_TAIL = tl.constexpr(4)  # Two floats, padded to keep the next record aligned.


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
def _slots(pages, slot, kind: tl.constexpr):
    """Pointers to each position's first key. The compiler cannot tell that 16 share a page."""
    return tl.max_contiguous(tl.multiple_of(at(pages, kind) + slot, 16), 16)


@triton.jit
def _read_keys(pages, slot, held, first, dims: tl.constexpr, key_dim, format: tl.constexpr):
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
def _read_values(rows, held, first, width: tl.constexpr, value_dim, format: tl.constexpr):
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
    key, inside = at(keys, tl.float32) + row * key_dim, position < until
    v = tl.load(at(values, tl.float32) + row * value_dim + dim, dim < value_dim, 0)
    page = _pages(cache, page_stride, table, table_start, position, start, inside)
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
        key_bytes, row_bytes = _sizes(key_dim, value_dim, format)
        page, slot = page + kv_head * (key_bytes + 16 * row_bytes), position % 16
        places, scales = _key_places(page, slot, dim, format)
        _write(places, scales, k, dim, dim < key_dim, format)
        places, scales = _value_places(page + key_bytes + slot * row_bytes, dim, format)
        _write(places, scales, v, dim, dim < tl.cdiv(value_dim, 16) * 16, format)


@triton.jit
def _scales(largest, other, kind: tl.constexpr):
    """The larger of two softmaxes' maxima, and what the sums of each must be multiplied by."""
    overall = tl.maximum(largest, other)
    shift = tl.where(overall > float("-inf"), overall, 0)
    return overall, softmax_exp(largest - shift, kind), softmax_exp(other - shift, kind)


@triton.jit
def _block(
    sums, origin, q, queries, held_from, last, begins, ends, scale, where,
    key_dim: tl.constexpr, value_dim: tl.constexpr, dims: tl.constexpr, format: tl.constexpr,
    kind: tl.constexpr,
):  # fmt: skip
    """Adds the keys from position `origin` on to a segment's `sums`."""
    largest, total, merged = sums
    cache, page_stride, table, table_start, start, column, common_begin, common_end = where
    place = tl.arange(0, KEYS)
    position, slot, page_start = origin + place, place % 16, origin + place // 16 * 16
    paged = (page_start + 16 > held_from) & (page_start < last)
    pages = _pages(cache, page_stride, table, table_start, page_start, start, paged)
    if key_dim <= dims:
        k = _read_keys(pages, slot, paged, 0, dims, key_dim, format)
        scores = tl.dot(q, operand(k, kind), input_precision="ieee")
    else:
        scores = tl.zeros((q.shape[0], KEYS), tl.float32)
        for first in range(0, key_dim, dims):
            dim = first + tl.arange(0, dims)[None, :]
            part = operand(tl.load(queries[:, None] + dim, dim < key_dim, 0), kind)
            k = _read_keys(pages, slot, paged, first, dims, key_dim, format)
            scores = tl.dot(part, operand(k, kind), scores, input_precision="ieee")
    scores *= scale
    if (origin < common_begin) | (origin + KEYS > common_end):
        seen = (position[None, :] >= begins[:, None]) & (position[None, :] < ends[:, None])
        scores = tl.where(seen, scores, float("-inf"))
    overall = tl.maximum(largest, tl.max(scores, 1))
    shift = tl.where(overall > float("-inf"), overall, 0)
    weights, kept = softmax_exp(scores - shift[:, None], kind), softmax_exp(largest - shift, kind)
    key_bytes, row_bytes = _sizes(key_dim, value_dim, format)
    held = (position >= held_from) & (position < last)
    rows = pages + key_bytes + slot * row_bytes
    v = operand(_read_values(rows, held, column, merged.shape[1], value_dim, format), kind)
    merged = tl.dot(operand(weights, kind), v, merged * kept[:, None], input_precision="ieee")
    return overall, total * kept + tl.sum(weights, 1), merged


@triton.jit
def _segment(
    segment, q, queries, earliest, last, begins, ends, scale, where, width: tl.constexpr,
    key_dim: tl.constexpr, value_dim: tl.constexpr, dims: tl.constexpr, format: tl.constexpr,
    kind: tl.constexpr,
):  # fmt: skip
    """Its largest score, its total and its sums, for each query."""
    peak, weight = (
        tl.full(ends.shape, float("-inf"), tl.float32),
        tl.zeros(ends.shape, tl.float32),
    )
    sums, low = tl.zeros((q.shape[0], width), tl.float32), tl.maximum(earliest, segment * SEGMENT)
    blocks = tl.cdiv(tl.minimum(last, (segment + 1) * SEGMENT), KEYS) - low // KEYS
    # If the loop might be skipped, ptxas waits for each of Hopper's `wgmma` before the next.
    for turn in range(tl.maximum(1, blocks)):
        peak, weight, sums = _block(
            (peak, weight, sums), (low // KEYS + turn) * KEYS, q, queries, earliest, last, begins,
            ends, scale, where, key_dim, value_dim, dims, format, kind,
        )  # fmt: skip
    return peak, weight, sums


@triton.jit
def _partial(partials, row, part, parts, segment, segments, width: tl.constexpr):
    """A segment's sums for some columns of a query, and after them its largest score and total."""
    record = (row * parts + part) * segments + segment
    return aligned_at(partials, tl.float32) + record * (width + PARTIAL_TAIL)


@triton.jit
def _outputs(outputs, row, part, present, width: tl.constexpr, value_dim: tl.constexpr, aligned):
    """Pointers to some queries' results, which of them to write, and pointers to their sums."""
    out, softmax, _ = outputs
    column = part * width + tl.arange(0, width)[None, :]
    results = floats_at(out + row * (4 * value_dim), aligned)[:, None] + column
    state = at(softmax, tl.float32) + 2 * (row * tl.cdiv(value_dim, width) + part)
    return results, present[:, None] & (column < value_dim), state


@triton.jit
def _carried(
    outputs, row, head, part, present, start, sinks, width: tl.constexpr, value_dim: tl.constexpr,
    aligned: tl.constexpr,
):  # fmt: skip
    """The largest score, the total and the sums that a call begins with."""
    largest = tl.load(at(sinks, tl.float32) + head, only_if(sinks != 0, present), float("-inf"))
    total = tl.where(largest > float("-inf"), 1.0, 0.0)
    merged = tl.zeros((row.shape[0], width), tl.float32)
    if start > 0:
        results, written, state = _outputs(outputs, row, part, present, width, value_dim, aligned)
        largest, total = tl.load(state, present, 0), tl.load(state + 1, present, 0)
        merged = tl.load(results, written, 0)
    return largest, total, merged


@triton.jit
def _finish(
    sums, is_last, outputs, row, head, part, present, value_dim: tl.constexpr,
    aligned: tl.constexpr, to_kind: tl.constexpr, rotates: tl.constexpr,
):  # fmt: skip
    """Only a query's last call divides by its total."""
    largest, total, merged = sums
    width: tl.constexpr = merged.shape[1]
    results, written, state = _outputs(outputs, row, part, present, width, value_dim, aligned)
    merged *= tl.where(is_last, inverse(total), 1)[:, None]
    tl.store(results, merged, written)
    tl.store(state, largest, present)
    tl.store(state + 1, total, present)
    if to_kind is not None:  # A token's row has room for fp32, and so ends half empty.
        rows = outputs[2] + (row - head) * (4 * value_dim)
        column = head[:, None] * value_dim + part * width + tl.arange(0, width)[None, :]
        store_prepared(rows, column, merged, written, to_kind, rotates)


@triton.jit
def _queries(first, limit, count: tl.constexpr, kv_head, kv_heads, group, positions):
    """From `first` on: which are before `limit`, and their heads, rows and ends."""
    query = first + tl.arange(0, count)
    present, query = query < limit, tl.minimum(query, limit - 1)
    token, head = query // group, kv_head * group + query % group
    row = token.to(tl.int64) * kv_heads * group + head
    return present, head, row, tl.load(at(positions, tl.int32) + token) + 1


@triton.jit
def _merge(
    sums, partials, row, part, parts, first, last, segments, kind: tl.constexpr,
):  # fmt: skip
    """Adds the segments from `first` to `last` to some queries' `sums`."""
    largest, total, merged = sums
    width: tl.constexpr = merged.shape[1]
    column = tl.arange(0, width)[None, :]
    # Every column keeps its own copy of the largest score and the total, so no thread waits.
    every = tl.zeros(merged.shape, tl.int32)
    largest, total = (
        tl.broadcast_to(largest[:, None], every.shape),
        tl.broadcast_to(total[:, None], every.shape),
    )
    for base in range(first, last, 8):
        for turn in tl.static_range(8):  # Their loads are all under way at once.
            record = _partial(partials, row, part, parts, base + turn, segments, width)[:, None]
            inside = base + turn + every < last
            # Other multiprocessors wrote these, so they must not come from this one's cache.
            peak = tl.load(record + width + every, inside, float("-inf"), cache_modifier=".cg")
            weight = tl.load(record + width + 1 + every, inside, 0, cache_modifier=".cg")
            largest, kept, gain = _scales(largest, peak, kind)
            total = total * kept + weight * gain
            merged = (
                merged * kept + tl.load(record + column, inside, 0, cache_modifier=".cg") * gain
            )
    return tl.max(largest, 1), tl.max(total, 1), merged


@unspecialised
def attend(
    queries: tl.int64, out: tl.int64, softmax: tl.int64, also: tl.int64, sinks: tl.int64,
    tiles: tl.int64, partials: tl.int64, arrivals: tl.int64, segments: tl.int32,
    positions: tl.int64, table_starts: tl.int64, table: tl.int64, cache: tl.int64,
    page_stride: tl.int32, start: tl.int32, until: tl.int32, group: tl.int32, window: tl.int32,
    scale: tl.float32,
    key_dim: tl.constexpr, value_dim: tl.constexpr, format: tl.constexpr, kind: tl.constexpr,
    tile_queries: tl.constexpr, dims: tl.constexpr, width: tl.constexpr, split: tl.constexpr,
    aligned: tl.constexpr, to_kind: tl.constexpr, rotates: tl.constexpr,
):  # fmt: skip
    """A program takes one of `tiles`, which is a range of one sequence's queries of a KV head,
    numbered token by token; that KV head; and `width` of its values' columns.

    If `split`, it takes only some segments, and leaves their sums in `partials`. `arrivals` counts
    the programs that have done so, and the last of them merges all, in their order.
    """
    await_inputs()
    parts: tl.constexpr = (value_dim + width - 1) // width
    kv_head, part = tl.program_id(1) // parts, tl.program_id(1) % parts
    # Later tiles see more keys, so they go first.
    bounds = at(tiles, tl.int32) + 2 * (tl.num_programs(0) - 1 - tl.program_id(0))
    first, limit = tl.load(bounds), tl.load(bounds + 1)
    kv_heads, outputs = tl.num_programs(1) // parts, (out, softmax, also)
    present, head, row, ends = _queries(
        first, limit, tile_queries, kv_head, kv_heads, group, positions
    )
    begins = tl.where(window > 0, ends - window, 0)
    earliest = tl.load(at(positions, tl.int32) + first // group) + 1 - window
    earliest = tl.maximum(start, tl.where(window > 0, earliest, 0))
    last = tl.minimum(until, tl.load(at(positions, tl.int32) + (limit - 1) // group) + 1)
    table_start = tl.load(at(table_starts, tl.int32) + first // group)
    key_bytes, row_bytes = _sizes(key_dim, value_dim, format)
    cache += kv_head * (key_bytes + 16 * row_bytes)
    stops = tl.minimum(ends, until)
    common_begin, common_end = tl.max(begins), tl.min(stops)  # Of the keys that every query sees.
    where = cache, page_stride, table, table_start, start, part * width, common_begin, common_end

    own, dim = floats_at(queries + row * (4 * key_dim), aligned), tl.arange(0, dims)[None, :]
    if split:
        from_segment, to_segment = earliest // SEGMENT, tl.cdiv(last, SEGMENT)
        sharing = tl.maximum(1, tl.minimum(to_segment - from_segment, tl.num_programs(2)))
        if tl.program_id(2) >= sharing:
            return
        q = operand(tl.load(own[:, None] + dim, dim < key_dim, 0), kind)
        for segment in range(from_segment + tl.program_id(2), to_segment, tl.num_programs(2)):
            peak, weight, sums = _segment(
                segment, q, own, earliest, last, begins, stops, scale, where, width, key_dim,
                value_dim, dims, format, kind,
            )  # fmt: skip
            record = _partial(partials, row, part, parts, segment, segments, width)
            tl.store(record[:, None] + tl.arange(0, width)[None, :], sums, present[:, None])
            tl.store(record + width, peak, present)
            tl.store(record + width + 1, weight, present)
        tl.debug_barrier()
        count = at(arrivals, tl.int32) + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(count, 1) == sharing - 1:
            tl.store(count, 0)
            for few in range(first, limit, MERGED):
                some, heads, rows, own_ends = _queries(
                    few, limit, MERGED, kv_head, kv_heads, group, positions
                )
                found = _carried(
                    outputs, rows, heads, part, some, start, sinks, width, value_dim, aligned
                )
                found = _merge(
                    found, partials, rows, part, parts, from_segment, to_segment, segments, kind
                )
                tl.debug_barrier()
                _finish(
                    found, own_ends <= until, outputs, rows, heads, part, some, value_dim, aligned,
                    to_kind, rotates,
                )  # fmt: skip
    else:
        q = operand(tl.load(own[:, None] + dim, dim < key_dim, 0), kind)
        largest, total, merged = _carried(
            outputs, row, head, part, present, start, sinks, width, value_dim, aligned
        )
        for segment in range(earliest // SEGMENT, tl.cdiv(last, SEGMENT)):
            peak, weight, sums = _segment(
                segment, q, own, earliest, last, begins, stops, scale, where, width, key_dim,
                value_dim, dims, format, kind,
            )  # fmt: skip
            largest, kept, gain = _scales(largest, peak, kind)
            total = total * kept + weight * gain
            merged = merged * kept[:, None] + sums * gain[:, None]
        _finish(
            (largest, total, merged), ends <= until, outputs, row, head, part, present, value_dim,
            aligned, to_kind, rotates,
        )  # fmt: skip
