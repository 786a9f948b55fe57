"""Where a served adapter's blocks for experts lie: all in memory, or in a cache as experts are."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from outsize import _native
from outsize.memory.drive import SlabSource
from outsize.memory.factors import ExpertFactors
from outsize.memory.space import Mark, Space
from outsize.memory.weight import Slab

Resident = Callable[[Slab], int | None]
Read = Callable[[Slab, int], None]  # To an address in RAM.


class ResidentBlocks:
    """Blocks that stay where they are."""

    def __init__(self, resident: Resident) -> None:
        self._resident = resident
        self._tables: dict[ExpertFactors, np.ndarray] = {}

    def addresses(self, factors: ExpertFactors, routing: _native.Routing) -> np.ndarray:
        """For each expert. Those that have rows are good until the next layer's are asked for."""
        if factors not in self._tables:
            found = [self._resident(block.slabs[0]) or 0 for block in factors.weights]
            self._tables[factors] = np.array(found, np.int64)
        return self._tables[factors]

    def close(self) -> None:
        """It has no reads to wait for."""


class _Layer(NamedTuple):
    cache: _native.ExpertCache
    numbers: _native.ExpertLayer
    addresses: np.ndarray


class CachedBlocks:
    """Blocks that are read as their experts are chosen, into `size` bytes at an `address`. Those of
    gates and ups have one cache, and those of downs another. Its calls can be replayed."""

    def __init__(
        self,
        every: Collection[ExpertFactors],
        resident: Resident,
        read: Read,
        space: Space,
        address: int,
        size: int,
    ) -> None:
        self._source, self._scores = _Source(read, space), list[np.ndarray]()
        self._layers: dict[ExpertFactors, _Layer] = {}
        for alike in _by_kind(every):
            slot_bytes = max(factors.weights[0].size for factors in alike)
            slots = _most_experts(alike) * size // least_bytes(every)
            self._add_cache(alike, resident, address, slot_bytes).resize(slots)
            address += slots * slot_bytes

    def addresses(self, factors: ExpertFactors, routing: _native.Routing) -> np.ndarray:
        cache, numbers, addresses = self._layers[factors]
        cache.request(numbers, routing)
        cache.observe(numbers, routing)
        cache.collect(addresses.ctypes.data)
        return addresses

    def close(self) -> None:
        self._source.close()

    def _add_cache(
        self, alike: Sequence[ExpertFactors], resident: Resident, address: int, slot_bytes: int
    ) -> _native.ExpertCache:
        slabs = [block.slabs[0] for factors in alike for block in factors.weights]
        places = {slab: place for slab in slabs if (place := resident(slab))}
        absent = [slab for slab in slabs if slab not in places]
        self._scores.append(scores := np.zeros(len(slabs), np.float32))
        cache = _native.ExpertCache(
            self._source.numbered([[slab] for slab in absent]),
            [[slab.size] for slab in absent],
            [[place] for place in places.values()],
            scores.ctypes.data,
            address,
            slot_bytes,
        )
        numbers = {slab: number for number, slab in enumerate([*absent, *places])}
        for factors in alike:
            own = [numbers[block.slabs[0]] for block in factors.weights]
            layer = _native.ExpertLayer([], "glu", (0, 0, 0), own, [])
            self._layers[factors] = _Layer(cache, layer, np.zeros(len(own), np.int64))
        return cache


Blocks = ResidentBlocks | CachedBlocks


class _Source(SlabSource):
    """Reads blocks through RAM, into a tier."""

    def __init__(self, read: Read, space: Space) -> None:
        super().__init__()
        self._read, self._space = read, space

    def read(self, slab: Slab, address: int, after: Mark | None = None) -> None:
        self._space.write(address, slab.size, partial(self._read, slab), after)

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Future[None]:
        (slab,) = slabs
        return self.io.submit(self.read, slab, address, self._space.mark())


def least_bytes(every: Collection[ExpertFactors]) -> int:
    """The smallest cache, which holds all that one layer may need."""
    return sum(
        _most_experts(alike) * max(factors.weights[0].size for factors in alike)
        for alike in _by_kind(every)
    )


def _by_kind(every: Collection[ExpertFactors]) -> list[list[ExpertFactors]]:
    kinds = ([each for each in every if each.matrices.are_downs == x] for x in (False, True))
    return [alike for alike in kinds if alike]


def _most_experts(alike: Sequence[ExpertFactors]) -> int:
    return max(len(factors.weights) for factors in alike)
