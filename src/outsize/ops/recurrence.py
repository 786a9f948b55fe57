"""The operations with a state for each sequence. Over ranks, every one keeps the whole state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from outsize.kernels.types import Rule, States
from outsize.memory.kv import KVCache
from outsize.ops.batch import Batch
from outsize.ops.layers import Convolution, Recurrence
from outsize.ops.operation import Saves, operation

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps


@operation(saves=Saves.INPUTS, recomputes=True, uses_pages=True)
def convolve(
    ops: EagerOps, x: Tensor, layer: Convolution, batch: Batch, token_taps: Tensor | None = None, /
) -> Tensor:
    """Convolves each column causally, with zeros before position 0. If the layer has heads,
    `token_taps` are added to the taps of every column of each."""
    shape, own = layer.shape, x[:, :0] if token_taps is None else token_taps
    assert (x.shape[1], own.shape[1]) == (shape.columns, shape.heads * shape.width)
    out, vectors = ops.take(*x.shape), [*map(ops.address, layer.weights)]
    ops.kernels.convolve([x, own, out], shape, vectors, states_of(ops, layer.cache, batch))
    return out


@convolve.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    x: SavedTensor,
    layer: Convolution,
    batch: Batch,
    token_taps: SavedTensor | None,
) -> list[Tensor]:
    inputs, nothing = [each.load() for each in (x, token_taps) if each], gradient[:, :0]
    outs, absent = [ctx.take(*each.shape) for each in inputs], [] if token_taps else [nothing]
    has_bias = layer.bias is not None and ctx.store.trains(layer.bias)
    to_sums = ctx.take(*x.shape) if token_taps or has_bias else nothing
    buffers = [*inputs, *absent, gradient, *outs, *absent, to_sums]
    for sums in ctx.vector_gradient(layer.taps):
        vectors = [*map(ctx.ops.address, layer.weights), sums]
        ctx.kernels.convolve_gradient(buffers, layer.shape, vectors, ctx.segments)
    ctx.add_rows(to_sums, layer.bias, ctx.segments)
    return outs


@operation(saves=Saves.INPUTS, uses_pages=True)
def recur(
    ops: EagerOps, qkv: Tensor, a: Tensor, b: Tensor | None, layer: Recurrence, batch: Batch, /
) -> Tensor:
    """Each value head has a matrix S, with a row for each key column. At a token it decays, takes
    in a value, and answers a query. With step = softplus(a + bias), the rules are:

    GATED_DELTA: q and k are scaled to length 1. S decays by exp(-exp(rate) * step), gains
    sigmoid(b) * k (v - S.T k).T, and gives S.T q / sqrt(key_dim).

    KIMI: the same, with an `a` and so a decay for each row. With a lower bound, that is
    exp(lower_bound * sigmoid(exp(rate) * (a + bias))).

    MAMBA2: the columns are v, k and q in that order, which it calls x, B and C, and there is no
    `b`. S decays in the same way, gains step * k v.T, and gives S.T q + skip * v.
    """
    records, shape = _records(ops, [qkv, a, a[:, :0] if b is None else b], layer), layer.shape
    out, skips = ops.take(len(qkv), shape.value_heads * shape.value_dim), ops.address(layer.skips)
    ops.kernels.delta_rule(records, shape, skips, states_of(ops, layer.cache, batch), out)
    return out


@recur.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    qkv: SavedTensor,
    a: SavedTensor,
    b: SavedTensor | None,
    layer: Recurrence,
    batch: Batch,
) -> list[Tensor]:
    kernels, shape, segments = ctx.kernels, layer.shape, ctx.segments
    inputs, absent = [x.load() for x in (qkv, a, b) if x], [] if b else [gradient[:, :0]]
    records = _records(ctx.ops, [*inputs, *absent], layer)
    slopes, *outs = (ctx.take(*x.shape) for x in (records, *inputs))
    shares = ctx.take(len(gradient), shape.value_heads)  # Of the skips', and then of the rates'.
    *gates, skips = map(ctx.ops.address, layer.weights)
    kernels.delta_rule_gradient(
        [records, gradient, slopes, shares, outs[0]], shape, skips, segments
    )
    ctx.add_rows(shares, layer.skips, segments)
    kernels.delta_inputs_gradient([*inputs, *absent, slopes, *outs, *absent, shares], shape, gates)
    ctx.add_rows(shares, layer.rates, segments)
    ctx.add_rows(outs[1], layer.biases, segments)
    return outs


def _records(ops: EagerOps, inputs: Sequence[Tensor], layer: Recurrence) -> Tensor:
    shape, heads = layer.shape, layer.shape.value_heads
    widths = shape.columns, heads * shape.decays, heads * (shape.rule is not Rule.MAMBA2)
    assert tuple(x.shape[1] for x in inputs) == widths
    out, gates = ops.take(len(inputs[0]), heads * shape.record), (layer.rates, layer.biases)
    ops.kernels.delta_inputs([*inputs, out], shape, [*map(ops.address, gates)])
    return out


def states_of(ops: EagerOps, cache: KVCache, batch: Batch) -> States:
    kv, places = ops.store.kv, ops.places(batch, 0, slice(0, len(batch)))
    pages, offset = kv.address if batch.segments[0].state else 0, kv.layout.state_offsets
    return States(ops.segments(batch), places, pages, kv.layout.page_bytes // 4, offset[cache])
