"""Hands a prompt's KV pages to another replica, layer by layer while they are being computed, so
that little is left to send at the end (Patel et al., *Splitwise*, 2024)."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.engine.kv_cache_manager import KVCacheManager
from outsize.engine.request import SequenceState
from outsize.memory.incoming_pages import PagePart, used_bytes
from outsize.memory.kv import PageLayout
from outsize.memory.kv_store import KVStore
from outsize.models.model import Model
from outsize.system.sizes import MIB

PART_BYTES = 2 * MIB
TURN_BYTES = 32 * MIB  # Of pages that were cached, between two steps. More would hold streams up.


class PageExport:
    """The pages with those `keys`, by slot. Its request's sequence holds them meanwhile, and unless
    it `computes` those that are missing, that is all it does.

    `send` gets each part in the engine's thread, and then None.
    """

    def __init__(
        self, keys: Mapping[int, int], computes: bool, send: Callable[[PagePart | None], None]
    ) -> None:
        self.computes, self.may_compute = computes, False
        self._keys, self._send = keys, send
        self._sent = dict.fromkeys(keys, 0)  # The bytes of each page that has some left.
        self._is_over = False

    def before_step(self, manager: KVCacheManager) -> None:
        """Sends some of what was cached, once its sequence has been admitted."""
        if not (self.may_compute or self._is_over) and self._send_cached(manager, TURN_BYTES):
            self.may_compute = self.computes
            if not (self.computes and self._sent):
                self._end()

    def during_step(
        self, store: KVStore, model: Model, seq: SequenceState, start: int, end: int
    ) -> Iterator[None]:
        """Is advanced before each block of a step that fills those positions."""
        width, table = seq.kv.groups, seq.kv.table
        slots = range(start // PAGE_TOKENS * width, end // PAGE_TOKENS * width)
        pages = {x: table[x] for x in slots if x in self._sent and not store.tier_of(table[x])}
        for ends in _finished_bytes(store.pages.layout, model):
            self._send_parts(store, pages, {slot: ends[slot % width] for slot in pages})
            yield

    def after_step(self, manager: KVCacheManager, seq: SequenceState) -> None:
        self._send_cached(manager, float("inf"))
        if seq.output.finished() or not self._sent:
            self._end()

    def abandon(self) -> None:
        """Any thread may. At most one more part is sent."""
        self._is_over = True

    def _end(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._send(None)

    def _send_cached(self, manager: KVCacheManager, most: float) -> bool:
        """Says whether that was all of them."""
        store, layout, pages = manager.store, manager.store.pages.layout, dict[int, int]()
        for slot in self._sent:
            if len(pages) * layout.page_bytes >= most:
                break
            if (page := manager.cache.find(self._keys[slot])) is not None:
                pages[slot] = page
        self._send_parts(store, pages, {slot: used_bytes(layout, slot) for slot in pages})
        for slot in pages:
            del self._sent[slot]
        return len(pages) * layout.page_bytes < most

    def _send_parts(
        self, store: KVStore, pages: Mapping[int, int], ends: Mapping[int, int]
    ) -> None:
        alike = defaultdict[range, list[int]](list)
        for slot, end in ends.items():
            if part := range(self._sent[slot], end):
                alike[part].append(slot)
                self._sent[slot] = end
        for part, slots in alike.items():
            for first in range(0, len(slots), count := max(1, PART_BYTES // len(part))):
                if self._is_over:
                    return
                own = slots[first : first + count]
                self._send(PagePart(own, part.start, _read(store, [pages[x] for x in own], part)))


def _read(store: KVStore, pages: Sequence[int], part: range) -> np.ndarray:
    data = np.empty((len(pages), len(part)), np.uint8)
    with closing(store.views(pages, False, part)) as batches:
        for row, view in enumerate(view for batch in batches for view in batch):
            data[row] = np.frombuffer(view, np.uint8)
    return data


def _finished_bytes(layout: PageLayout, model: Model) -> Iterator[list[int]]:
    """Before each block, how far the pages of each group are written for good."""
    last_use = {
        (layout.group_of[cache], layout.offsets[cache]): place
        for place, block in enumerate(model.blocks)
        for cache in block.caches
        if cache.kv_heads
    }
    for place in range(len(model.blocks)):
        yield [
            min(
                (x for x in layout.sizes if last_use.get((group, x), place) >= place),
                default=layout.layer_bytes,
            )
            for group in range(len(layout.groups.windows))
        ]
