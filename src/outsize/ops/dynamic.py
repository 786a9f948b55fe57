"""Work that moves between a GPU and the CPU with the load, so its last bits may vary."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from outsize._native import Routing
from outsize.memory.adapters import Adapter
from outsize.memory.experts import ExpertCache, Wave
from outsize.memory.kv import KVCache
from outsize.memory.weight import Slab, Weight
from outsize.ops.batch import Batch
from outsize.ops.gpu_experts import Gpu
from outsize.ops.holdings import Holdings
from outsize.ops.hybrid import Host, HybridOps
from outsize.ops.interface import MoE


class ExpertCosts(NamedTuple):
    """In seconds, for one expert."""

    copying: float
    reading: float  # These two are the CPU's.
    token: float


class ExpertsInRam(NamedTuple):
    stored: Mapping[str, MoE]  # Each layer as it is packed, by the name of its router.
    address: Callable[[Sequence[Slab]], int | None]
    costs: ExpertCosts


def share_of_cpu(tokens: Mapping[int, int], others: int, costs: ExpertCosts) -> list[int]:
    """Of experts with so many `tokens`, those with the fewest, for as long as the CPU would be
    done before the bus. That has to bring `others` in any case."""
    chosen, busy, copying = [], 0.0, (len(tokens) + others) * costs.copying
    for expert in sorted(tokens, key=tokens.__getitem__):
        busy += max(costs.reading, tokens[expert] * costs.token)
        if busy >= copying:
            break
        chosen.append(expert)
        copying -= costs.copying
    return chosen


class DynamicOps(HybridOps):
    """Segments whose pages are in RAM come last. The CPU attends for them (Jiang et al., 2024),
    and runs some of the experts that the GPU lacks (Kamahori et al., 2024)."""

    def __init__(
        self,
        gpu: Gpu,
        store: Holdings,
        adapters: Sequence[Adapter | None],
        host: Host,
        in_ram: ExpertsInRam | None,
    ) -> None:
        super().__init__(gpu, store, adapters, host)
        self._in_ram = in_ram

    def _attend(
        self,
        buffers: Sequence[Tensor],
        cache: KVCache,
        scale: float,
        batch: Batch,
        sinks: Weight | None,
    ) -> None:
        near, far = batch.by_tier
        cut, workspace = len(near), self._host.store.workspace
        if far:
            workspace.top = 0
            q, k, v = (
                self._gpu.link.fetch(x[cut:], workspace.take(len(far), x.shape[1]))
                for x in buffers[:3]
            )
        if near:
            super()._attend([x[:cut] for x in buffers], cache, scale, near, sinks)
        if far:
            result = self._cpu_ops.attention(q, k, v, cache, scale, far, sinks)
            self._gpu.link.send(buffers[3][cut:], result)

    def _run_cached(self, x: Tensor, routing: Routing, layer: MoE, cache: ExpertCache) -> Tensor:
        if not self._in_ram or not (wave := self._for_cpu(routing, layer, cache, self._in_ram)):
            return super()._run_cached(x, routing, layer, cache)
        inputs, theirs, starts = self._to_cpu(x), dict(wave), routing.starts
        self._request(x, routing, layer, cache, [e for e in routing.used() if e not in theirs])
        stored, width = self._in_ram.stored[layer.router.weight.name], x.shape[1]
        results = self._cpu_ops.experts.run(inputs, stored, routing, [wave]).view(-1, width)
        grouped = self.experts.run(x, layer, routing, cache.waves())
        for expert in theirs:
            rows = slice(starts[expert], starts[expert + 1])
            self._gpu.link.send(grouped.view(-1, width)[rows], results[rows])
        return grouped

    def _for_cpu(
        self, routing: Routing, layer: MoE, cache: ExpertCache, in_ram: ExpertsInRam
    ) -> Wave:
        stored, starts = in_ram.stored[layer.router.weight.name], routing.starts
        missing, addresses = cache.missing(layer.gates[0].weight, routing.used()), {}
        for expert in missing:
            matrices = (kind[expert].weight for kind in (stored.gates, stored.ups, stored.downs))
            if address := in_ram.address([slab for each in matrices for slab in each.slabs]):
                addresses[expert] = address
        tokens = {expert: starts[expert + 1] - starts[expert] for expert in addresses}
        chosen = share_of_cpu(tokens, len(missing) - len(tokens), in_ram.costs)
        return [(expert, addresses[expert]) for expert in chosen]
