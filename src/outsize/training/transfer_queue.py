"""Slabs on their way between ranks, through a fixed buffer."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from outsize.memory import weight
from outsize.memory.arena import Arena
from outsize.memory.space import Access
from outsize.ranks.group import Ranks, Transfer

QUEUE_SLABS = 8


def queue_bytes(largest: int) -> int:
    return QUEUE_SLABS * max(weight.SLAB_BYTES, largest)


class _Message(NamedTuple):
    start: int
    transfers: list[Transfer]
    take: Access | None


class TransferQueue:
    """Sends and receives that are under way, oldest first.

    Every rank goes through the slabs in one order, and waits only for its oldest message, so none
    can wait for ever. When a message is taken depends on sizes alone, so a dry run foresees it.
    """

    def __init__(self, size: int, ranks: Ranks | None) -> None:
        """Without `ranks`, nothing moves."""
        self._size, self._ranks, self._arena = size, ranks, Arena(size)
        self._memory, self._next = self._arena.tensor(), 0
        self._messages: deque[_Message] = deque()

    def send(self, size: int, peers: Sequence[int], fill: Access) -> None:
        start, ranks = self._room(size), self._ranks
        fill(self._arena.address + start)
        data = self._memory[start : start + size]
        transfers = [ranks.send(data, peer) for peer in peers] if ranks else []
        self._messages.append(_Message(start, transfers, None))

    def receive(self, size: int, peer: int, take: Access) -> None:
        start, ranks = self._room(size), self._ranks
        transfers = [ranks.receive(self._memory[start : start + size], peer)] if ranks else []
        self._messages.append(_Message(start, transfers, take))

    def drain(self) -> None:
        while self._messages:
            self._complete()
        self._next = 0

    def _room(self, size: int) -> int:
        """Sizes are whole blocks of direct I/O, so every place suits that too."""
        if wraps := self._next + size > self._size:
            while self._messages and self._messages[0].start >= self._next:
                self._complete()
        start = 0 if wraps else self._next
        self._next = start + size
        while self._messages and start <= self._messages[0].start < self._next:
            self._complete()
        return start

    def _complete(self) -> None:
        start, transfers, take = self._messages.popleft()
        if self._ranks:
            self._ranks.wait(transfers)
        if take:
            take(self._arena.address + start)
