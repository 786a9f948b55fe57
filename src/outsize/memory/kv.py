"""Pages of keys and values. A page holds 16 positions of every layer, contiguously."""

import ctypes
import heapq
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.memory import arena
from outsize.memory.space import RAM, Space
from outsize.memory.weight import ALIGNMENT
from outsize.system.sizes import ceil_div, round_up

MOST_STATE_PAGES = 512


@dataclass(frozen=True, eq=False)
class KVCache:
    """One layer's cache, as its block declares it."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    narrower_values: int | None = None
    state_floats: int = 0  # A recurrent layer has no heads, but this much for each sequence.

    @property
    def value_dim(self) -> int:
        return self.narrower_values or self.head_dim

    def page_bytes(self, format: Format) -> int:
        """csrc/kernels/kv_pages.h has the layouts."""
        if format.quantised:
            groups = sum(ceil_div(dim, GROUP_COLUMNS) for dim in (self.head_dim, self.value_dim))
            return PAGE_TOKENS * self.kv_heads * groups * (4 + GROUP_COLUMNS)
        values = self.head_dim + round_up(self.value_dim, 16)
        return PAGE_TOKENS * self.kv_heads * values * format.value_bytes


class PageLayout:
    """With `shared`, the layers take turns on the same bytes, which suits whole sequences.
    Otherwise a sequence also has a state, if any layer is recurrent, in `state_pages` more."""

    def __init__(self, caches: Sequence[KVCache], format: Format, shared: bool = False) -> None:
        self.format = format
        self.offsets: dict[KVCache, int] = {}
        self.sizes: dict[int, int] = {}  # Of each layer's part, by its offset.
        self.state_offsets: dict[KVCache, int] = {}  # In floats.
        size = state = 0
        for cache in caches:
            self.state_offsets[cache], state = state, state + cache.state_floats * (not shared)
            self.offsets[cache] = start = 0 if shared else size
            self.sizes[start] = cache.page_bytes(format)
            size = max(size, start + self.sizes[start])
        # An odd number of blocks, or one head's pages would all compete for the same cache sets.
        size = max(size, ceil_div(4 * state, MOST_STATE_PAGES))
        self.page_bytes = (ceil_div(size, ALIGNMENT) | 1) * ALIGNMENT
        self.state_pages = ceil_div(4 * state, self.page_bytes)

    def tokens_in(self, pages: int) -> int:
        """Of one sequence."""
        return (pages - self.state_pages) * PAGE_TOKENS


class PageNumbers:
    """Hands out the lowest free one of `count` numbers, which start at `first`."""

    def __init__(self, count: int, first: int = 0) -> None:
        self.count, self.first = count, first
        self.used = 0
        self._holes: list[int] = []

    def allocate(self) -> int:
        assert self.used < self.count
        self.used += 1
        return heapq.heappop(self._holes) if self._holes else self.first + self.used - 1

    def free(self, page: int) -> None:
        heapq.heappush(self._holes, page)
        self.used -= 1

    def free_all(self) -> None:
        self.used = 0
        self._holes.clear()


class Staging:
    """The way to and from pages that have no address in RAM. Hold `lock` while using it."""

    def __init__(self, page_bytes: int, spare_bytes: int = 0) -> None:
        self.lock = threading.Lock()
        self.arena = arena.Arena(page_bytes + spare_bytes)
        self.page = self.arena.view(page_bytes)


class KVPages(PageNumbers):
    """The pages in memory, which is given back as soon as a granule is unused."""

    def __init__(self, layout: PageLayout, count: int, space: Space = RAM) -> None:
        super().__init__(count)
        self.layout = layout
        self._arena = space.buffer(count * layout.page_bytes)
        self.address = self._arena.address
        self.in_ram, self._space = space.is_ram, space
        self.staging = Staging(layout.page_bytes)
        self._users: Counter[int] = Counter()  # Pages in each committed granule.
        # A list here takes each page that is allocated, its complement when it is freed, and None
        # when all are.
        self.changes: list[int | None] | None = None

    @property
    def size(self) -> int:
        return len(self._users) * arena.GRANULE

    def view(self, page: int) -> memoryview:
        assert isinstance(self._arena, arena.Arena)
        return self._arena.view()[page * self.layout.page_bytes :][: self.layout.page_bytes]

    def gather(self, page: int) -> None:
        """Reads a page into the staging one."""
        size, staged = self.layout.page_bytes, self.staging.arena.address
        self._space.read(
            self.address + page * size, size, lambda x: ctypes.memmove(staged, x, size)
        )

    def scatter(self, page: int) -> None:
        self._write(page, self.staging.arena.address)

    def copy_in(self, page: int, source: "KVPages", original: int) -> None:
        """From pages in RAM."""
        self._write(page, source.address + original * self.layout.page_bytes)

    def allocate(self) -> int:
        page = super().allocate()
        self._users.update(self._granules(page))
        self._note(page)
        return page

    def free(self, page: int) -> None:
        super().free(page)
        self._note(~page)
        for granule in self._granules(page):
            self._users[granule] -= 1
            if not self._users[granule]:
                del self._users[granule]
                self._arena.discard(granule * arena.GRANULE, arena.GRANULE)

    def free_all(self) -> None:
        super().free_all()
        self._users.clear()
        self._arena.keep_first(0)
        self._note(None)

    def repeat(self, changes: Sequence[int | None]) -> None:
        """Those of other pages, which were as these are."""
        for change in changes:
            if change is None:
                self.free_all()
            elif change < 0:
                self.free(~change)
            else:
                page = self.allocate()
                assert page == change

    def _note(self, change: int | None) -> None:
        if self.changes is not None:
            self.changes.append(change)

    def _write(self, page: int, source: int) -> None:
        size = self.layout.page_bytes
        self._space.write(
            self.address + page * size, size, lambda x: ctypes.memmove(x, source, size)
        )

    def _granules(self, page: int) -> range:
        start, end = page * self.layout.page_bytes, (page + 1) * self.layout.page_bytes
        return range(start // arena.GRANULE, ceil_div(end, arena.GRANULE))
