"""Room for activations, taken in order and given back all at once."""

from typing import Protocol

import torch
from torch import Tensor

from outsize.memory.arena import footprint
from outsize.memory.space import RAM, Space
from outsize.system.sizes import round_up

_KEPT_VIEWS = 1024


def allocation_bytes(size: int) -> int:
    return round_up(size, 64)


class Allocator(Protocol):
    """Where operations put their results: a `Workspace`, or a trainer's heap."""

    top: int  # Lowering it frees all that was taken since.

    def take(self, rows: int, columns: int) -> Tensor: ...

    def borrow(self, rows: int, columns: int) -> Tensor:
        """Good until the next `take`."""

    def scratch(self, size: int) -> int:
        """The address of `size` bytes that are good until the next `take`."""

    def rest(self) -> Tensor | None:
        """On a device, floats that are free until the next `take`."""


class Workspace:
    """A stack of activations, whose `size` is set before each step."""

    def __init__(self, limit: int, space: Space = RAM) -> None:
        self._arena = space.buffer(limit)
        self._floats = self._arena.tensor().view(torch.float32)
        # Every block takes the same shapes, and making a view costs more than a small kernel.
        self._views: dict[tuple[int, int, int], Tensor] = {}
        self.size = 0
        self.top = 0

    def resize(self, size: int) -> None:
        assert size <= self._arena.size
        if footprint(size) < self.size:
            self._arena.keep_first(size)
        self.size = footprint(size)

    def take(self, rows: int, columns: int) -> Tensor:
        start = self.top
        self.top += allocation_bytes(4 * rows * columns)
        assert self.top <= self.size
        view = self._views.get((start, rows, columns))
        if view is None:
            if len(self._views) >= _KEPT_VIEWS:
                self._views.clear()
            view = self._floats[start // 4 : start // 4 + rows * columns].view(rows, columns)
            self._views[start, rows, columns] = view
        return view

    def borrow(self, rows: int, columns: int) -> Tensor:
        top, view = self.top, self.take(rows, columns)
        self.top = top
        return view

    def split_off(self, floats: int) -> Tensor:
        """Gives up its end for good. Only a device's is safe from `resize`."""
        self._floats, end = self._floats[:-floats], self._floats[-floats:]
        return end

    def rest(self) -> Tensor:
        """All that is not taken. Only a device's costs nothing to use."""
        return self._floats[self.top // 4 :]

    def scratch(self, size: int) -> int:
        assert self.top + size <= self.size
        return self._arena.address + self.top
