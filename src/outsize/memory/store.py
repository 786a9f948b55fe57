"""The owner of every large buffer. Weights are pinned in whatever room the others leave."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from outsize.memory.adapters import Adapter, AdapterPool
from outsize.memory.arena import footprint
from outsize.memory.disk_pages import DiskPages
from outsize.memory.drive import SLABS_IN_FLIGHT, Slabs
from outsize.memory.experts import ExpertCache
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.pin_order import PinOrder, scan_order
from outsize.memory.ring import Ring, ring_bytes
from outsize.memory.space import RAM, Space
from outsize.memory.transfers import Transfers
from outsize.memory.weight import Role, Slab, Weight
from outsize.memory.workspace import Workspace
from outsize.reporting.timeline import Span, awaited
from outsize.system.sizes import MIB


class Run(NamedTuple):
    """Consecutive slabs of one weight, at addresses that are good until the next run."""

    first_row: int
    rows: int
    addresses: list[int]


class Store:
    """Keeps weights, adapters, KV pages and activations within `capacity`. Not thread-safe.

    A device's buffers cannot shrink, so there the weights have a `fixed_room` of their own.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        file: Slabs,
        kv: KVPages,
        workspace: Workspace,
        capacity: int,
        ring_slots: int,
        adapter_bytes: int,
        spilled: SpilledPages | None = None,
        space: Space = RAM,
        fixed_room: int | None = None,
    ) -> None:
        self.space, self._fixed_room = space, fixed_room
        self._transfers = Transfers()
        self.adapters = AdapterPool(adapter_bytes, self._transfers, space)
        self.disk_pages: DiskPages | None = None
        self.kv = kv
        self.spilled = spilled
        self.workspace = workspace
        self.capacity = capacity
        self.lent = 0  # Of the capacity, to a draft model.
        self.streamed_bytes = 0  # Leased from the ring so far.
        self._weights = [weight for weight in weights if weight.role is not Role.EXPERT]
        self._file = file
        self._order = order = PinOrder(weights)
        dense, experts = min(order.offsets[-1], capacity), order.experts.total_bytes
        self._ring_bytes = ring = ring_bytes(ring_slots, order.slot_bytes)
        if fixed_room is not None:
            count, slots = order.divide(fixed_room, ring)
            dense, experts = order.offsets[count], slots * order.experts.slot_bytes
            ring *= count < len(order.slabs)
        self._arena = space.buffer(dense)
        self.experts = ExpertCache(order.experts, file, space.buffer(experts))
        self._ring = Ring(ring, file.fetch, order.slot_bytes, space)
        self._streamed: list[Slab] = []
        self._pinned: dict[Slab, int] = {}  # Addresses, in pin order.
        self._whole: dict[Weight, list[Run]] = {}
        self._indexed = False
        self._settled: Hashable = None

    @property
    def pinned_bytes(self) -> int:
        return self._order.offsets[len(self._pinned)]

    @property
    def arrangement(self) -> Hashable | None:
        """A pinned slab always has the same address."""
        whole = self._indexed and not self._streamed and self.experts.is_whole
        return (id(self), self.experts.loads) if whole else None

    def keep_pages_in(self, folder: Path, limit: int) -> None:
        self.disk_pages = DiskPages(folder, limit, self.kv, self._transfers, self.spilled)

    def shortfall(self, workspace_bytes: int) -> int:
        """The memory missing for every weight to stay pinned. Negative if there is some spare."""
        if self._fixed_room is not None:
            return 0  # Nothing that others give up would be of use to them.
        return self._order.total_bytes - self._room(workspace_bytes)

    def spare(self, workspace_bytes: int) -> int:
        """What could still be lent, if every weight streamed."""
        least = min(self._order.total_bytes, self._order.required_bytes + self._ring.size)
        return self._room(workspace_bytes) - least

    def settle(self, workspace_bytes: int, on_read: Callable[[int], object] | None = None) -> None:
        """Makes room for all else that the next step needs, and pins weights in the rest.

        Memory is always handed back before any is touched, so the budget holds throughout.
        """
        # Most steps ask for what the last one did.
        asked = (
            workspace_bytes,
            self.lent,
            self.kv.size,
            self.adapters.size,
            self.spilled and self.spilled.size,
        )
        if asked != self._settled or not self._indexed:
            self._settled = None
            self._rearrange(workspace_bytes, on_read)
            self._settled = asked
        self._transfers.start()

    def lease(self, weight: Weight) -> Iterable[Run]:
        """All of a weight's rows, in order."""
        return self._whole.get(weight) or self._stream(weight)

    def vector(self, weight: Weight) -> int:
        return self._pinned[weight.slabs[0]]

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        """For lookups. Each address is good until the next is asked for."""
        for slab in slabs:
            if slab not in self._pinned:
                with Span("wait", "transfer"):
                    self._file.read(slab, self._ring.spare)
            yield self._pinned.get(slab, self._ring.spare)

    def adapter_address(self, adapter: Adapter) -> int:
        return self.adapters.address(adapter)

    def forget_sequences(self) -> None:
        """Frees every KV page and adapter, whoever holds it."""
        self._transfers.abandon_all()
        self.space.finish()
        if self.disk_pages:
            self.disk_pages.drain()
        self.kv.free_all()
        if self.spilled:
            self.spilled.free_all()
        self.adapters.free_all()

    def close(self) -> None:
        self.forget_sequences()
        if self.disk_pages:
            self.disk_pages.close()
        if self.spilled:
            self.spilled.close()
        self._transfers.close()
        self.experts.resize(0)
        self._file.close()
        self._ring.empty()
        self._pinned.clear()
        self._whole.clear()
        self._arena.keep_first(0)
        self.workspace.resize(0)

    def _rearrange(self, workspace_bytes: int, on_read: Callable[[int], object] | None) -> None:
        # Spare room keeps its pages warm, and a little is not worth pinning and unpinning for.
        slight = self.workspace.size - workspace_bytes <= min(self.capacity // 64, 32 * MIB)
        if self.shortfall(self.workspace.size) <= 0 or (
            slight and self.spare(self.workspace.size) >= 0
        ):
            workspace_bytes = max(workspace_bytes, self.workspace.size)
        self.workspace.resize(workspace_bytes)
        count, slots = self._order.divide(self._room(workspace_bytes), self._ring_bytes)
        self.experts.resize(slots)
        if count != len(self._pinned) or not self._indexed:
            self._indexed = False
            self._ring.empty()
            while len(self._pinned) > count:
                self._pinned.popitem()
            self._arena.keep_first(self.pinned_bytes)
            self._pin(count, on_read)
            self._index()

    def _room(self, workspace_bytes: int) -> int:
        if self._fixed_room is not None:
            return self._fixed_room
        taken = self.lent + self.kv.size + self.adapters.size + footprint(workspace_bytes)
        return self.capacity - taken - (self.spilled.size if self.spilled else 0)

    def _pin(self, count: int, on_read: Callable[[int], object] | None) -> None:
        reads: deque[Future[None]] = deque()
        try:
            while (first := len(self._pinned)) < count:
                for place in range(first + len(reads), min(count, first + 2 * SLABS_IN_FLIGHT)):
                    reads.append(self._file.fetch(*self._home(place)))
                awaited(reads[0])
                reads.popleft()
                slab, address = self._home(first)
                self._pinned[slab] = address
                if on_read:
                    on_read(slab.size)
        finally:
            wait(reads)

    def _home(self, place: int) -> tuple[Slab, int]:
        return self._order.slabs[place], self._arena.address + self._order.offsets[place]

    def _index(self) -> None:
        pinned = self._pinned
        self._whole = {
            weight: _runs(weight, [pinned[slab] for slab in weight.slabs])
            for weight in self._weights
            if all(slab in pinned for slab in weight.slabs)
        }
        self._streamed = [slab for slab in scan_order(self._weights) if slab not in pinned]
        self._indexed = True

    def _stream(self, weight: Weight) -> Iterator[Run]:
        for slab in weight.slabs:
            address = self._pinned.get(slab)
            yield Run(slab.first_row, slab.rows, [address or self._take(slab)])
            if address is None:
                self._ring.release(slab)
                self.streamed_bytes += slab.size

    def _take(self, slab: Slab) -> int:
        """Reading runs on into the next pass, so the drive never idles."""
        if not self._ring.awaits(slab):
            turn = self._streamed.index(slab)
            self._ring.follow(cycle(self._streamed[turn:] + self._streamed[:turn]))
        return self._ring.take(slab)


def _runs(weight: Weight, addresses: list[int]) -> list[Run]:
    """All but the last slab of a run are full, and a weight's part may begin with a short one."""
    first, rows = weight.slabs[0].rows, weight.shape[0]
    if first in (rows, weight.slab_rows):
        return [Run(0, rows, addresses)]
    return [Run(0, first, addresses[:1]), Run(first, rows - first, addresses[1:])]
