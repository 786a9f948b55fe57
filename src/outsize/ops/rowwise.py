"""The operations on runs of a row's columns: dealing them out, normalising and rotating them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from outsize.kernels.types import Vector
from outsize.ops.batch import Batch
from outsize.ops.layers import LayerNorm, Norm, Rotary
from outsize.ops.operation import Saves, composite, operation

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops
    from outsize.ops.tensor_parallel import Held, TensorParallelOps


@operation()
def split(ops: EagerOps, x: Tensor, left: int, right: int, /) -> list[Tensor]:
    """Deals columns out in turn: `left` to the first result, then `right` to the second."""
    runs, rest = divmod(x.shape[1], left + right)
    assert rest == 0
    outs = [ops.take(len(x), runs * width) for width in (left, right)]
    ops.copy_columns(outs[0], 0, x, 0, left, runs)
    ops.copy_columns(outs[1], 0, x, left, right, runs)
    return outs


@split.register_backward
def _(ctx: Backward, gradients: list[Tensor], x: SavedTensor, *widths: int) -> list[Tensor]:
    return [ctx.ops.join(gradients[0], gradients[1], x.shape[1] // sum(widths))]


@operation()
def join(ops: EagerOps, left: Tensor, right: Tensor, runs: int, /) -> Tensor:
    """Undoes a `split` that went round `runs` times."""
    out, width = ops.take(len(left), left.shape[1] + right.shape[1]), left.shape[1] // runs
    ops.copy_columns(out, 0, left, 0, width, runs)
    ops.copy_columns(out, width, right, 0, right.shape[1] // runs, runs)
    return out


@join.register_backward
def _(
    ctx: Backward, gradient: Tensor, left: SavedTensor, right: SavedTensor, runs: int
) -> list[Tensor]:
    return ctx.ops.split(gradient, left.shape[1] // runs, right.shape[1] // runs)


@operation()
def columns(ops: EagerOps, x: Tensor, start: int, count: int, /) -> Tensor:
    """So many of each row's columns, from `start` on."""
    assert 0 <= start < start + count <= x.shape[1]
    ops.copy_columns(out := ops.take(len(x), count), 0, x, start, count)
    return out


@columns.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, start: int, count: int) -> list[Tensor]:
    ctx.kernels.copy((out := ctx.take(*x.shape)).data_ptr(), 0, out.nbytes)
    ctx.ops.copy_columns(out, start, gradient, 0, count)
    return [out]


@operation()
def pad_columns(ops: EagerOps, x: Tensor, width: int, /) -> Tensor:
    """Each row, and then zeros up to that `width`."""
    ops.kernels.copy((out := ops.take(len(x), width)).data_ptr(), 0, out.nbytes)
    ops.copy_columns(out, 0, x, 0, x.shape[1])
    return out


@pad_columns.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, width: int) -> list[Tensor]:
    return [ctx.ops.columns(gradient, 0, x.shape[1])]


@composite()
def replace_columns(ops: Ops, residual: Tensor, start: int, x: Tensor, /) -> Tensor:
    """A `residual` that is not used again, with `x` in place of its columns from `start` on."""
    end, width = start + x.shape[1], residual.shape[1]
    x = ops.join(ops.columns(residual, 0, start), x, 1) if start else x
    return ops.join(x, ops.columns(residual, end, width - end), 1) if end < width else x


@replace_columns.register_fused
def _(ops: EagerOps, residual: Tensor, start: int, x: Tensor) -> Tensor:
    assert start + x.shape[1] <= residual.shape[1]
    ops.prepared.pop(residual.data_ptr(), None)
    ops.copy_columns(residual, start, x, 0, x.shape[1])
    return residual


@replace_columns.register_sharded
def _(parallel: TensorParallelOps, residual: Held, start: int, x: Held) -> Tensor:
    return parallel.replicated(replace_columns, residual, start, x)


@operation(differentiable=False)
def detach(ops: EagerOps, x: Tensor, /) -> Tensor:
    """The same values, through which no gradient goes back."""
    return ops.columns(x, 0, x.shape[1])


@operation(
    saves=Saves.INPUTS, recomputes=True, prepares=True, run_width=lambda x, norm: norm.gain.shape[0]
)
def rms_norm(ops: EagerOps, x: Tensor, norm: Norm, /) -> Tensor:
    """Normalises each run of columns as long as the gain: a whole row, or each head."""
    assert x.shape[1] % norm.gain.shape[0] == 0
    arguments = x, (gain := ops.vector(norm.gain)), norm.epsilon, (out := ops.take(*x.shape))
    if gain.size == x.shape[1] and (also := ops.room_to_prepare(out)):
        ops.kernels.rms_norm_for_matmul(*arguments, also)
    else:
        ops.kernels.rms_norm(*arguments)
    return out


@rms_norm.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, norm: Norm) -> list[Tensor]:
    gain, out = ctx.ops.vector(norm.gain), ctx.take(*x.shape)
    buffers = x.load(), gradient, ctx.take(len(out), x.shape[1] // gain.size), out
    for sums in ctx.vector_gradient(norm.gain):
        ctx.kernels.rms_norm_gradient(buffers, gain, norm.epsilon, ctx.segments, sums)
    return [out]


@operation(saves=Saves.INPUTS, recomputes=True, run_width=lambda x, run, epsilon: run)
def normalise(ops: EagerOps, x: Tensor, run: int, epsilon: float, /) -> Tensor:
    """`rms_norm` of each run of so many columns, with no gain."""
    assert x.shape[1] % run == 0
    ops.kernels.rms_norm(x, Vector(0, run), epsilon, out := ops.take(*x.shape))
    return out


@normalise.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, run: int, epsilon: float) -> list[Tensor]:
    out = ctx.take(*x.shape)
    buffers = x.load(), gradient, ctx.take(len(out), x.shape[1] // run), out
    ctx.kernels.rms_norm_gradient(buffers, Vector(0, run), epsilon, ctx.segments, 0)
    return [out]


@composite()
def layer_norm(ops: Ops, x: Tensor, layer: LayerNorm, /) -> Tensor:
    """Over whole rows."""
    width = x.shape[1]
    centred = ops.add(x, ops.sum_runs(x, width, 1), -1 / width)
    return ops.add(ops.rms_norm(centred, layer.norm), layer.bias)


@operation(saves=Saves.INPUTS_AND_RESULTS, run_width=lambda x, run: run)
def softmax(ops: EagerOps, x: Tensor, run: int, /) -> Tensor:
    """Of each run of so many columns."""
    logs = ops.take(*x.shape)
    ops.kernels.log_softmax(x.view(-1, run), logs.view(-1, run))
    return ops.exp(logs)


@softmax.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, run: int, out: SavedTensor) -> list[Tensor]:
    ops, shares = ctx.ops, out.load()
    means = ops.repeat(ops.sum_runs(ops.multiply(shares, gradient), run, 1), run, 1)
    return [ops.multiply(shares, ops.add(gradient, means, -1))]


@operation(run_width=lambda x, rotary, batch, direction: 2 * len(rotary.frequencies))
def rope(ops: EagerOps, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1, /) -> Tensor:
    """Rotates column i of each head with column i + head_dim / 2."""
    tokens, columns = x.shape
    assert (tokens, columns % (2 * len(rotary.frequencies))) == (len(batch), 0)
    ops.kernels.rope(x, ops.rope_table(rotary, batch), direction, out := ops.take(tokens, columns))
    return out


@rope.register_backward
def _(
    ctx: Backward, gradient: Tensor, x: SavedTensor, rotary: Rotary, batch: Batch, direction: int
) -> list[Tensor]:
    return [ctx.ops.rope(gradient, rotary, batch, -direction)]


@composite(run_width=lambda x, rotary, head_dim, batch: head_dim)
def partial_rope(ops: Ops, x: Tensor, rotary: Rotary, head_dim: int, batch: Batch, /) -> Tensor:
    """`rope` on the first columns of each head, as many as `rotary` covers."""
    if (width := 2 * len(rotary.frequencies)) == head_dim:
        return ops.rope(x, rotary, batch)
    turned, plain = ops.split(x, width, head_dim - width)
    return ops.join(ops.rope(turned, rotary, batch), plain, x.shape[1] // head_dim)


@operation()
def log_softmax(ops: EagerOps, x: Tensor, /) -> Tensor:
    """For sampling. Training has it in training/labels.py, with the loss."""
    ops.kernels.log_softmax(x, out := ops.take(*x.shape))
    return out
