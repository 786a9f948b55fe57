"""A model's weights in one tier: pinned as far as there is room, and otherwise streamed."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait

from outsize.memory.arena import footprint
from outsize.memory.drive import SLABS_IN_FLIGHT, SlabSource
from outsize.memory.experts import ExpertCache
from outsize.memory.pin_order import PinOrder, scan_order
from outsize.memory.pool import OnRead, Pool
from outsize.memory.ring import SlabRing, ring_bytes
from outsize.memory.row_readers import RowReader
from outsize.memory.store import Run
from outsize.memory.transfers import abandon
from outsize.memory.weight import Slab, Weight
from outsize.reporting.timeline import Span, awaited


class WeightCache:
    """The pool's policy for weights that do not change. Without `ring_slots` nothing can stream,
    so they are in memory whole or not at all, as suits a draft model.

    In a shared pool, a pass starts while its slabs are still arriving, and waits for each in turn.
    """

    def __init__(
        self, order: PinOrder, source: SlabSource, pool: Pool, ring_slots: int = 0
    ) -> None:
        self._order, self._source, self._pool = order, source, pool
        self._ring_bytes = ring = ring_bytes(ring_slots, order.slot_bytes)
        self.least_bytes = self.total_bytes = order.total_bytes
        if ring_slots:
            self.least_bytes = min(order.total_bytes, order.required_bytes + ring)

        # Each buffer gets the largest size that any room from `least` to `most` needs of it.
        least, most = pool.add_cache(self)
        fewest, count = self._divide(least)[0], self._divide(most)[0]
        for_experts = most - footprint(order.offsets[fewest]) - ring * (count < len(order.slabs))
        buffer = pool.space.buffer(min(order.experts.total_bytes, for_experts))
        self.experts = ExpertCache(order.experts, source, buffer)
        self._arena = pool.space.buffer(order.offsets[count])
        ring *= fewest < len(order.slabs)
        self._ring = SlabRing(ring, source, order.slot_bytes, pool.space)

        self._pinned = 0  # How many slabs are, from the start of the order.
        self._addresses = dict(order.held)  # And then the pinned slabs', in order.
        self._whole: dict[Weight, list[Run]] = {}
        self._arriving: dict[Slab, Future[None]] = {}  # They count as pinned.
        self._returned_bytes = 0
        self._indexed = self._streams = False

    @property
    def source(self) -> SlabSource:
        return self._source

    @property
    def pinned_bytes(self) -> int:
        return self._order.offsets[self._pinned]

    @property
    def streamed_bytes(self) -> int:
        """Leased from the ring so far."""
        return self._ring.streamed_bytes

    @property
    def read_bytes(self) -> int:
        """Those, and the slabs that have come back to a shared pool."""
        return self.streamed_bytes + self._returned_bytes

    @property
    def size(self) -> int:
        """The bytes of weights that it keeps in memory."""
        return self.pinned_bytes + self.experts.size

    @property
    def is_resident(self) -> bool:
        """Whether a pass reads nothing but rows of the embedding and of tables."""
        return self._indexed and not self._streams and self.experts.is_whole

    @property
    def arrangement(self) -> Hashable | None:
        """The number of pinned slabs decides every address, in the ring too. Once all experts are
        present, a GPU relies on where they lie."""
        if self._arriving and not self._have_arrived():
            return None
        experts = self.experts.loads if self.experts.is_whole else None
        return (self._pinned, experts) if self._indexed else None

    def lease(self, weight: Weight) -> Iterable[Run]:
        if self._arriving:
            self._receive(weight.slabs)
        return self._whole.get(weight) or self._stream(weight)

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        if self._arriving:
            self._receive(slabs, out_of_turn=True)
        for slab in slabs:
            if slab not in self._addresses:
                with Span("wait", "transfer"):
                    self._source.read(slab, self._ring.spare)
            yield self._addresses.get(slab, self._ring.spare)

    def row_reader(self, parts: Sequence[Weight]) -> RowReader:
        return self._source.row_reader(parts)

    def vector(self, weight: Weight) -> int:
        return self._addresses[weight.slabs[0]]

    def find(self, slab: Slab) -> int | None:
        """Its address, if it is pinned."""
        if self._arriving:
            self._receive([slab], out_of_turn=True)
        return self._addresses.get(slab)

    def evict(self, room: int) -> None:
        count, slots = self._divide(room)
        self.experts.resize(slots)
        if count != self._pinned or room < self.least_bytes:
            self._indexed = False
            self._ring.empty()
            while self._pinned > count:
                if arrival := self._arriving.pop(self._addresses.popitem()[0], None):
                    abandon(arrival)
                self._pinned -= 1
            self._arena.keep_first(self.pinned_bytes)

    def fill(self, room: int, on_read: OnRead) -> None:
        """Experts are read when they are asked for, or by their cache's own `fill`."""
        count, slots = self._divide(room)
        self.experts.resize(slots)
        if not self._indexed:
            if self._pool.is_shared and not on_read:
                self._pin(self._order.required_count, None)
                self._start_pinning(count)
            else:
                self._pin(count, on_read)
            self._index()

    def close(self) -> None:
        self.evict(0)
        self._source.close()
        self._pool.remove(self)

    def _divide(self, room: int) -> tuple[int, int]:
        return self._order.divide(room, self._ring_bytes) if room >= self.least_bytes else (0, 0)

    def _pin(self, count: int, on_read: OnRead) -> None:
        reads: deque[Future[None]] = deque()
        try:
            while (first := self._pinned) < count:
                for place in range(first + len(reads), min(count, first + 2 * SLABS_IN_FLIGHT)):
                    reads.append(self._source.fetch(*self._home(place)))
                awaited(reads[0])
                reads.popleft()
                slab, address = self._home(first)
                self._addresses[slab], self._pinned = address, first + 1
                if on_read:
                    on_read(slab.size)
        finally:
            wait(reads)

    def _start_pinning(self, count: int) -> None:
        """Reads are queued in the order of their use."""
        homes = dict(map(self._home, range(self._pinned, count)))
        self._addresses |= homes
        self._pinned += len(homes)
        for slab in dict.fromkeys([*scan_order(self._order.dense), *homes] if homes else ()):
            if slab in homes:
                self._arriving[slab] = self._source.fetch(slab, homes[slab])

    def _receive(self, slabs: Sequence[Slab], out_of_turn: bool = False) -> None:
        """A slab whose read has failed is read again at each use, until that succeeds."""
        for slab in [slab for slab in slabs if slab in self._arriving]:
            arrival = self._arriving[slab]
            is_dropped = arrival.cancel() if out_of_turn else arrival.cancelled()
            if is_dropped or (arrival.done() and arrival.exception()):
                self._source.read(slab, self._addresses[slab])
            else:
                awaited(arrival)
            del self._arriving[slab]
            self._returned_bytes += slab.size

    def _have_arrived(self) -> bool:
        if all(arrival.done() for arrival in self._arriving.values()):
            self._receive(list(self._arriving))
        return not self._arriving

    def _home(self, place: int) -> tuple[Slab, int]:
        return self._order.slabs[place], self._arena.address + self._order.offsets[place]

    def _index(self) -> None:
        addresses, weights = self._addresses, self._order.dense
        self._whole = {
            weight: _runs(weight, [addresses[slab] for slab in weight.slabs])
            for weight in weights
            if all(slab in addresses for slab in weight.slabs)
        }
        streamed = [slab for slab in scan_order(weights) if slab not in addresses]
        self._ring.cycle(streamed)
        self._indexed, self._streams = True, bool(streamed)

    def _stream(self, weight: Weight) -> Iterator[Run]:
        for slab in weight.slabs:
            address = self._addresses.get(slab)
            yield Run(slab.first_row, slab.rows, [address or self._ring.take(slab)])
            if address is None:
                self._ring.release(slab)


def _runs(weight: Weight, addresses: list[int]) -> list[Run]:
    """All but the last slab of a run are full, and a weight's part may begin with a short one."""
    first, rows = weight.slabs[0].rows, weight.shape[0]
    if first in (rows, weight.slab_rows):
        return [Run(0, rows, addresses)]
    return [Run(0, first, addresses[:1]), Run(first, rows - first, addresses[1:])]
