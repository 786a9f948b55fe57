"""Pooling groups of tokens into entries. Over ranks, every one does all of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from outsize.ops.batch import Batch
from outsize.ops.operation import Saves, operation
from outsize.ops.recurrence import states_of
from outsize.ops.sparse_layers import Pooling

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps


@operation(saves=Saves.INPUTS, uses_pages=True)
def pool(ops: EagerOps, x: Tensor, layer: Pooling, batch: Batch, /) -> Tensor:
    """The row of a group's last token gets its entry, and other rows are zero. Each column is the
    mean of the group's values, weighted by the softmax of their gates if they have any."""
    shape, states = layer.shape, states_of(ops, layer.inputs.cache, batch)
    assert (x.shape[1], bool(layer.bias)) == (shape.columns, shape.gated)
    out = ops.take(len(x), shape.width)
    ops.kernels.pool(x, shape, ops.address(layer.bias), states, out)
    if states.pages:
        ops.kernels.keep_latest(x, shape.reach, states)
    return out


@pool.register_backward
def _(
    ctx: Backward, gradient: Tensor, x: SavedTensor, layer: Pooling, batch: Batch
) -> list[Tensor]:
    buffers, bias = [x.load(), gradient, ctx.take(*x.shape)], ctx.ops.address(layer.bias)
    for sums in ctx.vector_gradient(layer.bias):
        ctx.kernels.pool_gradient(buffers, layer.shape, bias, ctx.segments, sums)
    return buffers[2:]
