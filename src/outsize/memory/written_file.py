"""A file that is written and read by address, with checksums."""

import ctypes
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from outsize.errors import BudgetError
from outsize.memory.drive import CheckedFile, Extent, ReadPattern, checksum
from outsize.reporting.timeline import Span


class WrittenFile(CheckedFile):
    """A CheckedFile that is also written past the page cache, where that is allowed."""

    def __init__(self, path: Path, pattern: ReadPattern) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC
        try:
            self._descriptor, self._direct = os.open(path, flags | os.O_DIRECT, 0o666), True
        except OSError:
            self._descriptor, self._direct = os.open(path, flags, 0o666), False
        super().__init__(path, pattern)

    def reserve(self, extents: Iterable[tuple[int, int]]) -> None:
        """Takes the disk space at each offset and size now, so that nothing else can."""
        spans: list[list[int]] = []
        for offset, size in sorted(extents):
            if spans and sum(spans[-1]) == offset:
                spans[-1][1] += size
            else:
                spans.append([offset, size])
        try:
            for offset, size in spans:
                os.posix_fallocate(self._descriptor, offset, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise cannot_write(self.path, error) from error

    def write(self, address: int, size: int, offset: int) -> Extent:
        data, done = memoryview((ctypes.c_char * size).from_address(address)), 0
        try:
            with Span("disk", "write", size):
                while done < size:
                    done += self._write_some(data[done:], offset + done)
            if not self._direct:
                os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise cannot_write(self.path, error) from error
        return Extent(offset, checksum(data))

    def empty(self) -> None:
        os.ftruncate(self._descriptor, 0)

    def sync(self) -> None:
        try:
            os.fdatasync(self._descriptor)
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def close(self) -> None:
        super().close()
        os.close(self._descriptor)

    def _write_some(self, data: memoryview, offset: int) -> int:
        """A file system may accept O_DIRECT at open and refuse it at a write."""
        was_direct = self._direct
        try:
            return os.pwrite(self._descriptor, data, offset)
        except OSError as error:
            if error.errno != errno.EINVAL or not was_direct:
                raise
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags & ~os.O_DIRECT)
        self._direct = False
        return os.pwrite(self._descriptor, data, offset)


def nameless_file(folder: Path, prefix: str, pattern: ReadPattern) -> WrittenFile:
    """One that is gone once it is closed, even by a kill."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=prefix, dir=folder)
    except OSError as error:
        raise cannot_write(folder, error) from error
    try:
        return WrittenFile(Path(name), pattern)
    finally:
        os.close(descriptor)
        Path(name).unlink()


def cannot_write(path: Path, error: OSError) -> BudgetError:
    return BudgetError(
        f"Cannot write {path}: {error.strerror}. Mend that, and run the same command to carry on."
    )
