"""Shares full KV pages among sequences that begin with the same tokens, in memory and on disk."""

import hashlib
import sys
from array import array
from collections import Counter, OrderedDict
from dataclasses import replace

from outsize._native import PAGE_TOKENS
from outsize.engine.request import Choice
from outsize.memory.disk_pages import DiskPages
from outsize.memory.kv import KVPages, PageNumbers
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.transfers import abandon
from outsize.sizes import ceil_div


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
        self._promised: dict[bytes, Choice] = {}  # Pages that a running choice has yet to fill.
        self._filling: list[int] = []  # Published in this step.
        self._unwritten: set[int] = set()  # Those of them that are bound for the drive.

    @property
    def held_pages(self) -> int:
        return len(self._tiers[0].holders)

    @property
    def idle_bytes(self) -> int:
        return len(self._tiers[0].idle) * self._kv.layout.page_bytes

    def is_promised(self, choice: Choice) -> bool:
        """Whether waiting would save the choice some work."""
        index = len(self._known(choice))
        if index >= choice.reusable // PAGE_TOKENS:
            return False
        key = page_key(choice, index)
        return key in self._promised or self._pages.get(key) in self._unwritten

    def has_room(self, choice: Choice) -> bool:
        known, places = self._known(choice), range(pages_for(choice))
        return all(
            len(places[tier.places.start : tier.places.stop])
            <= tier.room + sum(page in tier.holders for page in known)
            for tier in self._tiers
        )

    def admit(self, choice: Choice, token_seconds: float) -> None:
        """Gives a choice that has room pages for all its tokens, reusing what is known."""
        known = self._hold(choice)
        self._count(choice, "asked", choice.prompt_length)
        self._count(choice, "ram", choice.computed)
        keys = [page_key(choice, i) for i in range(known, len(choice.tokens) // PAGE_TOKENS)]
        self._promised |= dict.fromkeys(keys, choice)
        if self._disk:
            # A pre-empted choice swaps back in only if that beats computing its pages again.
            slower = choice.preempted and self._disk.page_seconds > PAGE_TOKENS * token_seconds
            wanted = [] if slower else choice.pages[known : choice.reusable // PAGE_TOKENS]
            choice.restores.extend(self._disk.restore(keys, wanted))

    def adopt(self, choice: Choice, source: "PrefixCache") -> bool:
        """Takes over a decoding choice with its pages, if there is room for them in memory."""
        if pages_for(choice) > self._resident or not self.has_room(choice):
            return False
        before = replace(choice)
        known = self._hold(choice)
        for page, old in zip(choice.pages[known:], before.pages[known:], strict=False):
            self._kv.copy_in(page, source._kv, old)
        self.publish(choice, before.computed)
        choice.computed = before.computed
        source.release(before)
        return True

    def absorb(self, choice: Choice) -> None:
        """Takes in the pages that have arrived from disk."""
        while choice.restores and choice.restores[0].sound.done():
            pages, sound = choice.restores.popleft()
            tokens = sound.result() * PAGE_TOKENS
            self.publish(choice, choice.computed + tokens)
            choice.computed += tokens
            self._count(choice, "disk", tokens)
            if sound.result() < pages:
                _stop_restoring(choice)

    def grow(self, choice: Choice, guessed: int = 0) -> bool:
        """Adds pages for a choice's newest tokens, and any guessed ones, if there is room."""
        while len(choice.pages) < ceil_div(len(choice.tokens) + guessed, PAGE_TOKENS):
            if not (tier := self._tier(len(choice.pages))).room:
                return False
            choice.pages.append(self._allocate(tier))
        return True

    def trim(self, choice: Choice) -> None:
        """Frees the pages that only wrong guesses needed."""
        while len(choice.pages) > pages_for(choice):
            page, tier = choice.pages.pop(), self._tier(len(choice.pages))
            del tier.holders[page]
            tier.pages.free(page)

    @property
    def free_pages(self) -> int:
        return min(tier.room for tier in self._tiers)

    def longest_chunk(self, choice: Choice) -> int:
        return choice.left

    def begin_step(self, choice: Choice, end: int) -> None:
        self.publish(choice, end)

    def publish(self, choice: Choice, end: int) -> None:
        """Offers the pages that this step fills, up to position `end`. Others may use those in
        memory in the same step, because attention writes the whole batch before it reads."""
        for index in range(choice.computed // PAGE_TOKENS, end // PAGE_TOKENS):
            key, page = page_key(choice, index), choice.pages[index]
            self._promised.pop(key, None)
            if self._pages.setdefault(key, page) == page:
                self._keys[page] = key
                if not choice.restores:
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

    def release(self, choice: Choice) -> None:
        _stop_restoring(choice)
        for key in choice.page_keys[choice.computed // PAGE_TOKENS :]:
            if self._promised.get(key) is choice:
                del self._promised[key]
        while choice.pages:  # From the end, so that a prefix outlives what follows it.
            self._drop(self._tier(len(choice.pages) - 1), choice.pages.pop())
        if self._disk:
            self._disk.refresh(choice.page_keys)
        choice.computed = 0

    def evict(self) -> None:
        """The page in memory that has been idle longest."""
        self._evict(self._tiers[0])

    def _hold(self, choice: Choice) -> int:
        """Gives it pages, and says how many are known."""
        known = self._known(choice)
        for place, page in enumerate(known):
            self._tier(place).hold(page)
        choice.pages, choice.computed = list(known), len(known) * PAGE_TOKENS
        self.grow(choice)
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

    def _known(self, choice: Choice) -> list[int]:
        known = []
        for index in range(choice.reusable // PAGE_TOKENS):
            if (
                page := self._pages.get(page_key(choice, index))
            ) is None or page in self._unwritten:
                break
            known.append(page)
        return known

    def _count(self, choice: Choice, tier: str, tokens: int) -> None:
        if choice.output.index == 0 and not choice.preempted:
            self.prompt_tokens[tier] += tokens
            choice.request.result.num_cached_tokens += tokens * (tier != "asked")


def _stop_restoring(choice: Choice) -> None:
    while choice.restores:
        abandon(choice.restores.pop().sound)


def pages_for(choice: Choice) -> int:
    return ceil_div(len(choice.tokens), PAGE_TOKENS)


def page_key(choice: Choice, index: int) -> bytes:
    """Stands for the weights, the adapter, and all the tokens up to the end of page `index`."""
    keys = choice.page_keys
    while len(keys) <= index:
        tokens = array("i", choice.tokens[len(keys) * PAGE_TOKENS : (len(keys) + 1) * PAGE_TOKENS])
        before = keys[-1] if keys else choice.request.identity
        keys.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return keys[index]
