"""How a model's keys, values and recurrent states are laid out in pages of one size.

Layers are divided into groups, each with one window, as in vLLM's hybrid KV cache manager. A page
holds 16 positions of one group's layers, so a group can free the pages behind its window.
"""

import ctypes
import heapq
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import NamedTuple

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.memory import arena
from outsize.memory.space import RAM, Space
from outsize.memory.weight import ALIGNMENT
from outsize.system.sizes import ceil_div, round_up

MOST_STATE_PAGES = 512
MOST_GROUPS = 8  # Each is a page table to build in every step.
UNBOUNDED = 1 << 40  # As a number of positions or pages.
# A windowed group always has pages for a chunk of this many tokens, and for more if there is room.
LEAST_CHUNK_TOKENS = 128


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

    @property
    def slots(self) -> int:
        """Of a page."""
        return PAGE_TOKENS

    def page_bytes(self, format: Format) -> int:
        """csrc/kernels/kv_pages.h has the layouts."""
        if format.rotated:
            groups = sum(ceil_div(dim, GROUP_COLUMNS) for dim in (self.head_dim, self.value_dim))
            return PAGE_TOKENS * self.kv_heads * groups * (4 + GROUP_COLUMNS)
        values = self.head_dim + round_up(self.value_dim, 16)
        return PAGE_TOKENS * self.kv_heads * values * format.value_bytes


@dataclass(frozen=True, eq=False)
class EntryCache(KVCache):
    """A cache for sparse attention, which reads entries singly. Each stands for `ratio` positions,
    and is a row for each KV head. csrc/kernels/entries.h has the layout."""

    ratio: int = 1
    own_values: bool = False  # Whether a row's value follows its key, or is its first columns.
    most_chosen: int = 0  # The most entries that a token reads, if it chooses them.

    @property
    def row_floats(self) -> int:
        return self.head_dim + self.own_values * self.value_dim

    @property
    def slots(self) -> int:
        """The most entries whose last positions lie in one page."""
        return ceil_div(PAGE_TOKENS, self.ratio)

    def row_bytes(self, format: Format) -> int:
        dims = (self.head_dim, self.value_dim)[: 1 + self.own_values]
        if format.rotated:
            return sum(ceil_div(dim, GROUP_COLUMNS) for dim in dims) * (4 + GROUP_COLUMNS)
        return sum(round_up(dim, 16) for dim in dims) * format.value_bytes

    def page_bytes(self, format: Format) -> int:
        return round_up(self.kv_heads * self.slots * self.row_bytes(format), 64)


class KVGroups(NamedTuple):
    """The pages that a sequence needs: some for each group of layers, and its recurrent state's."""

    windows: tuple[int, ...] = (UNBOUNDED,)
    state_pages: int = 0

    def pages_for(self, tokens: int) -> int:
        """The most that a sequence holds at once, on its way to so many tokens."""
        whole = ceil_div(tokens, PAGE_TOKENS)
        return self.state_pages + sum(min(whole, window_pages(each)) for each in self.windows)

    def tokens_in(self, pages: int) -> int:
        """The longest sequence that so many pages are enough for."""
        return max(0, bisect_right(range(UNBOUNDED), pages, key=self.pages_for) - 1)


def first_visible(position: int, window: int) -> int:
    """The first of a sequence's pages that the token at `position` sees."""
    return max(0, position + 1 - window) // PAGE_TOKENS


def window_pages(window: int) -> int:
    """The most that a group has to hold. Its window may begin anywhere in a page."""
    return ceil_div(window + LEAST_CHUNK_TOKENS, PAGE_TOKENS) + 1


def group_windows(caches: Sequence[KVCache], context: int) -> tuple[int, ...]:
    """Each group's window, for the groups of equal size in which a context takes least memory."""
    layers = Counter(cache.window or UNBOUNDED for cache in caches if cache.kv_heads)
    # Each with the number of layers in a page.
    options: dict[tuple[int, ...], int] = {(UNBOUNDED,): layers.total()}
    for size in range(max(layers.values(), default=0), 0, -1):
        windows = tuple(each for each in layers for _ in range(ceil_div(layers[each], size)))
        if len(windows) <= MOST_GROUPS:
            options[windows] = size
    return min(options, key=lambda each: options[each] * KVGroups(each).pages_for(context))


class PageLayout:
    """Each layer's group, and its place in that group's pages or in a sequence's state.

    With `shared`, the layers take turns on the same bytes, which suits whole sequences in training.
    """

    def __init__(
        self,
        caches: Sequence[KVCache],
        format: Format,
        shared: bool = False,
        windows: tuple[int, ...] = (UNBOUNDED,),
    ) -> None:
        self.format = format
        self.group_of, self.offsets = dict.fromkeys(caches, 0), dict.fromkeys(caches, 0)
        attending = [cache for cache in caches if cache.kv_heads]
        if any((cache.window or UNBOUNDED) > max(windows) for cache in attending):
            windows += (UNBOUNDED,)  # For a draft model that sees further than its target.
        members: list[list[KVCache]] = [[] for _ in windows]
        for cache in attending:
            fitting = (n for n, each in enumerate(windows) if each >= (cache.window or UNBOUNDED))
            self.group_of[cache] = group = min(fitting, key=lambda n: (windows[n], len(members[n])))
            members[group].append(cache)

        # The groups' first layers all lie at one offset, as do their second layers, and so on.
        self.sizes = {0: 0}  # Of each layer's part, by its offset.
        size = 0
        for layers in [attending] if shared else zip_longest(*members):
            own = {cache: cache.page_bytes(format) for cache in layers if cache}
            self.offsets |= dict.fromkeys(own, size)
            self.sizes[size] = max(own.values(), default=0)
            size += self.sizes[size]
        floats = (0 if shared else cache.state_floats for cache in caches)
        *starts, state = accumulate(floats, initial=0)
        self.state_offsets = dict(zip(caches, starts, strict=True))  # In floats.
        self.layer_bytes = size  # The part of a page that keys and values take.
        size = max(size, ceil_div(4 * state, MOST_STATE_PAGES))
        # An odd number of blocks, or one head's pages would all compete for the same cache sets.
        self.page_bytes = (ceil_div(size, ALIGNMENT) | 1) * ALIGNMENT
        self.groups = KVGroups(windows, ceil_div(4 * state, self.page_bytes))

    def __str__(self) -> str:
        """It is the same only where one model's pages are laid out alike."""
        return f"{self.groups.windows} {self.sizes} {self.page_bytes}"

    def alias(self, cache: KVCache, original: KVCache) -> None:
        """Lets a layer of the model's own quantised copy use the original's keys and values."""
        for places in self.group_of, self.offsets, self.state_offsets:
            places[cache] = places[original]


class PageTier(ABC):
    """`count` pages in one place, numbered from `first`. The lowest free one is handed out."""

    def __init__(self, count: int, first: int, page_bytes: int, spare_bytes: int = 0) -> None:
        self.count, self.first = count, first
        self.used = 0
        self._holes: list[int] = []
        self._staging = arena.Arena(page_bytes + spare_bytes)  # For pages with no address in RAM.
        self._staged, self._staging_lock = self._staging.view(page_bytes), threading.RLock()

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
        self._staging.keep_first(0)

    def views(self, pages: Iterable[int], writing: bool, part: range) -> Iterator[list[memoryview]]:
        """A `part` of each page's bytes in RAM, some at a time. It has whole layers. Each list is
        good until the next is asked for, which is also when what was written to it takes effect."""
        for page in pages:
            with self._staging_lock:
                if not writing:
                    self._stage(page, part)
                yield [self._staged[part.start : part.stop]]
                if writing:
                    self._unstage(page, part)

    @abstractmethod
    def _stage(self, page: int, part: range) -> None:
        """Copies part of a page to the same part of the staging buffer."""

    @abstractmethod
    def _unstage(self, page: int, part: range) -> None:
        """The other way."""


class KVPages(PageTier):
    """The pages in the memory that attends to them. It is given back once a granule is unused."""

    def __init__(self, layout: PageLayout, count: int, space: Space = RAM) -> None:
        super().__init__(count, 0, layout.page_bytes)
        self.layout, self._space = layout, space
        self._arena = space.buffer(count * layout.page_bytes)
        self.address = self._arena.address
        self._users: Counter[int] = Counter()  # Pages in each committed granule.

    @property
    def size(self) -> int:
        return len(self._users) * arena.GRANULE

    def allocate(self) -> int:
        page = super().allocate()
        self._users.update(self._granules(page))
        return page

    def free(self, page: int) -> None:
        super().free(page)
        for granule in self._granules(page):
            self._users[granule] -= 1
            if not self._users[granule]:
                del self._users[granule]
                self._arena.discard(granule * arena.GRANULE, arena.GRANULE)

    def free_all(self, keep_memory: bool = False) -> None:
        """Memory that is kept still counts in `size`, and spares the next sequences its faults."""
        super().free_all()
        self._users = Counter(dict.fromkeys(self._users if keep_memory else (), 0))
        if not keep_memory:
            self._arena.keep_first(0)

    def views(self, pages: Iterable[int], writing: bool, part: range) -> Iterator[list[memoryview]]:
        if isinstance(self._arena, arena.Arena):
            whole, size = self._arena.view(), self.layout.page_bytes
            yield [whole[page * size :][part.start : part.stop] for page in pages]
        else:
            yield from super().views(pages, writing, part)

    def _stage(self, page: int, part: range) -> None:
        place, staged, size = self._places(page, part)
        self._space.read(place, size, lambda x: ctypes.memmove(staged, x, size))

    def _unstage(self, page: int, part: range) -> None:
        place, staged, size = self._places(page, part)
        self._space.write(place, size, lambda x: ctypes.memmove(x, staged, size))

    def _places(self, page: int, part: range) -> tuple[int, int, int]:
        place = self.address + page * self.layout.page_bytes
        return place + part.start, self._staging.address + part.start, len(part)

    def _granules(self, page: int) -> range:
        start, end = page * self.layout.page_bytes, (page + 1) * self.layout.page_bytes
        return range(start // arena.GRANULE, ceil_div(end, arena.GRANULE))
