"""Mixtures whose experts are divided among ranks. Results are combined in routing order."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from outsize._native import Routing
from outsize.memory.experts import blend_scores
from outsize.ops.cpu import CpuOps
from outsize.ops.gpu import GpuOps
from outsize.ops.interface import MoE
from outsize.ops.sizing import SizingOps
from outsize.ranks.group import Ranks

Native = CpuOps | GpuOps


class ExpertParallel:
    """`owned` has, for each layer and rank, its experts in ascending order. `loads` has a row for
    each layer, and follows the routing."""

    def __init__(
        self, ranks: Ranks, owned: Mapping[MoE, Sequence[Sequence[int]]], loads: np.ndarray
    ) -> None:
        self._ranks, self._owned, self._loads = ranks, owned, loads
        self._layers = list(owned)
        self._numbers = {layer: number for number, layer in enumerate(owned)}

    def run_everywhere(self, ops: Native | SizingOps, x: Tensor, layer: MoE) -> Tensor:
        """When every rank has all the tokens, and wants all the results."""
        ranks, room = self._ranks, ops.take(len(x), layer.top_k * x.shape[1])
        if isinstance(ops, SizingOps):
            return ops.moe(x, layer)
        routing, weights, rows = self._route(ops, x, layer)
        parts = room.view(-1, x.shape[1]).split(list(map(len, rows)))
        grouped = self._run_own(ops, x, layer, routing, rows, parts[ranks.rank])
        sends = dict.fromkeys(ranks.peers, parts[ranks.rank])
        ranks.exchange(sends, {peer: parts[peer] for peer in ranks.peers})()
        return self._combine(ops, grouped, parts, rows, routing, weights)

    def run_for_leader(self, ops: Native | SizingOps, x: Tensor, layer: MoE) -> Tensor:
        """Rank 0 sends each token to the ranks of its experts, and runs its own meanwhile."""
        ranks, (tokens, columns) = self._ranks, x.shape
        room = ops.take(tokens, layer.top_k * columns).view(-1, columns)
        outgoing = ops.take(tokens, min(layer.top_k, len(ranks.peers)) * columns).view(-1, columns)
        if isinstance(ops, SizingOps):
            return ops.moe(x, layer)
        routing, weights, rows = self._route(ops, x, layer)
        parts, sources = room.split(list(map(len, rows))), routing.sources
        sends, orders = {}, []
        for peer in ranks.peers:
            if theirs := sorted({sources[row] for row in rows[peer]}):
                sends[peer], outgoing = outgoing[: len(theirs)], outgoing[len(theirs) :]
                ops.copy_rows(sends[peer], range(len(theirs)), x, theirs)
                orders += ranks.tell([self._numbers[layer], len(theirs)], peer)
        sent = ranks.exchange(sends, {})
        arrive = ranks.exchange({}, {peer: parts[peer] for peer in sends})
        ranks.wait(orders)
        sent()  # Or they would wait for a core, until the work here is done.
        grouped = ops.run_experts(x, layer, routing, self._owned[layer][0])
        arrive()
        return self._combine(ops, grouped, parts, rows, routing, weights)

    def answer(self, ops: Native, number: int, tokens: int) -> None:
        """Routing the tokens again gives the very choices that rank 0 made."""
        ranks, layer = self._ranks, self._layers[number]
        x = ops.take(tokens, columns := layer.router.weight.shape[1])
        ranks.exchange({}, {0: x})()
        routing, _, rows = self._route(ops, x, layer)
        out = ops.take(tokens, layer.top_k * columns).view(-1, columns)[: len(rows[ranks.rank])]
        self._run_own(ops, x, layer, routing, rows, out)
        ranks.exchange({0: out}, {})()

    def _route(self, ops: Native, x: Tensor, layer: MoE) -> tuple[Routing, Tensor, list[list[int]]]:
        """Also gives each rank's grouped rows."""
        routing, weights = ops.experts.route(ops.linear(x, layer.router)[0], layer)
        blend_scores(self._loads[self._numbers[layer]], starts := routing.starts, len(x))
        rows = [
            [row for expert in own for row in range(starts[expert], starts[expert + 1])]
            for own in self._owned[layer]
        ]
        return routing, weights, rows

    def _run_own(
        self,
        ops: Native,
        x: Tensor,
        layer: MoE,
        routing: Routing,
        rows: list[list[int]],
        out: Tensor,
    ) -> Tensor:
        rank = self._ranks.rank
        grouped = ops.run_experts(x, layer, routing, self._owned[layer][rank])
        ops.copy_rows(out, range(len(out)), grouped, rows[rank])
        return grouped

    def _combine(
        self,
        ops: Native,
        grouped: Tensor,
        parts: Sequence[Tensor],
        rows: list[list[int]],
        routing: Routing,
        weights: Tensor,
    ) -> Tensor:
        for peer in self._ranks.peers:
            ops.copy_rows(grouped, rows[peer], parts[peer], range(len(rows[peer])))
        return ops.experts.combine(grouped, routing, weights, weights.shape[1])
