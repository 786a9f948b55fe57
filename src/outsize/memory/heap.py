"""Room for activations that outlive their block. Each is freed when its tensor is dropped."""

import weakref
from bisect import bisect_left

import torch
from torch import Tensor

from outsize.memory.arena import Arena
from outsize.memory.space import RAM, Space
from outsize.memory.workspace import allocation_bytes


class Heap:
    """Every tensor gets room for `rows` rows, however few it has. Any pass therefore lays memory
    out as any other does, to scale. Without a size, it only measures."""

    top = 0  # A stack of activations needs it, and a heap ignores it.

    def __init__(self, size: int | None = None, scratch_bytes: int = 0, space: Space = RAM) -> None:
        self.rows = 0
        self.peak = 0
        self._scratch = Arena(scratch_bytes)
        self._scratch_bytes = scratch_bytes
        self.buffer = buffer = None if size is None else space.buffer(size)
        self._floats = None if buffer is None else buffer.tensor().view(torch.float32)
        self._holes = [(0, 1 << 62)]  # Starts and ends, in order.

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
            tensor = self._floats.as_strided((rows, columns), (columns, 1), start // 4)
        weakref.finalize(tensor, self._free, start, start + size).atexit = False
        return tensor

    borrow = take

    def rest(self) -> None:
        """Its holes are too scattered to lend."""

    def scratch(self, size: int) -> int:
        assert self._floats is None or size <= self._scratch_bytes
        return self._scratch.address

    def _free(self, start: int, end: int) -> None:
        first = last = bisect_left(self._holes, (start, end))
        if first and self._holes[first - 1][1] == start:
            first -= 1
            start = self._holes[first][0]
        if self._holes[last][0] == end:
            end = self._holes[last][1]
            last += 1
        self._holes[first:last] = [(start, end)]
