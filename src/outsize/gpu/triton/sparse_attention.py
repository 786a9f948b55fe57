"""Attention over each token's own list of entries, or over a window of the latest rows.

A list is cut into fixed blocks, which are merged left to right. Where spilled pages end within a
block, its rows so far wait in `pending` for the next call, so the bits are those of one call.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.entries import (
    DIMS,
    HEADS,
    entries_at,
    head_rows,
    paged_rows,
    part_bytes,
    places_below,
    selection_of,
)
from outsize.gpu.triton.kv_pages import KEYS, read_values
from outsize.gpu.triton.lines import at
from outsize.gpu.triton.pooling import latest
from outsize.gpu.triton.portable import softmax_exp
from outsize.gpu.triton.states import open_run
from outsize.gpu.triton.tiles import only_if, operand
from outsize.gpu.triton.variants import unspecialised


@triton.jit
def own_heads(heads, group):
    """A program's queries, which of them exist, and their heads."""
    within = tl.program_id(2) * HEADS + tl.arange(0, HEADS)
    head = tl.program_id(1) * group + within
    return tl.program_id(0).to(tl.int64) * heads + head, within < group, head


@triton.jit
def _begin(results, own, sinks, fresh):
    """Each query's largest score and total so far. Its weighted values stay in `out`."""
    out, softmax, value_dim = results
    query, present, head = own
    state = at(softmax, tl.float32) + 2 * query
    largest, total = tl.load(state, present, 0), tl.load(state + 1, present, 0)
    if fresh != 0:
        has_sink = only_if(sinks != 0, present)
        largest = tl.load(at(sinks, tl.float32) + head, has_sink, float("-inf"))
        total = has_sink.to(tl.float32)
        for first in range(0, value_dim, DIMS):
            places, wanted = head_rows(out, query, present, first, value_dim)
            tl.store(places, tl.zeros((HEADS, DIMS), tl.float32), wanted)
    tl.debug_barrier()
    return largest, total


@triton.jit
def _finish(results, own, largest, total, finishes):
    out, softmax, value_dim = results
    query, present, _head = own
    tl.store(at(softmax, tl.float32) + 2 * query, largest, present)
    tl.store(at(softmax, tl.float32) + 2 * query + 1, total, present)
    if finishes:
        divisor = tl.broadcast_to(tl.where(total == 0, 1, total)[:, None], (HEADS, DIMS))
        for first in range(0, value_dim, DIMS):
            places, wanted = head_rows(out, query, present, first, value_dim)
            tl.store(places, tl.div_rn(tl.load(places, wanted, 0), divisor), wanted)


@triton.jit
def _read(rows, source, held, first, dim, format: tl.constexpr):
    """[entries, DIMS]. With no `format`, `rows` are positions in a window."""
    if format is None:
        column = first + tl.arange(0, DIMS)[None, :]
        values = latest(source, rows[:, None], column, held[:, None] & (column < dim))
    else:
        values = read_values(rows, held, first, DIMS, dim, format)
    return values


@triton.jit
def _add_block(
    largest, total, results, own, queries, key_dim, scale, keys, values, source, held,
    format: tl.constexpr, kind: tl.constexpr,
):  # fmt: skip
    out, _softmax, value_dim = results
    query, present, _head = own
    scores = tl.zeros((HEADS, KEYS), tl.float32)
    for first in range(0, key_dim, DIMS):
        places, wanted = head_rows(queries, query, present, first, key_dim)
        q = operand(tl.load(places, wanted, 0), kind)
        k = operand(tl.trans(_read(keys, source, held, first, key_dim, format)), kind)
        scores = tl.dot(q, k, scores, input_precision="ieee")
    scores = tl.where(held[None, :], scores * scale, float("-inf"))
    overall = tl.maximum(largest, tl.max(scores, 1))
    weights = softmax_exp(scores - overall[:, None], kind)
    kept = softmax_exp(largest - overall, kind)
    for first in range(0, value_dim, DIMS):
        places, wanted = head_rows(out, query, present, first, value_dim)
        v = operand(_read(values, source, held, first, value_dim, format), kind)
        sums = tl.load(places, wanted, 0) * kept[:, None]
        tl.store(places, tl.dot(operand(weights, kind), v, sums, input_precision="ieee"), wanted)
    tl.debug_barrier()
    return overall, total * kept + tl.sum(weights, 1)


@triton.jit
def _listed(selection, positions, ratio, start, until):
    """The places in a token's list of these pages' entries, and whether any pages follow."""
    end = tl.load(at(positions, tl.int32) + tl.program_id(0)) + 1
    low = places_below(selection, 0 * end + start // ratio)
    return low, places_below(selection, tl.minimum(end, until) // ratio), end > until


@triton.jit
def _pending_rows(pending, stride, row_bytes):
    slot = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    return pending + 4 * tl.program_id(0).to(tl.int64) * stride + slot * row_bytes


@unspecialised
def attend_to_entries(
    queries: tl.int64, out: tl.int64, softmax: tl.int64, scale: tl.float32, sinks: tl.int64,
    fresh: tl.int32, finishes: tl.int32, heads: tl.int32, group: tl.int32,
    key_dim: tl.int32, value_dim: tl.int32, own_values: tl.int32,
    pending: tl.int64, pending_stride: tl.int32, chosen: tl.int64, columns: tl.int32,
    span: tl.int32, positions: tl.int64, table_starts: tl.int64, table: tl.int64, cache: tl.int64,
    page_stride: tl.int32, row_bytes: tl.int32, ratio: tl.int32, start: tl.int32, until: tl.int32,
    format: tl.constexpr, kind: tl.constexpr,
):  # fmt: skip
    """For some of the heads of one token and KV head."""
    token, pages = tl.program_id(0), (table_starts, table, cache, page_stride, row_bytes, ratio)
    selection, own = selection_of(chosen, columns, span, token), own_heads(heads, group)
    low, high, goes_on = _listed(selection, positions, ratio, start, until)
    results = out, softmax, value_dim
    largest, total = _begin(results, own, sinks, fresh)
    for origin in range(low // KEYS * KEYS, tl.where(goes_on, high // KEYS * KEYS, high), KEYS):
        place = origin + tl.arange(0, KEYS)
        held, is_new = place < high, (place < high) & (place >= low)
        rows = paged_rows(
            pages, token, tl.program_id(1), entries_at(selection, place, is_new), is_new
        )
        rows = tl.where(place < low, _pending_rows(pending, pending_stride, row_bytes), rows)
        values = rows + own_values * part_bytes(key_dim, format)
        largest, total = _add_block(
            largest, total, results, own, queries, key_dim, scale, rows, values, None, held,
            format, kind,
        )  # fmt: skip
    _finish(results, own, largest, total, (finishes != 0) & (goes_on == 0))


@unspecialised
def keep_pending(
    pending: tl.int64, pending_stride: tl.int32, chosen: tl.int64, columns: tl.int32,
    span: tl.int32, positions: tl.int64, table_starts: tl.int64, table: tl.int64, cache: tl.int64,
    page_stride: tl.int32, row_bytes: tl.int32, ratio: tl.int32, start: tl.int32, until: tl.int32,
):  # fmt: skip
    """For one token and KV head: copies the rows of a last block that is not whole."""
    token, pages = tl.program_id(0), (table_starts, table, cache, page_stride, row_bytes, ratio)
    selection = selection_of(chosen, columns, span, token)
    low, high, goes_on = _listed(selection, positions, ratio, start, until)
    if goes_on:
        place = high // KEYS * KEYS + tl.arange(0, KEYS)
        is_new = (place < high) & (place >= low)
        rows = paged_rows(
            pages, token, tl.program_id(1), entries_at(selection, place, is_new), is_new
        )
        copies = _pending_rows(pending, pending_stride, row_bytes)
        for first in range(0, row_bytes // 4, DIMS):
            word = first + tl.arange(0, DIMS)[None, :]
            wanted = is_new[:, None] & (word < row_bytes // 4)
            words = tl.load(at(rows, tl.int32)[:, None] + word, wanted, 0)
            tl.store(at(copies, tl.int32)[:, None] + word, words, wanted)


@unspecialised
def attend_to_window(
    queries: tl.int64, out: tl.int64, softmax: tl.int64, scale: tl.float32, sinks: tl.int64,
    fresh: tl.int32, finishes: tl.int32, heads: tl.int32, x: tl.int64, dim: tl.int32,
    reach: tl.int32, numbers: tl.int64, runs: tl.int64, positions: tl.int64,
    table_starts: tl.int64, page_table: tl.int64, pages: tl.int64, page_floats: tl.int32,
    offset: tl.int32, kind: tl.constexpr,
):  # fmt: skip
    """For some of the heads of one token. `numbers` has each token's run."""
    token, own, results = tl.program_id(0), own_heads(heads, heads), (out, softmax, dim)
    number = tl.load(at(numbers, tl.int32) + token)
    run, table, _taken, _firm = open_run(runs, number, positions, table_starts, page_table)
    source, end = (
        (x, dim, reach, run, (table, pages, page_floats), offset),
        run[2] + token - run[0] + 1,
    )
    largest, total = _begin(results, own, sinks, fresh)
    for origin in range(tl.maximum(0, end - reach), end, KEYS):
        position = origin + tl.arange(0, KEYS)
        largest, total = _add_block(
            largest, total, results, own, queries, dim, scale, position, position, source,
            position < end, None, kind,
        )  # fmt: skip
    _finish(results, own, largest, total, finishes != 0)
