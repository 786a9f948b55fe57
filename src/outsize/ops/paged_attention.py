"""Causal attention over the KV cache, whose pages may be in memory or a tier down."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from torch import Tensor

from outsize._native import PAGE_TOKENS
from outsize.kernels.types import VALUE_BLOCK, Pages, Places
from outsize.ops.batch import Batch
from outsize.ops.layers import Heads
from outsize.ops.operation import Saves, composite, operation
from outsize.system.sizes import ceil_div

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops
    from outsize.ops.tensor_parallel import Held, TensorParallelOps

_NO_END = 1 << 30


def _flops(q: Tensor, k: Tensor, v: Tensor, layer: Heads, batch: Batch) -> int:
    return 2 * q.shape[1] // layer.cache.head_dim * (layer.cache.head_dim + layer.cache.value_dim)


@composite(uses_pages=True, flops_per_position=_flops)
def attention(ops: Ops, q: Tensor, k: Tensor, v: Tensor, layer: Heads, batch: Batch, /) -> Tensor:
    """Adds k and v to the cache, rounded to its type, then attends to it causally."""
    return ops.attention_and_softmax(q, k, v, layer, batch)[0]


@attention.register_sharded
def _(parallel: TensorParallelOps, q: Held, k: Held, v: Held, layer: Heads, batch: Batch) -> Held:
    """By KV heads. Latent attention has one for all its heads, so every rank does all of it."""
    sharding, (cache, scale, sinks) = parallel.sharding, layer
    if (heads := sharding.edges.get(cache)) is None:
        return parallel.replicated(attention, q, k, v, layer, batch)
    queries, keys, out = (
        parallel.narrowed(x, [head * x.shape[1] // cache.kv_heads for head in heads])
        for x in (q, k, v)
    )
    if (own := sharding.caches[cache]).kv_heads:
        part = Heads(own, scale, sinks and sharding.parts[sinks])
        out = parallel.local.attention(queries, keys, out, part, batch)
    width = q.shape[1] // cache.kv_heads // cache.head_dim * cache.value_dim
    return parallel.shard(out, [head * width for head in heads])


@operation(saves=Saves.INPUTS_AND_RESULTS)
def attention_and_softmax(
    ops: EagerOps, q: Tensor, k: Tensor, v: Tensor, layer: Heads, batch: Batch, /
) -> tuple[Tensor, Tensor]:
    """Also gives each query's largest score and sum, which the backward reads."""
    started, on_gpu, kv = time.perf_counter(), ops.compute.on_gpu, ops.store.kv
    cache, scale, sinks = layer
    tokens, (heads, rest) = len(batch), divmod(q.shape[1], cache.head_dim)
    assert (q.shape[0], rest, heads % cache.kv_heads) == (tokens, 0, 0)
    assert k.shape == (tokens, cache.kv_heads * cache.head_dim)
    assert v.shape == (tokens, cache.kv_heads * cache.value_dim)
    parts = ceil_div(cache.value_dim, VALUE_BLOCK) if on_gpu or ops.is_dry else 1
    softmax, out = ops.take(tokens, 2 * heads * parts), ops.take(tokens, heads * cache.value_dim)
    buffers, scores, layout = [q, k, v, out, softmax], ops.address(sinks), kv.layout

    spilled = ops.store.spilled
    spilled = spilled if spilled and spilled.has_pages_of(cache) else None
    until = spilled.resident_pages * PAGE_TOKENS if spilled else _NO_END
    address = kv.address + layout.offsets[cache]
    pages = Pages(cache, layout.format, address, layout.page_bytes, 0, until)
    spare = ops.store.workspace.rest() if on_gpu else None
    for rows in batch.turns:
        own = buffers if len(batch.turns) == 1 else [x[rows] for x in buffers]
        places = ops.places(batch, layout.group_of[cache], rows)
        ops.kernels.attention(own, pages, places, scale, scores, spare)
    for run, address in spilled.visit(cache) if spilled else ():
        rows = slice(run.rows.start, run.rows.stop)
        pages = Pages(cache, layout.format, address, run.stride, run.start, run.end)
        places = Places.of(batch.positions[rows], batch.table_starts[rows], None, ops.compute.put)
        ops.kernels.attention([x[rows] for x in buffers], pages, places, scale, scores)
    if not on_gpu:  # There it has only been queued.
        ops.attention_seconds += time.perf_counter() - started
    return out, softmax


@attention_and_softmax.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    q: SavedTensor,
    k: SavedTensor,
    v: SavedTensor,
    layer: Heads,
    batch: Batch,
    *results: SavedTensor,
) -> list[Tensor]:
    cache, scale, sinks = layer
    saved, outs = [x.load() for x in (q, k, v, *results)], [ctx.take(*x.shape) for x in (q, k, v)]
    means = ctx.take(len(gradient), 2 * gradient.shape[1] // cache.value_dim)
    buffers, format = [*saved, gradient, *outs, means], ctx.store.kv.layout.format
    for sums in ctx.vector_gradient(sinks):
        ctx.kernels.attention_gradient(
            buffers, cache, format, ctx.segments, scale, ctx.ops.address(sinks), sums
        )
    return outs
