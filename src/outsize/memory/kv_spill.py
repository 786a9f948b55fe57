"""KV spill: the pages of a long sequence's later positions, which live a tier down."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outsize._native import PAGE_TOKENS, SEGMENT_TOKENS
from outsize.errors import DamagedError, ModelError
from outsize.memory import weight
from outsize.memory.arena import Arena, footprint
from outsize.memory.drive import SLABS_IN_FLIGHT, ReadPattern
from outsize.memory.io_threads import IoExecutor
from outsize.memory.kv import (
    UNBOUNDED,
    EntryCache,
    KVCache,
    KVGroups,
    PageLayout,
    PageTier,
    first_visible,
    window_pages,
)
from outsize.memory.ring import Ring
from outsize.memory.space import RAM, Mark, Space
from outsize.memory.written_file import WrittenFile, nameless_file
from outsize.reporting import timeline
from outsize.system.sizes import ceil_div, round_up

SEGMENT_PAGES = SEGMENT_TOKENS // PAGE_TOKENS
Chosen = Callable[[slice], np.ndarray]  # The entries that some of a step's tokens have chosen.


class SpillPlan(NamedTuple):
    """Which pages spill, and the room for them.

    A sequence's first `resident_pages`, whole segments of attention, are in memory, as is any
    window that fits in so many. A later page is one of `pages` on the drive, or beneath a GPU, in
    RAM for the first `ram_pages`.
    """

    resident_pages: int
    pages: int
    ring_slots: int
    ram_pages: int = 0

    @classmethod
    def of(cls, groups: KVGroups, context: int, memory_pages: int, ring_slots: int) -> "SpillPlan":
        """For one sequence of `context` tokens, which gets `memory_pages`."""
        segments = min(groups.tokens_in(memory_pages), context) // SEGMENT_TOKENS
        plan = cls(segments * SEGMENT_PAGES, 0, ring_slots)
        return plan._replace(pages=plan.pages_for(groups, context))

    def spills(self, window: int) -> bool:
        return window_pages(window) > self.resident_pages

    def pages_for(self, groups: KVGroups, tokens: int) -> int:
        """The most spilled pages that a sequence holds at once."""
        spilling = KVGroups(tuple(filter(self.spills, groups.windows)))
        return spilling.pages_for(max(0, tokens - self.resident_pages * PAGE_TOKENS))

    def longest(self, groups: KVGroups) -> int:
        """The tokens of the longest sequence that it has room for."""
        spilling = KVGroups(tuple(filter(self.spills, groups.windows)))
        return self.resident_pages * PAGE_TOKENS + spilling.tokens_in(self.pages)


class TokenSpan(NamedTuple):
    """A sequence's positions in a step, and its page table with a column for each of `groups`."""

    start: int
    end: int
    pages: Sequence[int]
    groups: int


@dataclass(eq=False)
class SpilledRun:
    """One layer's part of a sequence's pages, for some whole segments of attention."""

    offset: int  # The layer's, in a page.
    stride: int
    start: int  # These two are positions.
    end: int
    rows: range  # The step's tokens that see it.
    pages: Sequence[int]
    read: range  # These two are places in `pages`.
    written: range
    # If it has only the pages that are wanted, the place in `pages` of each from `start` on.
    table: np.ndarray | None = None

    @property
    def size(self) -> int:
        return self.stride * len(self.pages)


class _Visit(NamedTuple):
    """A layer's turn in a pass. Its runs are not known beforehand if it chooses what to read."""

    cache: KVCache
    runs: list[SpilledRun] | None


def spilled_page_bytes(layout: PageLayout) -> int:
    return sum(_strides(layout).values())


def spill_memory(layout: PageLayout, ring_slots: int) -> int:
    return spill_ring_bytes(layout, ring_slots) + footprint(staging_bytes(layout))


class SpilledPages(PageTier):
    """The pages that attention streams, through a ring, from RAM beneath a GPU or from a file.

    The file is laid out layer by layer, so attention reads a sequence in long runs. It has no name,
    and so cannot outlive the process.
    """

    def __init__(
        self,
        layout: PageLayout,
        spill: SpillPlan,
        first: int,
        folder: Path,
        pattern: ReadPattern,
        space: Space = RAM,
    ) -> None:
        self._strides = _strides(layout)
        super().__init__(spill.pages, first, layout.page_bytes, max(self._strides.values()))
        self.plan, self.resident_pages = spill, spill.resident_pages
        self.read_bytes = self.written_bytes = 0
        self._space, self._ram_pages = space, spill.ram_pages
        self._layout, self._folder, self._pattern = layout, folder, pattern
        self._memory = spill_memory(layout, spill.ring_slots)
        *starts, page_bytes = accumulate(self._strides.values(), initial=0)
        self._starts = dict(zip(self._strides, starts, strict=True))  # Times the number of pages.
        self._ram = Arena(spill.ram_pages * page_bytes)
        self._checksums = {offset: np.zeros(spill.pages, np.uint64) for offset in self._strides}
        self._ring = Ring(spill_ring_bytes(layout, spill.ring_slots), self._fetch, space=space)
        self._io = IoExecutor(SLABS_IN_FLIGHT)
        self._file: WrittenFile | None = None
        self._spans: list[tuple[TokenSpan, int]] = []  # The long ones, each with its end row.
        self._caches: set[KVCache] = set()
        self._visits: deque[_Visit] = deque()
        self._writes: list[Future[None]] = []

    @property
    def size(self) -> int:
        return self._memory if self.used else 0

    def allocate(self) -> int:
        if self._file is None and self.used >= self._ram_pages:
            self._file = nameless_file(self._folder, ".outsize-kv", self._pattern)
        return super().allocate()

    def free(self, page: int) -> None:
        super().free(page)
        if not self.used:
            self.free_all()

    def free_all(self) -> None:
        super().free_all()
        self._ring.empty()
        self._writes, self._caches, self._visits = [], set(), deque()
        self._ram.keep_first(0)
        if self._file:
            self._file.close()
            self._file = None
            for checksums in self._checksums.values():
                checksums.fill(0)

    def close(self) -> None:
        self.free_all()
        self._io.shutdown()

    def begin(self, caches: Sequence[KVCache], spans: Iterable[TokenSpan]) -> None:
        """Plans the reads of a pass that visits `caches` in order. Layers that share a cache each
        add the same keys and values to it, so only the last writes them back."""
        self._spans, row, layout = [], 0, self._layout
        for span in spans:
            row += span.end - span.start
            if span.end > self.resident_pages * PAGE_TOKENS:
                self._spans.append((span, row))
        self._caches, self._visits = set(), deque()
        for cache in reversed(caches if self._spans else ()):
            if cache.kv_heads and self.plan.spills(layout.groups.windows[layout.group_of[cache]]):
                chooses = isinstance(cache, EntryCache) and cache.most_chosen
                runs = None if chooses else self._runs_of(cache)
                for run in runs if runs and cache in self._caches else ():
                    run.written = range(0)
                self._caches.add(cache)
                self._visits.appendleft(_Visit(cache, runs))
        self._follow([])

    @property
    def in_use(self) -> bool:
        """Whether the present pass has any position on the drive."""
        return bool(self._caches)

    def has_pages_of(self, cache: KVCache) -> bool:
        """The same for one layer."""
        return cache in self._caches

    def visit(
        self, cache: KVCache, chosen: Chosen | None = None
    ) -> Iterator[tuple[SpilledRun, int]]:
        """Each run is at its address until the next is asked for, and is then written back."""
        self._visits.remove(visit := next(each for each in self._visits if each.cache is cache))
        if (runs := visit.runs) is None:
            self._follow(runs := self._runs_of(cache, chosen))
        for run in runs:
            address = self._ring.take(run)
            yield run, address
            write = None
            if run.written:
                write = self._io.submit(self._write_back, run, address, self._space.mark())
                self._writes.append(write)
            self._ring.release(run, write)

    def end(self) -> None:
        """Returns once the pass's keys and values are on the drive."""
        with timeline.Span("wait", "transfer"):
            wait(self._writes)
        while self._writes:
            self._writes.pop().result()

    def _stage(self, page: int, part: range) -> None:
        for run, buffer, place, size in self._layers_of(page, part):
            # A group with fewer layers than others never writes the page's last parts.
            if (slot := page - self.first) < self._ram_pages or self._checksums[run.offset][slot]:
                self._read(run, buffer)
                ctypes.memmove(place, buffer, size)

    def _unstage(self, page: int, part: range) -> None:
        for run, buffer, place, size in self._layers_of(page, part):
            ctypes.memmove(buffer, place, size)
            self._write(run, buffer)

    def _layers_of(self, page: int, part: range) -> Iterator[tuple[SpilledRun, int, int, int]]:
        staged = self._staging.address
        for offset, size in (x for x in self._layout.sizes.items() if x[0] in part):
            run = SpilledRun(
                offset, self._strides[offset], 0, 0, range(0), [page], range(1), range(1)
            )
            yield run, staged + self._layout.page_bytes, staged + offset, size

    def _follow(self, runs: list[SpilledRun]) -> None:
        """Reads those, and then on as far as the next layer that has yet to choose."""
        known = takewhile(lambda visit: visit.runs is not None, self._visits)
        self._ring.follow(chain(runs, *(visit.runs or () for visit in known)))

    def _runs_of(self, cache: KVCache, chosen: Chosen | None = None) -> list[SpilledRun]:
        if isinstance(cache, EntryCache):
            return [run for each in self._spans for run in self._pick(cache, *each, chosen)]
        return [run for each in self._spans for run in self._divide(cache, *each)]

    def _pick(
        self, cache: EntryCache, span: TokenSpan, end_row: int, chosen: Chosen | None
    ) -> Iterator[SpilledRun]:
        """Runs of only the pages that the step writes, or that hold an entry which it reads."""
        offset, first_row = self._layout.offsets[cache], end_row - span.end + span.start
        known, fresh = ceil_div(span.start, PAGE_TOKENS), span.start // PAGE_TOKENS
        count, stride = span.end // cache.ratio, self._strides[offset]
        entries = chosen(slice(first_row, end_row)) if chosen else np.arange(count)
        is_wanted = np.arange(last := ceil_div(span.end, PAGE_TOKENS)) >= fresh
        is_wanted[((entries[entries < count] + 1) * cache.ratio - 1) // PAGE_TOKENS] = True
        first, step = self.resident_pages, _run_pages(stride)
        wanted = first + np.flatnonzero(is_wanted[first:])
        pages = span.pages[self._layout.group_of[cache] :: span.groups]
        while len(wanted):
            end = round_up(last, SEGMENT_PAGES)
            if len(wanted) > step:
                end = int(wanted[step]) // SEGMENT_PAGES * SEGMENT_PAGES
            own, wanted = np.split(wanted, [np.searchsorted(wanted, end)])
            table, start = np.zeros(end - first, np.int32), first * PAGE_TOKENS
            table[own - first] = np.arange(len(own))
            yield SpilledRun(
                offset,
                stride,
                start,
                end * PAGE_TOKENS,
                range(first_row + max(0, start - span.start), end_row),
                [pages[number] for number in own.tolist()],
                range(np.searchsorted(own, known)),
                range(np.searchsorted(own, fresh), len(own)),
                table,
            )
            first = end

    def _divide(self, cache: KVCache, span: TokenSpan, end_row: int) -> Iterator[SpilledRun]:
        offset = self._layout.offsets[cache]
        stride, last = self._strides[offset], ceil_div(span.end, PAGE_TOKENS)
        seen = first_visible(span.start, cache.window or UNBOUNDED)
        known, fresh = ceil_div(span.start, PAGE_TOKENS), span.start // PAGE_TOKENS
        pages = span.pages[self._layout.group_of[cache] :: span.groups]
        step = _run_pages(stride)
        for first in range(max(self.resident_pages, seen - seen % SEGMENT_PAGES), last, step):
            start, count = first * PAGE_TOKENS, min(step, last - first)
            yield SpilledRun(
                offset,
                stride,
                start,
                start + step * PAGE_TOKENS,
                range(end_row - span.end + max(start, span.start), end_row),
                pages[first : first + count],
                range(max(0, seen - first), min(count, known - first)),
                range(max(0, fresh - first), count),
            )

    def _fetch(self, run: SpilledRun, address: int) -> Future[None]:
        size, fill = run.stride * run.read.stop, partial(self._read, run)
        if not run.read:
            return self._io.submit(lambda: None)
        return self._io.submit(self._space.write, address, size, fill, self._space.mark())

    def _write_back(self, run: SpilledRun, address: int, after: Mark | None) -> None:
        skipped = run.written.start * run.stride
        self._space.read(
            address + skipped,
            run.size - skipped,
            lambda x: self._write(run, x - skipped),
            after,
        )

    def _read(self, run: SpilledRun, address: int) -> None:
        pages, stride, first = run.pages, run.stride, run.read.start
        for end in (place + 1 for place in run.read):
            continues = end in run.read and pages[end] == pages[end - 1] + 1
            if not continues or pages[end] == self.first + self._ram_pages:
                self._read_slots(
                    run, pages[first] - self.first, end - first, address + first * stride
                )
                first = end

    def _read_slots(self, run: SpilledRun, slot: int, count: int, address: int) -> None:
        stride, place = run.stride, self._place(run, slot)
        self.read_bytes += count * stride
        if slot < self._ram_pages:
            ctypes.memmove(address, place, count * stride)
            return
        assert self._file
        checksums = self._checksums[run.offset][slot : slot + count].tolist()
        try:
            self._file.read_parts(address, stride, place, checksums, "a page")
        except DamagedError as error:  # As such, it would have the model packed again.
            raise ModelError(
                f"Keys and values did not come back whole from {self._folder}. Check that drive, "
                "and try again."
            ) from error

    def _write(self, run: SpilledRun, address: int) -> None:
        for index in run.written:
            slot, stride = run.pages[index] - self.first, run.stride
            source, place = address + index * stride, self._place(run, slot)
            if slot < self._ram_pages:
                ctypes.memmove(place, source, stride)
            else:
                assert self._file
                extent = self._file.write(source, stride, place)
                self._checksums[run.offset][slot] = extent.checksum
            self.written_bytes += stride

    def _place(self, run: SpilledRun, slot: int) -> int:
        """An address in RAM, or an offset in the file."""
        start, within = self._starts[run.offset], slot * run.stride
        if slot < self._ram_pages:
            return self._ram.address + start * self._ram_pages + within
        return start * self.count + within


def _strides(layout: PageLayout) -> dict[int, int]:
    return {offset: round_up(size or 1, weight.ALIGNMENT) for offset, size in layout.sizes.items()}


def _run_pages(stride: int) -> int:
    return max(1, weight.SLAB_BYTES // 2 // (SEGMENT_PAGES * stride)) * SEGMENT_PAGES


def spill_ring_bytes(layout: PageLayout, slots: int) -> int:
    return footprint(slots * max(size * _run_pages(size) for size in _strides(layout).values()))


def staging_bytes(layout: PageLayout) -> int:
    return layout.page_bytes + max(_strides(layout).values())
