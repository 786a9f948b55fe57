"""A trainer's trained slabs as they travel between processes: by number, as arrays of bytes."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from outsize.memory.arena import Arena
from outsize.memory.drive import checksum
from outsize.memory.swap_files import Partition
from outsize.training.trainer import Trainer


class TrainedSlabs:
    """Their values and gradients, wherever those lie. It is for use between passes."""

    def __init__(self, trainer: Trainer) -> None:
        layout, self._memory, self._cpu = trainer.layout, trainer.memory, trainer.state.cpu
        slabs = list(layout.gradients)
        self._values = [layout.values[slab] for slab in slabs]
        self._gradients = [layout.gradients[slab] for slab in slabs]
        self._counts = [layout.counts[slab] for slab in slabs]
        self._ram = trainer.memory.ram
        self._room = Arena(max(slab.size for slab in slabs))  # The drive needs it aligned.

    def checksums(self) -> list[int]:
        return [checksum(self._read(each).data) for each in self._values]

    def size(self, number: int) -> int:
        return self._values[number].size

    def values(self, number: int) -> np.ndarray:
        """They are good until the next call."""
        return self._read(self._values[number])

    def set_values(self, number: int, values: np.ndarray) -> None:
        partition, device = self._values[number], self._memory.device
        np.frombuffer(self._room.view(partition.size), np.uint8)[:] = values
        self._ram.write(partition, self._room.address)
        if device is not self._ram:
            device.load([partition])
            device.wait()

    def with_gradients(self) -> list[int]:
        """An expert that no token chose has none."""
        return [n for n, each in enumerate(self._gradients) if not self._ram.is_empty(each)]

    def take_gradient(self, number: int) -> np.ndarray:
        gradient = self._read(self._gradients[number]).copy()
        self._memory.device.discard([self._gradients[number]])
        self._ram.discard([self._gradients[number]])
        return gradient

    def add_gradients(self, numbers: Sequence[int], gradients: Iterable[np.ndarray]) -> None:
        self._ram.follow(self._gradients[number] for number in numbers)
        for number, gradient in zip(numbers, gradients, strict=True):
            total = self._ram.hold(partition := self._gradients[number])
            so_far = 0 if self._ram.is_empty(partition) else total
            self._cpu.add_scaled(so_far, gradient.ctypes.data, 1, self._counts[number], total)
            self._ram.release(partition, dirty=True)

    def scale_gradients(self, factor: float) -> float:
        """Gives their norm."""
        numbers, squares = self.with_gradients(), []
        self._ram.follow(self._gradients[number] for number in numbers)
        for number in numbers:
            total, count = self._ram.hold(self._gradients[number]), self._counts[number]
            self._cpu.add_scaled(0, total, factor, count, total)
            squares.append(self._cpu.sum_squares(total, count))
            self._ram.release(self._gradients[number], dirty=True)
        return math.sqrt(math.fsum(squares))

    def _read(self, partition: Partition) -> np.ndarray:
        self._ram.read(partition, self._room.address)
        return np.frombuffer(self._room.view(partition.size), np.uint8)
