"""The disk tier of KV: full pages, written behind in large files and found again by key."""

import os
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from outsize.errors import OutsizeError
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.page_file import DRAFT_SUFFIX, MAX_PAGES, SUFFIX, PageFile
from outsize.memory.transfers import Transfers
from outsize.reporting.progress import log
from outsize.system.sizes import MIB

FILE_BYTES = 32 * MIB
BATCH_SECONDS = 2  # The longest that a page waits for others to share its file.
RESCAN_SECONDS = 60  # Other servers may share the folder, and its limit.


class Restore(NamedTuple):
    pages: int
    sound: Future[int]  # How many of them arrived whole, counting from the first.


class DiskPages:
    """Any fault here is a miss, never an error. A file's modification time is its last use."""

    def __init__(
        self,
        folder: Path,
        limit: int,
        kv: KVPages,
        transfers: Transfers,
        spilled: SpilledPages | None = None,
    ) -> None:
        self._spilled = spilled
        self.size = self.read_bytes = self.written_bytes = 0
        self.page_seconds = 0.0  # What reading a page has lately taken.
        self._folder, self._limit, self._kv, self._transfers = folder, limit, kv, transfers
        fitting = min(FILE_BYTES, limit // 8) // kv.layout.page_bytes
        self._file_pages = max(1, min(MAX_PAGES, fitting))
        self._lock = threading.RLock()  # For `size` and the next two.
        self._files: OrderedDict[Path, PageFile] = OrderedDict()  # Least recently used first.
        self._places: dict[bytes, tuple[PageFile, int]] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="outsize-write")
        self._batch: dict[int, bytes] = {}
        self._writes: dict[int, Future[None]] = {}  # The latest of each page.
        self._batched_at = self._scanned_at = 0.0
        self._warned = False
        self._scan()
        self._make_room(0)

    def save(self, key: bytes, page: int) -> None:
        """The page must stay as it is until `finish_with`."""
        if key not in self._places:
            if not self._batch:
                self._batched_at = time.monotonic()
            self._batch[page] = key
            if len(self._batch) == self._file_pages:
                self.flush()

    def flush(self, only_if_due: bool = False) -> None:
        if self._batch and not (
            only_if_due and time.monotonic() < self._batched_at + BATCH_SECONDS
        ):
            batch, self._batch = self._batch, {}
            self._writes |= dict.fromkeys(batch, self._writer.submit(self._write, batch))

    def finish_with(self, page: int) -> None:
        if page in self._batch:
            self.flush()
        if write := self._writes.pop(page, None):
            write.result()

    def drain(self) -> None:
        self.flush()
        while self._writes:
            self._writes.popitem()[1].result()

    def restore(self, keys: Sequence[bytes], pages: Sequence[int]) -> list[Restore]:
        """Defers reads for as many of the first keys as are here, one for each stretch of file."""
        runs: list[tuple[PageFile, int, list[int]]] = []
        for key, page in zip(keys, pages, strict=False):
            if (place := self._places.get(key)) is None:
                break
            if not runs or place != (runs[-1][0], runs[-1][1] + len(runs[-1][2])):
                runs.append((*place, []))
            runs[-1][2].append(page)
        defer = self._transfers.defer
        return [Restore(len(run[2]), defer(partial(self._read, *run))) for run in runs]

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Marks a sequence as used, so that its beginning outlives what follows."""
        self._writer.submit(self._touch, keys[::-1])

    def close(self) -> None:
        self.drain()
        self._writer.shutdown()

    def _read(self, file: PageFile, first: int, pages: list[int]) -> int:
        start = time.perf_counter()
        # A sequence's pages in RAM come before any others.
        views = [self._kv.view(page) for page in pages if not self._staged_by(page)]
        sound = file.read(first, views) if views else 0
        with suppress(OutsizeError):
            while len(views) <= sound < len(pages) and (pool := self._staged_by(pages[sound])):
                with pool.staging.lock:
                    if not file.read(first + sound, [pool.staging.page]):
                        break
                    pool.scatter(pages[sound])
                sound += 1
        with self._lock:
            self.page_seconds += 0.3 * (
                (time.perf_counter() - start) / len(pages) - self.page_seconds
            )
            self.read_bytes += sound * self._kv.layout.page_bytes
        if sound < len(pages):
            self._remove(file)
        return sound

    def _write(self, batch: dict[int, bytes]) -> None:
        try:
            if time.monotonic() > self._scanned_at + RESCAN_SECONDS or not self._folder.exists():
                self._scan()
            if self._make_room(4096 + len(batch) * self._kv.layout.page_bytes):
                path = self._folder / f"{uuid.uuid4().hex}{SUFFIX}"
                with closing(self._contents(list(batch))) as runs:
                    self._add(file := PageFile.write(path, list(batch.values()), runs))
                self.written_bytes += file.size
        except (OSError, OutsizeError) as error:
            if not self._warned:
                reason = f"{error.strerror}." if isinstance(error, OSError) else error
                log.warning("Cannot keep prompts in %s: %s", self._folder, reason)
            self._warned = True

    def _contents(self, pages: Sequence[int]) -> Generator[list[memoryview], None, None]:
        for pool, run in groupby(pages, self._staged_by):
            if pool is None:
                yield [self._kv.view(page) for page in run]
                continue
            for page in run:
                with pool.staging.lock:
                    pool.gather(page)
                    yield [pool.staging.page]

    def _staged_by(self, page: int) -> KVPages | SpilledPages | None:
        if page >= self._kv.count:
            return self._spilled
        return None if self._kv.in_ram else self._kv

    def _touch(self, keys: Iterable[bytes]) -> None:
        for file in dict.fromkeys(place[0] for place in map(self._places.get, keys) if place):
            with suppress(OSError, KeyError):
                os.utime(file.path, ns=(now := time.time_ns(), now))
                with self._lock:
                    self._files.move_to_end(file.path)

    def _scan(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)
        self._scanned_at, used = time.monotonic(), {}
        for path in self._folder.iterdir():
            with suppress(OSError):
                stat = path.stat()
                if path.suffix == DRAFT_SUFFIX and stat.st_mtime < time.time() - RESCAN_SECONDS:
                    path.unlink()  # Its writer was killed.
                elif path.suffix == SUFFIX:
                    if path not in self._files:
                        self._add(PageFile.open(path, self._kv.layout.page_bytes))
                    used[path] = stat.st_mtime_ns
        with self._lock:
            for file in sorted(self._files.values(), key=lambda file: used.get(file.path, 0)):
                self._files.move_to_end(file.path) if file.path in used else self._remove(file)

    def _make_room(self, size: int) -> bool:
        while size <= self._limit < self.size + size:
            with self._lock:
                oldest = next(iter(self._files.values()))
            self._remove(oldest)
        return size <= self._limit

    def _add(self, file: PageFile) -> None:
        with self._lock:
            self._files[file.path] = file
            self._places |= {key: (file, slot) for slot, (key, _) in enumerate(file.entries)}
            self.size += file.size

    def _remove(self, file: PageFile) -> None:
        with self._lock:
            if self._files.pop(file.path, None):
                self.size -= file.size
            for slot, (key, _) in enumerate(file.entries):
                if self._places.get(key) == (file, slot):
                    del self._places[key]
        with suppress(OSError):
            file.path.unlink()
