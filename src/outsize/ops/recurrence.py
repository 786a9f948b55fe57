"""The recurrence of a Gated DeltaNet layer. Over ranks, every one keeps the whole state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from outsize.kernels.types import States
from outsize.ops.batch import Batch
from outsize.ops.layers import Recurrence
from outsize.ops.operation import Saves, operation

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps


@operation(saves=Saves.INPUTS, uses_pages=True)
def recur(
    ops: EagerOps, qkv: Tensor, a: Tensor, b: Tensor, layer: Recurrence, batch: Batch, /
) -> Tensor:
    """Convolves qkv causally, applies silu, and scales each query and key to length 1. Each value
    head's matrix S then decays by exp(-exp(rate) * softplus(a + bias)), gains
    sigmoid(b) * k (v - S.T k).T, and gives S.T q / sqrt(key_dim)."""
    records, shape = _records(ops, [qkv, a, b], layer, batch)[1], layer.shape
    out = ops.take(len(qkv), shape.value_heads * shape.value_dim)
    ops.kernels.delta_rule(records, shape, _states(ops, layer, batch, layer.input_floats), out)
    return out


@recur.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    qkv: SavedTensor,
    a: SavedTensor,
    b: SavedTensor,
    layer: Recurrence,
    batch: Batch,
) -> list[Tensor]:
    inputs, kernels, segments = [x.load() for x in (qkv, a, b)], ctx.kernels, ctx.segments
    convolved, records = _records(ctx.ops, inputs, layer, batch)
    slopes, to_qkv, *outs = (ctx.take(*x.shape) for x in (records, qkv, qkv, a, b, a))
    kernels.delta_rule_gradient([records, gradient, slopes, to_qkv], layer.shape, segments)
    taps, rates, biases = map(ctx.store.vector, layer.weights)
    buffers = [convolved, *inputs[1:], slopes, *outs]
    kernels.delta_inputs_gradient(buffers, layer.shape, rates, biases)
    to_convolved, to_a, to_b, to_rates = outs
    ctx.add_rows(to_rates, layer.rates, segments)
    ctx.add_rows(to_a, layer.biases, segments)
    for sums in ctx.vector_gradient(layer.taps):
        buffers = [inputs[0], to_convolved, to_qkv]
        kernels.convolve_gradient(buffers, taps, layer.width, segments, sums)
    return [to_qkv, to_a, to_b]


def _records(
    ops: EagerOps, inputs: Sequence[Tensor], layer: Recurrence, batch: Batch
) -> list[Tensor]:
    """The convolution's result, and each head's record."""
    (qkv, a, b), shape = inputs, layer.shape
    assert (qkv.shape[1], a.shape[1], b.shape[1]) == (shape.columns, *[shape.value_heads] * 2)
    outs = [ops.take(len(qkv), n) for n in (shape.columns, shape.value_heads * shape.record)]
    vectors, states = [*map(ops.store.vector, layer.weights)], _states(ops, layer, batch, 0)
    ops.kernels.delta_inputs([*inputs, *outs], shape, vectors, layer.width, states)
    return outs


def _states(ops: EagerOps, layer: Recurrence, batch: Batch, offset: int) -> States:
    kv, places = ops.store.kv, ops.places(batch, 0, slice(0, len(batch)))
    pages = kv.address if batch.segments[0].state else 0
    offset += kv.layout.state_offsets[layer.cache]
    return States(ops.segments(batch), places, pages, kv.layout.page_bytes // 4, offset)
