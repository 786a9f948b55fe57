"""Slabs on their way to a device: from RAM if they are kept there, and otherwise from the drive."""

import ctypes
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate

from outsize.formats.layouts import BF16, COMPRESSED
from outsize.gpu.bus import Bus
from outsize.memory.arena import Arena
from outsize.memory.drive import SlabSource
from outsize.memory.space import Mark
from outsize.memory.weight import Slab, Weight


def on_device(weight: Weight) -> Weight:
    """What a stored weight is once it has crossed the bus."""
    return replace(weight, format=BF16, slab_sizes=()) if weight.format is COMPRESSED else weight


class DeviceSlabs(SlabSource):
    """A GPU's source for the slabs of weights `on_device`. `kept` are stored slabs, each of which
    stays in RAM once it has been read. That RAM is pinned, so the bus reads it directly."""

    def __init__(
        self, file: SlabSource, stored: Sequence[Weight], bus: Bus, kept: Sequence[Slab] = ()
    ) -> None:
        super().__init__()
        self.bytes_from_drive = 0
        self._file, self._bus = file, bus
        self._stored = {weight.name: weight for weight in stored}
        *starts, size = accumulate((slab.size for slab in kept), initial=0)
        self._arena, self._pinning = Arena(size), ExitStack()
        if kept:
            self._pinning.enter_context(bus.pinned(self._arena))
        self._homes = {
            slab: self._arena.address + at for slab, at in zip(kept, starts, strict=True)
        }
        self._at_home: set[Slab] = set()

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Future[None]:
        # Marked now, or a late start would wait for kernels that have nothing to do with it.
        return self.io.submit(self._carry, slabs, address, self._bus.mark())

    def read(self, slab: Slab, address: int) -> None:
        self._carry([slab], address, self._bus.mark())

    def home(self, slabs: Sequence[Slab]) -> int | None:
        """Of stored slabs that are kept side by side, if they have been read."""
        return self._homes[slabs[0]] if self._at_home.issuperset(slabs) else None

    def close(self) -> None:
        super().close()
        self._file.close()
        self._pinning.close()
        self._arena.keep_first(0)

    def _carry(self, slabs: Sequence[Slab], address: int, after: Mark) -> None:
        for slab in slabs:
            weight = self._stored[slab.name]
            stored = weight.slabs[slab.index - weight.slabs[0].index]
            with self._in_ram(stored) as pinned:
                if weight.format is COMPRESSED:
                    shape = slab.rows, weight.shape[1]
                    self._bus.upload_compressed(address, pinned, stored.size, shape, after)
                else:
                    self._bus.upload(address, pinned, stored.size, after)
            address += slab.size

    @contextmanager
    def _in_ram(self, slab: Slab) -> Iterator[int]:
        if slab in self._at_home:
            yield self._homes[slab]
            return
        with self._bus.staging() as staging:
            self._file.read(slab, staging)
            self.bytes_from_drive += slab.size
            if slab in self._homes:
                ctypes.memmove(self._homes[slab], staging, slab.size)
                self._at_home.add(slab)
            yield staging
