"""Address space on huge pages, which costs memory only where it has been touched."""

import ctypes
import mmap
from functools import cache
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize.system.sizes import GIB, round_up
from outsize.system.topology import memory_nodes

GRANULE = _native.HUGE_PAGE  # Memory is committed and handed back in these units.
_nodes = cache(memory_nodes)


def footprint(size: int) -> int:
    """The memory that the first `size` bytes of an arena take."""
    return round_up(size, GRANULE)


def resident_bytes() -> int:
    """The memory that all arenas have touched, and not handed back."""
    mincore, pages, total = ctypes.CDLL(None).mincore, np.empty(GIB // mmap.PAGESIZE, np.uint8), 0
    mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    for each in list(_ARENAS):
        for offset in range(0, each.size, GIB):
            size = min(GIB, each.size - offset)
            if not mincore(each.address + offset, size, pages.ctypes.data):
                total += int(np.count_nonzero(pages[: size // mmap.PAGESIZE] & 1))
    return total * mmap.PAGESIZE


class Arena:
    """A buffer in RAM."""

    def __init__(self, size: int) -> None:
        self.size = footprint(max(size, 1))
        self._mapping = _native.Mapping(self.size)
        self.address = self._mapping.address
        _ARENAS.add(self)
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


_ARENAS = WeakSet[Arena]()
