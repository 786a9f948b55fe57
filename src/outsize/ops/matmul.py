"""The matmuls of linear layers, with their adapters and epilogues."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from torch import Tensor

from outsize._native import BLOCKED_TOKENS, GROUP_COLUMNS, MOST_FUSED_WEIGHTS
from outsize.formats.layouts import Format
from outsize.kernels.types import AdapterRows, Epilogue, Gating, Matrix, Segments
from outsize.memory.store import Run
from outsize.memory.weight import Role, Weight
from outsize.ops.elementwise import FUNCTIONS, gating_function
from outsize.ops.layers import SILU, Linear, PerHead
from outsize.ops.linear_gradients import (
    add_adapters_gradients,
    add_input_gradient,
    add_weight_gradients,
    matrix_of,
)
from outsize.ops.operation import Saves, composite, operation
from outsize.system.sizes import round_up

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops
    from outsize.ops.tensor_parallel import Held, TensorParallelOps


def room_for_results(ops: EagerOps, x: Tensor, *layers: Linear) -> list[Tensor]:
    return [ops.take(x.shape[0], layer.weight.shape[0]) for layer in layers]


@operation(saves=Saves.INPUTS_IF_TRAINED, allocate=room_for_results)
def linear(ops: EagerOps, x: Tensor, /, *layers: Linear) -> list[Tensor]:
    """x @ weight.T + bias for each layer. On a CPU, quantised weights see x rounded to int8."""
    ops.run_matmuls(x, layers, outs := room_for_results(ops, x, *layers))
    if ops.adapted:
        for layer, out in zip(layers, outs, strict=True):
            _add_adapters(ops, x, layer.weight, out)
    return outs


@linear.register_backward
def _(
    ctx: Backward, gradients: list[Tensor], x: SavedTensor, *layers: Linear
) -> list[Tensor | None]:
    pairs, out = list(zip(layers, gradients, strict=True)), None
    if x.needs_gradient:
        out = ctx.take(*x.shape)
        for place, (layer, gradient) in enumerate(pairs):
            add_input_gradient(ctx, layer.weight, gradient, out, fresh=place == 0)
    if x.saved:
        inputs = x.load()
        for layer, gradient in pairs:
            add_weight_gradients(ctx, layer, inputs, gradient, ctx.segments)
            add_adapters_gradients(ctx, layer.weight, inputs, gradient, out)
    return [out]


@linear.register_sharded
def _(parallel: TensorParallelOps, x: Held, *layers: Linear) -> Sequence[Held]:
    if layers[0].weight not in parallel.sharding.edges:
        return parallel.replicated(linear, x, *layers)
    if isinstance(x, Tensor) or len(layers) > 1:
        return parallel.own_rows(parallel.whole(x), layers)
    return [parallel.gather_matmul_gather(x, layers[0])]


@composite()
def gated_linear(ops: Ops, x: Tensor, gate: Linear, up: Linear, gating: Gating = SILU, /) -> Tensor:
    """swiglu(gate(x), up(x))."""
    gates, ups = ops.linear(x, gate, up)
    return ops.swiglu(gates, ups, gating)


@gated_linear.register_fused
def _(ops: EagerOps, x: Tensor, gate: Linear, up: Linear, gating: Gating) -> Tensor:
    # On a CPU, few tokens gain more from one barrier less.
    if not ops.fuses or (x.shape[0] < BLOCKED_TOKENS and not ops.compute.on_gpu):
        return gated_linear.decompose(ops, x, gate, up, gating)
    function = gating_function(gating)
    if ops.fuses_on_gpu and (pair := _alike_and_whole(ops, gate, up)):
        also = ops.room_to_prepare(out := ops.take(len(x), up.weight.shape[0]))
        ops.kernels.gated_matmul(x, prepare(ops, x, up.weight.format), pair, function, out, also)
        return out
    gates, out = outs = room_for_results(ops, x, gate, up)
    run_matmuls(ops, x, [gate, up], outs, Epilogue(function, gates))
    return out


@gated_linear.register_sharded
def _(parallel: TensorParallelOps, x: Held, gate: Linear, up: Linear, gating: Gating) -> Held:
    ops, x, own = parallel.local, parallel.whole(x), parallel.own_layers([gate, up])
    out = ops.gated_linear(x, own[0], own[1], gating) if own else ops.take(len(x), 0)
    return parallel.shard(out, parallel.sharding.edges[gate.weight])


@composite()
def add_linear(
    ops: Ops, residual: Tensor, x: Tensor, layer: Linear, factor: float = 1.0, /
) -> Tensor:
    """`add_residual` of layer(x)."""
    return ops.add_residual(residual, ops.linear(x, layer)[0], factor)


@add_linear.register_fused
def _(ops: EagerOps, residual: Tensor, x: Tensor, layer: Linear, factor: float) -> Tensor:
    if not ops.fuses or residual.shape != (x.shape[0], layer.weight.shape[0]):
        return add_linear.decompose(ops, residual, x, layer, factor)
    outs = [residual] if ops.fuses_on_gpu else room_for_results(ops, x, layer)
    ops.prepared.pop(outs[0].data_ptr(), None)
    run_matmuls(ops, x, [layer], outs, Epilogue(FUNCTIONS["add"].with_constants(factor), residual))
    return outs[0]


@operation(saves=Saves.INPUTS_IF_TRAINED)
def per_head(ops: EagerOps, x: Tensor, layer: PerHead, transposed: bool = False, /) -> Tensor:
    """Each head's columns of x @ its matrix.T, or if `transposed`, @ its matrix."""
    widths = layer.weight.shape[0], layer.heads * layer.weight.shape[1]
    assert x.shape[1] == widths[not transposed]
    out = ops.take(len(x), widths[transposed])
    _multiply_heads(ops, layer.weight, *((x, out) if transposed else (out, x)), transposed)
    return out


@per_head.register_backward
def _(
    ctx: Backward, gradient: Tensor, x: SavedTensor, layer: PerHead, transposed: bool
) -> list[Tensor]:
    out = ctx.ops.per_head(gradient, layer, not transposed)
    if x.saved:
        narrow, wide = (x.load(), gradient) if transposed else (gradient, x.load())
        _add_heads_gradient(ctx, layer.weight, narrow, wide, ctx.segments)
    return [out]


@operation(saves=Saves.INPUTS_IF_TRAINED)
def each_head(ops: EagerOps, x: Tensor, layer: PerHead, /) -> Tensor:
    """Each head's columns of x @ one matrix, which they all share."""
    rows, columns = layer.weight.shape
    out = ops.take(len(x), x.shape[1] // rows * columns)
    _multiply_heads(ops, layer.weight, x.view(-1, rows), out.view(-1, columns), True)
    return out


@each_head.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, layer: PerHead) -> list[Tensor]:
    (rows, columns), out = layer.weight.shape, ctx.take(*x.shape)
    wide, heads = gradient.view(-1, columns), x.shape[1] // rows
    _multiply_heads(ctx.ops, layer.weight, out.view(-1, rows), wide, False)
    if x.saved:
        inputs, segments = x.load(), Segments([heads * n for n in ctx.segments.bounds], ())
        _add_heads_gradient(ctx, layer.weight, inputs.view(-1, rows), wide, segments)
    return [out]


def _multiply_heads(
    ops: EagerOps, weight: Weight, narrow: Tensor, wide: Tensor, transposed: bool
) -> None:
    slabs = iter(weight.slabs)
    for run in ops.store.lease(weight):
        for address, slab in zip(run.addresses, slabs, strict=False):
            matrix = matrix_of(weight, Run(slab.first_row, slab.rows, [address]))
            ops.kernels.per_head(matrix, narrow, wide, transposed)


def _add_heads_gradient(
    ctx: Backward, weight: Weight, narrow: Tensor, wide: Tensor, segments: Segments
) -> None:
    for slab, address, fresh in ctx.store.gradients(weight.slabs):
        sums = matrix_of(weight, Run(slab.first_row, slab.rows, [address]))
        ctx.kernels.per_head_gradient(sums, narrow, wide, segments, fresh)


def prepare(ops: EagerOps, x: Tensor, format: Format) -> int:
    """The address of `x` as matmuls with `format` read it, which is good until the next `take`.
    It is 0 where they are faster on `x` itself."""
    (tokens, columns), room = x.shape, ops.store.workspace
    if ops.compute.on_gpu:
        known = ops.prepared.get(x.data_ptr())
        if known and known.format.input_form == format.input_form:
            return known.address
        address = room.borrow(tokens, round_up(columns, GROUP_COLUMNS)).data_ptr()
    elif format.takes_int8 or tokens < BLOCKED_TOKENS:
        address = room.scratch(format.prepared_bytes(tokens, columns))
    else:
        return 0
    ops.kernels.prepare(x, format, address)
    return address


def run_matmuls(
    ops: EagerOps,
    x: Tensor,
    layers: Sequence[Linear],
    outs: Sequence[Tensor],
    epilogue: Epilogue | None = None,
    given: int = 0,
) -> None:
    """Without adapters. Layers share the prepared input, unless that is `given`, and those that are
    in memory whole share one call, which on a CPU is one barrier. The `epilogue` is the last
    layer's, and may read the others' results."""

    def kind(pair: tuple[Linear, Tensor]) -> object:
        format = pair[0].weight.format
        return format.input_form if ops.compute.on_gpu else format.activations

    for _, group in groupby(zip(layers, outs, strict=True), kind):
        pairs, together = list(group), list[tuple[Matrix, Tensor]]()
        first = pairs[0][0].weight
        prepared = given or (0 if _is_small(ops, x, first) else prepare(ops, x, first.format))
        for layer, out in pairs:
            assert layer.weight.shape[1] == x.shape[1]
            ending = epilogue if layer is layers[-1] else None
            if together and (ending or len(together) == MOST_FUSED_WEIGHTS):
                ops.kernels.matmul(x, prepared, together)
                together = []
            bias, runs = ops.address(layer.bias), ops.store.lease(layer.weight)
            for run in runs:
                pair = matrix_of(layer.weight, run, bias), out
                if isinstance(runs, list) and len(runs) == 1 and not ending:
                    together.append(pair)
                else:
                    ops.kernels.matmul(x, prepared, [pair], ending)
        if together:
            ops.kernels.matmul(x, prepared, together)


def _add_adapters(ops: EagerOps, x: Tensor, weight: Weight, out: Tensor) -> None:
    updates = []
    for first, count, adapter, address, _ in ops.adapted:
        assert first + count <= x.shape[0]
        if own := adapter.updates.get(weight.name):
            up = address + own.up + own.format.matrix_bytes(weight.first_row, own.rank)
            factors = own.rank, own.format, address + own.down, up
            updates.append(AdapterRows(first, count, *factors, own.scale))
    if updates:
        widest = max(each.rank for each in updates)
        spare = ops.store.workspace.borrow(len(x), widest) if ops.compute.on_gpu else None
        ops.kernels.add_low_rank(x, updates, out, spare)


def _is_small(ops: EagerOps, x: Tensor, weight: Weight) -> bool:
    """Whether a GPU had better round `x` as it goes, than spend a launch on preparing it."""
    known = ops.prepared.get(x.data_ptr())
    differs = known is not None and known.format.input_form != weight.format.input_form
    return differs and weight.role is Role.ROUTER and not weight.format.takes_int8


def _alike_and_whole(ops: EagerOps, *layers: Linear) -> list[Matrix] | None:
    """Their matrices, if they have one format and one division into slabs, and are in memory."""
    leases = [ops.store.lease(layer.weight) for layer in layers]
    if len({(layer.weight.format, layer.weight.slab_rows) for layer in layers}) > 1:
        return None
    whole = [runs[0] for runs in leases if isinstance(runs, list) and len(runs) == 1]
    if len(whole) < len(layers):
        return None
    pairs = zip(layers, whole, strict=True)
    return [matrix_of(layer.weight, run, ops.address(layer.bias)) for layer, run in pairs]
