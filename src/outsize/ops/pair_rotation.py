"""RoPE on adjacent pairs of columns, which some families put at the end of each head."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from outsize.ops.batch import Batch
from outsize.ops.layers import Rotary
from outsize.ops.operation import operation

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps


@operation(run_width=lambda x, rotary, head_dim, *_: head_dim)
def rope_pairs(
    ops: EagerOps,
    x: Tensor,
    rotary: Rotary,
    head_dim: int,
    first: int,
    batch: Batch,
    direction: int = 1,
    /,
) -> Tensor:
    """Rotates column first + 2i of each head with the next, for as many pairs as `rotary` has."""
    assert x.shape[1] % head_dim == 0 <= first <= head_dim - 2 * len(rotary.frequencies)
    out = ops.take(*x.shape)
    ops.kernels.rope_pairs(x, ops.rope_table(rotary, batch), head_dim, first, direction, out)
    return out


@rope_pairs.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, *arguments: Any) -> list[Tensor]:
    rotary, head_dim, first, batch, direction = arguments
    return [ctx.ops.rope_pairs(gradient, rotary, head_dim, first, batch, -direction)]
