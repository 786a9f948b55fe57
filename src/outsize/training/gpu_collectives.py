"""Gradients and updated weights that go from GPU to GPU, in data parallelism."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest

import torch
from torch import Tensor

from outsize.memory.experts import Experts
from outsize.memory.swap_files import Partition
from outsize.memory.weight import Slab
from outsize.models.model import Model
from outsize.ops.elementwise import FUNCTIONS
from outsize.ranks.group import Ranks
from outsize.runtime.backends import GpuBackend
from outsize.training.model_state import ModelState

Round = Mapping[int, Slab]  # By owner.


def by_rounds(slabs: Iterable[Slab], owners: Mapping[Slab, int]) -> Iterator[Round]:
    """A round has a slab of each owner, so one exchange uses all the links at once."""
    owned = defaultdict[int, list[Slab]](list)
    for slab in slabs:
        owned[owners[slab]].append(slab)
    for each in zip_longest(*owned.values()):
        yield {owners[slab]: slab for slab in each if slab is not None}


class GpuCollectives:
    """Trades the slabs that stay on every rank's GPU, by the ranks' direct route. Every rank must
    make one, and make the same calls.

    It works on a stream of its own, so the backward pass goes on meanwhile. A sum is taken in the
    order that it would be in RAM, and so has the same bits. Only the sum comes down, to its owner's
    optimiser. The other ranks' RAM then lacks the updated weights, until `fetch_weights`.
    """

    def __init__(self, state: ModelState, ranks: Ranks, backend: GpuBackend, model: Model) -> None:
        self.state, self._ranks, self._layout = state, ranks, (layout := state.layout)
        self._device, self._bus = backend.device, backend.space
        self._kernels, self._stream = backend.compute.kernels, backend.device.stream()
        self._inbox = self._bus.buffer(layout.inbox_bytes)
        self._newer_than_ram: set[Partition] = set()

        def staying(of: Mapping[Slab, Partition]) -> set[Slab]:
            return {slab for slab in layout.owners if state.device.resident(of[slab])}

        later = layout.later_gradients.items()
        leaving = {slab for slab, parts in later if not all(map(state.device.resident, parts))}
        layout.summed_on_gpu = set(self._agreed(staying(layout.gradients) - leaving))
        # Rollouts read the whole of an expert from RAM, if any of it is not on the GPU.
        experts = Experts(model.weights, lambda slab: state.device.resident(layout.values[slab]))
        split = {slab for expert in experts.matrices for weight in expert for slab in weight.slabs}
        self.weights = self._agreed(staying(layout.values) - split)

    def reduce_scatter(self, slabs: Sequence[Slab]) -> None:
        """Starts to sum their gradients, which the work so far completes, at their owners."""
        layout, ranks, tier = self._layout, self._ranks, self.state.device
        with self._aside():
            for turn in by_rounds(slabs, layout.owners):
                sends = {o: self._own_gradient(s) for o, s in turn.items() if o != ranks.rank}
                own = turn.get(ranks.rank)
                arrivals = {} if own is None else self._inboxes(own)
                ranks.exchange(sends, arrivals)()
                tier.discard(layout.gradients[turn[owner]] for owner in sends)
                if own is not None:
                    self._add_later_uses(own)
                    for arrived in arrivals.values():
                        self._add(own, arrived)
                    tier.release(layout.gradients[own], dirty=True)
            tier.flush()

    def all_gather(self, slabs: Round) -> None:
        """Starts to hand them round. This rank's must have been updated in RAM."""
        ranks, tier = self._ranks, self.state.device
        partitions = {owner: self._layout.values[slab] for owner, slab in slabs.items()}
        if ranks.rank in slabs:
            tier.load([partitions[ranks.rank]])
        places = {o: self._floats(tier.hold(p), slabs[o]) for o, p in partitions.items()}
        own = places.pop(ranks.rank, None)
        with self._aside():
            ranks.exchange({} if own is None else dict.fromkeys(ranks.peers, own), places)()
        self._newer_than_ram.update(partitions[owner] for owner in places)

    def finish(self) -> None:
        """Waits for all of that, and for the sums to reach RAM."""
        self._stream.mark().wait()
        self.state.device.wait()
        self._ranks.check()  # A GPU carries on after a transfer that was ended.

    def fetch_weights(self) -> None:
        """Brings RAM up to date, for a checkpoint or the result."""
        tier = self.state.device
        self.state.ram.wait()  # An earlier write must not land after these.
        for partition in sorted(self._newer_than_ram):
            tier.release(partition, dirty=True)
        self._newer_than_ram.clear()
        tier.flush()
        tier.wait()

    def close(self) -> None:
        """After the route, so that nothing waits for another rank."""
        self._stream.mark().wait()

    def _agreed(self, own: set[Slab]) -> list[Slab]:
        """The trained slabs that every rank names, in their order."""
        slabs = list(self._layout.owners)
        named = self._ranks.gather([number for number, slab in enumerate(slabs) if slab in own])
        return [slabs[number] for number in sorted(set(named[0]).intersection(*named))]

    def _aside(self) -> AbstractContextManager[None]:
        self._stream.wait_for(self._bus.mark())
        return self._bus.computing_on(self._stream)

    def _own_gradient(self, slab: Slab) -> Tensor:
        """Zeros, if no token here has used it."""
        self._add_later_uses(slab)
        tier, partition = self.state.device, self._layout.gradients[slab]
        gradient = self._floats(tier.hold(partition), slab)
        if tier.is_empty(partition):
            self._kernels.copy(gradient.data_ptr(), 0, gradient.nbytes)
        return gradient

    def _add_later_uses(self, slab: Slab) -> None:
        tier = self.state.device
        for part in self._layout.later_gradients.get(slab, ()):
            if not tier.is_empty(part):
                self._add(slab, self._floats(tier.hold(part), slab))
                tier.release(part, spent=True)

    def _add(self, slab: Slab, part: Tensor) -> None:
        tier, partition = self.state.device, self._layout.gradients[slab]
        total = self._floats(tier.hold(partition), slab)
        if tier.is_empty(partition):
            self._kernels.copy(total.data_ptr(), part.data_ptr(), part.nbytes)
        else:
            self._kernels.elementwise(FUNCTIONS["add"].with_constants(1.0), total, part, total)
        tier.keep(partition)

    def _inboxes(self, slab: Slab) -> dict[int, Tensor]:
        start, peers = self._inbox.address, self._ranks.peers
        return {peer: self._floats(start + n * slab.size, slab) for n, peer in enumerate(peers)}

    def _floats(self, address: int, slab: Slab) -> Tensor:
        return self._device.view(address, 4 * self._layout.counts[slab]).view(torch.float32)[None]
