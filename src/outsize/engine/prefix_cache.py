"""The prefix cache: who holds each KV page, and which pages can be found again by their content."""

from collections import Counter, OrderedDict

from outsize.memory.kv_store import KVStore


class PrefixCache:
    """Reference counts for a store's pages, and an index of them by key.

    A page that nobody holds stays in the index, as an idle page, until its room is wanted.
    """

    def __init__(self, store: KVStore) -> None:
        self.prompt_tokens = Counter[str]()  # Those "asked" for, and found in "ram" or on "disk".
        self._store = store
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
        return self._store.pages.count - self.room(0)

    @property
    def idle_bytes(self) -> int:
        return len(self._idle[0]) * self._store.pages.layout.page_bytes

    def room(self, tier: int) -> int:
        """The pages that are free or idle."""
        pages = self._store.tiers[tier]
        return pages.count - pages.used + len(self._idle[tier])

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
        if (pages := self._store.tiers[tier]).used == pages.count:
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
        page, _ = self._idle[tier].popitem(last=False)
        for key in self._keys.pop(page):
            del self._pages[key]
        self._store.free(page)
