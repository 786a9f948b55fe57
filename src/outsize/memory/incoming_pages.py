"""KV pages that arrive from another process, a few layers at a time."""

import threading
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple

import numpy as np

from outsize.memory.kv import PageLayout

# As PageTier.views.
PartViews = Callable[[Sequence[int], bool, range], Generator[list[memoryview], None, None]]


class PagePart(NamedTuple):
    """The same bytes of several pages, with a row of `data` for each.

    Pages are named by their slots in a page table, or ~n for page n of a state, since the keys of
    one machine mean nothing on another.
    """

    slots: Sequence[int]
    start: int
    data: np.ndarray


def used_bytes(layout: PageLayout, slot: int) -> int:
    return layout.page_bytes if slot < 0 else layout.layer_bytes


class IncomingPages:
    """The pages that another replica has offered to a sequence, by slot, with their `keys`.

    The engine gives them a place with `expect`, or else will `decline`. Once `opened` is done, any
    thread may `write`, and must then `finish`. `arrival` gives the pages that came whole.
    """

    def __init__(self, layout: PageLayout, keys: Mapping[int, int], was_cached: bool) -> None:
        self.was_cached = was_cached  # Or else they are being computed for this sequence.
        self.opened, self.arrival = Future[None](), Future[set[int]]()
        self._layout, self._slots = layout, {key: slot for slot, key in keys.items()}
        self._pages, self._received = dict[int, int](), Counter[int]()
        self._lock = threading.RLock()
        self.arrival.add_done_callback(self._close)

    def __contains__(self, key: int) -> bool:
        return key in self._slots and not self.arrival.done()

    def expect(self, pages: Mapping[int, int], views: PartViews) -> None:
        """`pages` are by key."""
        self._pages, self._views = {self._slots[key]: page for key, page in pages.items()}, views

    def open(self) -> None:
        with self._lock:
            if not self.opened.done():
                self.opened.set_result(None)

    def decline(self) -> None:
        if not self._pages:
            self.arrival.cancel()

    def write(self, part: PagePart) -> None:
        rows = [row for row, slot in enumerate(part.slots) if slot in self._pages]
        pages, (_, size) = [self._pages[part.slots[row]] for row in rows], part.data.shape
        with self._lock:
            if self.arrival.done() or not rows:
                return
            sources = iter(rows)
            with closing(self._views(pages, True, range(part.start, part.start + size))) as batches:
                for view in (view for batch in batches for view in batch):
                    np.frombuffer(view, np.uint8)[:] = part.data[next(sources)]
            self._received.update({part.slots[row]: size for row in rows})

    def finish(self) -> None:
        """Whatever has not come by now is computed instead."""
        with self._lock:
            if not self.arrival.done() and self.arrival.set_running_or_notify_cancel():
                whole = (x for x in self._pages if self._received[x] == used_bytes(self._layout, x))
                self.arrival.set_result({self._pages[slot] for slot in whole})

    def _close(self, _: object) -> None:
        """Cancelling thereby waits for a write that is under way, and frees a writer that waits."""
        self.open()
