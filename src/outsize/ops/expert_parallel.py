"""Expert parallelism: experts are divided among ranks. Results are combined in routing order.

Rows travel while experts run. Rank 0 runs its own while the others' tokens are on their way, and in
a long step every rank sends one chunk of its results while it computes the next.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outsize._native import Routing
from outsize.ops.eager import EagerOps
from outsize.ops.experts import choose_experts, either, native_layer, run_requested
from outsize.ops.layers import MoE
from outsize.ranks.group import Ranks

CHUNK_ROWS = 256  # The fewest grouped rows that are worth a transfer of their own.
MOST_CHUNKS = 4
SOCKET_BYTES = 1 << 16  # About what a socket takes at once, and then sends by itself.


class _Chunk(NamedTuple):
    """Some of one rank's experts, with their grouped rows and a place for those rows' results."""

    experts: Sequence[int]
    rows: Sequence[int]
    results: Tensor


class ExpertParallel:
    """Runs MoE layers over ranks. `owned` has, for each layer and rank, its experts in ascending
    order. `loads` has a row for each layer, and follows the routing."""

    def __init__(
        self, ranks: Ranks, owned: Mapping[MoE, Sequence[Sequence[int]]], loads: np.ndarray
    ) -> None:
        self._ranks, self._owned, self._loads = ranks, owned, loads
        self._layers = list(owned)
        self._numbers = {layer: number for number, layer in enumerate(owned)}

    def run_everywhere(
        self, ops: EagerOps, x: Tensor, layer: MoE, router_input: Tensor | None
    ) -> Tensor:
        """When every rank has all the tokens, and wants all the results."""
        ranks, room = self._ranks, ops.take(len(x), layer.top_k * x.shape[1])
        if ops.is_dry:
            return ops.moe(x, layer, router_input)
        routing, weights, chunks = self._route(ops, either(router_input, x), layer, room)
        own, arrivals = _run_chunks(ops, x, layer, routing, chunks[ranks.rank]), []
        for number in range(max(map(len, chunks))):
            results = next(own, None)
            sends = {} if results is None else dict.fromkeys(ranks.peers, results)
            arrivals.append(ranks.exchange(sends, self._expected(chunks, number)))
        for arrive in arrivals:
            arrive()
        return _combine(ops, ops.take(*room.shape), chunks, routing, weights)

    def run_for_leader(
        self, ops: EagerOps, x: Tensor, layer: MoE, router_input: Tensor | None
    ) -> Tensor:
        """Rank 0 sends each token to the ranks of its experts, and runs its own meanwhile."""
        ranks, (tokens, columns) = self._ranks, x.shape
        room = ops.take(tokens, layer.top_k * columns)
        sent = x if router_input is None else ops.join(x, router_input, 1)
        width = sent.shape[1]
        outgoing = ops.take(tokens, min(layer.top_k, len(ranks.peers)) * width).view(-1, width)
        if ops.is_dry:
            return ops.moe(x, layer, router_input)
        routing, weights, chunks = self._route(ops, either(router_input, x), layer, room)
        sources, sends, orders = routing.sources, {}, []
        for peer in ranks.peers:
            if theirs := sorted({sources[row] for chunk in chunks[peer] for row in chunk.rows}):
                sends[peer], outgoing = outgoing[: len(theirs)], outgoing[len(theirs) :]
                ops.copy_rows(sends[peer], range(len(theirs)), sent, theirs)
                order = [self._numbers[layer], len(theirs), width, _adapters_of(ops, theirs)]
                orders += ranks.send_object(order, peer)
        transfers = [ranks.exchange(sends, {})]
        returns = range(max(map(len, chunks[1:])))
        transfers += [ranks.exchange({}, self._expected(chunks, number)) for number in returns]
        ranks.wait(orders)
        # A few rows are handed to the socket first, or they would wait for a core until the experts
        # here were done. A GPU leaves the cores free.
        if not ops.compute.on_gpu and all(rows.nbytes <= SOCKET_BYTES for rows in sends.values()):
            transfers.pop(0)()
        grouped = _run_own(ops, x, layer, routing)
        for complete in transfers:
            complete()
        return _combine(ops, grouped, chunks[1:], routing, weights)

    def answer(self, ops: EagerOps, number: int, tokens: int, width: int) -> None:
        """Routing the tokens again gives the very choices that rank 0 made."""
        ranks, layer = self._ranks, self._layers[number]
        x = routed = ops.take(tokens, width)
        ranks.exchange({}, {0: x})()
        if width > (columns := layer.gates[0].weight.shape[1]):
            x, routed = ops.split(x, columns, width - columns)
        room = ops.take(tokens, layer.top_k * columns)
        routing, _, chunks = self._route(ops, routed, layer, room)
        own = _run_chunks(ops, x, layer, routing, chunks[ranks.rank])
        for complete in [ranks.exchange({0: results}, {}) for results in own]:
            complete()

    def _route(
        self, ops: EagerOps, x: Tensor, layer: MoE, room: Tensor
    ) -> tuple[Routing, Tensor, list[list[_Chunk]]]:
        """By the router's input. Also gives each rank's chunks, whose results divide the `room`."""
        routing, weights = choose_experts(ops, x, layer, layer.top_k)
        routing.blend_into(self._loads[self._numbers[layer]].ctypes.data)
        starts, room, chunks = routing.starts, room.view(len(x) * layer.top_k, -1), []
        for own in self._owned[layer]:
            chunks.append(list[_Chunk]())
            for experts in _divide(own, starts):
                rows = [row for each in experts for row in range(starts[each], starts[each + 1])]
                chunks[-1].append(_Chunk(experts, rows, room[: len(rows)]))
                room = room[len(rows) :]
        return routing, weights, chunks

    def _expected(self, chunks: Sequence[Sequence[_Chunk]], number: int) -> dict[int, Tensor]:
        """The place for that chunk of each peer that has so many."""
        peers = (peer for peer in self._ranks.peers if number < len(chunks[peer]))
        return {peer: chunks[peer][number].results for peer in peers}


def _adapters_of(ops: EagerOps, tokens: Sequence[int]) -> list[tuple[int, int, str]]:
    """The runs of those tokens that are under adapters on experts, each with its digest."""
    return [
        (bisect_left(tokens, first), bisect_left(tokens, first + count), adapter.digest.hex())
        for first, count, adapter, *_ in ops.adapted
        if adapter.experts
    ]


def _divide(experts: Sequence[int], starts: Sequence[int]) -> list[list[int]]:
    """Those that have rows, in runs with about as many each. It depends on their counts alone, on
    which all ranks agree."""
    before, total = {}, 0
    for expert in experts:
        if count := starts[expert + 1] - starts[expert]:
            before[expert], total = total, total + count
    parts = min(MOST_CHUNKS, max(1, total // CHUNK_ROWS))
    return [list(run) for _, run in groupby(before, lambda each: before[each] * parts // total)]


def _run_chunks(
    ops: EagerOps, x: Tensor, layer: MoE, routing: Routing, chunks: Sequence[_Chunk]
) -> Iterator[Tensor]:
    """Fills in and gives the results of each in turn. It keeps no room in the workspace."""
    cache, workspace = ops.store.experts, ops.store.workspace
    assert cache
    top, used = workspace.top, {expert for chunk in chunks for expert in chunk.experts}
    # Experts that may have to be read are asked for all at once, so that their reads overlap.
    for turn in [[chunk] for chunk in chunks] if cache.is_whole else [chunks]:
        skipped = used.difference(*(chunk.experts for chunk in turn))
        grouped = _run_own(ops, x, layer, routing, list(skipped))
        for _, rows, results in turn:
            ops.copy_rows(results, range(len(rows)), grouped, rows)
        workspace.top = top
        yield from (chunk.results for chunk in turn)


def _run_own(
    ops: EagerOps, x: Tensor, layer: MoE, routing: Routing, skipped: Sequence[int] = ()
) -> Tensor:
    """Writes the grouped rows of this rank's experts, which are all that its cache has."""
    cache, native = ops.store.experts, native_layer(ops, layer)
    assert cache
    cache.request(native, routing, skipped)
    if not cache.is_whole:
        cache.observe(native, routing)
    return run_requested(ops, x, layer, routing)


def _combine(
    ops: EagerOps,
    grouped: Tensor,
    chunks: Sequence[Sequence[_Chunk]],
    routing: Routing,
    weights: Tensor,
) -> Tensor:
    """`chunks` are all that `grouped` lacks. Their results lie end to end."""
    if missing := [chunk for own in chunks for chunk in own]:
        rows = [row for chunk in missing for row in chunk.rows]
        ops.copy_rows(grouped, rows, missing[0].results, range(len(rows)))
    return ops.combine(grouped, routing, weights)
