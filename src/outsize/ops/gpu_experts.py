"""A mixture's layer on a GPU. It takes no more room than `room_on_cpu` does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from outsize._native import GROUP_COLUMNS, Routing
from outsize.kernels.types import (
    Choices,
    ExpertTable,
    Grouping,
    Matrix,
    expert_tile_tokens,
    tile_count,
)
from outsize.ops import matmul
from outsize.ops.elementwise import gating_function
from outsize.ops.expert_adapters import AdaptedTokens, add_update
from outsize.ops.layers import MoE
from outsize.system.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from outsize.ops.eager import EagerOps

Wave = Sequence[tuple[int, Sequence[int]]]  # Experts, each with the addresses of its slabs.
_WORDS = 6  # For each choice: its expert, its place, a grouped row's token, and a tile.


def run_resident(
    ops: EagerOps,
    x: Tensor,
    logits: Tensor,
    layer: MoE,
    residual: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    """With every expert at hand, so that nothing goes to the host. It may add to a `residual`."""
    tokens, experts = x.shape[0], len(layer.gates)
    count = tokens * layer.top_k
    # Few choices seldom share an expert, so grouping them is not worth a launch.
    size = 1 if tokens == 1 or 4 * count <= experts else expert_tile_tokens(count, experts)
    weights, room = ops.take(tokens, layer.top_k), ops.take(tokens, layer.top_k * _WORDS)
    choices = _choices(weights, room, tile_count(count, experts, size), size)
    ops.kernels.route(logits, layer.routing(layer.top_k), ops.address(layer.per_expert), choices)
    grouped = _run(ops, x, layer, [(choices.grouping, _resident_table(ops, layer))])
    out = ops.take(*x.shape) if residual is None else residual
    added = None if residual is None else factor
    ops.kernels.add_combined(grouped, choices.places, weights, added, out)
    return out


def route_for_host(
    ops: EagerOps, logits: Tensor, routing: Routing, per_expert: int, weights: Tensor
) -> None:
    """Fills in `routing` with the very choices that `run_resident` would make."""
    count, (tokens, top_k) = weights.numel(), weights.shape
    room = ops.store.workspace.borrow(tokens, top_k * _WORDS)
    choices = _choices(weights, room, count, 1)
    ops.kernels.route(logits, routing, per_expert, choices)
    if not ops.compute.is_null:  # A dry run knows no routing.
        chosen = ops.compute.fetch(choices.chosen)
        routing.assign(chosen.data_ptr(), count)


def run_waves(
    ops: EagerOps, x: Tensor, layer: MoE, routing: Routing, waves: Iterable[Wave]
) -> Tensor:
    """The grouped results of experts that come a few at a time."""
    put, starts = ops.compute.put, routing.starts
    size, sources = expert_tile_tokens(starts[-1], len(layer.gates)), routing.sources
    on_device = put(np.array(sources, np.int32))

    def tables(wave: Wave) -> tuple[Grouping, Tensor]:
        tiles = [
            (row, first, min(first + size, starts[expert + 1]))
            for row, (expert, _) in enumerate(wave)
            for first in range(starts[expert], starts[expert + 1], size)
        ]
        return Grouping(on_device, put(np.array(tiles, np.int32)), size), _table(ops, layer, wave)

    return _run(ops, x, layer, map(tables, waves))


def run_adapted(
    ops: EagerOps,
    x: Tensor,
    layer: MoE,
    routing: Routing,
    waves: Iterable[Wave],
    runs: Sequence[AdaptedTokens],
) -> Tensor:
    """The same under adapters, an expert at a time: an update comes between a matmul and the gating
    that `grouped_mlp` fuses with it."""
    starts, sources, (inner, columns) = routing.starts, routing.sources, layer.ups[0].weight.shape
    out = ops.take(len(x) * layer.top_k, columns)
    results = [ops.take(len(out), inner) for _ in layer.kinds[:-1]]
    ops.copy_rows(grouped := ops.take(*out.shape), range(len(sources)), x, sources)
    widest, function = max(run.factors.rank for run in runs), gating_function(layer.gating)

    def multiply(expert: int, slabs: Iterator[int], down: bool, x: Tensor, *outs: Tensor) -> None:
        for kind, out in zip([layer.downs] if down else layer.kinds[:-1], outs, strict=True):
            weight, bias = kind[expert]
            own = list(islice(slabs, len(weight.sizes)))
            matrix = Matrix(
                weight.format, out.shape[1], x.shape[1], weight.slab_rows, own, ops.address(bias)
            )
            ops.kernels.matmul(x, matmul.prepare(ops, x, weight.format), [(matrix, out)])
        for run in runs:
            rows = run.rows(sources[starts[expert] : starts[expert + 1]])
            if run.factors.matrices.are_downs == down and rows.start < rows.stop:
                assert run.addresses is not None
                block, room = int(run.addresses[expert]), ops.store.workspace.borrow(len(x), widest)
                add_update(ops, run.factors, block, x[rows], [out[rows] for out in outs], room)

    for expert, addresses in chain.from_iterable(waves):
        rows, slabs = slice(starts[expert], starts[expert + 1]), iter(addresses)
        own = [each[rows] for each in results]
        multiply(expert, slabs, False, grouped[rows], *own)
        ops.kernels.elementwise(function, own[0], own[-1], own[-1])
        multiply(expert, slabs, True, own[-1], out[rows])
    return out.view(len(x), -1)


def _run(ops: EagerOps, x: Tensor, layer: MoE, parts: Iterable[tuple[Grouping, Tensor]]) -> Tensor:
    matrices = [
        Matrix(weight.format, weight.shape[0], weight.shape[1], weight.slab_rows, ())
        for weight in (kind[0].weight for kind in (layer.gates, layer.ups, layer.downs))
    ]
    (format, inner, columns, *_), tokens = matrices[0], x.shape[0]
    widths = inner, round_up(inner, GROUP_COLUMNS), columns
    buffers = [ops.take(tokens * layer.top_k, width) for width in widths]
    prepared, function = matmul.prepare(ops, x, format), gating_function(layer.gating)
    for grouping, addresses in parts:
        experts = ExpertTable(matrices, addresses)
        ops.kernels.grouped_mlp(x, prepared, grouping, experts, function, buffers)
    return buffers[2].view(tokens, -1)


def _choices(weights: Tensor, room: Tensor, tiles: int, tile_tokens: int) -> Choices:
    count = weights.numel()
    chosen, places, sources, rest = room.view(torch.int32).view(-1).split([count] * 3 + [3 * count])
    grouping = Grouping(sources, rest[: 3 * tiles].view(-1, 3), tile_tokens)
    return Choices(weights, chosen.view_as(weights), places.view_as(weights), grouping)


def _resident_table(ops: EagerOps, layer: MoE) -> Tensor:
    cache = ops.store.experts
    assert cache
    known = cache.tables.get(layer)
    if known is None or known[0] != cache.loads:
        every = [(n, cache.addresses(gate.weight)) for n, gate in enumerate(layer.gates)]
        cache.tables[layer] = known = cache.loads, _table(ops, layer, every)
    return known[1]


def _table(ops: EagerOps, layer: MoE, wave: Wave) -> Tensor:
    """An ExpertTable's `addresses`."""
    slabs, kinds = (
        np.array([own for _, own in wave], np.int64),
        (layer.gates, layer.ups, layer.downs),
    )
    counts = [ceil_div(kind[0].weight.shape[0], kind[0].weight.slab_rows) for kind in kinds]
    if layer.gates is layer.ups:  # The kernel takes two matrices, and the gating ignores the first.
        slabs = np.hstack([slabs[:, : counts[0]], slabs])
    biases = [[ops.address(kind[expert].bias) for kind in kinds] for expert, _ in wave]
    return ops.compute.put(np.insert(slabs, [0, counts[0], counts[0] + counts[1]], biases, 1))
