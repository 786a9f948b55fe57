"""The disk tier: a file of slabs, read past the page cache and checked on arrival."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import xxhash

from outsize import _native
from outsize.errors import DamagedError, ModelError
from outsize.memory.weight import Slab
from outsize.reporting.timeline import Span
from outsize.system.sizes import KIB

# While some slabs are being checked, or wait for a core, the others keep the drive's queue full.
SLABS_IN_FLIGHT = 8


@dataclass(frozen=True)
class ReadPattern:
    request_bytes: int = 512 * KIB
    depth: int = 16


class Extent(NamedTuple):
    offset: int
    checksum: int
    compressed: tuple[int, int] | None = None  # The rows and columns of such a slab.


def checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def open_reader(path: Path, pattern: ReadPattern, try_direct: bool = True) -> _native.Reader:
    try:
        file = _native.UncachedFile(os.fsencode(path), try_direct)
    except OSError as error:
        raise ModelError(f"Cannot open {path}: {error.strerror}.") from error
    return _native.Reader(file, pattern.request_bytes, pattern.depth)


class CheckedFile:
    def __init__(self, path: Path, pattern: ReadPattern) -> None:
        self.path = path
        self._reader = open_reader(path, pattern)

    def read(self, address: int, size: int, extent: Extent, name: str) -> None:
        self.read_adjacent(address, [size], [extent], name)

    def read_adjacent(
        self, address: int, sizes: Sequence[int], extents: Sequence[Extent], name: str
    ) -> None:
        """Slabs that follow each other in the file, in one request."""
        self._read(address, sizes, extents[0].offset, [each.checksum for each in extents], name)
        for size, extent in zip(sizes, extents, strict=True):
            # A packed model may come from anyone, with checksums to match.
            if extent.compressed and not _native.is_well_formed(address, size, *extent.compressed):
                raise DamagedError(f"{self.path} is damaged: {name} is not well formed.")
            address += size

    def read_parts(
        self, address: int, part_bytes: int, offset: int, checksums: Sequence[int], name: str
    ) -> None:
        """In one request."""
        self._read(address, [part_bytes] * len(checksums), offset, checksums, name)

    def close(self) -> None:
        del self._reader

    def _read(
        self, address: int, sizes: Sequence[int], offset: int, checksums: Sequence[int], name: str
    ) -> None:
        size = (edges := [0, *accumulate(sizes)])[-1]
        data = memoryview((ctypes.c_char * size).from_address(address))
        for _attempt in range(2):
            try:
                with Span("disk", "read", size):
                    self._reader.read(address, size, offset)
            except OSError as error:
                fault = f"cannot be read ({error.strerror})"
                continue
            if [checksum(data[a:b]) for a, b in pairwise(edges)] == list(checksums):
                return
            fault = "fails its checksum"
        raise DamagedError(f"{self.path} is damaged: {name} {fault}.")


class Slabs(Protocol):
    """Whoever brings slabs to the addresses of a Store."""

    def fetch(self, slab: Slab, address: int) -> Future[None]: ...

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Future[None]: ...

    def read(self, slab: Slab, address: int) -> None: ...

    def close(self) -> None: ...


class SlabFile:
    def __init__(self, path: Path, extent: Callable[[Slab], Extent], pattern: ReadPattern) -> None:
        self._extent = extent
        self._file = CheckedFile(path, pattern)
        self._pool = ThreadPoolExecutor(SLABS_IN_FLIGHT, thread_name_prefix="outsize-read")

    def fetch(self, slab: Slab, address: int) -> Future[None]:
        """Queues a read. `address` must stay valid until the future is done or cancelled."""
        return self._pool.submit(self.read, slab, address)

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Future[None]:
        """The same for an expert's slabs, end to end, as one piece of work."""
        return self._pool.submit(self._read_all, slabs, address)

    def read(self, slab: Slab, address: int) -> None:
        self._file.read(address, slab.size, self._extent(slab), slab.name)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._file.close()

    def _read_all(self, slabs: Sequence[Slab], address: int) -> None:
        sizes, extents = [slab.size for slab in slabs], list(map(self._extent, slabs))
        if [*accumulate(sizes[:-1], initial=extents[0].offset)] == [x.offset for x in extents]:
            self._file.read_adjacent(address, sizes, extents, slabs[0].name.rsplit(".", 2)[0])
            return
        for slab in slabs:
            self.read(slab, address)
            address += slab.size
