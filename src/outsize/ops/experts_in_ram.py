"""RAM as the tier beneath a GPU's cache of experts, where the CPU can also run them."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from outsize._native import ExpertLayer, Routing
from outsize.gpu.slabs import DeviceSlabs
from outsize.memory.experts import ExpertCache
from outsize.memory.inference_store import InferenceStore
from outsize.ops.expert_layers import expert_layer
from outsize.ops.gpu_experts import Wave
from outsize.ops.layers import MoE

# An expert is worth a slot on the GPU if its score beats that of the one there by this factor.
# Without a margin, experts that are used equally often would keep changing places.
HOT_MARGIN = 1.25


class Costs(NamedTuple):
    """The seconds that some weights take, if they lie in RAM."""

    copying: float
    reading: float  # These two are the CPU's.
    token: float

    def on_cpu(self, tokens: int) -> float:
        return max(self.reading, tokens * self.token)


def share_of_cpu(tokens: Sequence[int], costs: Costs) -> int:
    """How many of the experts with so many `tokens`, the fewest first, the CPU should take: as long
    as it would be done before the bus. If only RAM holds it back, copying from there is no gain."""
    if not tokens or costs.on_cpu(tokens[-1]) == costs.reading < costs.copying:
        return len(tokens)
    busy, copying = 0.0, len(tokens) * costs.copying
    for count, each in enumerate(tokens):
        busy += costs.on_cpu(each)
        if busy >= copying:
            return count
        copying -= costs.copying
    return len(tokens)


def scores_to_beat(cache: ExpertCache) -> list[float]:
    """For each slot, the score of an expert that should have it instead. The lowest comes last."""
    held = np.sort(cache.scores[cache.held()])[::-1]
    return [*(HOT_MARGIN * held).tolist(), *[0.0] * (cache.slots - len(held))]


def only(store_layer: ExpertLayer, layer: MoE, experts: Collection[int]) -> ExpertLayer:
    """For asking a cache for just those experts."""
    known = store_layer.numbers
    numbers = [-1] * len(known)
    for expert in experts:
        numbers[expert] = known[expert]
    return layer.native(numbers, [])


class ExpertsInRam:
    """The experts in the host's `store`, which is pinned, for the CPU to run or the bus to copy.

    If RAM cannot hold them all, it keeps the best of those that the GPU lacks, so that the two
    tiers add up. `layers` gives the stored form of each layer that the GPU runs.
    """

    def __init__(
        self, store: InferenceStore, layers: Mapping[MoE, MoE], slabs: DeviceSlabs, costs: Costs
    ) -> None:
        self.layers, self.costs = layers, costs
        self._store, self._cache, self._slabs = store, store.experts, slabs
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outsize-experts")

    @property
    def is_whole(self) -> bool:
        return self._cache.is_whole

    def native(self, layer: MoE) -> ExpertLayer:
        return expert_layer(self._store, self.layers[layer])

    def rank_below(self, above: ExpertCache) -> None:
        """Once the GPU's cache is filled, and before this one is."""
        self._cache.scores[:] = np.where(above.held(), -1, above.scores)

    def observe(
        self, layer: MoE, routing: Routing, above: ExpertCache, missing: Collection[int]
    ) -> None:
        """After `above` has. An expert that was found there is the first to go from here."""
        if not self.is_whole:
            self._cache.observe(native := self.native(layer), routing)
            numbers, scores = native.numbers, self._cache.scores
            for expert in routing.used():
                scores[numbers[expert]] = above.scores[numbers[expert]] * (expert in missing)

    def request(
        self, layer: MoE, routing: Routing, for_cpu: Sequence[int], for_gpu: Sequence[int]
    ) -> tuple[Wave, list[int]]:
        """Gives the CPU's first wave, and all its experts. Those `for_gpu` are lent to the bus, or
        else left to come from the drive, unless they are on their way here already."""
        self._slabs.recall()
        native = self.native(layer)
        absent = set(self._cache.missing(native, routing))
        wanted = [*for_cpu, *(expert for expert in for_gpu if expert not in absent)]
        self._cache.request(only(native, layer, wanted), routing)
        at_hand = {} if absent.issuperset(wanted) else dict(self._cache.next_wave())
        lent = {expert: at_hand.pop(expert) for expert in for_gpu if expert in at_hand}
        self.lend(layer, list(lent.items()))
        return list(at_hand.items()), [expert for expert in wanted if expert not in lent]

    def lend(self, layer: MoE, wave: Wave) -> None:
        """Lets the bus copy those of the first wave from where they lie."""
        stored = self.layers[layer]
        for expert, addresses in wave:
            kinds = stored.kinds
            self._slabs.lend([s for kind in kinds for s in kind[expert].weight.slabs], addresses)

    def prefetch(self, layer: MoE, likely: Routing, experts: Collection[int]) -> None:
        self._cache.prefetch(only(self.native(layer), layer, experts), likely)

    def later_waves(self) -> Iterator[Wave]:
        """The CPU's other experts, as the drive brings them. They may displace the first wave."""
        self._slabs.recall()
        return iter(self._cache.next_wave, [])

    @contextmanager
    def meanwhile(self, work: Callable[[], None]) -> Iterator[None]:
        """Does native `work` on another thread, so that this one can keep the GPU busy."""

        def start() -> None:
            started.set()
            work()

        started = threading.Event()
        done = self._thread.submit(start)
        try:
            started.wait()  # Or that thread would have to wait its turn for the GIL.
            yield
        finally:
            wait([done])
        done.result()

    def close(self) -> None:
        self._thread.shutdown()
