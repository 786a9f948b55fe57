"""Adapters on experts. An expert's rows are in token order, so each adapter has runs of them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from outsize._native import ExpertUpdate, Routing
from outsize.kernels.types import Segments
from outsize.memory.factors import ExpertFactors
from outsize.ops.layers import Linear, MoE

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward
    from outsize.ops.eager import EagerOps


class AdaptedTokens(NamedTuple):
    """A run of tokens under one adapter, with its factors for some of a layer's matrices."""

    first: int
    end: int
    factors: ExpertFactors
    addresses: np.ndarray | None = None  # Of each expert's block, unless they are leased.

    def rows(self, tokens: Sequence[int]) -> slice:
        """Its own among those of an expert, which are of those `tokens`."""
        return slice(bisect_left(tokens, self.first), bisect_left(tokens, self.end))

    def native(self) -> ExpertUpdate:
        assert self.addresses is not None
        factors, table = self.factors, self.addresses.ctypes.data
        update = factors.matrices.are_downs, factors.rank, factors.scale
        return ExpertUpdate(self.first, self.end, *update, table)


def adapted_tokens(ops: EagerOps, kind: Sequence[Linear]) -> list[AdaptedTokens]:
    """For the matrices of which that `kind` is the first."""
    return [
        AdaptedTokens(run.first, run.first + run.tokens, factors)
        for run in ops.adapted
        if (factors := run.adapter.experts.get(kind[0].weight.name))
    ]


def is_adapted(ops: EagerOps, layer: MoE) -> bool:
    return any(adapted_tokens(ops, kind) for kind in (layer.gates, layer.downs))


def fetch_blocks(ops: EagerOps, layer: MoE, routing: Routing) -> list[AdaptedTokens]:
    """A whole layer's, with the blocks of the chosen experts at hand."""
    found = []
    for first, tokens, adapter, _, blocks in ops.adapted:
        for kind in layer.gates, layer.downs:
            if factors := adapter.experts.get(kind[0].weight.name):
                assert blocks
                addresses = blocks.addresses(factors, routing)
                found.append(AdaptedTokens(first, first + tokens, factors, addresses))
    return found


def room_for_low(ops: EagerOps, x: Tensor, runs: Sequence[AdaptedTokens]) -> Tensor:
    """Floats for any expert's rows of `x`, at any of the ranks."""
    return ops.take(len(x), max(run.factors.rank for run in runs))


def add_update(
    ops: EagerOps,
    factors: ExpertFactors,
    block: int,
    x: Tensor,
    outs: Sequence[Tensor],
    room: Tensor,
) -> None:
    """One expert's, to the result of each of its matrices. Its factors are at `block`."""
    low = _low(room, x, factors)
    ops.kernels.project(x, block, factors.scale, low, True)
    for out, offset in zip(outs, _up_offsets(factors), strict=True):
        ops.kernels.add_expanded(low, block + offset, out)


def add_leased_updates(
    ops: EagerOps,
    runs: Sequence[AdaptedTokens],
    expert: int,
    tokens: Sequence[int],
    x: Tensor,
    outs: Sequence[Tensor],
    room: Tensor,
) -> None:
    """Every adapter's, for an expert whose rows are of those `tokens`."""
    for factors, rows, block in _leased(ops, runs, expert, tokens):
        add_update(ops, factors, block, x[rows], [out[rows] for out in outs], room)


def add_gradients(
    ctx: Backward,
    runs: Sequence[AdaptedTokens],
    expert: int,
    tokens: Sequence[int],
    buffers: Sequence[Tensor],
    segments: Segments,
    rooms: Sequence[Tensor],
) -> None:
    """To an expert's blocks, and to its input's gradient. `buffers` are the input, that gradient,
    and the gradient of each result."""
    kernels = ctx.kernels
    for factors, rows, block in _leased(ctx.ops, runs, expert, tokens):
        x, out, *gradients = (each[rows] for each in buffers)
        low, low_gradient = (_low(room, x, factors) for room in rooms)
        ups = list(zip(gradients, _up_offsets(factors), strict=True))
        for place, (gradient, offset) in enumerate(ups):
            kernels.project(gradient, block + offset, factors.scale, low_gradient, place == 0)
        kernels.add_expanded(low_gradient, block, out)
        if ctx.store.trains(weight := factors.weights[expert]):
            kernels.project(x, block, factors.scale, low, True)
            own = segments.within(rows.start, len(x))
            for _, sums, fresh in ctx.store.gradients(weight.slabs):
                kernels.factor_gradient(low_gradient, x, own, sums, fresh)
                for gradient, offset in ups:
                    kernels.factor_gradient(low, gradient, own, sums + offset, fresh)


def _leased(
    ops: EagerOps, runs: Sequence[AdaptedTokens], expert: int, tokens: Sequence[int]
) -> Iterator[tuple[ExpertFactors, slice, int]]:
    """For each run that has rows of the expert: its factors, those rows, and its block."""
    for run in runs:
        if (rows := run.rows(tokens)).start < rows.stop:
            for lease in ops.store.lease(run.factors.weights[expert]):
                yield run.factors, rows, lease.addresses[0]


def _low(room: Tensor, x: Tensor, factors: ExpertFactors) -> Tensor:
    return room.as_strided((len(x), factors.rank), (factors.rank, 1))


def _up_offsets(factors: ExpertFactors) -> list[int]:
    """Of each B in a block, in bytes."""
    (rows, columns), count = factors.matrices.first.shape, len(factors.matrices.kinds)
    return [4 * factors.rank * (columns + place * rows) for place in range(count)]
