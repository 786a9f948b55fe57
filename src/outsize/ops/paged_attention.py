"""Causal attention over the KV cache, whose pages may be in memory or a tier down."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from torch import Tensor

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.kernels.types import VALUE_BLOCK, Pages, Places, Turning
from outsize.memory.kv import KVCache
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


def _flops(q: Tensor, k: Tensor, v: Tensor, layer: Heads, batch: Batch) -> int:
    return 2 * q.shape[1] // layer.cache.head_dim * (layer.cache.head_dim + layer.cache.value_dim)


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
    (cache, scale, sinks), spilled = layer, ops.store.spilled
    plain = len(batch.turns) == 1 and not (spilled and spilled.has_pages_of(cache))
    if not (ops.fuses_on_gpu and plain) or batch.by_tier[1]:
        return rotary_attention.decompose(ops, q, k, v, turn, layer, batch)
    if (norms := turn.norms) and norms[0].gain.shape[0] != cache.head_dim:
        q, k, norms = ops.rms_norm(q, norms[0]), ops.rms_norm(k, norms[1]), ()
    gains, epsilon = [ops.vector(norm.gain) for norm in norms], norms[0].epsilon if norms else 0.0
    turning = Turning(ops.rope_table(turn.rotary, batch), gains, epsilon, ops.take(*q.shape))
    buffers = _with_results(ops, q, k, v, cache)
    also = None if cache.value_dim % GROUP_COLUMNS else ops.room_to_prepare(buffers[3])
    places = ops.places(batch, ops.store.kv.layout.group_of[cache], batch.turns[0])
    ops.kernels.rotary_attention(
        buffers, _resident_pages(ops, cache, _NO_END), places, scale, ops.address(sinks),
        ops.store.workspace.rest(), turning, also,
    )  # fmt: skip
    return buffers[3]


@composite(uses_pages=True, prepares=True, flops_per_position=_flops)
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
    started, on_gpu, layout = time.perf_counter(), ops.compute.on_gpu, ops.store.kv.layout
    cache, scale, sinks = layer
    assert len(q) == len(batch)
    buffers, scores = _with_results(ops, q, k, v, cache), ops.address(sinks)

    spilled = ops.store.spilled
    spilled = spilled if spilled and spilled.has_pages_of(cache) else None
    pages = _resident_pages(
        ops, cache, spilled.resident_pages * PAGE_TOKENS if spilled else _NO_END
    )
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
    return buffers[3], buffers[4]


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


def _with_results(ops: EagerOps, q: Tensor, k: Tensor, v: Tensor, cache: KVCache) -> list[Tensor]:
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
