"""The gradients of a linear layer: of its input, of its weights, and of its adapters' factors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from outsize.formats.layouts import F32
from outsize.kernels.types import Matrix, Segments
from outsize.memory.factors import Factors
from outsize.memory.store import Run
from outsize.memory.weight import Weight
from outsize.ops.elementwise import FUNCTIONS
from outsize.ops.layers import Linear

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward


def matrix_of(weight: Weight, run: Run, bias: int = 0) -> Matrix:
    first_row, rows, slabs = run
    return Matrix(weight.format, rows, weight.shape[1], weight.slab_rows, slabs, bias, first_row)


def add_input_gradient(
    ctx: Backward, weight: Weight, gradient: Tensor, out: Tensor, fresh: bool
) -> None:
    assert (gradient.shape[1], out.shape[1]) == weight.shape
    for run in ctx.store.lease(weight):
        ctx.kernels.input_gradient(
            gradient, matrix_of(weight, run), out, fresh and not run.first_row
        )


def add_weight_gradients(
    ctx: Backward, layer: Linear, x: Tensor, gradient: Tensor, segments: Segments
) -> None:
    """To whatever trains of a layer's own weights."""
    if ctx.store.trains(layer.weight):
        _add_matrix_gradient(ctx, layer.weight, x, gradient, segments)
    ctx.add_rows(gradient, layer.bias, segments)


def add_adapters_gradients(
    ctx: Backward, weight: Weight, x: Tensor, gradient: Tensor, out: Tensor | None
) -> None:
    """To each adapter's factors, from its own rows. They also add to the input's gradient."""
    trained = ctx.store.factors(weight)
    for first, count, adapter, *_ in ctx.ops.adapted:
        if isinstance(factors := trained.get(adapter), Factors):
            own, segments = slice(first, first + count), ctx.segments.within(first, count)
            result = None if out is None else out[own]
            _add_factors_gradients(ctx, factors, x[own], gradient[own], segments, result)


def _add_factors_gradients(
    ctx: Backward,
    factors: Factors,
    x: Tensor,
    gradient: Tensor,
    segments: Segments,
    out: Tensor | None,
) -> None:
    (down, up, scale), rank = factors, factors.rank
    low, low_gradient = ctx.take(len(x), rank), ctx.take(len(x), rank)
    matrix = Matrix(F32, rank, x.shape[1], down.slab_rows, [ctx.store.vector(down)])
    ctx.kernels.matmul(x, 0, [(matrix, low)])
    add_input_gradient(ctx, up, gradient, low_gradient, fresh=True)
    for small in low, low_gradient:
        ctx.kernels.elementwise(FUNCTIONS["scale"].with_constants(scale), small, small, small)
    _add_matrix_gradient(ctx, up, low, gradient, segments)
    _add_matrix_gradient(ctx, down, x, low_gradient, segments)
    if out is not None:
        add_input_gradient(ctx, down, low_gradient, out, fresh=False)


def _add_matrix_gradient(
    ctx: Backward, weight: Weight, x: Tensor, gradient: Tensor, segments: Segments
) -> None:
    assert (gradient.shape[1], x.shape[1]) == weight.shape
    for slab, address, fresh in ctx.store.gradients(weight.slabs):
        own = gradient[:, slab.first_row : slab.first_row + slab.rows]
        ctx.kernels.weight_gradient(own, x, segments, address, fresh)
