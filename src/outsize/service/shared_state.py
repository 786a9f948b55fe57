"""What a training pass leases beside an engine: the engine's weights, and its clients' factors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future

from outsize import _native
from outsize.memory.adapters import Adapter
from outsize.memory.drive import SlabSource
from outsize.memory.factors import AdapterFactors, ExpertFactors, Factors
from outsize.memory.pool import Pool
from outsize.memory.store import Run
from outsize.memory.swap_files import Partition, SwapFiles
from outsize.memory.swapper import Swapper
from outsize.memory.weight import Slab, Weight
from outsize.memory.weight_cache import WeightCache
from outsize.ops.compute import NULL
from outsize.ops.layers import Linear
from outsize.ops.training_store import GradientSlab
from outsize.service.client import ClientAdapter
from outsize.training.layout import Layout
from outsize.training.model_state import ModelState, Tier

_PLACEHOLDER = Adapter(b"", 0, {}, lambda address: None)  # No row is ever under it.


class FrozenBase:
    """An engine's weights, as the partitions of a run that trains none of them."""

    def __init__(self, layout: Layout, cache: WeightCache) -> None:
        self.layout, self.cache = layout, cache
        self.slabs = {partition: slab for slab, partition in layout.values.items()}
        self.files = SwapFiles(cache.source, self.slabs, (), NULL, {})  # Nothing is written.


class BaseSwapper(Swapper):
    """The tier of a `FrozenBase`. What is resident is whatever the engine holds just now, which may
    change with each of its steps. The rest comes through the ring, from the engine's own source."""

    def __init__(self, pool: Pool, base: FrozenBase, ring_bytes: int) -> None:
        super().__init__(pool, base.files, [], ring_bytes)
        self._slabs, self._cache = base.slabs, base.cache

    def resident(self, partition: Partition) -> int | None:
        slab = self._slabs[partition]
        return self._cache.find(slab) or self._cache.experts.find(slab)

    def hold(self, partition: Partition) -> int:
        # The engine may have loaded it since the ring began to. Left, it would block the ring.
        if partition == self._ring.upcoming and self.resident(partition):
            self._ring.take(partition)
            self._ring.release(partition)
        return super().hold(partition)

    def _fetch(self, partition: Partition, address: int) -> Future[None]:
        return self._cache.source.fetch(self._slabs[partition], address)


class SharedState(ModelState):
    """A frozen model under several clients' adapters, each of which sums its gradients in place.

    A pass saves what the `planned` factors would need, whichever clients are in it. Every pass
    therefore lays its activations out as the one that was measured.
    """

    def __init__(
        self,
        layout: Layout,
        cpu: _native.Cpu,
        tier: Tier,
        source: SlabSource,
        clients: Iterable[ClientAdapter],
        planned: AdapterFactors,
    ) -> None:
        super().__init__(layout, cpu, tier, tier, source)
        self._owners: dict[Slab, ClientAdapter] = {}
        self._factors = {name: {_PLACEHOLDER: each} for name, each in planned.items()}
        for client in clients:
            self._owners |= dict.fromkeys(client.offsets, client)
            for name, each in client.factors.items():
                self._factors[name][client.adapter] = each

    def forget_addresses(self) -> None:
        """For when the engine has had a turn."""
        self._runs.clear()

    def lease(self, weight: Weight) -> Iterable[Run]:
        if self.trains(weight):
            return [Run(0, weight.shape[0], [self.vector(weight)])]
        return super().lease(weight)

    def vector(self, weight: Weight) -> int:
        if owner := self._owners.get(slab := weight.slabs[0]):
            return owner.address(slab)
        return super().vector(weight)

    def trains(self, weight: Weight) -> bool:
        return weight not in self.layout.on_drive and weight.slabs[0] in self._owners

    def factors(self, weight: Weight) -> Mapping[Adapter, Factors | ExpertFactors]:
        return self._factors.get(weight.name, {})

    def visit(
        self,
        routing: _native.Routing,
        kinds: Sequence[Sequence[Linear]],
        factors: Sequence[ExpertFactors],
        backwards: bool = False,
    ) -> Sequence[int]:
        return super().visit(routing, kinds, (), backwards)  # No factor has to be fetched.

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        for slab in slabs:
            yield GradientSlab(slab, self._owners[slab].gradient_address(slab, self.turn), False)
