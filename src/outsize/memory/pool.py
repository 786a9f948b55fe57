"""The owner of one tier's bytes: those of RAM, or of a GPU."""

from collections.abc import Callable, Sequence
from typing import Protocol

from outsize.memory.space import RAM, Space

OnRead = Callable[[int], object] | None  # Is told the size of each thing that is loaded.


class PoolClient(Protocol):
    """Memory that only its owner can give up, such as KV pages, activations or gradients."""

    @property
    def size(self) -> int:
        """The bytes that it holds, or will touch once the pool has settled."""


class Evictable(Protocol):
    """Memory that the pool may take back, because its content can be read or made again."""

    least_bytes: int  # To be of any use.
    total_bytes: int  # To hold all that it could.

    def evict(self, room: int) -> None:
        """Hands back whatever exceeds `room`, which may be less than `least_bytes`."""

    def fill(self, room: int, on_read: OnRead) -> None:
        """Gets ready for use. It follows `evict`, with the same `room`."""


class Pool:
    """A memory budget that models, drafts and trainers share. They take turns, in one thread.

    Clients take what they need. The caches that are about to be used get the rest, and idle ones
    keep what is then left, most recently used first. An idle cache that has been given a weight
    keeps its share even against those in use.

    Buffers in a `space` that cannot shrink, such as a GPU's, hold all their memory from the start.
    There everyone keeps the room that it was admitted with.
    """

    def __init__(self, capacity: int, space: Space = RAM) -> None:
        self.capacity, self.space = capacity, space
        self.is_shared = False  # By several models, whose weights then come and go.
        self._weights: dict[Evictable, float] = {}
        self._clients: list[PoolClient] = []
        self._rooms: dict[Evictable, int] = {}  # Most recently used first.
        self._reserved: dict[PoolClient | Evictable, int] = {}
        self._settled: tuple[int, Sequence[Evictable]] | None = None
        self._first: list[Evictable] = []  # These two are in use beside whichever others are.
        self._last: list[Evictable] = []

    def add_client(self, client: PoolClient, limit: int) -> None:
        """`limit` is the most that it will hold."""
        if self.space.shrinks:
            self._clients.append(client)
        else:
            self._reserved[client] = limit

    def add_cache(self, cache: Evictable) -> tuple[int, int]:
        """Gives the least and the most room that the cache will be used with."""
        if self.space.shrinks:
            self._rooms[cache] = 0
            return cache.least_bytes, min(cache.total_bytes, self.capacity)
        self._reserved[cache] = room = min(cache.total_bytes, self._room())
        return room, room

    def keep_in_use(self, cache: Evictable, first: bool = False) -> None:
        """Until `let_idle`, it joins the caches of every call, with the first claim or the last."""
        (self._first if first else self._last).append(cache)

    def let_idle(self, cache: PoolClient | Evictable) -> None:
        self._first, self._last = (
            [x for x in own if x is not cache] for own in (self._first, self._last)
        )

    def weigh(self, cache: Evictable, weight: float) -> None:
        """Sets its claim while it is idle. The caches in use have 1 together."""
        if cache in self._rooms and self._weights.get(cache, 0) != weight:
            self._weights[cache], self._settled = weight, None

    def remove(self, member: PoolClient | Evictable) -> None:
        """For a client or a cache that has handed its memory back for good."""
        self._clients = [client for client in self._clients if client is not member]
        self._rooms = {cache: room for cache, room in self._rooms.items() if cache is not member}
        self._weights = {cache: x for cache, x in self._weights.items() if cache is not member}
        self._reserved.pop(member, None)
        self.let_idle(member)
        self._settled = None

    def shortfall(self, caches: Sequence[Evictable], growth: int = 0) -> int:
        """The memory missing for `caches` to be whole, once clients have grown by `growth`.
        It is negative if there is some spare."""
        caches = self._in_use(caches)
        return sum(each.total_bytes for each in caches if each in self._rooms) - self._room(growth)

    def spare(self, caches: Sequence[Evictable], growth: int = 0) -> int:
        """The memory left over if `caches` had their least, once clients have grown by `growth`."""
        caches = self._in_use(caches)
        return self._room(growth) - sum(each.least_bytes for each in caches if each in self._rooms)

    def settle(self, caches: Sequence[Evictable], on_read: OnRead = None) -> None:
        """Makes room for what the clients now ask, and fills `caches`, of which the first have the
        best claim. Memory is handed back before any is touched, so the budget holds throughout."""
        if (asked := (self._room(), self._in_use(caches))) == self._settled:  # As for most steps.
            return
        self._settled = None
        self._rooms = rooms = self._divide(caches)
        for cache, room in rooms.items():
            cache.evict(room)
        for cache in self._in_use(caches):
            cache.fill(rooms[cache] if cache in rooms else self._reserved[cache], on_read)
        self._settled = asked

    def invalidate(self, cache: Evictable) -> None:
        """Empties a cache, so that it is filled afresh before its next use."""
        self._settled = None
        cache.evict(0)

    def _in_use(self, caches: Sequence[Evictable]) -> tuple[Evictable, ...]:
        return (*self._first, *caches, *self._last)

    def _room(self, growth: int = 0) -> int:
        """For the caches. A reservation covers its client's growth."""
        if not self.space.shrinks:
            return self.capacity - sum(self._reserved.values())
        return self.capacity - growth - sum([client.size for client in self._clients])

    def _divide(self, caches: Sequence[Evictable]) -> dict[Evictable, int]:
        spare = self.spare(caches)
        assert spare >= 0, "clients hold more than their plans allow"
        in_use = [cache for cache in self._in_use(caches) if cache in self._rooms]
        rooms, kept = {}, self._kept(in_use, spare)
        spare -= sum(kept.values())
        for cache in in_use:
            rooms[cache] = min(cache.total_bytes, cache.least_bytes + spare)
            spare -= rooms[cache] - cache.least_bytes
        for idle, room in self._rooms.items():
            if idle not in rooms:
                spare += kept.get(idle, 0)
                rooms[idle] = min(room, spare)
                spare -= rooms[idle]
        return rooms

    def _kept(self, in_use: Sequence[Evictable], spare: int) -> dict[Evictable, int]:
        """What each idle cache with a weight may keep. Less than its least would be of no use."""
        idle = [x for x, weight in self._weights.items() if weight and x not in in_use]
        wants = [sum(x.total_bytes for x in in_use), *(self._rooms[x] for x in idle)]
        total, kept = spare + sum(x.least_bytes for x in in_use), {}
        _, *shares = fair_shares(total, wants, [1, *(self._weights[x] for x in idle)])
        for cache, share in zip(idle, shares, strict=True):
            if (share := min(share, spare)) >= cache.least_bytes:
                kept[cache], spare = share, spare - share
        return kept


def fair_shares(total: int, wants: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Weighted max-min fairness: those who want less than their share leave the rest to others."""
    shares, left = [0] * len(wants), sorted(range(len(wants)), key=lambda n: wants[n] / weights[n])
    for turn, place in enumerate(left):
        part = weights[place] / sum(weights[n] for n in left[turn:])
        shares[place] = min(wants[place], int(total * part))
        total -= shares[place]
    return shares
