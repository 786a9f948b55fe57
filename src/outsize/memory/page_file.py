"""One file of KV pages. docs/formats.md describes its bytes."""

import mmap
import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from outsize.memory.weight import ALIGNMENT
from outsize.reporting.timeline import Span

VERSION = 1
SUFFIX, PARTIAL_SUFFIX = ".kv", ".draft"
MAX_PAGES = 100  # Their entries fill the header's block.
KEY_BYTES = 32
_MAGIC = b"OUTSIZKV"
_HEADER = struct.Struct("<8sIIQ")
_ENTRY = struct.Struct(f"<{KEY_BYTES}sQ")


@dataclass(frozen=True, eq=False)
class PageFile:
    """A file of pages, each under a key."""

    path: Path
    size: int
    entries: Sequence[tuple[bytes, int]]  # Each page's key and checksum.

    @classmethod
    def open(cls, path: Path, page_bytes: int) -> "PageFile":
        """A file that is damaged, or of another version or page size, has no entries."""
        with path.open("rb") as file:
            size, block = os.fstat(file.fileno()).st_size, file.read(ALIGNMENT)
        count = (size - ALIGNMENT) // page_bytes
        if not 0 < count <= MAX_PAGES or not block.startswith(_header(count, page_bytes)):
            return cls(path, size, [])
        entries = block[_HEADER.size :][: count * _ENTRY.size]
        return cls(path, size, list(_ENTRY.iter_unpack(entries)))

    @classmethod
    def write(
        cls, path: Path, keys: Sequence[bytes], runs: Iterable[Sequence[memoryview]]
    ) -> "PageFile":
        """Each run of pages is written before the next is asked for. There is no sync: after a
        power cut, the checksums turn a torn file into a miss."""
        entries: list[tuple[bytes, int]] = []
        partial, size = path.with_suffix(PARTIAL_SUFFIX), ALIGNMENT
        try:
            for pages in runs:
                pairs = zip(keys[len(entries) :], pages, strict=False)
                entries += [(key, _checksum(key, page)) for key, page in pairs]
                size += _write_whole(partial, pages, size)
            header = _header(len(keys), len(pages[0])) + b"".join(_ENTRY.pack(*e) for e in entries)
            block = memoryview(mmap.mmap(-1, ALIGNMENT))  # Aligned, as direct I/O needs.
            block[: len(header)] = header
            _write_whole(partial, [block], 0)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return cls(path, size, entries)

    def read(self, first: int, pages: Sequence[memoryview]) -> list[bool]:
        """Fills `pages` from entry `first` on, and says of each whether it arrived whole."""
        try:
            _transfer(self.path, os.O_RDONLY, pages, ALIGNMENT + first * len(pages[0]))
        except OSError:
            return [False] * len(pages)
        pairs = zip(self.entries[first:], pages, strict=False)
        return [_checksum(key, page) == expected for (key, expected), page in pairs]


def _header(count: int, page_bytes: int) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, count, page_bytes)


def _checksum(key: bytes, page: memoryview) -> int:
    digest = xxhash.xxh3_64(key)
    digest.update(page)
    return digest.intdigest()


def _write_whole(path: Path, buffers: Sequence[memoryview], offset: int) -> int:
    if (size := _transfer(path, os.O_WRONLY | os.O_CREAT, buffers, offset)) < sum(
        map(len, buffers)
    ):
        raise OSError(0, "The disk is full")
    return size


def _transfer(path: Path, mode: int, buffers: Sequence[memoryview], offset: int) -> int:
    """One request, past the page cache where the file system allows."""

    def attempt(flags: int) -> int:
        descriptor = os.open(path, flags, 0o600)
        try:
            return (os.pwritev if mode & os.O_WRONLY else os.preadv)(descriptor, buffers, offset)
        finally:
            os.close(descriptor)

    with Span("disk", "write" if mode & os.O_WRONLY else "read", sum(map(len, buffers))):
        with suppress(OSError):
            return attempt(mode | os.O_DIRECT)
        return attempt(mode)
