"""Sums among the runs of a row's columns, such as its heads or its residual streams."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

from torch import Tensor

from outsize.ops.operation import composite, operation

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops


@operation(recomputes=True)
def repeat(ops: EagerOps, x: Tensor, count: int, run: int, /) -> Tensor:
    """Each run of `run` columns, `count` times over."""
    out = ops.take(len(x), count * x.shape[1])
    ops.kernels.mix_runs(None, x.view(-1, run), run, out.view(-1, count * run))
    return out


@repeat.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, count: int, run: int) -> list[Tensor]:
    return [ctx.ops.sum_runs(gradient, count, run)]


@operation()
def sum_runs(ops: EagerOps, x: Tensor, count: int, run: int, /) -> Tensor:
    """Adds each `count` neighbouring runs of `run` columns."""
    assert x.shape[1] % (count * run) == 0
    out = ops.take(len(x), x.shape[1] // count)
    ops.kernels.mix_runs(None, x.view(-1, count * run), run, out.view(-1, run))
    return out


@sum_runs.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, count: int, run: int) -> list[Tensor]:
    return [ctx.ops.repeat(gradient, count, run)]


@composite()
def mix_runs(ops: Ops, weights: Tensor, x: Tensor, run: int, /) -> Tensor:
    """Weighted sums of a row's runs. `weights` has, for each of those, its share of each sum."""
    parts = [ops.columns(x, start, run) for start in range(0, x.shape[1], run)]
    count = weights.shape[1] // len(parts)

    def total(number: int) -> Tensor:
        shares = (ops.columns(weights, at, 1) for at in range(number, weights.shape[1], count))
        return reduce(ops.add, map(ops.multiply, shares, parts))

    return reduce(lambda left, right: ops.join(left, right, 1), map(total, range(count)))


@mix_runs.register_fused
def _(ops: EagerOps, weights: Tensor, x: Tensor, run: int) -> Tensor:
    out = ops.take(len(x), weights.shape[1] // (x.shape[1] // run) * run)
    ops.kernels.mix_runs(weights, x, run, out)
    return out


@composite()
def clip_norm(ops: Ops, x: Tensor, run: int, limit: float, /) -> Tensor:
    """Scales down each run whose length is over the `limit`."""
    factors = ops.clip_factor(ops.sum_runs(ops.multiply(x, x), run, 1), limit)
    return ops.multiply(x, ops.repeat(factors, run, 1))


@composite()
def sinkhorn(ops: Ops, x: Tensor, size: int, rounds: int, epsilon: float, /) -> Tensor:
    """Divides each token's square matrix by its columns' sums, and then for each further round by
    its rows' and its columns' again, so that all come near to 1 (Sinkhorn and Knopp, 1967)."""
    for turn in range(2 * rounds - 1):
        run = 1 if turn % 2 else size
        x = ops.divide(x, ops.repeat(ops.offset(ops.sum_runs(x, size, run), epsilon), size, run))
    return x


@sinkhorn.register_fused
def _(ops: EagerOps, x: Tensor, size: int, rounds: int, epsilon: float) -> Tensor:
    ops.kernels.sinkhorn(x, size, rounds, epsilon, out := ops.take(*x.shape))
    return out
