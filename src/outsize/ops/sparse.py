"""Sparse attention: an indexer chooses entries for each token, which then attends to those alone.

Over ranks, every one keeps all the entries and does all the work.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from outsize._native import PAGE_TOKENS
from outsize.formats.layouts import F32, Format
from outsize.kernels.sparse_types import (
    BLOCK_ENTRIES,
    INDEX_ENTRIES,
    Ranking,
    Selection,
    SparseQueries,
)
from outsize.kernels.types import Pages, Places
from outsize.memory.kv import EntryCache, KVCache
from outsize.memory.kv_spill import SpilledPages
from outsize.ops.batch import Batch
from outsize.ops.operation import Saves, composite, operation
from outsize.ops.recurrence import states_of
from outsize.ops.sparse_layers import Index, SparseHeads

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops

_NO_END = 1 << 30


def _index_flops(q: Tensor, *others: Any) -> dict[KVCache, int]:
    return {others[2].cache: 2 * q.shape[1]}


def _attention_flops(q: Tensor, *others: Any) -> dict[KVCache, int]:
    layer: SparseHeads = others[3]
    seen = filter(None, [layer.cache, _as_cache(layer) if layer.window else None])
    return {x: 2 * q.shape[1] // x.head_dim * (x.head_dim + x.value_dim) for x in seen}


def _pending_floats(cache: EntryCache | None, format: Format) -> int:
    return BLOCK_ENTRIES * cache.kv_heads * cache.row_bytes(format) // 4 if cache else 0


@operation(
    differentiable=False,
    uses_pages=True,
    flops_per_position=_index_flops,
    gpu_floats=lambda *_: INDEX_ENTRIES,
)
def choose(
    ops: EagerOps, q: Tensor, weights: Tensor | None, keys: Tensor, index: Index, batch: Batch, /
) -> Tensor:
    """Adds the keys that these tokens complete to the cache, and gives each token's best entries as
    a `Selection` has them. A score is the sum over heads of weight * relu(query . key), and ties go
    to the earlier entry."""
    scores = ops.take(len(q), index.top_k + INDEX_ENTRIES * ops.compute.on_gpu)
    chosen = ops.take(len(q), index.columns)
    # More room saves a GPU launches, and changes no choice.
    spare = ops.store.workspace.rest() if ops.compute.on_gpu else None
    if spare is not None and (width := min(len(spare) // len(q), _NO_END)) > scores.shape[1]:
        scores = spare[: len(q) * width].view(len(q), width)
    ranking = Ranking(q, weights, chosen, scores, index.top_k)
    with _timed(ops):
        for rows, pages, places, _ in _visit(ops, index.cache, keys, Selection(), batch):
            ops.kernels.choose_entries(ranking.of(rows), pages, places)
    return chosen


@composite(
    uses_pages=True,
    flops_per_position=_attention_flops,
    gpu_floats=lambda *arguments: _pending_floats(arguments[4].cache, F32),
)
def sparse_attention(
    ops: Ops,
    q: Tensor,
    entries: Tensor | None,
    chosen: Tensor | None,
    latest: Tensor | None,
    layer: SparseHeads,
    batch: Batch,
    /,
) -> Tensor:
    """Adds the `entries` that these tokens complete to the cache, rounded to its type. Each token
    attends to those that it has `chosen`, or else to all so far, and to a window of the `latest`
    rows, which are both keys and values. One that sees nothing gets zeros."""
    return ops.sparse_attention_and_softmax(q, entries, chosen, latest, layer, batch)[0]


@operation(saves=Saves.INPUTS_AND_RESULTS)
def sparse_attention_and_softmax(
    ops: EagerOps,
    q: Tensor,
    entries: Tensor | None,
    chosen: Tensor | None,
    latest: Tensor | None,
    layer: SparseHeads,
    batch: Batch,
    /,
) -> tuple[Tensor, Tensor]:
    """Also gives each query's reference score and total, which the backward reads."""
    cache, window, shape = layer.cache, layer.window, layer.cache or _as_cache(layer)
    assert (entries is None, latest is None) == (cache is None, window is None)
    assert (chosen is None) == (shape.most_chosen == 0)
    heads, selection = q.shape[1] // shape.head_dim, Selection(chosen, layer.span)
    pending = None
    if cache and ops.compute.on_gpu and _spilled(ops, cache):
        pending = ops.take(len(q), _pending_floats(cache, ops.store.kv.layout.format))
    softmax, out = ops.take(len(q), 2 * heads), ops.take(len(q), heads * shape.value_dim)
    queries = SparseQueries(q, out, softmax, layer.scale, ops.address(layer.sinks), pending=pending)
    with _timed(ops):
        if window and latest is not None:
            states, own = states_of(ops, window.cache, batch), queries._replace(finishes=not cache)
            ops.kernels.attend_to_window(own, latest, window.reach, states)
            if states.pages:
                ops.kernels.keep_latest(latest, window.reach, states)
        if cache and entries is not None:
            for rows, pages, places, first in _visit(ops, cache, entries, selection, batch):
                own = queries.of(rows)._replace(fresh=first and not window)
                ops.kernels.attend_to_entries(own, selection.of(rows), pages, places)
    return out, softmax


@sparse_attention_and_softmax.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    q: SavedTensor,
    entries: SavedTensor | None,
    chosen: SavedTensor | None,
    latest: SavedTensor | None,
    layer: SparseHeads,
    batch: Batch,
    *results: SavedTensor,
) -> list[Tensor | None]:
    out, softmax = (x.load() for x in results)
    queries = SparseQueries(q.load(), out, softmax, layer.scale, ctx.ops.address(layer.sinks))
    to_q, means = ctx.take(*q.shape), ctx.take(len(out), 2 * queries.heads)
    shares: list[Tensor | None] = [to_q]
    calls = []
    if layer.cache and entries:
        selection = Selection(chosen.load() if chosen else None, layer.span)
        calls.append((entries, selection, layer.cache, ctx.store.kv.layout.format))
    if latest:
        calls.append((latest, Selection(), _as_cache(layer), F32))
    for rows, selection, cache, format in calls:
        buffers = [rows.load(), gradient, to_q, to_rows := ctx.take(*rows.shape), means]
        for sums in ctx.vector_gradient(layer.sinks if queries.fresh else None):
            ctx.kernels.sparse_attention_gradient(
                queries, selection, buffers, cache, format, ctx.segments, sums
            )
        queries = queries._replace(fresh=False)
        shares += [to_rows] if selection.chosen is None else [to_rows, None]
    return shares


def _as_cache(layer: SparseHeads) -> EntryCache:
    """The shape of its window's rows."""
    assert layer.window
    return EntryCache(1, layer.window.columns, layer.window.reach)


def _spilled(ops: EagerOps, cache: EntryCache) -> SpilledPages | None:
    spilled = ops.store.spilled
    return spilled if spilled and spilled.has_pages_of(cache) else None


def _visit(
    ops: EagerOps, cache: EntryCache, entries: Tensor, selection: Selection, batch: Batch
) -> Iterator[tuple[slice, Pages, Places, bool]]:
    """The pages that some rows see, once their entries are in them: all that are in memory, and
    then each run of those that are not. The flag says that they are those rows' first."""
    assert entries.shape == (len(batch), cache.kv_heads * cache.row_floats)
    layout, spilled = ops.store.kv.layout, _spilled(ops, cache)
    until = spilled.resident_pages * PAGE_TOKENS if spilled else _NO_END
    address = ops.store.kv.address + layout.offsets[cache]
    pages = Pages(cache, layout.format, address, layout.page_bytes, 0, until)
    for rows in batch.turns:
        places = ops.places(batch, layout.group_of[cache], rows)
        ops.kernels.write_entries(entries[rows], pages, places)
        yield rows, pages, places, True
    if not spilled:
        return
    chosen = None
    if selection.chosen is not None:
        chosen = partial(_entries_of, ops.compute.fetch(selection.chosen).numpy(), selection.span)
    for run, address in spilled.visit(cache, chosen):
        rows = slice(run.rows.start, run.rows.stop)
        starts = np.full(len(run.rows), -run.start // PAGE_TOKENS, np.int32)
        places = Places.of(batch.positions[rows], starts, run.table, ops.compute.put)
        pages = Pages(cache, layout.format, address, run.stride, run.start, run.end)
        ops.kernels.write_entries(entries[rows], pages, places)
        yield rows, pages, places, False


def _entries_of(chosen: np.ndarray, span: int, rows: slice) -> np.ndarray:
    """Those that any of some tokens has chosen."""
    choices = np.flatnonzero(np.bincount(chosen[rows].ravel().astype(np.int32) + 1)[1:])
    return (choices[:, None] * span + np.arange(span)).ravel()


@contextmanager
def _timed(ops: EagerOps) -> Iterator[None]:
    started = time.perf_counter()
    yield
    if not ops.compute.on_gpu:  # There it has only been queued.
        ops.attention_seconds += time.perf_counter() - started
