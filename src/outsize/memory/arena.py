"""Address space on huge pages, which costs memory only where it has been touched."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from outsize import _native
from outsize.system.sizes import round_up
from outsize.system.topology import memory_nodes

GRANULE = _native.HUGE_PAGE  # Memory is committed and handed back in these units.
_nodes = cache(memory_nodes)


def footprint(size: int) -> int:
    """The memory that the first `size` bytes of an arena take."""
    return round_up(size, GRANULE)


class Arena:
    """A buffer in RAM."""

    def __init__(self, size: int) -> None:
        self.size = footprint(max(size, 1))
        self._mapping = _native.Mapping(self.size)
        self.address = self._mapping.address
        # Every thread reads every weight, so all buses should serve.
        if len(nodes := _nodes()) > 1:
            self._mapping.interleave(nodes)

    def view(self, size: int | None = None) -> memoryview:
        """The first `size` bytes. The view keeps their addresses valid."""
        array = (ctypes.c_char * self.size).from_address(self.address)
        array.owner = self._mapping  # type: ignore[attr-defined]
        return memoryview(array).cast("B")[:size]

    def tensor(self) -> Tensor:
        return torch.frombuffer(self.view(), dtype=torch.uint8)

    def discard(self, offset: int, size: int) -> None:
        self._mapping.discard(offset, size)

    def keep_first(self, size: int) -> None:
        """Hands back everything after the first `size` bytes."""
        self.discard(footprint(size), self.size - footprint(size))
