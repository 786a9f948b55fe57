"""Adapters in memory: loaded when a sequence needs one, and dropped least recently used first."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from outsize.formats.layouts import F32, Format
from outsize.memory.arena import footprint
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


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter. One of `size` 0 is being trained, and its offsets are addresses already."""

    digest: bytes  # Of its content, so a name may come to mean another.
    size: int
    updates: Mapping[str, LowRank]  # By the name of the weight.
    load: Callable[[int], None]  # Writes its bytes to an address.
    experts: Mapping[str, ExpertFactors] = field(default_factory=dict)

    @classmethod
    def in_place(
        cls,
        factors: AdapterFactors,
        resident: Callable[[Slab], int | None],
        read: Callable[[Slab, int], None] | None = None,
    ) -> "Adapter":
        """One that is being trained. Experts' blocks that are not `resident` can be `read`."""
        updates, experts = {}, {}
        for name, each in factors.items():
            if isinstance(each, Factors):
                down, up = (resident(weight.slabs[0]) or 0 for weight in each.weights)
                updates[name] = LowRank(each.rank, F32, down, up, each.scale)
            else:
                experts[name] = each
        return cls(b"", 0, updates, lambda _: None, experts)


@dataclass
class _Resident:
    arena: Buffer
    size: int
    arrival: Future[None]
    holders: int = 0


class AdapterPool:
    """The adapters in one tier, which take `limit` bytes at most."""

    def __init__(self, limit: int, transfers: Transfers, space: Space) -> None:
        self._space = space
        self.limit = limit
        self.size = self.hits = self.loads = 0
        self._transfers = transfers
        self._residents: OrderedDict[bytes, _Resident] = OrderedDict()

    def has_room(self, adapter: Adapter) -> bool:
        held = sum(resident.size for resident in self._residents.values() if resident.holders)
        return adapter.digest in self._residents or held + footprint(adapter.size) <= self.limit

    def hold(self, adapter: Adapter) -> Future[None]:
        """Keeps an adapter that has room until `release`. It is usable once the future is done."""
        if not adapter.size:  # A trainer's, which is used where it lies.
            (arrived := Future[None]()).set_result(None)
            return arrived
        if adapter.digest in self._residents:
            self.hits += 1
        else:
            size = footprint(adapter.size)
            while self.size + size > self.limit:
                self._drop(next(key for key, r in self._residents.items() if not r.holders))
            arena = self._space.buffer(adapter.size)
            address = arena.address
            arrival = self._transfers.defer(
                lambda: self._space.write(address, adapter.size, adapter.load)
            )
            self._residents[adapter.digest] = _Resident(arena, size, arrival)
            self.size += size
            self.loads += 1
        resident = self._residents[adapter.digest]
        resident.holders += 1
        return resident.arrival

    def release(self, adapter: Adapter) -> None:
        if not adapter.size:
            return
        resident = self._residents[adapter.digest]
        resident.holders -= 1
        self._residents.move_to_end(adapter.digest)
        if not resident.holders and resident.arrival.done() and resident.arrival.exception():
            self._drop(adapter.digest)

    def address(self, adapter: Adapter) -> int:
        return self._residents[adapter.digest].arena.address

    def free_all(self) -> None:
        for digest in list(self._residents):
            self._drop(digest)

    def _drop(self, digest: bytes) -> None:
        resident = self._residents.pop(digest)
        abandon(resident.arrival)
        resident.arena.keep_first(0)
        self.size -= resident.size
