"""The prompt cache on disk: KV pages, written behind in large files and found again by key."""

import hashlib
import os
import threading
import time
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from outsize.errors import OutsizeError
from outsize.memory.io_threads import IoExecutor
from outsize.memory.page_file import KEY_BYTES, MAX_PAGES, PARTIAL_SUFFIX, SUFFIX, PageFile
from outsize.reporting.progress import log
from outsize.system.sizes import MIB

FILE_BYTES = 32 * MIB
RESCAN_SECONDS = 60  # Other servers may share the folder, and its limit.
# As PageTier.views.
PageViews = Callable[[Sequence[int], bool], Generator[list[memoryview], None, None]]


class DiskPages:
    """A folder of page files, within a limit. Any fault here is a miss, never an error.

    A file's modification time is its last use. Keys on disk are mixed with `salt`, so pages that
    were laid out in another way are never found.
    """

    def __init__(
        self, folder: Path, limit: int, page_bytes: int, salt: str, views: PageViews
    ) -> None:
        self.size = self.read_bytes = self.written_bytes = 0
        self.page_seconds = 0.0  # What reading a page has lately taken.
        self._folder, self.limit, self._page_bytes, self._views = folder, limit, page_bytes, views
        self._salt = int.from_bytes(hashlib.sha256(salt.encode()).digest())
        self._file_pages = max(1, min(MAX_PAGES, min(FILE_BYTES, limit // 8) // page_bytes))
        self._lock = threading.RLock()  # For `size` and the next two.
        self._files: OrderedDict[Path, PageFile] = OrderedDict()  # Least recently used first.
        self._places: dict[int, tuple[PageFile, int]] = {}
        self._writer = IoExecutor(1)
        self._batch: dict[int, int] = {}  # Each page's key.
        self._writes: dict[int, Future[None]] = {}  # The latest of each page.
        self._scanned_at = 0.0
        self._warned = False
        self._scan()
        self._make_room(0)

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def save(self, key: int, page: int) -> None:
        """The page must stay as it is until `finish_with`."""
        if key not in self._places:
            self._batch[page] = key
            if len(self._batch) == self._file_pages:
                self.flush()

    def flush(self) -> None:
        if self._batch:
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

    def locate(self, keys: Sequence[int], pages: Sequence[int]) -> dict[PageFile, dict[int, int]]:
        """For each file that has any of the keys, the pages that its slots are to be read to."""
        found = defaultdict[PageFile, dict[int, int]](dict)
        for key, page in zip(keys, pages, strict=True):
            if place := self._places.get(key):
                found[place[0]][place[1]] = page
        return found

    def read(self, file: PageFile, slots: dict[int, int]) -> set[int]:
        """Gives the pages that arrived whole. Consecutive slots are read in one request."""
        started, sound = time.perf_counter(), set[int]()
        with suppress(OutsizeError):
            for _, numbered in groupby(enumerate(sorted(slots)), lambda pair: pair[1] - pair[0]):
                run = [slot for _, slot in numbered]
                pages, whole = [slots[slot] for slot in run], list[bool]()
                with closing(self._views(pages, True)) as parts:
                    for views in parts:
                        whole += file.read(run[len(whole)], views)
                sound.update(page for page, is_whole in zip(pages, whole, strict=True) if is_whole)
        with self._lock:
            seconds = (time.perf_counter() - started) / len(slots)
            self.page_seconds += 0.3 * (seconds - self.page_seconds)
            self.read_bytes += len(sound) * self._page_bytes
        return sound

    def forget(self, keys: Iterable[int]) -> None:
        """Removes the files that have any of the keys."""
        for file in self._files_of(keys):
            self._remove(file)

    def touch(self, keys: Sequence[int]) -> None:
        self._writer.submit(self._touch, keys)

    def close(self) -> None:
        self.drain()
        self._writer.shutdown()

    def _write(self, batch: dict[int, int]) -> None:
        try:
            if time.monotonic() > self._scanned_at + RESCAN_SECONDS or not self._folder.exists():
                self._scan()
            if self._make_room(4096 + len(batch) * self._page_bytes):
                path = self._folder / f"{uuid.uuid4().hex}{SUFFIX}"
                keys = [(key ^ self._salt).to_bytes(KEY_BYTES) for key in batch.values()]
                with closing(self._views(list(batch), False)) as parts:
                    self._add(file := PageFile.write(path, keys, parts))
                self.written_bytes += file.size
        except (OSError, OutsizeError) as error:
            if not self._warned:
                reason = f"{error.strerror}." if isinstance(error, OSError) else error
                log.warning("Cannot keep prompts in %s: %s", self._folder, reason)
            self._warned = True

    def _files_of(self, keys: Iterable[int]) -> list[PageFile]:
        return list(dict.fromkeys(place[0] for place in map(self._places.get, keys) if place))

    def _keys_in(self, file: PageFile) -> list[int]:
        return [int.from_bytes(key) ^ self._salt for key, _ in file.entries]

    def _touch(self, keys: Iterable[int]) -> None:
        for file in self._files_of(keys):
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
                if path.suffix == PARTIAL_SUFFIX and stat.st_mtime < time.time() - RESCAN_SECONDS:
                    path.unlink()  # Its writer was killed.
                elif path.suffix == SUFFIX:
                    if path not in self._files:
                        self._add(PageFile.open(path, self._page_bytes))
                    used[path] = stat.st_mtime_ns
        with self._lock:
            for file in sorted(self._files.values(), key=lambda file: used.get(file.path, 0)):
                self._files.move_to_end(file.path) if file.path in used else self._remove(file)

    def _make_room(self, size: int) -> bool:
        while size <= self.limit < self.size + size:
            with self._lock:
                oldest = next(iter(self._files.values()))
            self._remove(oldest)
        return size <= self.limit

    def _add(self, file: PageFile) -> None:
        with self._lock:
            self._files[file.path] = file
            self._places |= {key: (file, slot) for slot, key in enumerate(self._keys_in(file))}
            self.size += file.size

    def _remove(self, file: PageFile) -> None:
        with self._lock:
            if self._files.pop(file.path, None):
                self.size -= file.size
            for slot, key in enumerate(self._keys_in(file)):
                if self._places.get(key) == (file, slot):
                    del self._places[key]
        with suppress(OSError):
            file.path.unlink()
