"""Streams slabs through a few buffers, ahead of the arithmetic that needs them."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from outsize.memory.arena import Arena, footprint
from outsize.memory.drive import SlabFile
from outsize.memory.transfers import abandon
from outsize.memory.weight import Slab


def ring_bytes(slots: int, slot_bytes: int) -> int:
    """One more slot serves reads out of turn."""
    return footprint((slots + 1) * slot_bytes)


class _Read(NamedTuple):
    slab: Slab
    address: int
    arrival: Future[None]


class Ring:
    """Reads a cycle of slabs in order, running on into the next pass so the drive never idles."""

    def __init__(self, file: SlabFile, slots: int, slot_bytes: int) -> None:
        self._file = file
        self._arena = Arena(ring_bytes(slots, slot_bytes))
        self.size = self._arena.size
        self._spare, *self._slots = (self._arena.address + i * slot_bytes for i in range(slots + 1))
        self._free = list(self._slots)
        self._reads: deque[_Read] = deque()
        self._cycle: Sequence[Slab] = ()
        self._turns: dict[Slab, int] = {}
        self._next = 0

    def follow(self, cycle: Sequence[Slab]) -> None:
        """Sets the slabs of a pass, in their order of use."""
        self._restart(0)
        self._cycle = cycle
        self._turns = {slab: turn for turn, slab in enumerate(cycle)}

    def take(self, slab: Slab) -> int:
        """Waits for a slab. Its address is good until `release`."""
        if not any(read.slab is slab for read in self._reads):
            self._restart(self._turns[slab])
            self._read_ahead()
        while self._reads[0].slab is not slab:  # The pass skipped some, such as the head.
            abandon(self._reads[0].arrival)
            self.release()
        self._reads[0].arrival.result()
        return self._reads[0].address

    def release(self) -> None:
        self._free.append(self._reads.popleft().address)
        self._read_ahead()

    def take_out_of_turn(self, slab: Slab) -> int:
        """Reads any slab now. Its address is good until the next such call."""
        self._file.read(slab, self._spare)
        return self._spare

    def empty(self) -> None:
        """Stops reading and hands the buffers' memory back."""
        self.follow(())
        self._arena.keep_first(0)

    def _read_ahead(self) -> None:
        while self._free and len(self._reads) < len(self._cycle):
            slab, address = self._cycle[self._next], self._free.pop()
            self._reads.append(_Read(slab, address, self._file.fetch(slab, address)))
            self._next = (self._next + 1) % len(self._cycle)

    def _restart(self, turn: int) -> None:
        for read in reversed(self._reads):
            abandon(read.arrival)
        self._reads.clear()
        self._free = list(self._slots)
        self._next = turn
