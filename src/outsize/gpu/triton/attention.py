"""Flash attention over pages.

Blocks of keys lie at fixed positions, and so do the segments that they make up. Each segment's
softmax starts afresh, and segments are merged left to right. What a query does not see leaves its
sums as they were. So the bits are the same whichever queries share a tile, and whether one program
takes all segments or many take one each (Dao et al., Flash-Decoding, 2023).
"""

import triton
import triton.language as tl

from outsize._native import SEGMENT_TOKENS
from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.kv_pages import KEYS, head_bytes, page_addresses, read_keys, read_values
from outsize.gpu.triton.lines import aligned_at, at, floats_at
from outsize.gpu.triton.portable import inverse, softmax_exp
from outsize.gpu.triton.prepared import store_prepared
from outsize.gpu.triton.tiles import only_if, operand
from outsize.gpu.triton.variants import unspecialised

DIMS, SEGMENT = tl.constexpr(64), tl.constexpr(SEGMENT_TOKENS)
MERGED = tl.constexpr(4)  # The queries that are merged at a time.
PARTIAL_TAIL = tl.constexpr(4)  # Two floats, padded to keep the next record aligned.


@triton.jit
def _scales(largest, other, kind: tl.constexpr):
    """The larger of two softmaxes' maxima, and what the sums of each must be multiplied by."""
    overall = tl.maximum(largest, other)
    shift = tl.where(overall > float("-inf"), overall, 0)
    return overall, softmax_exp(largest - shift, kind), softmax_exp(other - shift, kind)


@triton.jit
def relative_bias(relative, row, distance, extent):
    """Pointers to each query's bias for the keys `distance` before it, and which have one."""
    has_bias = (distance >= 0) & (distance < extent)
    return at(relative, tl.float32) + row[:, None] * extent + distance, has_bias


@triton.jit
def _block(
    sums, origin, q, queries, held_from, last, begins, ends, scale, where, bias,
    key_dim: tl.constexpr, value_dim: tl.constexpr, dims: tl.constexpr, format: tl.constexpr,
    kind: tl.constexpr, biased: tl.constexpr,
):  # fmt: skip
    """Adds the keys from position `origin` on to a segment's `sums`."""
    largest, total, merged = sums
    cache, page_stride, table, table_start, start, column, common_begin, common_end = where
    place = tl.arange(0, KEYS)
    position, slot, page_start = origin + place, place % 16, origin + place // 16 * 16
    paged = (page_start + 16 > held_from) & (page_start < last)
    pages = page_addresses(cache, page_stride, table, table_start, page_start, start, paged)
    if key_dim <= dims:
        k = read_keys(pages, slot, paged, 0, dims, key_dim, format)
        scores = tl.dot(q, operand(k, kind), input_precision="ieee")
    else:
        scores = tl.zeros((q.shape[0], KEYS), tl.float32)
        for first in range(0, key_dim, dims):
            dim = first + tl.arange(0, dims)[None, :]
            part = operand(tl.load(queries[:, None] + dim, dim < key_dim, 0), kind)
            k = read_keys(pages, slot, paged, first, dims, key_dim, format)
            scores = tl.dot(part, operand(k, kind), scores, input_precision="ieee")
    scores *= scale
    if biased:
        relative, row, own, extent = bias
        places, has_bias = relative_bias(relative, row, own[:, None] - position[None, :], extent)
        scores += tl.load(places, has_bias, 0)
    if (origin < common_begin) | (origin + KEYS > common_end):
        seen = (position[None, :] >= begins[:, None]) & (position[None, :] < ends[:, None])
        scores = tl.where(seen, scores, float("-inf"))
    overall = tl.maximum(largest, tl.max(scores, 1))
    shift = tl.where(overall > float("-inf"), overall, 0)
    weights, kept = softmax_exp(scores - shift[:, None], kind), softmax_exp(largest - shift, kind)
    key_bytes, row_bytes = head_bytes(key_dim, value_dim, format)
    held = (position >= held_from) & (position < last)
    rows = pages + key_bytes + slot * row_bytes
    v = operand(read_values(rows, held, column, merged.shape[1], value_dim, format), kind)
    merged = tl.dot(operand(weights, kind), v, merged * kept[:, None], input_precision="ieee")
    return overall, total * kept + tl.sum(weights, 1), merged


@triton.jit
def _segment(
    segment, q, queries, earliest, last, begins, ends, scale, where, bias, width: tl.constexpr,
    key_dim: tl.constexpr, value_dim: tl.constexpr, dims: tl.constexpr, format: tl.constexpr,
    kind: tl.constexpr, biased: tl.constexpr,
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
            ends, scale, where, bias, key_dim, value_dim, dims, format, kind, biased,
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
    aligned: tl.constexpr, biased: tl.constexpr,
):  # fmt: skip
    """The largest score, the total and the sums that a call begins with."""
    sink = at(sinks, tl.float32) + (row if biased else head)
    largest = tl.load(sink, only_if(sinks != 0, present), float("-inf"))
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
def _queries(first, limit, count: tl.constexpr, kv_head, kv_heads, group, last_seen):
    """From `first` on: which are before `limit`, and their heads, rows and ends."""
    query = first + tl.arange(0, count)
    present, query = query < limit, tl.minimum(query, limit - 1)
    token, head = query // group, kv_head * group + query % group
    row = token.to(tl.int64) * kv_heads * group + head
    return present, head, row, tl.load(at(last_seen, tl.int32) + token) + 1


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
    scale: tl.float32, last_seen: tl.int64, relative: tl.int64, extent: tl.int32,
    key_dim: tl.constexpr, value_dim: tl.constexpr, format: tl.constexpr, kind: tl.constexpr,
    tile_queries: tl.constexpr, dims: tl.constexpr, width: tl.constexpr, split: tl.constexpr,
    aligned: tl.constexpr, to_kind: tl.constexpr, rotates: tl.constexpr, biased: tl.constexpr,
):  # fmt: skip
    """A program takes one of `tiles`, which is a range of one sequence's queries of a KV head,
    numbered token by token; that KV head; and `width` of its values' columns.

    If `split`, it takes only some segments, and leaves their sums in `partials`. `arrivals` counts
    the programs that have done so, and the last of them merges all, in their order.

    If `biased`, each query has its own sink, and `extent` of the `relative` biases.
    """
    await_inputs()
    parts: tl.constexpr = (value_dim + width - 1) // width
    kv_head, part = tl.program_id(1) // parts, tl.program_id(1) % parts
    # Later tiles see more keys, so they go first.
    bounds = at(tiles, tl.int32) + 2 * (tl.num_programs(0) - 1 - tl.program_id(0))
    first, limit = tl.load(bounds), tl.load(bounds + 1)
    kv_heads, outputs = tl.num_programs(1) // parts, (out, softmax, also)
    present, head, row, ends = _queries(
        first, limit, tile_queries, kv_head, kv_heads, group, last_seen
    )
    token = tl.minimum(first + tl.arange(0, tile_queries), limit - 1) // group
    position = tl.load(at(positions, tl.int32) + token)
    begins, bias = tl.where(window > 0, position + 1 - window, 0), (relative, row, position, extent)
    earliest = tl.load(at(positions, tl.int32) + first // group) + 1 - window
    earliest = tl.maximum(start, tl.where(window > 0, earliest, 0))
    last = tl.minimum(until, tl.load(at(last_seen, tl.int32) + (limit - 1) // group) + 1)
    table_start = tl.load(at(table_starts, tl.int32) + first // group)
    key_bytes, row_bytes = head_bytes(key_dim, value_dim, format)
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
                segment, q, own, earliest, last, begins, stops, scale, where, bias, width, key_dim,
                value_dim, dims, format, kind, biased,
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
                    few, limit, MERGED, kv_head, kv_heads, group, last_seen
                )
                found = _carried(
                    outputs,
                    rows,
                    heads,
                    part,
                    some,
                    start,
                    sinks,
                    width,
                    value_dim,
                    aligned,
                    biased,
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
            outputs, row, head, part, present, start, sinks, width, value_dim, aligned, biased
        )
        for segment in range(earliest // SEGMENT, tl.cdiv(last, SEGMENT)):
            peak, weight, sums = _segment(
                segment, q, own, earliest, last, begins, stops, scale, where, bias, width, key_dim,
                value_dim, dims, format, kind, biased,
            )  # fmt: skip
            largest, kept, gain = _scales(largest, peak, kind)
            total = total * kept + weight * gain
            merged = merged * kept[:, None] + sums * gain[:, None]
        _finish(
            (largest, total, merged), ends <= until, outputs, row, head, part, present, value_dim,
            aligned, to_kind, rotates,
        )  # fmt: skip
