"""The prefix cache: who holds each KV page, and which pages can be found again by their content."""

from collections import Counter, OrderedDict

from outsize.memory.kv_store import KVStore


class PrefixCache:
    """Reference counts for a store's pages, and an index of them by key.

    A page that nobody holds stays in the index, as an idle page, until its room is wanted.
    """

    def __init__(self, store: KVStore) -> None:
        self.prompt_tokens = Counter[str]()  # Those "asked" for, and by where they were found.
        self._store, self._withheld = store, 0
        self._pages: dict[int, int] = {}
        self._keys: dict[int, list[int]] = {}
        self._holders = Counter[int]()
        self._idle = [OrderedDict[int, None]() for _ in store.tiers]  # Least recently used first.

    def __contains__(self, key: int) -> bool:
        return key in self._pages

    @property
    def in_use(self) -> bool:
        return bool(self._holders)

    @property
    def held_pages(self) -> int:
        """In memory, as are the idle ones below."""
        return self._store.pages.used - len(self._idle[0])

    @property
    def idle_bytes(self) -> int:
        return len(self._idle[0]) * self._store.pages.layout.page_bytes

    def room(self, tier: int) -> int:
        """The pages that are free or idle."""
        pages = self._store.tiers[tier]
        return pages.count - self._withheld * (tier == 0) - pages.used + len(self._idle[tier])

    def find(self, key: int) -> int | None:
        return self._pages.get(key)

    def is_held(self, key: int) -> bool:
        return self._pages.get(key) in self._holders

    def insert(self, key: int, page: int) -> bool:
        """Offers a held page under a key. It is not taken if another page has that key."""
        if key not in self._pages:
            self._pages[key] = page
            self._keys.setdefault(page, []).append(key)
        return self._pages[key] == page

    def hold(self, key: int) -> int:
        page = self._pages[key]
        self._idle[self._store.tier_of(page)].pop(page, None)
        self._holders[page] += 1
        return page

    def allocate(self, tier: int) -> int:
        """Holds a new page, for which there must be room."""
        if self.room(tier) == len(self._idle[tier]):
            self.evict(tier)
        page = self._store.allocate(tier)
        self._holders[page] = 1
        return page

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._keys:
            self._idle[self._store.tier_of(page)][page] = None
        else:
            self._store.free(page)

    def evict(self, tier: int = 0) -> None:
        """Frees the page that has been idle longest."""
        self._free(self._idle[tier].popitem(last=False)[0])

    def evict_all(self) -> None:
        """Spilled pages too, since any of those keeps its ring in memory."""
        for tier, idle in enumerate(self._idle):
            while idle:
                self.evict(tier)

    def withhold(self, count: int) -> bool:
        """Keeps the last `count` pages in memory out of use, so that their bytes can serve others.
        It fails if one of them is held."""
        if count > self._withheld:
            last = range(self._store.pages.count)[-count:]
            if any(page in last for page in self._holders):
                return False
            for page in [page for page in self._idle[0] if page in last]:
                del self._idle[0][page]
                self._free(page)
        self._withheld = count
        return True

    def _free(self, page: int) -> None:
        for key in self._keys.pop(page):
            del self._pages[key]
        self._store.free(page)
