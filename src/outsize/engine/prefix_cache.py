"""Shares full KV pages among sequences that begin with the same tokens, in memory and on disk."""

import hashlib
from array import array
from collections import Counter, OrderedDict

from outsize._native import PAGE_TOKENS
from outsize.engine.request import Choice
from outsize.memory.disk_pages import DiskPages
from outsize.memory.kv import KVPages
from outsize.memory.transfers import abandon
from outsize.sizes import ceil_div


class PrefixCache:
    """A page that nobody holds stays findable, as an idle page, until its room is wanted."""

    def __init__(self, kv: KVPages, disk: DiskPages | None) -> None:
        self.prompt_tokens = Counter({"asked": 0, "ram": 0, "disk": 0})
        self._kv = kv
        self._disk = disk
        self._holders: Counter[int] = Counter()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._promised: dict[bytes, Choice] = {}  # Pages that a running choice has yet to fill.
        self._filling: list[int] = []  # Published in this step.

    @property
    def held_pages(self) -> int:
        return len(self._holders)

    @property
    def idle_bytes(self) -> int:
        return len(self._idle) * self._kv.layout.page_bytes

    def is_promised(self, choice: Choice) -> bool:
        """Whether waiting would save the choice some work."""
        index = len(self._known(choice))
        return index < choice.reusable // PAGE_TOKENS and _key(choice, index) in self._promised

    def has_room(self, choice: Choice) -> bool:
        shared = sum(page in self._holders for page in self._known(choice))
        return self.held_pages + _pages_for(choice) - shared <= self._kv.count

    def admit(self, choice: Choice, token_seconds: float) -> None:
        """Gives a choice that has room pages for all its tokens, reusing what is known."""
        known = self._known(choice)
        for page in known:
            self._idle.pop(page, None)
            self._holders[page] += 1
        choice.pages, choice.computed = list(known), len(known) * PAGE_TOKENS
        self.grow(choice)
        self._count(choice, "asked", choice.prompt_length)
        self._count(choice, "ram", choice.computed)
        keys = [_key(choice, i) for i in range(len(known), len(choice.tokens) // PAGE_TOKENS)]
        self._promised |= dict.fromkeys(keys, choice)
        if self._disk:
            # A pre-empted choice swaps back in only if that beats computing its pages again.
            slower = choice.preempted and self._disk.page_seconds > PAGE_TOKENS * token_seconds
            wanted = [] if slower else choice.pages[len(known) : choice.reusable // PAGE_TOKENS]
            choice.restores.extend(self._disk.restore(keys, wanted))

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
            if self.held_pages == self._kv.count:
                return False
            if self._kv.used == self._kv.count:
                self.evict()
            choice.pages.append(self._kv.allocate())
            self._holders[choice.pages[-1]] = 1
        return True

    def trim(self, choice: Choice) -> None:
        """Frees the pages that only wrong guesses needed."""
        while len(choice.pages) > _pages_for(choice):
            del self._holders[choice.pages[-1]]
            self._kv.free(choice.pages.pop())

    @property
    def free_pages(self) -> int:
        return self._kv.count - self.held_pages

    def publish(self, choice: Choice, end: int) -> None:
        """Offers the pages that this step fills, up to position `end`. Others may use them in the
        same step, because attention writes the whole batch before it reads."""
        for index in range(choice.computed // PAGE_TOKENS, end // PAGE_TOKENS):
            key, page = _key(choice, index), choice.pages[index]
            self._promised.pop(key, None)
            if self._pages.setdefault(key, page) == page:
                self._keys[page] = key
                if not choice.restores:
                    self._filling.append(page)

    def write_behind(self) -> None:
        """For when the step has filled its pages."""
        filled, self._filling = self._filling, []
        if self._disk:
            for page in filled:
                if page in self._keys:
                    self._disk.save(self._keys[page], page)
            self._disk.flush(only_if_due=bool(self._holders))

    def release(self, choice: Choice) -> None:
        _stop_restoring(choice)
        for key in choice.page_keys[choice.computed // PAGE_TOKENS :]:
            if self._promised.get(key) is choice:
                del self._promised[key]
        for page in reversed(choice.pages):  # So that a prefix outlives what follows it.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._kv.free(page)
        if self._disk:
            self._disk.refresh(choice.page_keys)
        choice.pages, choice.computed = [], 0

    def evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        if self._disk:
            self._disk.finish_with(page)
        self._kv.free(page)

    def _known(self, choice: Choice) -> list[int]:
        known = []
        for index in range(choice.reusable // PAGE_TOKENS):
            if (page := self._pages.get(_key(choice, index))) is None:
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


def _pages_for(choice: Choice) -> int:
    return ceil_div(len(choice.tokens), PAGE_TOKENS)


def _key(choice: Choice, index: int) -> bytes:
    """Stands for the weights, the adapter, and all the tokens up to the end of page `index`."""
    keys = choice.page_keys
    while len(keys) <= index:
        tokens = array("i", choice.tokens[len(keys) * PAGE_TOKENS : (len(keys) + 1) * PAGE_TOKENS])
        before = keys[-1] if keys else choice.request.identity
        keys.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return keys[index]
