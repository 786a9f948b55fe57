"""The disk tier: a file of slabs, read past the page cache and checked on arrival."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from outsize import _native
from outsize.errors import ModelError
from outsize.memory.io_threads import IoExecutor
from outsize.memory.row_readers import RowReader
from outsize.memory.weight import ALIGNMENT, Slab, Weight
from outsize.system.sizes import KIB, round_up

SLABS_IN_FLIGHT = _native.SLABS_IN_FLIGHT


@dataclass(frozen=True)
class ReadPattern:
    """The size of the requests to a drive, and how many it gets at once."""

    request_bytes: int = 512 * KIB
    depth: int = 16


class Extent(NamedTuple):
    """A slab's place in a file, and what it must look like on arrival."""

    offset: int
    checksum: int
    compressed: tuple[int, int] | None = None  # The rows and columns of such a slab.


def checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def open_reader(path: Path, pattern: ReadPattern, try_direct: bool = True) -> _native.Reader:
    """For reads that are not checked."""
    with _opening(path):
        return _native.Reader(os.fsencode(path), pattern.request_bytes, pattern.depth, try_direct)


class CheckedFile(_native.CheckedFile):
    """A file whose reads are checked, and tried twice before they raise a DamagedError."""

    def __init__(self, path: Path, pattern: ReadPattern) -> None:
        self.path = path
        with _opening(path):
            super().__init__(os.fsencode(path), pattern.request_bytes, pattern.depth)

    def read(self, address: int, size: int, extent: Extent, name: str) -> None:
        self.read_all(address, [size], [extent], name)

    def read_parts(
        self, address: int, part_bytes: int, offset: int, checksums: Sequence[int], name: str
    ) -> None:
        """In one request."""
        extents = [Extent(offset + n * part_bytes, each) for n, each in enumerate(checksums)]
        self.read_all(address, [part_bytes] * len(extents), extents, name)


class SlabSource(ABC):
    """Whoever brings a model's slabs to a tier: a file, a GPU's bus, or a trainer."""

    def __init__(self) -> None:
        self.io = IoExecutor(SLABS_IN_FLIGHT)
        self._row_readers: dict[Weight, RowReader] = {}

    @abstractmethod
    def read(self, slab: Slab, address: int) -> None: ...

    def fetch(self, slab: Slab, address: int) -> Future[None]:
        """Queues a read. `address` must stay valid until the future is done or cancelled."""
        return self.fetch_all([slab], address)

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Future[None]:
        """The same for several, end to end, as one piece of work."""
        return self.io.submit(self._read_all, slabs, address)

    def numbered(self, items: Sequence[Sequence[Slab]]) -> _native.ItemSource:
        """The form in which the ring and the expert cache fetch: each item by its number."""
        return _native.PythonSource(lambda item, address: self.fetch_all(items[item], address))

    def resident(self, slab: Slab) -> int | None:
        """Its address, if this source holds it in the tier anyway."""
        return None

    def row_reader(self, parts: Sequence[Weight]) -> RowReader:
        """For the table that is made of those weights."""
        if parts[0] not in self._row_readers:
            self._row_readers[parts[0]] = self._open_table(parts)
        return self._row_readers[parts[0]]

    def close(self) -> None:
        self._row_readers.clear()
        self.io.shutdown(cancel_futures=True)

    def _open_table(self, parts: Sequence[Weight]) -> RowReader:
        raise NotImplementedError(f"{type(self).__name__} cannot read single rows")

    def _read_all(self, slabs: Sequence[Slab], address: int) -> None:
        for slab in slabs:
            self.read(slab, address)
            address += slab.size


class SlabFile(SlabSource):
    """A packed model's file. What the ring and the expert cache read from it runs no Python."""

    def __init__(self, path: Path, extent: Callable[[Slab], Extent], pattern: ReadPattern) -> None:
        super().__init__()
        self._extent, self._file, self._depth = extent, CheckedFile(path, pattern), pattern.depth

    def read(self, slab: Slab, address: int) -> None:
        self._file.read(address, slab.size, self._extent(slab), slab.name)

    def numbered(self, items: Sequence[Sequence[Slab]]) -> _native.ItemSource:
        source = _native.FileSource()
        for slabs in items:
            sizes, extents = [slab.size for slab in slabs], list(map(self._extent, slabs))
            source.add(self._file, sizes, extents, item_name(slabs))
        return source

    def close(self) -> None:
        super().close()
        self._file.close()

    def _open_table(self, parts: Sequence[Weight]) -> RowReader:
        reader = _native.RowReader(parts[0].shape[1], self._depth)
        for part in parts:
            slab_bytes = round_up(part.row_bytes(part.slab_rows), ALIGNMENT)
            offset = self._extent(Slab(part.name, 0, 0, 0, 0)).offset
            reader.add_packed(
                part.name, part.format.code, part.shape[0], part.row_bytes(_native.PANEL_ROWS),
                self._file, offset, part.slab_rows, slab_bytes,
            )  # fmt: skip
        return reader


def item_name(slabs: Sequence[Slab]) -> str:
    """For errors. An expert's matrices are named like layers.0.experts.7.up_proj.weight."""
    return slabs[0].name.rsplit(".", 2)[0] if slabs[1:] else slabs[0].name


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot open {path}: {error.strerror}.") from error
