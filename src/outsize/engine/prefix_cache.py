"""Shares full KV pages among sequences that begin with the same tokens."""

import hashlib
from array import array
from collections import Counter, OrderedDict

from outsize._native import PAGE_TOKENS
from outsize.engine.request import Choice
from outsize.memory.kv import KVPages
from outsize.sizes import ceil_div


class PrefixCache:
    """A page that nobody holds stays findable, as an idle page, until its room is wanted."""

    def __init__(self, kv: KVPages) -> None:
        self._kv = kv
        self._holders: Counter[int] = Counter()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def held_pages(self) -> int:
        return len(self._holders)

    @property
    def idle_bytes(self) -> int:
        return len(self._idle) * self._kv.layout.page_bytes

    def admit(self, choice: Choice) -> bool:
        """Gives a choice pages for all its tokens, reusing known ones, if there is room."""
        known = []
        for index in range(choice.reusable // PAGE_TOKENS):
            if (page := self._pages.get(_key(choice, index))) is None:
                break
            known.append(page)
        shared = sum(page in self._holders for page in known)
        if self.held_pages + _pages_for(choice) - shared > self._kv.count:
            return False
        for page in known:
            self._idle.pop(page, None)
            self._holders[page] += 1
        choice.pages, choice.computed = known, len(known) * PAGE_TOKENS
        return self.grow(choice)

    def grow(self, choice: Choice) -> bool:
        """Adds pages for a choice's newest tokens, if there is room."""
        while len(choice.pages) < _pages_for(choice):
            if self.held_pages == self._kv.count:
                return False
            if self._kv.used == self._kv.count:
                self.evict()
            choice.pages.append(self._kv.allocate())
            self._holders[choice.pages[-1]] = 1
        return True

    def publish(self, choice: Choice, end: int) -> None:
        """Offers the pages that this step fills, up to position `end`. Others may use them in the
        same step, because attention writes the whole batch before it reads."""
        for index in range(choice.computed // PAGE_TOKENS, end // PAGE_TOKENS):
            key, page = _key(choice, index), choice.pages[index]
            if self._pages.setdefault(key, page) == page:
                self._keys[page] = key

    def release(self, choice: Choice) -> None:
        for page in reversed(choice.pages):  # So that a prefix outlives what follows it.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._kv.free(page)
        choice.pages, choice.computed = [], 0

    def evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        self._kv.free(page)


def _pages_for(choice: Choice) -> int:
    return ceil_div(len(choice.tokens), PAGE_TOKENS)


def _key(choice: Choice, index: int) -> bytes:
    """Stands for all the tokens up to the end of page `index`."""
    keys = choice.page_keys
    while len(keys) <= index:
        tokens = array("i", choice.tokens[len(keys) * PAGE_TOKENS : (len(keys) + 1) * PAGE_TOKENS])
        keys.append(hashlib.sha256((keys[-1] if keys else b"") + tokens.tobytes()).digest())
    return keys[index]
