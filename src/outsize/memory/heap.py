"""Room for activations that outlive their block. Each is freed when its tensor is dropped."""

import weakref
from bisect import bisect_left

import torch
from torch import Tensor

from outsize.memory import arena
from outsize.memory.pool import OnRead, Pool
from outsize.memory.workspace import allocation_bytes


class Heap:
    """A trainer's activations. Between steps there are none, so the pool may take its memory.

    Every tensor gets room for `rows` rows, however few it has. Any pass therefore lays memory out
    as any other does, to scale. Without a pool, it only measures.
    """

    top = 0  # A stack of activations needs it, and a heap ignores it.

    def __init__(self, pool: Pool | None = None, size: int = 0, scratch_bytes: int = 0) -> None:
        self.rows = self.peak = 0
        self.least_bytes = self.total_bytes = size + scratch_bytes
        self._size = size  # Scratch memory follows it.
        self._holes = [(0, 1 << 62)]  # Starts and ends, in order.
        self.buffer = pool.space.buffer(self.total_bytes) if pool else None
        self._floats = self.buffer.tensor()[:size].view(torch.float32) if self.buffer else None
        if pool:
            pool.add_cache(self)

    def take(self, rows: int, columns: int) -> Tensor:
        assert rows <= self.rows
        size = self.rows * allocation_bytes(4 * columns)
        fitting = (place for place, (start, end) in enumerate(self._holes) if end - start >= size)
        start, end = self._holes[place := next(fitting)]
        self._holes[place : place + 1] = [(start + size, end)] if start + size < end else []
        self.peak = max(self.peak, start + size)
        if self._floats is None:
            tensor = torch.empty(rows, columns, dtype=torch.float32, device="meta")
        else:
            assert start + size <= self._size
            first = self._floats.storage_offset() + start // 4  # Its buffer may be part of another.
            tensor = self._floats.as_strided((rows, columns), (columns, 1), first)
        weakref.finalize(tensor, self._free, start, start + size).atexit = False
        return tensor

    borrow = take

    def rest(self) -> None:
        """Its holes are too scattered to use."""

    def scratch(self, size: int) -> int:
        assert not self.buffer or self._size + size <= self.total_bytes
        return self.buffer.address + self._size if self.buffer else 0

    def evict(self, room: int) -> None:
        if self.buffer and room < self.total_bytes:
            self.buffer.keep_first(room // arena.GRANULE * arena.GRANULE)

    def fill(self, room: int, on_read: OnRead) -> None:
        """It has nothing to load."""

    def _free(self, start: int, end: int) -> None:
        first = last = bisect_left(self._holes, (start, end))
        if first and self._holes[first - 1][1] == start:
            first -= 1
            start = self._holes[first][0]
        if self._holes[last][0] == end:
            end = self._holes[last][1]
            last += 1
        self._holes[first:last] = [(start, end)]
