"""Streams slabs through one buffer, ahead of the arithmetic that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from outsize.memory.arena import footprint
from outsize.memory.space import RAM, Space
from outsize.memory.transfers import abandon
from outsize.reporting.timeline import Span, awaited


class Sized(Protocol):
    @property
    def size(self) -> int: ...


Item = TypeVar("Item", bound=Sized)


def ring_bytes(slots: int, slot_bytes: int) -> int:
    """One more slot serves reads out of turn, or makes up for what wrapping round wastes."""
    return footprint((slots + 1) * slot_bytes)


@dataclass(eq=False)
class _Berth:
    start: int
    end: int
    transfer: Future[None]  # The read, and after release perhaps a write.
    released: bool = False
    written: bool = False


class Ring(Generic[Item]):
    """Reads an itinerary of items in order, as far ahead as there is room."""

    def __init__(
        self,
        size: int,
        fetch: Callable[[Item, int], Future[None]],
        spare_bytes: int = 0,
        space: Space = RAM,
    ) -> None:
        self._arena = space.buffer(size)
        self.size = self._arena.size
        self._limit = self.size - spare_bytes
        self.spare = self._arena.address + self._limit  # The owner's, for reads out of turn.
        self._fetch = fetch
        self._berths: deque[_Berth] = deque()  # Oldest first, which is how room is freed.
        self._coming: dict[Item, _Berth] = {}
        self._held: dict[Item, _Berth] = {}
        self._next: deque[Item] = deque()  # These come before the rest of the itinerary.
        self._itinerary: Iterator[Item] = iter(())

    def follow(self, trace: Iterable[Item]) -> None:
        """Drops whatever is held or on its way. Reading starts with the next `take`."""
        self._recall()
        for item in list(self._held):
            self._held.pop(item).released = True
        self._next.clear()
        self._itinerary = iter(trace)

    def awaits(self, item: Item) -> bool:
        """Whether the item is on its way, with none still held."""
        return not self._held and (item in self._coming or self._peek() == item)

    def take(self, item: Item) -> int:
        """Waits for an item, and passes over any before it. Its address is good until `release`."""
        if item not in self._coming:
            if self._peek() == item:
                self._recall()
            else:
                self._next.extendleft([*reversed(self._recall()), item])
            self._read_ahead()
            while item not in self._coming:
                assert self._berths[0].released, "more is held than the ring has room for"
                with Span("wait", "room"):
                    wait([self._berths[0].transfer])
                self._read_ahead()
        while (first := next(iter(self._coming))) != item:
            skipped = self._coming.pop(first)
            abandon(skipped.transfer)
            skipped.released = True
        self._held[item] = berth = self._coming.pop(item)
        self._read_ahead()
        awaited(berth.transfer)
        return self._arena.address + berth.start

    def release(self, item: Item, write: Future[None] | None = None) -> None:
        """The item's room stays its own until `write` is done."""
        berth = self._held.pop(item)
        berth.released = True
        if write:
            berth.transfer, berth.written = write, True
        self._read_ahead()

    def empty(self) -> None:
        """Stops reading and hands the buffer's memory back."""
        self.follow(())
        while self._berths:
            abandon(self._berths.pop().transfer)
        self._arena.keep_first(0)

    def _peek(self) -> Item | None:
        if not self._next and (item := next(self._itinerary, None)) is not None:
            self._next.append(item)
        return self._next[0] if self._next else None

    def _recall(self) -> list[Item]:
        items = list(self._coming)
        while self._coming:
            self._coming.popitem()
            abandon(self._berths.pop().transfer)
        return items

    def _read_ahead(self) -> None:
        berths = self._berths
        while berths and berths[0].released and berths[0].transfer.done():
            if (berth := berths.popleft()).written:
                berth.transfer.result()
        # An item's next visit waits for its present one, which may change it.
        while (item := self._peek()) and item not in self._coming and item not in self._held:
            if (start := self._room(item.size)) is None:
                return
            berth = _Berth(start, start + item.size, self._fetch(item, self._arena.address + start))
            self._coming[self._next.popleft()] = berth
            berths.append(berth)

    def _room(self, size: int) -> int | None:
        if not self._berths:
            return 0
        oldest, end = self._berths[0].start, self._berths[-1].end
        if end + size <= (self._limit if end > oldest else oldest):
            return end
        return 0 if size <= oldest < end else None
