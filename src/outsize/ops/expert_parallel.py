"""Expert parallelism: experts are divided among ranks. Results are combined in routing order."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from outsize._native import Routing
from outsize.ops.eager import EagerOps
from outsize.ops.experts import choose_experts, native_layer, run_requested
from outsize.ops.layers import MoE
from outsize.ranks.group import Ranks


class ExpertParallel:
    """Runs MoE layers over ranks. `owned` has, for each layer and rank, its experts in ascending
    order. `loads` has a row for each layer, and follows the routing."""

    def __init__(
        self, ranks: Ranks, owned: Mapping[MoE, Sequence[Sequence[int]]], loads: np.ndarray
    ) -> None:
        self._ranks, self._owned, self._loads = ranks, owned, loads
        self._layers = list(owned)
        self._numbers = {layer: number for number, layer in enumerate(owned)}

    def run_everywhere(self, ops: EagerOps, x: Tensor, layer: MoE) -> Tensor:
        """When every rank has all the tokens, and wants all the results."""
        ranks, room = self._ranks, ops.take(len(x), layer.top_k * x.shape[1])
        if ops.is_dry:
            return ops.moe(x, layer)
        routing, weights, rows = self._route(ops, x, layer)
        parts = room.view(-1, x.shape[1]).split(list(map(len, rows)))
        grouped = _run_own(ops, x, layer, routing)
        ops.copy_rows(own := parts[ranks.rank], range(len(own)), grouped, rows[ranks.rank])
        sends = dict.fromkeys(ranks.peers, own)
        ranks.exchange(sends, {peer: parts[peer] for peer in ranks.peers})()
        return self._combine(ops, grouped, parts, rows, routing, weights)

    def run_for_leader(self, ops: EagerOps, x: Tensor, layer: MoE) -> Tensor:
        """Rank 0 sends each token to the ranks of its experts, and runs its own meanwhile."""
        ranks, (tokens, columns) = self._ranks, x.shape
        room = ops.take(tokens, layer.top_k * columns).view(-1, columns)
        outgoing = ops.take(tokens, min(layer.top_k, len(ranks.peers)) * columns).view(-1, columns)
        if ops.is_dry:
            return ops.moe(x, layer)
        routing, weights, rows = self._route(ops, x, layer)
        parts, sources = room.split(list(map(len, rows))), routing.sources
        sends, orders = {}, []
        for peer in ranks.peers:
            if theirs := sorted({sources[row] for row in rows[peer]}):
                sends[peer], outgoing = outgoing[: len(theirs)], outgoing[len(theirs) :]
                ops.copy_rows(sends[peer], range(len(theirs)), x, theirs)
                orders += ranks.send_object([self._numbers[layer], len(theirs)], peer)
        sent = ranks.exchange(sends, {})
        arrive = ranks.exchange({}, {peer: parts[peer] for peer in sends})
        ranks.wait(orders)
        sent()  # Or they would wait for a core, until the work here is done.
        grouped = _run_own(ops, x, layer, routing)
        arrive()
        return self._combine(ops, grouped, parts, rows, routing, weights)

    def answer(self, ops: EagerOps, number: int, tokens: int) -> None:
        """Routing the tokens again gives the very choices that rank 0 made."""
        ranks, layer = self._ranks, self._layers[number]
        x = ops.take(tokens, columns := layer.router.weight.shape[1])
        ranks.exchange({}, {0: x})()
        routing, _, rows = self._route(ops, x, layer)
        out = ops.take(tokens, layer.top_k * columns).view(-1, columns)[: len(rows[ranks.rank])]
        ops.copy_rows(out, range(len(out)), _run_own(ops, x, layer, routing), rows[ranks.rank])
        ranks.exchange({0: out}, {})()

    def _route(
        self, ops: EagerOps, x: Tensor, layer: MoE
    ) -> tuple[Routing, Tensor, list[list[int]]]:
        """Also gives each rank's grouped rows."""
        routing, weights = choose_experts(ops, x, layer, layer.top_k)
        routing.blend_into(self._loads[self._numbers[layer]].ctypes.data)
        starts = routing.starts
        rows = [
            [row for expert in own for row in range(starts[expert], starts[expert + 1])]
            for own in self._owned[layer]
        ]
        return routing, weights, rows

    def _combine(
        self,
        ops: EagerOps,
        grouped: Tensor,
        parts: Sequence[Tensor],
        rows: list[list[int]],
        routing: Routing,
        weights: Tensor,
    ) -> Tensor:
        for peer in self._ranks.peers:
            ops.copy_rows(grouped, rows[peer], parts[peer], range(len(rows[peer])))
        return ops.combine(grouped, routing, weights)


def _run_own(ops: EagerOps, x: Tensor, layer: MoE, routing: Routing) -> Tensor:
    """Writes the grouped rows of this rank's experts, which are all that its cache has."""
    cache, native = ops.store.experts, native_layer(ops, layer)
    assert cache
    cache.request(native, routing)
    cache.observe(native, routing)
    return run_requested(ops, x, layer, routing)
