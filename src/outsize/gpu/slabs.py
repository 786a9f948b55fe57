"""Slabs on their way to a device: from RAM if they are kept there, and otherwise from the drive."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate

from outsize._native import ItemSource, PythonSource
from outsize.formats.layouts import BF16, COMPRESSED
from outsize.gpu.bus import Bus
from outsize.memory.arena import Arena
from outsize.memory.drive import SlabSource
from outsize.memory.row_readers import RowReader
from outsize.memory.space import Buffer, Fixed, Mark, Space
from outsize.memory.weight import Slab, Weight
from outsize.reporting.progress import bar


def on_device(weight: Weight) -> Weight:
    """What a stored weight is once it has crossed the bus."""
    return replace(weight, format=BF16, slab_sizes=()) if weight.format is COMPRESSED else weight


class PinnedRam(Space):
    """RAM that the bus can read directly. Its pages must stay where they are, until `close`."""

    shrinks = False

    def __init__(self, bus: Bus) -> None:
        self._bus, self._stack = bus, ExitStack()

    def buffer(self, size: int) -> Buffer:
        self._stack.callback((arena := Arena(size)).keep_first, 0)
        if size:
            self._stack.enter_context(self._bus.pinned(arena))
        return Fixed(arena.tensor())

    def close(self) -> None:
        self._bus.finish_uploads()
        self._stack.close()


class DeviceSlabs(SlabSource):
    """A GPU's source for the slabs of weights `on_device`. `kept` are stored slabs, each of which
    stays in RAM once it has been read. `held` gives the address of any that another owner keeps
    in `ram` for good. All that RAM is pinned, so the bus reads it directly."""

    def __init__(
        self, file: SlabSource, stored: Sequence[Weight], bus: Bus, kept: Sequence[Slab] = ()
    ) -> None:
        super().__init__()
        self.bytes_from_drive = 0
        self.ram = PinnedRam(bus)
        self.held: Callable[[Slab], int | None] = lambda slab: None
        self._file, self._bus = file, bus
        self._stored = {weight.name: weight for weight in stored}
        *starts, size = accumulate((slab.size for slab in kept), initial=0)
        start = self.ram.buffer(size).address
        self._homes = {slab: start + at for slab, at in zip(kept, starts, strict=True)}
        self._at_home: dict[Slab, int] = {}
        self._in_place: dict[Slab, int] = {}
        self._lent: dict[Slab, int] = {}
        self._borrowers: list[Future[None]] = []

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Future[None]:
        # Marked now, or a late start would wait for kernels that have nothing to do with it.
        future = self.io.submit(self._carry, slabs, address, self._bus.mark())
        if self._lent and self._as_stored(slabs[0]) in self._lent:
            self._borrowers.append(future)
        return future

    def numbered(self, items: Sequence[Sequence[Slab]]) -> ItemSource:
        """What stays in RAM is sent by the caller's thread, since handing it to another would take
        longer than the copy."""
        spans: dict[int, tuple[int, int]] = {}

        def fetch(item: int, address: int) -> Future[None]:
            if span := spans.get(item) or self._span(items[item], self._find_for_good):
                spans[item] = span
                return self._bus.queue_upload(address, *span)
            return self.fetch_all(items[item], address)

        return PythonSource(fetch)

    def read(self, slab: Slab, address: int) -> None:
        self._carry([slab], address, self._bus.mark())

    def keep_now(self, slabs: Sequence[Slab]) -> None:
        """Reads those of the `kept`, for a coherent GPU's kernels to use where they lie."""
        homes = [self._homes[slab] for slab in slabs]
        with bar("Loading", sum(slab.size for slab in slabs)) as progress:
            for slab, _ in zip(slabs, self.io.map(self._file.read, slabs, homes), strict=True):
                progress.update(slab.size)
        self._in_place = dict(zip(slabs, homes, strict=True))

    def resident(self, slab: Slab) -> int | None:
        return self._in_place.get(slab)

    def lend(self, slabs: Sequence[Slab], addresses: Sequence[int]) -> None:
        """Stored slabs that lie in `ram` until `recall`. They serve the fetches made after this."""
        self._lent.update(zip(slabs, addresses, strict=True))

    def recall(self) -> None:
        """Returns once nothing reads what was lent."""
        if self._borrowers:
            wait(self._borrowers)
        self._borrowers, self._lent = [], {}

    def close(self) -> None:
        super().close()
        self._file.close()
        self.ram.close()

    def _open_table(self, parts: Sequence[Weight]) -> RowReader:
        return self._file.row_reader(parts)

    def _as_stored(self, slab: Slab) -> Slab:
        own = self._stored[slab.name].slabs
        return own[slab.index - own[0].index]

    def _find_for_good(self, slab: Slab) -> int | None:
        return self._at_home.get(slab) or self.held(slab)

    def _find(self, slab: Slab) -> int | None:
        return self._lent.get(slab) or self._find_for_good(slab)

    def _span(
        self, slabs: Sequence[Slab], find: Callable[[Slab], int | None]
    ) -> tuple[int, int] | None:
        """Their address and size in RAM, if one copy brings them all, as it does an expert."""
        stored = list(map(self._as_stored, slabs))
        found = list(map(find, stored))
        if not found[0] or any(self._stored[slab.name].format is COMPRESSED for slab in slabs):
            return None
        *starts, end = accumulate((slab.size for slab in stored), initial=found[0])
        return (found[0], end - found[0]) if starts == found else None

    def _carry(self, slabs: Sequence[Slab], address: int, after: Mark) -> None:
        if span := self._span(slabs, self._find):
            self._bus.upload(address, *span, after)
            return
        for slab in slabs:
            home = self._find(own := self._as_stored(slab))
            with nullcontext(home) if home else self._from_drive(own) as pinned:
                if self._stored[slab.name].format is COMPRESSED:
                    shape = slab.rows, self._stored[slab.name].shape[1]
                    self._bus.upload_compressed(address, pinned, own.size, shape, after)
                else:
                    self._bus.upload(address, pinned, own.size, after)
            address += slab.size

    @contextmanager
    def _from_drive(self, slab: Slab) -> Iterator[int]:
        with self._bus.staging() as staging:
            self._file.read(slab, staging)
            self.bytes_from_drive += slab.size
            if home := self._homes.get(slab):
                ctypes.memmove(home, staging, slab.size)
                self._at_home[slab] = home
            yield staging
