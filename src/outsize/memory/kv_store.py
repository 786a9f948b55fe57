"""KV storage: pages in memory, spilled pages, and the prompt cache on disk."""

import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from outsize._native import PAGE_TOKENS
from outsize.memory.disk_pages import DiskPages
from outsize.memory.incoming_pages import IncomingPages
from outsize.memory.kv import UNBOUNDED, KVPages, PageTier
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.transfers import Transfers, abandon

FLUSH_SECONDS = 2  # The longest that a saved page waits for others to share its file.


class Replicas(Protocol):
    """The other ranks' stores, each with its own part of every page, under the same number."""

    def repeat(self, method: str, *arguments: Any) -> None:
        """Has them make the same call before their next step."""

    def send(self) -> None:
        """Has them make those calls now."""

    def results(self) -> list[Any]:
        """Has them make those calls now, and gives each one's result of `finish_restore`."""


class KVStore:
    """The bytes of KV pages, in every tier. It knows nothing of sequences or of what pages mean.

    A new page may be touched only once the pool has made room for it, so copies and restores wait
    for `start_transfers`.
    """

    def __init__(self, pages: KVPages, spilled: SpilledPages | None = None) -> None:
        self.pages, self.spilled, self.groups = pages, spilled, pages.layout.groups
        self.tiers: list[PageTier] = [pages, spilled] if spilled else [pages]
        # For each group, how many of a sequence's pages are in memory. A page's place in its
        # sequence decides its tier, so no page moves, and its sharers agree on where it lies.
        self.resident_pages = [
            spilled.resident_pages if spilled and spilled.plan.spills(window) else UNBOUNDED
            for window in self.groups.windows
        ]
        self.resident_tokens = min(self.resident_pages) * PAGE_TOKENS
        self.disk: DiskPages | None = None
        self.host: KVStore | None = None  # Beside a GPU, for sequences that it has no room for.
        self.replicas: Replicas | None = None
        self._transfers = Transfers()
        self._copies: dict[int, int] = {}  # Each page's original.
        self._restores: dict[int, Future[set[int]]] = {}
        self._saved_at: float | None = None  # The first of the saves that are not flushed.

    @property
    def size(self) -> int:
        return self.pages.size + (self.spilled.size if self.spilled else 0)

    def keep_on_disk(self, folder: Path, limit: int, share: str = "") -> None:
        """Opens the prompt cache. `share` stands for this rank's part of a page."""
        layout = self.pages.layout
        self.disk = DiskPages(folder, limit, layout.page_bytes, f"{layout} {share}", self.views)

    def tier_of(self, page: int) -> int:
        return page >= self.pages.count

    def views(
        self, pages: Sequence[int], writing: bool, part: range | None = None
    ) -> Generator[list[memoryview], None, None]:
        """As a `PageTier` gives them. By default they are of whole pages."""
        for tier, run in groupby(pages, self.tier_of):
            yield from self.tiers[tier].views(
                run, writing, part or range(self.pages.layout.page_bytes)
            )

    def allocate(self, tier: int) -> int:
        self._replicate("allocate", tier)
        return self.tiers[tier].allocate()

    def free(self, page: int) -> None:
        self._replicate("free", page)
        self._copies.pop(page, None)
        if restore := self._restores.pop(page, None):
            abandon(restore)
        if self.disk:
            self.disk.finish_with(page)
        self.tiers[self.tier_of(page)].free(page)

    def free_all(self, keep_memory: bool = False) -> None:
        """Frees every page, whoever holds it."""
        self._replicate("free_all")
        self._transfers.abandon_all()
        for restore in self._restores.values():
            abandon(restore)
        self._copies, self._restores = {}, {}
        if self.disk:
            self.disk.drain()
        self.pages.free_all(keep_memory)
        if self.spilled:
            self.spilled.free_all()

    def copy(self, page: int, original: int) -> None:
        """The original must stay as it is until the next step."""
        self._replicate("copy", page, original)
        self._copies[page] = original

    def copy_from_host(self, page: int, original: int) -> None:
        """Copies at once, since a device's pages always have their memory."""
        assert self.host
        self._replicate("copy_from_host", page, original)
        self._copy(page, self.host, original)

    def save(self, key: int, page: int) -> None:
        """Writes a page behind to disk. It must stay as it is until it is freed."""
        if self.disk:
            self._replicate("save", key, page)
            self._saved_at = self._saved_at or time.monotonic()
            self.disk.save(key, page)

    def flush(self, only_if_due: bool = False) -> None:
        patience = FLUSH_SECONDS if only_if_due else 0
        if self.disk and self._saved_at and time.monotonic() >= self._saved_at + patience:
            self._replicate("flush", at_once=True)
            self._saved_at = None
            self.disk.flush()

    def touch(self, keys: Sequence[int]) -> None:
        """Marks pages on disk as used, the last of them most recently."""
        if self.disk and keys:
            self._replicate("touch", keys)
            self.disk.touch(keys)

    def restore(
        self, keys: Sequence[int], pages: Sequence[int], incoming: IncomingPages | None = None
    ) -> set[Future[set[int]]]:
        """Takes pages from those `incoming`, or else reads them from disk. Call `finish_restore`
        when the reads that this gives are done."""
        self._replicate("restore", keys, pages, at_once=True)
        wanted = dict(zip(keys, pages, strict=True))
        if incoming and (coming := {key: wanted.pop(key) for key in keys if key in incoming}):
            incoming.expect(coming, self.views)
            self._transfers.defer(incoming.open)
            self._restores |= dict.fromkeys(coming.values(), incoming.arrival)
        if disk := self.disk:
            for file, slots in disk.locate([*wanted], [*wanted.values()]).items():
                read = self._transfers.defer(partial(disk.read, file, slots))
                self._restores |= dict.fromkeys(slots.values(), read)
        return {self._restores[page] for page in pages if page in self._restores}

    def finish_restore(self, keys: Sequence[int], pages: Sequence[int]) -> list[int]:
        """The pages that arrived whole on every rank. The others' keys are no longer on disk."""
        reads = {self._restores.pop(page) for page in pages if page in self._restores}
        sound = {page for read in reads for page in read.result()}
        if self.replicas:
            self.replicas.repeat("finish_restore", keys, pages)
            sound.intersection_update(*self.replicas.results())
        if self.disk:
            self.disk.forget(x for x, page in zip(keys, pages, strict=False) if page not in sound)
        return sorted(sound)

    def start_transfers(self) -> None:
        while self._copies:
            page, original = self._copies.popitem()
            self._copy(page, self, original)
        self._transfers.start()

    def close(self) -> None:
        self.replicas = None
        self.free_all()
        if self.disk:
            self.disk.close()
        if self.spilled:
            self.spilled.close()
        self._transfers.close()

    def _copy(self, page: int, source: "KVStore", original: int) -> None:
        with (
            closing(source.views([original], False)) as originals,
            closing(self.views([page], True)) as copies,
        ):
            for (old,), (new,) in zip(originals, copies, strict=True):
                new[:] = old

    def _replicate(self, method: str, *arguments: Any, at_once: bool = False) -> None:
        if self.replicas:
            self.replicas.repeat(method, *arguments)
            if at_once:
                self.replicas.send()
