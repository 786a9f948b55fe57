"""A draft model's weights, which are in memory whole or not at all."""

from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from itertools import accumulate

from outsize.memory.adapters import Adapter
from outsize.memory.arena import footprint
from outsize.memory.drive import Slabs
from outsize.memory.store import Run, Store
from outsize.memory.weight import Slab, Weight
from outsize.reporting.timeline import awaited


def guest_bytes(weights: Sequence[Weight]) -> int:
    return footprint(sum(weight.size for weight in weights))


class Guest:
    """It shares all else with the Store, which must have made room before `load`."""

    experts = None

    def __init__(self, weights: Sequence[Weight], file: Slabs, store: Store) -> None:
        self.size, self.loaded, self.arrangement = guest_bytes(weights), False, object()
        self.workspace, self.kv, self.spilled = store.workspace, store.kv, store.spilled
        self._file, self._store, self._arena = file, store, store.space.buffer(self.size)
        slabs = [slab for weight in weights for slab in weight.slabs]
        starts = accumulate((slab.size for slab in slabs), initial=self._arena.address)
        self._addresses = dict(zip(slabs, starts, strict=False))
        self._runs = {
            weight: [Run(0, weight.shape[0], [self._addresses[slab] for slab in weight.slabs])]
            for weight in weights
        }

    def load(self) -> None:
        reads = [self._file.fetch(slab, address) for slab, address in self._addresses.items()]
        try:
            for read in reads:
                awaited(read)
        finally:
            wait([read for read in reads if not read.cancel()])
        self.loaded = True

    def unload(self) -> None:
        self.loaded = False
        self._arena.keep_first(0)

    def lease(self, weight: Weight) -> list[Run]:
        return self._runs[weight]

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        return (self._addresses[slab] for slab in slabs)

    def vector(self, weight: Weight) -> int:
        return self._addresses[weight.slabs[0]]

    def adapter_address(self, adapter: Adapter) -> int:
        return self._store.adapter_address(adapter)

    def close(self) -> None:
        self._file.close()
        self.unload()
