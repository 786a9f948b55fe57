"""Weights, gradients and optimiser state, as the operations lease them in training."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from outsize import _native
from outsize.memory.adapters import Adapter
from outsize.memory.drive import SlabSource
from outsize.memory.factors import AdapterFactors, ExpertFactors, Factors
from outsize.memory.row_readers import RowReader
from outsize.memory.store import Run
from outsize.memory.swap_files import Partition
from outsize.memory.swapper import AccessTrace, Swapper
from outsize.memory.weight import Slab, Weight
from outsize.ops.layers import Linear
from outsize.ops.training_store import GradientSlab
from outsize.training.layout import Layout
from outsize.training.optimisers import Update

Tier = Swapper | AccessTrace


class ModelState:
    """A trainer's source of weights and gradients. Passes use them in the `device` tier, and the
    CPU updates them in `ram`, as in ZeRO-Offload. Without a GPU, the two are one.

    Clipping needs every gradient, so no weight can change during the backward pass. Instead each
    slab takes its update when the next step first reads it, which hides the optimiser's I/O.
    """

    arrangement = None  # Leases drive the updates, so no pass can be replayed.
    experts = None  # A long pass uses nearly all of them, so a cache would not hit.

    def __init__(
        self,
        layout: Layout,
        cpu: _native.Cpu,
        ram: Tier,
        device: Tier,
        file: SlabSource | None = None,
    ) -> None:
        """`file` has the frozen model. A dry run needs none."""
        self._file = file
        self.layout, self.cpu, self.ram, self.device = layout, cpu, ram, device
        self.offloads = device is not ram
        self.last_pass = False  # Then a gradient is measured while it is at hand.
        self.update: Update | None = None
        self.stale = OrderedDict[Slab, None]()  # They have yet to take `update`.
        self._runs: dict[Weight, list[Run]] = {}
        self._squares: dict[Slab, float | None] = {}
        self.turn = 0  # That of the block whose gradients are being made, as in `Model.turns`.
        self._summed_apart: dict[Slab, set[int]] = {}  # Which uses after its first have a gradient.

    @cached_property
    def adapter(self) -> Adapter | None:
        """The one that is being trained, where it lies."""
        return self._in_place(self.layout.factors)

    @cached_property
    def reference_adapter(self) -> Adapter | None:
        """A frozen copy of the one that the run began with, if the layout keeps one."""
        return self._in_place(self.layout.reference_factors)

    def schedule_update(self, update: Update, slabs: Iterable[Slab]) -> None:
        self.update, self.stale = update, OrderedDict.fromkeys(slabs)
        for slab in filter(self.stale.__contains__, reversed(self.layout.always_resident)):
            self.stale.move_to_end(slab, last=False)
        self._runs.clear()

    def begin_passes(self) -> None:
        """Updates the weights that are used with no lease."""
        self._squares, self._summed_apart, self.turn = {}, {}, 0
        deque(self.lease_out_of_turn(self.layout.always_resident), maxlen=0)

    def updating(self, trace: Iterable[Partition]) -> Iterator[Partition]:
        """A GPU's trace, in which each slab is updated in RAM before it is prefetched."""
        for partition in trace:
            self._update_through(self.layout.slab_of.get(partition))
            yield partition

    def finish_update(self) -> None:
        self._announce(each for slab in self.stale for each in self._leased_in_ram(slab))
        while self.stale:
            self._update_next()

    def lease(self, weight: Weight) -> Iterable[Run]:
        if weight not in self._runs:
            slabs, values = weight.slabs, self.layout.values
            addresses = self.lease_out_of_turn(slabs)
            if any(slab in self.stale or not self.device.resident(values[slab]) for slab in slabs):
                pairs = zip(addresses, slabs, strict=True)
                return (Run(slab.first_row, slab.rows, [address]) for address, slab in pairs)
            self._runs[weight] = [Run(0, weight.shape[0], list(addresses))]
        return self._runs[weight]

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        return self._lease_on_gpu(slabs) if self.offloads else self.lease_in_ram(slabs)

    def lease_in_ram(self, slabs: Sequence[Slab]) -> Iterator[int]:
        for slab in slabs:
            address = self.ram.hold(partition := self.layout.values[slab])
            if is_stale := slab in self.stale:
                self._apply_update(slab, address)
            yield address
            self.ram.release(partition, dirty=is_stale)

    def row_reader(self, parts: Sequence[Weight]) -> RowReader:
        assert self._file
        return self._file.row_reader(parts)

    def vector(self, weight: Weight) -> int:
        return self.device.resident(self.layout.values[weight.slabs[0]]) or 0

    def trains(self, weight: Weight) -> bool:
        return weight not in self.layout.on_drive and weight.slabs[0] in self.layout.gradients

    def factors(self, weight: Weight) -> Mapping[Adapter, Factors | ExpertFactors]:
        own = self.layout.factors.get(weight.name)
        return {self.adapter: own} if own and self.adapter else {}

    def visit(
        self,
        routing: _native.Routing,
        kinds: Sequence[Sequence[Linear]],
        factors: Sequence[ExpertFactors],
        backwards: bool = False,
    ) -> Sequence[int]:
        """The experts that have rows, so in a dry run none. An empty gradient counts as zero."""
        used, layout = routing.used(), self.layout

        def weights() -> Iterator[Weight]:
            for expert in used:
                yield from (kind[expert].weight for kind in kinds)
                yield from (each.weights[expert] for each in factors)

        def partitions() -> Iterator[Partition]:
            for weight in weights():
                for slab in weight.slabs:
                    yield from [layout.values[slab]] if self.offloads else self._leased_in_ram(slab)
                if backwards and self.trains(weight):
                    yield from (self._gradient(slab, self.turn) for slab in weight.slabs)

        self.device.insert(self.updating(partitions()) if self.offloads else partitions())
        return used

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        layout, device = self.layout, self.device
        for slab in slabs:
            assert slab not in self.stale
            use = (1 if lookup else self.turn) if slab in layout.later_gradients else 0
            partition = self._gradient(slab, use)
            yield GradientSlab(slab, address := device.hold(partition), device.is_empty(partition))
            if slab in layout.summed_on_gpu:
                device.keep(partition)
                continue
            at_hand = self.last_pass and not self.offloads
            if use and lookup and at_hand:  # A tied table's last part, which need not be written.
                self._summed_apart.pop(slab, None)
                self._add_up(slab, [address])
                device.release(partition, spent=True)
                continue
            if use:
                self._summed_apart.setdefault(slab, set()).add(use)
            else:
                self._squares[slab] = self._sum_squares(slab, address) if at_hand else None
            device.release(partition, dirty=True)

    def complete_gradients(self) -> None:
        """Brings them to RAM, and adds up those of each weight's uses."""
        if self.offloads:
            self.device.flush()
            self.device.wait()
        sums = {
            slab: [self._gradient(slab, use) for use in (0, *sorted(uses))]
            for slab, uses in self._summed_apart.items()
        }
        self._announce(partition for each in sums.values() for partition in each)
        for slab, (_, *parts) in sums.items():
            self._add_up(slab, self._spending(parts))

    def gradient_norm(self) -> float:
        gradients, squares = self.layout.gradients, self._squares
        unknown = [slab for slab, known in squares.items() if known is None]
        self._announce(gradients[slab] for slab in unknown)
        for slab in unknown:
            squares[slab] = self._sum_squares(slab, self.ram.hold(gradients[slab]))
            self.ram.release(gradients[slab])
        return math.sqrt(math.fsum(filter(None, squares.values())))

    def _in_place(self, factors: AdapterFactors) -> Adapter | None:
        values, ram, device = self.layout.values, self.ram, self.device

        def resident(slab: Slab) -> int | None:
            return device.resident(values[slab])

        def read(slab: Slab, address: int) -> None:
            ram.read(values[slab], address)

        return Adapter.in_place(factors, resident, read) if factors else None

    def _gradient(self, slab: Slab, use: int) -> Partition:
        return self.layout.later_gradients[slab][use - 1] if use else self.layout.gradients[slab]

    def _add_up(self, slab: Slab, parts: Iterable[int]) -> None:
        """Completes a slab's gradient with those of its later uses, at these addresses."""
        address = self.ram.hold(total := self.layout.gradients[slab])
        if self.ram.is_empty(total):
            self.cpu.copy(address, 0, total.size)
        for part in parts:
            self.cpu.add_scaled(address, part, 1, self.layout.counts[slab], address)
        self._squares[slab] = self._sum_squares(slab, address)
        self.ram.release(total, dirty=True)

    def _spending(self, partitions: Iterable[Partition]) -> Iterator[int]:
        for partition in partitions:
            yield self.ram.hold(partition)
            self.ram.release(partition, spent=True)

    def _announce(self, partitions: Iterable[Partition]) -> None:
        """What RAM holds next, if that depends on routing or on a GPU's timing."""
        if self.offloads or self.layout.trains_experts:
            self.ram.insert(partitions)

    def _sum_squares(self, slab: Slab, address: int) -> float:
        return self.cpu.sum_squares(address, self.layout.counts[slab])

    def _lease_on_gpu(self, slabs: Sequence[Slab]) -> Iterator[int]:
        for slab in slabs:
            self._update_through(slab)
            if self.stale:  # The next one then crosses the bus while this one is used.
                self._update_next()
            yield self.device.hold(partition := self.layout.values[slab])
            self.device.release(partition)

    def _update_through(self, slab: Slab | None) -> None:
        """In a fixed order, so that RAM can prefetch however far ahead the GPU's ring is."""
        while slab in self.stale:
            self._update_next()

    def _update_next(self) -> None:
        deque(self.lease_in_ram([slab := next(iter(self.stale))]), maxlen=0)
        if self.offloads:
            self.device.load([self.layout.values[slab]])

    def _leased_in_ram(self, slab: Slab) -> list[Partition]:
        others = self._optimiser_inputs(slab) if slab in self.stale else []
        return [self.layout.values[slab], *others]

    def _optimiser_inputs(self, slab: Slab) -> list[Partition]:
        return [self.layout.gradients[slab], *self.layout.moments[slab]]

    def _apply_update(self, slab: Slab, values: int) -> None:
        layout, ram, partitions = self.layout, self.ram, self._optimiser_inputs(slab)
        addresses = [ram.hold(partition) for partition in partitions]
        for partition, address in zip(partitions, addresses, strict=True):
            if ram.is_empty(partition):
                self.cpu.copy(address, 0, partition.size)
        assert self.update
        centre, refreshed = layout.centres.get(slab.name, 0), False
        if slab.name not in layout.unreached:
            weight, addresses = layout.weight_of[slab], [values, *addresses]
            refreshed = layout.optimiser.apply(
                self.cpu, self.update, weight, slab, centre, addresses
            )
        del self.stale[slab]
        ram.release(partitions[0], spent=True)
        for moment in partitions[1:]:
            ram.release(moment, dirty=refreshed or moment not in layout.projectors)
