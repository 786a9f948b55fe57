"""Where buffers lie: in RAM, or in a device's memory."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from outsize.memory.arena import Arena

Access = Callable[[int], object]  # Is given an address in RAM.


class Buffer(Protocol):
    """A range of addresses. `discard` and `keep_first` hand memory back, if its space can."""

    address: int
    size: int

    def tensor(self) -> Tensor: ...

    def discard(self, offset: int, size: int) -> None: ...

    def keep_first(self, size: int) -> None: ...


class Mark(Protocol):
    """A point in the work that has been handed to a device."""

    def wait(self) -> None: ...


class Space:
    """A tier's address space. This one is RAM, where work is done when its call returns.

    On a device, work is only queued. So a transfer waits for all that came before its mark, or
    before its own start, and returns when it is done. That makes any buffer safe to reuse.
    """

    is_ram = True
    shrinks = True  # Whether a buffer can hand back a part of its memory.

    def buffer(self, size: int) -> Buffer:
        return Arena(size)

    def mark(self) -> Mark | None:
        return None

    def write(self, address: int, size: int, fill: Access, after: Mark | None = None) -> None:
        fill(address)

    def read(self, address: int, size: int, take: Access, after: Mark | None = None) -> None:
        take(address)

    def finish(self) -> None:
        """Waits for all work so far."""


RAM = Space()


class Suballocator(Space):
    """Hands out parts of a buffer in `space` that its owner does not need for now."""

    shrinks = False

    def __init__(self, whole: Buffer, space: Space = RAM) -> None:
        self._left, self._space, self.is_ram = whole.tensor(), space, space.is_ram

    def buffer(self, size: int) -> Buffer:
        assert size <= len(self._left)
        part, self._left = self._left[:size], self._left[size:]
        return Fixed(part)

    def mark(self) -> Mark | None:
        return self._space.mark()

    def write(self, address: int, size: int, fill: Access, after: Mark | None = None) -> None:
        self._space.write(address, size, fill, after)

    def read(self, address: int, size: int, take: Access, after: Mark | None = None) -> None:
        self._space.read(address, size, take, after)

    def finish(self) -> None:
        self._space.finish()


class Fixed:
    """A buffer that holds all its memory for as long as it lives."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self.address, self.size = memory, memory.data_ptr(), len(memory)

    def tensor(self) -> Tensor:
        return self._memory

    def discard(self, offset: int, size: int) -> None:
        pass

    def keep_first(self, size: int) -> None:
        pass
