"""The prefetch ring, which streams items through one buffer ahead of the arithmetic that needs
them. csrc/ring.h is its one implementation."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from outsize import _native
from outsize.memory.arena import footprint
from outsize.memory.drive import SlabSource
from outsize.memory.space import RAM, Space
from outsize.memory.weight import Slab

Item = TypeVar("Item")


def ring_bytes(slots: int, slot_bytes: int) -> int:
    """One more slot serves reads out of turn, or makes up for what wrapping round wastes."""
    return footprint((slots + 1) * slot_bytes)


class Ring(_native.Ring, Generic[Item]):
    """A ring over an access trace of any hashable items that have a `size`."""

    def __init__(
        self, size: int, fetch: Callable[[Item, int], Future[None]], space: Space = RAM
    ) -> None:
        self._buffer = space.buffer(size)
        self.size = self._buffer.size
        super().__init__(self._buffer.address, self.size)
        self._fetch = fetch  # The base class reads these two.
        self._trace: Iterator[Item] = iter(())

    def follow(self, trace: Iterable[Item]) -> None:
        """Drops whatever is held or on its way. Reading starts with the next `take`."""
        self.restart()
        self._trace = iter(trace)

    def empty(self) -> None:
        """Stops reading and hands the buffer's memory back."""
        self.follow(())
        self.drain()
        self._buffer.keep_first(0)


class SlabRing:
    """A ring over the slabs that stream in every pass. Each has a fixed place, and taking and
    releasing one are recorded in a Program, so a streamed pass can be replayed."""

    def __init__(self, size: int, source: SlabSource, spare_bytes: int, space: Space) -> None:
        self._source, self._buffer = source, space.buffer(size)
        self.size = self._buffer.size
        self.spare = self._buffer.address + self.size - spare_bytes  # For reads out of turn.
        self._ring = _native.SlabRing(self._buffer.address, self.size - spare_bytes)
        self._numbers: dict[
            Slab, list[int]
        ] = {}  # A loop's slabs have several places in the cycle.
        self._latest = -1
        self._taken: dict[Slab, int] = {}

    @property
    def streamed_bytes(self) -> int:
        return self._ring.streamed_bytes

    def cycle(self, slabs: Sequence[Slab]) -> None:
        """Sets the slabs, in their order of use. Reading starts with the next `take`."""
        source = self._source.numbered([(slab,) for slab in slabs])
        self._ring.cycle(source, [slab.size for slab in slabs])
        self._numbers, self._latest = {}, -1
        for number, slab in enumerate(slabs):
            self._numbers.setdefault(slab, []).append(number)

    def take(self, slab: Slab) -> int:
        """Waits for a slab. Its address is good until `release`."""
        numbers = self._numbers[slab]
        self._taken[slab] = self._latest = numbers[bisect(numbers, self._latest) % len(numbers)]
        return self._ring.take(self._latest)

    def release(self, slab: Slab) -> None:
        self._ring.release(self._taken.pop(slab))

    def empty(self) -> None:
        """Stops reading and hands the buffer's memory back."""
        self._ring.drain()
        self._buffer.keep_first(0)
