"""The experts that are in memory. Unlike a dense pass, their use is skewed, so they are cached."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from outsize.memory import arena
from outsize.memory.drive import SLABS_IN_FLIGHT, Slabs
from outsize.memory.space import Buffer
from outsize.memory.transfers import abandon
from outsize.memory.weight import Role, Weight
from outsize.reporting.timeline import awaited
from outsize.system.sizes import ceil_div

SCORE_RATE = 0.04  # How much of an expert's score one token replaces.
Wave = list[tuple[int, int]]  # Each expert's number within its layer, and its address.


def blend_scores(scores: np.ndarray, starts: Sequence[int], tokens: int) -> None:
    bounds = np.array(starts)
    rate = 1 - (1 - SCORE_RATE) ** min(tokens, 16)  # A prompt says less about its reply.
    scores += rate * ((bounds[1:] - bounds[:-1]) / tokens - scores)


class Experts:
    """A model's experts, numbered through all its layers. Each is three consecutive weights."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        role = Role.EXPERT
        own = [weight for weight in weights if weight.role is role]
        self.matrices = list(zip(own[::3], own[1::3], own[2::3], strict=True))
        self.count = len(self.matrices)
        self.slot_bytes = max((a.size + b.size + c.size for a, b, c in self.matrices), default=0)
        self.total_bytes = arena.footprint(self.count * self.slot_bytes)
        self.least_bytes = arena.footprint(self.slot_bytes)

    def fitting(self, room: int) -> int:
        whole = room // arena.GRANULE * arena.GRANULE
        return min(self.count, whole // self.slot_bytes) if self.count else 0


class _Victims:
    """Finds the lowest score among the experts that may be evicted. Each group of them keeps its
    own lowest, so a search scans only the groups that have changed."""

    GROUP = 256

    def __init__(self, scores: np.ndarray) -> None:
        self._scores, self._barred = scores, np.full(len(scores), np.inf, np.float32)
        self._lowest = [(math.inf, 0)] * ceil_div(len(scores), self.GROUP)
        self._changed: set[int] = set()

    def bar(self, number: int, barred: bool = True) -> None:
        self._barred[number] = math.inf if barred else 0
        self._changed.add(number // self.GROUP)

    def rescored(self, first: int, end: int) -> None:
        self._changed.update(range(first // self.GROUP, ceil_div(end, self.GROUP)))

    def lowest(self) -> int | None:
        while self._changed:
            first = (group := self._changed.pop()) * self.GROUP
            own = slice(first, first + self.GROUP)
            place = int((scores := self._scores[own] + self._barred[own]).argmin())
            self._lowest[group] = scores.item(place), first + place
        score, number = min(self._lowest)
        return number if score < math.inf else None


class ExpertCache:
    """Keeps the experts with the best moving average of being chosen.

    A layer calls `request`, perhaps `prefetch` for the next layer, and then takes its `waves`.
    """

    def __init__(self, experts: Experts, file: Slabs, buffer: Buffer) -> None:
        self.scores = np.zeros(experts.count, np.float32)
        self.slots = self.loads = 0
        self.hits = self.foreseen = self.misses = self.bytes_read = 0
        self._experts, self._file = experts, file
        self._numbers = {matrices[0]: number for number, matrices in enumerate(experts.matrices)}
        self._arena = buffer
        self._addresses: dict[int, int] = {}
        self._free: list[int] = []
        self._arriving: dict[int, Future[None]] = {}
        self._victims = _Victims(self.scores)
        self._first = 0  # The present layer's first expert.
        self._wanted: list[int] = []
        self._expected: list[int] = []

    @property
    def size(self) -> int:
        return arena.footprint(self.slots * self._experts.slot_bytes)

    @property
    def is_whole(self) -> bool:
        return len(self._addresses) == self._experts.count and not self._arriving

    def resize(self, slots: int) -> None:
        """Between steps. The best experts stay, and move down if their slot goes."""
        if slots == self.slots:
            return
        self._unbar()
        for number in list(self._arriving):
            self._evict(number)
        while len(self._addresses) > slots and (victim := self._victims.lowest()) is not None:
            self._evict(victim)
        size, start = self._experts.slot_bytes, self._arena.address
        homes = range(start, start + slots * size, size or 1)
        self._free = sorted(set(homes) - set(self._addresses.values()), reverse=True)
        for number, address in self._addresses.items():
            if address not in homes:
                self._addresses[number] = self._free.pop()
                ctypes.memmove(self._addresses[number], address, size)
        self._arena.keep_first(slots * size)
        self.slots = slots

    def fill(self, on_read: Callable[[int], object]) -> None:
        """Loads the best experts into the free slots."""
        best = np.argsort(-self.scores, kind="stable").tolist()
        absent = [number for number in best if number not in self._addresses][: len(self._free)]
        for first in range(0, len(absent), SLABS_IN_FLIGHT):
            for number in (batch := absent[first : first + SLABS_IN_FLIGHT]):
                self._load(number)
            for number in batch:
                self._await(number)
                self._victims.bar(number, False)
                on_read(self._experts.slot_bytes)

    def whole_layer(self, layer: Weight, count: int) -> Wave:
        first = self._numbers[layer]
        return [(expert, self._addresses[first + expert]) for expert in range(count)]

    def missing(self, layer: Weight, used: Sequence[int]) -> list[int]:
        """Those that are not even on their way."""
        return [e for e in used if self._numbers[layer] + e not in self._addresses]

    def request(self, layer: Weight, used: Sequence[int]) -> None:
        """`layer` is its first weight. Starts to read whichever of `used` are missing."""
        self._unbar()
        self._first = first = self._numbers[layer]
        self._wanted = [first + expert for expert in used]
        if self.is_whole:
            self.hits += len(used)
            return
        for number in self._wanted:
            self._victims.bar(number)
            absent, coming = number not in self._addresses, number in self._arriving
            self.misses += absent
            self.foreseen += coming
            self.hits += not (absent or coming)
        self._load_all(self._wanted)

    def observe(self, starts: Sequence[int], tokens: int) -> None:
        """Takes in where each of the present layer's experts begins among the grouped rows."""
        end = self._first + len(starts) - 1
        blend_scores(self.scores[self._first : end], starts, tokens)
        self._victims.rescored(self._first, end)

    def prefetch(self, layer: Weight, likely: Sequence[int]) -> None:
        """Never at the cost of the present layer."""
        if layer in self._numbers and all(number in self._addresses for number in self._wanted):
            self._expected = [self._numbers[layer] + expert for expert in likely]
            for number in self._expected:
                self._victims.bar(number)
            self._load_all(self._expected)

    def waves(self) -> Iterator[Wave]:
        """The requested experts: those at hand first, while the others are on their way."""
        while self._wanted:
            ready = [number for number in self._wanted if self._has_arrived(number)]
            if not ready:
                self._await(next(number for number in self._wanted if number in self._arriving))
                continue
            yield [(number - self._first, self._addresses[number]) for number in ready]
            for number in ready:
                self._victims.bar(number, False)
            done = set(ready)
            self._wanted = [number for number in self._wanted if number not in done]
            self._load_all(self._wanted)

    def _unbar(self) -> None:
        for number in (*self._wanted, *self._expected):
            self._victims.bar(number, number not in self._addresses)
        self._wanted, self._expected = [], []

    def _load_all(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number not in self._addresses:
                if not self._free:
                    if (victim := self._victims.lowest()) is None:
                        return
                    self._evict(victim)
                self._load(number)

    def _load(self, number: int) -> None:
        self._addresses[number] = address = self._free.pop()
        slabs = [slab for weight in self._experts.matrices[number] for slab in weight.slabs]
        self._arriving[number] = self._file.fetch_all(slabs, address)
        self.bytes_read += self._experts.slot_bytes
        self.loads += 1

    def _has_arrived(self, number: int) -> bool:
        if number in self._arriving and self._arriving[number].done():
            self._await(number)
        return number in self._addresses and number not in self._arriving

    def _await(self, number: int) -> None:
        try:
            awaited(self._arriving[number])
        except BaseException:
            self._evict(number)
            raise
        del self._arriving[number]

    def _evict(self, number: int) -> None:
        if read := self._arriving.pop(number, None):
            abandon(read)
        self._free.append(self._addresses.pop(number))
        self._victims.bar(number)
