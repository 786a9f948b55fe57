"""Adapters in memory: loaded when a sequence needs one, and dropped least recently used first."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from outsize.formats.layouts import F32, Format
from outsize.memory.arena import footprint
from outsize.memory.expert_blocks import Blocks, CachedBlocks, Read, Resident, ResidentBlocks
from outsize.memory.factors import AdapterFactors, ExpertFactors, Factors
from outsize.memory.space import Buffer, Space
from outsize.memory.transfers import Transfers, abandon
from outsize.memory.weight import Slab


class LowRank(NamedTuple):
    """A weight's update, scale * up @ down. The two are offsets into the adapter's bytes."""

    rank: int
    format: Format
    down: int
    up: int
    scale: float


class BlockSource:
    """Where an adapter's blocks for experts come from. Addresses are in RAM, unless `resident`."""

    def resident(self, slab: Slab) -> int | None:
        """Its address, if it is in the tier anyway."""
        return None

    def load(self, factors: ExpertFactors, address: int) -> None:
        """All those blocks, end to end."""
        for number, block in enumerate(factors.weights):
            self.read(block.slabs[0], address + number * block.size)

    def prepare(self, room: int) -> None:
        """Comes before any `read`. It may use the `room`, which holds any that are `load`ed."""

    def read(self, slab: Slab, address: int) -> None:
        raise NotImplementedError(f"{slab.name} is not in memory, and cannot be read")


class _TrainersBlocks(BlockSource):
    def __init__(self, resident: Resident, read: Read | None) -> None:
        self._resident, self._read = resident, read or super().read

    def resident(self, slab: Slab) -> int | None:
        return self._resident(slab)

    def read(self, slab: Slab, address: int) -> None:
        self._read(slab, address)


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter. One of `size` 0 is being trained, and its offsets are addresses already."""

    digest: bytes  # Of its content, so a name may come to mean another.
    size: int  # The least that it takes: its `updates`, and then room for blocks.
    updates: Mapping[str, LowRank]  # By the name of the weight.
    load: Callable[[int], None]  # Writes those to an address.
    experts: Mapping[str, ExpertFactors] = field(default_factory=dict)
    source: BlockSource = field(default_factory=BlockSource)
    blocks_offset: int = 0

    @classmethod
    def in_place(
        cls, factors: AdapterFactors, resident: Resident, read: Read | None = None
    ) -> "Adapter":
        """One that is being trained. Experts' blocks that are not `resident` can be `read`."""
        updates, experts = {}, {}
        for name, each in factors.items():
            if isinstance(each, Factors):
                down, up = (resident(weight.slabs[0]) or 0 for weight in each.weights)
                updates[name] = LowRank(each.rank, F32, down, up, each.scale)
            else:
                experts[name] = each
        return cls(b"", 0, updates, lambda _: None, experts, _TrainersBlocks(resident, read))

    @cached_property
    def own_blocks(self) -> ResidentBlocks | None:
        """Its blocks, if it is being trained and they all lie in the tier."""
        blocks = (block for each in self.experts.values() for block in each.weights)
        if self.size or not all(self.source.resident(block.slabs[0]) for block in blocks):
            return None
        return ResidentBlocks(self.source.resident)

    @cached_property
    def whole_size(self) -> int:
        """With every block in memory."""
        return self.blocks_offset + sum(each.size for each in self.experts.values())


@dataclass
class _Resident:
    arena: Buffer
    size: int
    arrival: Future[None]
    blocks: Blocks
    holders: int = 0


class AdapterPool:
    """The adapters in one tier, which take `limit` bytes at most."""

    def __init__(self, limit: int, transfers: Transfers, space: Space) -> None:
        self._space = space
        self.limit = limit
        self.size = self.hits = self.loads = 0
        self._transfers = transfers
        self._residents: OrderedDict[bytes, _Resident] = OrderedDict()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._residents

    def has_room(self, adapter: Adapter) -> bool:
        if adapter.own_blocks or adapter.digest in self._residents:
            return True
        held = sum(resident.size for resident in self._residents.values() if resident.holders)
        return held + footprint(self._room(adapter)) <= self.limit

    def hold(self, adapter: Adapter) -> Future[None]:
        """Keeps an adapter that has room until `release`. It is usable once the future is done."""
        if adapter.own_blocks:  # A trainer's, which is used where it lies.
            (arrived := Future[None]()).set_result(None)
            return arrived
        if adapter.digest in self._residents:
            self.hits += 1
        else:
            size = footprint(self._room(adapter))
            while self.size + size > self.limit:
                self._drop(next(key for key, r in self._residents.items() if not r.holders))
            self._residents[adapter.digest] = self._admit(adapter)
            self.size += size
            self.loads += 1
        resident = self._residents[adapter.digest]
        resident.holders += 1
        return resident.arrival

    def release(self, adapter: Adapter) -> None:
        if adapter.own_blocks:
            return
        resident = self._residents[adapter.digest]
        resident.holders -= 1
        self._residents.move_to_end(adapter.digest)
        if not resident.holders and resident.arrival.done() and resident.arrival.exception():
            self._drop(adapter.digest)

    def address(self, adapter: Adapter) -> int:
        return self._residents[adapter.digest].arena.address

    def blocks(self, adapter: Adapter) -> Blocks | None:
        """Of one that is held."""
        if not adapter.experts:
            return None
        return adapter.own_blocks or self._residents[adapter.digest].blocks

    def free_idle(self) -> None:
        for digest in [key for key, resident in self._residents.items() if not resident.holders]:
            self._drop(digest)

    def free_all(self) -> None:
        for digest in list(self._residents):
            self._drop(digest)

    @cached_property
    def _trainers_arena(self) -> Buffer:
        """It is used again after each update, since a trainer's GPU cannot take a buffer back."""
        return self._space.buffer(self.limit)

    def _room(self, adapter: Adapter) -> int:
        """One that does not fit whole gets half of the limit, so that others may run beside it."""
        if not adapter.size:
            return self.limit
        if footprint(adapter.whole_size) <= self.limit:
            return adapter.whole_size
        return max(adapter.size, self.limit // 2)

    def _admit(self, adapter: Adapter) -> _Resident:
        room, source, every = self._room(adapter), adapter.source, adapter.experts.values()
        arena = self._space.buffer(room) if adapter.size else self._trainers_arena
        start = arena.address + adapter.blocks_offset
        writes = [(arena.address, adapter.blocks_offset, adapter.load)]
        blocks: Blocks
        if adapter.size and room == adapter.whole_size:
            places: dict[Slab, int] = {}
            for each in every:
                writes.append((start, each.size, partial(source.load, each)))
                places |= {w.slabs[0]: start + n * w.size for n, w in enumerate(each.weights)}
                start += each.size
            blocks = ResidentBlocks(places.get)
        else:
            size = room - adapter.blocks_offset
            blocks = CachedBlocks(every, source.resident, source.read, self._space, start, size)
            if adapter.size:
                writes.append((start, max(each.size for each in every), source.prepare))

        def load() -> None:
            for address, size, fill in writes:
                if size:
                    self._space.write(address, size, fill)

        return _Resident(arena, footprint(room), self._transfers.defer(load), blocks)

    def _drop(self, digest: bytes) -> None:
        resident = self._residents.pop(digest)
        abandon(resident.arrival)
        resident.blocks.close()
        resident.arena.keep_first(0)
        self.size -= resident.size
