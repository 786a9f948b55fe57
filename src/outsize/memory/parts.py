"""Reads parts of weights. A checksum covers a whole slab, and a part may end within one."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from outsize._native import ItemSource
from outsize.memory.arena import Arena
from outsize.memory.drive import Extent, ReadPattern, SlabFile, SlabSource, checksum
from outsize.memory.weight import ALIGNMENT, Slab, Weight
from outsize.system.sizes import round_up


class _Cut(NamedTuple):
    whole: Slab
    start: int  # These two are bytes.
    size: int


class PartFile(SlabFile):
    """A packed model's file, for a rank that has parts of weights. `wholes` has each one's whole.

    The first read of a slab that is cut takes all of it, and works out its part's checksum.
    """

    def __init__(
        self,
        path: Path,
        extent: Callable[[Slab], Extent],
        pattern: ReadPattern,
        wholes: Mapping[Weight, Weight],
    ) -> None:
        super().__init__(path, extent, pattern)
        self._cuts: dict[Slab, _Cut] = {}
        for part, weight in wholes.items():
            for slab in part.slabs:
                if (whole := weight.slabs[slab.index]).rows != slab.rows:
                    before = part.first_row + slab.first_row - whole.first_row
                    self._cuts[slab] = _Cut(whole, *map(weight.row_bytes, (before, slab.rows)))
        self._room = Arena(max((cut.whole.size for cut in self._cuts.values()), default=0))
        self._lock = threading.Lock()
        self._checked: dict[Slab, Extent] = {}

    def read(self, slab: Slab, address: int) -> None:
        if (cut := self._cuts.get(slab)) is None:
            return super().read(slab, address)
        skipped, room = cut.start % ALIGNMENT, self._room
        size, extent = round_up(skipped + cut.size, ALIGNMENT), self._checked.get(slab)
        if extent and not skipped:
            return self._file.read(address, size, extent, slab.name)
        with self._lock:
            if extent:
                self._file.read(room.address, size, extent, slab.name)
            else:
                super().read(cut.whole, room.address)
                first = cut.start - skipped
                offset = self._extent(cut.whole).offset + first
                self._checked[slab] = Extent(offset, checksum(room.view()[first : first + size]))
            ctypes.memmove(address, room.address + (skipped if extent else cut.start), cut.size)
        return None

    def numbered(self, items: Sequence[Sequence[Slab]]) -> ItemSource:
        is_cut = any(slab in self._cuts for slabs in items for slab in slabs)
        return (SlabSource if is_cut else SlabFile).numbered(self, items)

    def close(self) -> None:
        super().close()
        self._room.keep_first(0)
