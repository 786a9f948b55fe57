"""Attention residuals: a layer's input is a softmax's mix of what earlier blocks gave the token."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from outsize.ops.layers import Norm
from outsize.ops.operation import composite

if TYPE_CHECKING:
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops


@composite()
def attention_residual(ops: Ops, states: Tensor, /, *queries: Norm) -> list[Tensor]:
    """For each query, a mix of a row's states. Those are normalised, and serve as keys and values.
    A query is held as a gain, so a normalised state's product with it is the sum of an RMSNorm."""
    width, outs = queries[0].gain.shape[0], []
    values = ops.normalise(states, width, queries[0].epsilon)
    for query in queries:
        scores = ops.sum_runs(ops.rms_norm(states, query), width, 1)
        shares = ops.softmax(ops.scale(scores, 1 / math.sqrt(width)), scores.shape[1])
        outs.append(ops.mix_runs(shares, values, width))
    return outs


@attention_residual.register_fused
def _(ops: EagerOps, states: Tensor, *queries: Norm) -> list[Tensor]:
    """Gives back the room that it worked in, which is many times that of its results."""
    outs = [ops.take(len(states), query.gain.shape[0]) for query in queries]
    top = ops.store.workspace.top
    for out, mixed in zip(outs, attention_residual.decompose(ops, states, *queries), strict=True):
        ops.copy_columns(out, 0, mixed, 0, out.shape[1])
    ops.store.workspace.top = top
    return outs
