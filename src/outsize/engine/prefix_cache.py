"""Shares full KV pages among sequences that begin with the same tokens, in memory and on disk."""

import hashlib
import sys
from array import array
from collections import Counter, OrderedDict
from dataclasses import replace

from outsize._native import PAGE_TOKENS
from outsize.engine.request import SequenceState
from outsize.memory.disk_pages import DiskPages
from outsize.memory.kv import KVPages, PageNumbers
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.transfers import abandon
from outsize.system.sizes import ceil_div


class _Tier:
    """The pages in memory, or those on the drive. A sequence's `places` are of this tier."""

    def __init__(self, pages: PageNumbers, places: range) -> None:
        self.pages, self.places = pages, places
        self.holders: Counter[int] = Counter()
        self.idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def room(self) -> int:
        return self.pages.count - len(self.holders)

    def hold(self, page: int) -> None:
        self.idle.pop(page, None)
        self.holders[page] += 1


class PrefixCache:
    """A page that nobody holds stays findable, as an idle page, until its room is wanted."""

    def __init__(
        self, kv: KVPages, disk: DiskPages | None, spilled: SpilledPages | None = None
    ) -> None:
        self.prompt_tokens = Counter({"asked": 0, "ram": 0, "disk": 0})
        self._kv = kv
        self._disk = disk
        self._resident = spilled.resident_pages if spilled else sys.maxsize
        self._tiers = [_Tier(kv, range(self._resident))]
        self._tiers += [_Tier(spilled, range(self._resident, sys.maxsize))] if spilled else []
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._promised: dict[
            bytes, SequenceState
        ] = {}  # Pages that a running sequence has yet to fill.
        self._filling: list[int] = []  # Published in this step.
        self._unwritten: set[int] = set()  # Those of them that are bound for the drive.

    @property
    def held_pages(self) -> int:
        return len(self._tiers[0].holders)

    @property
    def idle_bytes(self) -> int:
        return len(self._tiers[0].idle) * self._kv.layout.page_bytes

    def is_promised(self, seq: SequenceState) -> bool:
        """Whether waiting would save the sequence some work."""
        index = len(self._known(seq))
        if index >= seq.reusable // PAGE_TOKENS:
            return False
        key = page_key(seq, index)
        return key in self._promised or self._pages.get(key) in self._unwritten

    def has_room(self, seq: SequenceState) -> bool:
        known, places = self._known(seq), range(pages_for(seq))
        return all(
            len(places[tier.places.start : tier.places.stop])
            <= tier.room + sum(page in tier.holders for page in known)
            for tier in self._tiers
        )

    def admit(self, seq: SequenceState, token_seconds: float) -> None:
        """Gives a sequence that has room pages for all its tokens, reusing what is known."""
        known = self._hold(seq)
        self._count(seq, "asked", seq.prompt_length)
        self._count(seq, "ram", seq.computed)
        keys = [page_key(seq, i) for i in range(known, len(seq.tokens) // PAGE_TOKENS)]
        self._promised |= dict.fromkeys(keys, seq)
        if self._disk:
            # A pre-empted sequence swaps back in only if that beats computing its pages again.
            slower = seq.preempted and self._disk.page_seconds > PAGE_TOKENS * token_seconds
            wanted = [] if slower else seq.pages[known : seq.reusable // PAGE_TOKENS]
            seq.restores.extend(self._disk.restore(keys, wanted))

    def adopt(self, seq: SequenceState, source: "PrefixCache") -> bool:
        """Takes over a decoding sequence with its pages, if there is room for them in memory."""
        if pages_for(seq) > self._resident or not self.has_room(seq):
            return False
        before = replace(seq)
        known = self._hold(seq)
        for page, old in zip(seq.pages[known:], before.pages[known:], strict=False):
            self._kv.copy_in(page, source._kv, old)
        self.publish(seq, before.computed)
        seq.computed = before.computed
        source.release(before)
        return True

    def absorb(self, seq: SequenceState) -> None:
        """Takes in the pages that have arrived from disk."""
        while seq.restores and seq.restores[0].sound.done():
            pages, sound = seq.restores.popleft()
            tokens = sound.result() * PAGE_TOKENS
            self.publish(seq, seq.computed + tokens)
            seq.computed += tokens
            self._count(seq, "disk", tokens)
            if sound.result() < pages:
                _stop_restoring(seq)

    def grow(self, seq: SequenceState, guessed: int = 0) -> bool:
        """Adds pages for a sequence's newest tokens, and any guessed ones, if there is room."""
        while len(seq.pages) < ceil_div(len(seq.tokens) + guessed, PAGE_TOKENS):
            if not (tier := self._tier(len(seq.pages))).room:
                return False
            seq.pages.append(self._allocate(tier))
        return True

    def trim(self, seq: SequenceState) -> None:
        """Frees the pages that only wrong guesses needed."""
        while len(seq.pages) > pages_for(seq):
            page, tier = seq.pages.pop(), self._tier(len(seq.pages))
            del tier.holders[page]
            tier.pages.free(page)

    @property
    def free_pages(self) -> int:
        return min(tier.room for tier in self._tiers)

    def longest_chunk(self, seq: SequenceState) -> int:
        return seq.left

    def begin_step(self, seq: SequenceState, end: int) -> None:
        self.publish(seq, end)

    def publish(self, seq: SequenceState, end: int) -> None:
        """Offers the pages that this step fills, up to position `end`. Others may use those in
        memory in the same step, because attention writes the whole batch before it reads."""
        for index in range(seq.computed // PAGE_TOKENS, end // PAGE_TOKENS):
            key, page = page_key(seq, index), seq.pages[index]
            self._promised.pop(key, None)
            if self._pages.setdefault(key, page) == page:
                self._keys[page] = key
                if not seq.restores:
                    self._filling.append(page)
                if index >= self._resident:
                    self._unwritten.add(page)

    def write_behind(self) -> None:
        """For when the step has filled its pages."""
        filled, self._filling = self._filling, []
        self._unwritten.clear()
        if self._disk:
            for page in filled:
                if page in self._keys:
                    self._disk.save(self._keys[page], page)
            self._disk.flush(only_if_due=any(tier.holders for tier in self._tiers))

    def release(self, seq: SequenceState) -> None:
        _stop_restoring(seq)
        for key in seq.page_keys[seq.computed // PAGE_TOKENS :]:
            if self._promised.get(key) is seq:
                del self._promised[key]
        while seq.pages:  # From the end, so that a prefix outlives what follows it.
            self._drop(self._tier(len(seq.pages) - 1), seq.pages.pop())
        if self._disk:
            self._disk.refresh(seq.page_keys)
        seq.computed = 0

    def evict(self) -> None:
        """The page in memory that has been idle longest."""
        self._evict(self._tiers[0])

    def _hold(self, seq: SequenceState) -> int:
        """Gives it pages, and says how many are known."""
        known = self._known(seq)
        for place, page in enumerate(known):
            self._tier(place).hold(page)
        seq.pages, seq.computed = list(known), len(known) * PAGE_TOKENS
        self.grow(seq)
        return len(known)

    def _allocate(self, tier: _Tier) -> int:
        if tier.pages.used == tier.pages.count:
            self._evict(tier)
        tier.hold(page := tier.pages.allocate())
        return page

    def _drop(self, tier: _Tier, page: int) -> None:
        tier.holders[page] -= 1
        if tier.holders[page]:
            return
        del tier.holders[page]
        if page in self._keys:
            tier.idle[page] = None
        else:
            tier.pages.free(page)

    def _tier(self, place: int) -> _Tier:
        return self._tiers[place >= self._resident]

    def _evict(self, tier: _Tier) -> None:
        page, _ = tier.idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        if self._disk:
            self._disk.finish_with(page)
        tier.pages.free(page)

    def _known(self, seq: SequenceState) -> list[int]:
        known = []
        for index in range(seq.reusable // PAGE_TOKENS):
            if (page := self._pages.get(page_key(seq, index))) is None or page in self._unwritten:
                break
            known.append(page)
        return known

    def _count(self, seq: SequenceState, tier: str, tokens: int) -> None:
        if seq.output.index == 0 and not seq.preempted:
            self.prompt_tokens[tier] += tokens
            seq.request.result.num_cached_tokens += tokens * (tier != "asked")


def _stop_restoring(seq: SequenceState) -> None:
    while seq.restores:
        abandon(seq.restores.pop().sound)


def pages_for(seq: SequenceState) -> int:
    return ceil_div(len(seq.tokens), PAGE_TOKENS)


def page_key(seq: SequenceState, index: int) -> bytes:
    """Stands for the weights, the adapter, and all the tokens up to the end of page `index`."""
    keys = seq.page_keys
    while len(keys) <= index:
        tokens = array("i", seq.tokens[len(keys) * PAGE_TOKENS : (len(keys) + 1) * PAGE_TOKENS])
        before = keys[-1] if keys else seq.request.identity
        keys.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return keys[index]
