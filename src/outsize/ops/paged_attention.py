"""Attention over the KV cache, whose pages may be in memory or a tier down."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS, SEGMENT_TOKENS
from outsize.formats.layouts import F32
from outsize.kernels.types import VALUE_BLOCK, Pages, Places, Turning
from outsize.memory.kv import KVCache, PageLayout
from outsize.ops.batch import Batch
from outsize.ops.layers import HeadRotation, Heads
from outsize.ops.operation import Saves, composite, operation
from outsize.system.sizes import ceil_div

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops
    from outsize.ops.tensor_parallel import Held, TensorParallelOps

_NO_END = 1 << 30
_ENCODER_KEYS = 2 * SEGMENT_TOKENS  # A head's keys and values for so many fit the L2 cache.


def _flops(q: Tensor, k: Tensor, v: Tensor, layer: Heads, *_: object) -> dict[KVCache, int]:
    cache = layer.cache
    return {cache: 2 * q.shape[1] // cache.head_dim * (cache.head_dim + cache.value_dim)}


@composite()
def rotary_attention(
    ops: Ops, q: Tensor, k: Tensor, v: Tensor, turn: HeadRotation, layer: Heads, batch: Batch, /
) -> Tensor:
    """`attention`, after any norms of q and k and then `partial_rope`."""
    if turn.norms:
        q, k = ops.rms_norm(q, turn.norms[0]), ops.rms_norm(k, turn.norms[1])
    q, k = (ops.partial_rope(x, turn.rotary, layer.cache.head_dim, batch) for x in (q, k))
    return ops.attention(q, k, v, layer, batch)


@rotary_attention.register_fused
def _(
    ops: EagerOps, q: Tensor, k: Tensor, v: Tensor, turn: HeadRotation, layer: Heads, batch: Batch
) -> Tensor:
    (cache, scale, sinks, _), spilled = layer, ops.store.spilled
    plain = len(batch.turns) == 1 and not (spilled and spilled.has_pages_of(cache))
    if not (ops.fuses_on_gpu and plain) or batch.by_tier[1] or batch.last_seen is not None:
        return rotary_attention.decompose(ops, q, k, v, turn, layer, batch)
    if (norms := turn.norms) and norms[0].gain.shape[0] != cache.head_dim:
        q, k, norms = ops.rms_norm(q, norms[0]), ops.rms_norm(k, norms[1]), ()
    gains, epsilon = [ops.vector(norm.gain) for norm in norms], norms[0].epsilon if norms else 0.0
    turning = Turning(ops.rope_table(turn.rotary, batch), gains, epsilon, ops.take(*q.shape))
    buffers = with_results(ops, q, k, v, cache)
    also = None if cache.value_dim % GROUP_COLUMNS else ops.room_to_prepare(buffers[3])
    places = ops.places(batch, ops.store.kv.layout.group_of[cache], batch.turns[0])
    ops.kernels.rotary_attention(
        buffers, _resident_pages(ops, cache, _NO_END), places, scale, ops.address(sinks),
        ops.store.workspace.rest(), turning, also,
    )  # fmt: skip
    return buffers[3]


@composite(uses_pages=True, prepares=True, flops_per_position=_flops)
def attention(
    ops: Ops, q: Tensor, k: Tensor, v: Tensor, layer: Heads, batch: Batch, /, *biases: Tensor
) -> Tensor:
    """Adds k and v to the cache, rounded to its type, then attends to it: causally, except within
    bidirectional embeddings. Layers may share a cache if they give it the same k and v.

    `biases`, if any, are two. The first has a sink for each head of each token. The second has a
    run for each head, whose column d is added to the score of the position d before the token.
    """
    return ops.attention_and_softmax(q, k, v, layer, batch, *biases)[0]


@attention.register_sharded
def _(
    parallel: TensorParallelOps,
    q: Held,
    k: Held,
    v: Held,
    layer: Heads,
    batch: Batch,
    *biases: Held,
) -> Held:
    """By KV heads. Latent attention has one for all its heads, so every rank does all of it."""
    sharding, cache, sinks = parallel.sharding, layer.cache, layer.sinks
    if (heads := sharding.edges.get(cache)) is None:
        return parallel.replicated(attention, q, k, v, layer, batch, *biases)
    queries, keys, out, *own_biases = (
        parallel.narrowed(x, [head * x.shape[1] // cache.kv_heads for head in heads])
        for x in (q, k, v, *biases)
    )
    if (own := sharding.caches[cache]).kv_heads:
        part = layer._replace(cache=own, sinks=sinks and sharding.parts[sinks])
        out = parallel.local.attention(queries, keys, out, part, batch, *own_biases)
    width = q.shape[1] // cache.kv_heads // cache.head_dim * cache.value_dim
    return parallel.shard(out, [head * width for head in heads])


@operation(saves=Saves.INPUTS_AND_RESULTS)
def attention_and_softmax(
    ops: EagerOps, q: Tensor, k: Tensor, v: Tensor, layer: Heads, batch: Batch, /, *biases: Tensor
) -> tuple[Tensor, Tensor]:
    """Also gives each query's largest score and sum, which the backward reads."""
    started, on_gpu = time.perf_counter(), ops.compute.on_gpu
    cache, scale, sinks, _ = layer
    assert len(q) == len(batch)
    assert not biases or (biases[0].shape[1] == q.shape[1] // cache.head_dim and not sinks)
    buffers, scores = [*with_results(ops, q, k, v, cache), *biases], ops.address(sinks)
    spare = ops.store.workspace.rest() if on_gpu else None
    for rows, pages, places_of in visit_pages(ops, layer, batch):
        own = buffers if rows == slice(0, len(q)) else [x[rows] for x in buffers]
        ops.kernels.attention(own, pages, places_of(rows), scale, scores, spare)
    if not on_gpu:  # There it has only been queued.
        ops.attention_seconds += time.perf_counter() - started
    return buffers[3], buffers[4]


def visit_pages(
    ops: EagerOps, layer: Heads, batch: Batch
) -> Iterator[tuple[slice, Pages, Callable[[slice], Places]]]:
    """A layer's pages that are in memory, and then each run of those that are not. They come with
    the rows that see them, and a function that gives the places of any of those."""
    cache, layout, put = layer.cache, ops.store.kv.layout, ops.compute.put
    last_seen = None if layer.causal else batch.last_seen

    def seeing(places: Places, rows: slice) -> Places:
        return places if last_seen is None else replace(places, last_seen=put(last_seen[rows]))

    def in_table(rows: slice) -> Places:
        return seeing(ops.places(batch, layout.group_of[cache], rows), rows)

    def end_to_end(rows: slice) -> Places:
        return seeing(Places.of(batch.positions[rows], batch.table_starts[rows], None, put), rows)

    spilled = ops.store.spilled
    spilled = spilled if spilled and spilled.has_pages_of(cache) else None
    until = spilled.resident_pages * PAGE_TOKENS if spilled else _NO_END
    for rows in batch.turns:
        yield rows, _resident_pages(ops, cache, until), in_table
    for run, address in spilled.visit(cache) if spilled else ():
        pages = Pages(cache, layout.format, address, run.stride, run.start, run.end)
        yield _rows_that_see(run.rows, batch, last_seen), pages, end_to_end


@attention_and_softmax.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    q: SavedTensor,
    k: SavedTensor,
    v: SavedTensor,
    layer: Heads,
    batch: Batch,
    *others: SavedTensor,
) -> list[Tensor]:
    (cache, scale, sinks, causal), (biases, results) = layer, (others[:-2], others[-2:])
    saved, outs = [x.load() for x in (q, k, v, *results)], [ctx.take(*x.shape) for x in (q, k, v)]
    means = ctx.take(len(gradient), 2 * gradient.shape[1] // cache.value_dim)
    buffers, format = [*saved, gradient, *outs, means], ctx.store.kv.layout.format
    outs += (to_biases := [ctx.take(*x.shape) for x in biases])
    buffers += [*(x.load() for x in biases), *to_biases]
    segments = ctx.segments
    if not causal and batch.last_seen is not None:
        segments = replace(segments, last_seen=batch.last_seen)
    for sums in ctx.vector_gradient(sinks):
        ctx.kernels.attention_gradient(
            buffers, cache, format, segments, scale, ctx.ops.address(sinks), sums
        )
    return outs


@operation()
def encoder_attention(
    ops: EagerOps,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_dim: int,
    scale: float,
    bounds: Sequence[int] = (),
    /,
) -> Tensor:
    """Each row sees all rows of its own sequence, in fp32, and nothing is cached. `bounds` are each
    sequence's first row and then the end, if there are several. It has no backward."""
    cache = KVCache(k.shape[1] // head_dim, head_dim)
    buffers, stride = with_results(ops, q, k, v, cache), PageLayout([cache], F32).page_bytes
    room = ops.take(ceil_div(min(len(q), _ENCODER_KEYS), PAGE_TOKENS), stride // 4)
    for first, end in pairwise(bounds or (0, len(q))):
        own, positions = [x[first:end] for x in buffers], np.arange(end - first, dtype=np.int32)
        places = Places.of(positions, np.zeros_like(positions), None, ops.compute.put)
        places.last_seen = ops.compute.put(np.full_like(positions, end - first - 1))
        for start in range(0, end - first, _ENCODER_KEYS):
            pages = Pages(cache, F32, room.data_ptr(), stride, start, start + _ENCODER_KEYS)
            ops.kernels.attention(own, pages, places, scale, 0)
    return buffers[3]


def _rows_that_see(rows: range, batch: Batch, last_seen: np.ndarray | None) -> slice:
    """Some rows of one segment, and those before them that share bidirectional embeddings."""
    first = rows.start
    while (
        last_seen is not None
        and first not in batch.bounds
        and last_seen[first - 1] == last_seen[first]
    ):
        first -= 1
    return slice(first, rows.stop)


def with_results(ops: EagerOps, q: Tensor, k: Tensor, v: Tensor, cache: KVCache) -> list[Tensor]:
    """The kernel's buffers: those three, and room for the result and for the softmax's sums."""
    tokens, (heads, rest) = q.shape[0], divmod(q.shape[1], cache.head_dim)
    assert (rest, heads % cache.kv_heads) == (0, 0)
    assert k.shape == (tokens, cache.kv_heads * cache.head_dim)
    assert v.shape == (tokens, cache.kv_heads * cache.value_dim)
    parts = ceil_div(cache.value_dim, VALUE_BLOCK) if ops.compute.on_gpu or ops.is_dry else 1
    softmax, out = ops.take(tokens, 2 * heads * parts), ops.take(tokens, heads * cache.value_dim)
    return [q, k, v, out, softmax]


def _resident_pages(ops: EagerOps, cache: KVCache, until: int) -> Pages:
    kv, layout = ops.store.kv, ops.store.kv.layout
    address = kv.address + layout.offsets[cache]
    return Pages(cache, layout.format, address, layout.page_bytes, 0, until)
