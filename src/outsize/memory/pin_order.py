"""Which weights stay in memory when not all can. The planner and the pool both go by this."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import TypeVar

import numpy as np

from outsize.memory.arena import footprint
from outsize.memory.experts import Experts
from outsize.memory.weight import Role, Slab, Weight

_GOLDEN_RATIO = 0.6180339887498949
_SCANNED = Role.PROJECTION, Role.LATENT, Role.HEAD
_Item = TypeVar("_Item")


def scan_order(weights: Sequence[Weight]) -> list[Slab]:
    """The slabs of the matrices that every pass reads whole, in their order of use. A loop's come
    once for each time round."""
    runs = groupby((w for w in weights if w.role in _SCANNED), lambda weight: weight.uses)
    return [slab for uses, run in runs for slab in _slabs(list(run), *_SCANNED) * uses]


def spread(items: Sequence[_Item]) -> list[_Item]:
    """In an order whose every prefix is spread evenly over the given one."""
    turns = np.argsort(np.arange(len(items)) * _GOLDEN_RATIO % 1, kind="stable")
    return [items[turn] for turn in turns.tolist()]


class PinOrder:
    """Slabs by their claim to memory. Those pinned are always the first ones, packed together.

    A pass is a cyclic scan, so a cache that evicts by recency would never hit. Instead any prefix
    of this order is spread evenly over the pass, and the drive works while pinned slabs compute.
    Experts get the room that is left, and come before an embedding that is only looked up.
    A table claims nothing. A loop's slabs come first, since each saves several reads.

    `resident` gives the address of any slab that its owner, such as a trainer, keeps in this tier
    for good. Those are used where they lie, and claim nothing.

    With `whole`, matrices are left out whole, the largest first, for a CPU that may multiply them.
    With `pins_head`, the head is always in memory, as a draft that shares it needs.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        resident: Callable[[Slab], int | None] | None = None,
        whole: bool = False,
        pins_head: bool = False,
    ) -> None:
        self.experts, others = Experts(weights, resident), (Role.EXPERT, Role.TABLE)
        self.dense = dense = [weight for weight in weights if weight.role not in others]
        slabs = (slab for weight in dense for slab in weight.slabs)
        self.held = {slab: at for slab in slabs if (at := resident(slab))} if resident else {}
        vectors, lookups = _slabs(dense, Role.VECTOR, Role.ROUTER), _slabs(dense, Role.EMBEDDING)
        uses = Counter(scan_order(dense))
        vectors, scan, lookups = (
            [slab for slab in kind if slab not in self.held] for kind in (vectors, uses, lookups)
        )
        head = set(_slabs(dense, Role.HEAD) if pins_head else ())
        order = _by_matrix(dense) if whole else spread(scan)
        self.slabs = [*vectors, *sorted(order, key=lambda x: (x not in head, -uses[x])), *lookups]
        self._traffic = [0, *accumulate(uses[slab] * slab.size for slab in self.slabs)]
        self.offsets = [0, *accumulate(slab.size for slab in self.slabs)]
        self.scanned_count = len(vectors) + len(scan)
        self.required_count = required = len(vectors) + len(head - self.held.keys())
        self.required_bytes = footprint(self.offsets[required]) + self.experts.least_bytes
        self.scanned_bytes = self.offsets[self.scanned_count]
        self.total_bytes = footprint(self.offsets[-1]) + self.experts.total_bytes
        self.slot_bytes = max((slab.size for slab in self.slabs), default=0)

    def streamed_bytes(self, pinned: int) -> int:
        """What a pass reads, if so many slabs are in memory."""
        return self._traffic[-1] - self._traffic[pinned]

    def divide(self, room: int, ring_bytes: int) -> tuple[int, int]:
        """How many slabs and experts stay in `room`. Unless all slabs do, it holds the ring too."""
        if self.total_bytes <= room:
            return len(self.slabs), self.experts.count
        assert room - ring_bytes >= self.required_bytes
        dense_room = room - ring_bytes - self.experts.least_bytes
        count = bisect_right(self.offsets, dense_room, key=footprint) - 1
        count = min(count, self.scanned_count) if self.experts.count else count
        ring_bytes *= count < len(self.slabs)
        return count, self.experts.fitting(room - ring_bytes - footprint(self.offsets[count]))


def _by_matrix(weights: Sequence[Weight]) -> list[Slab]:
    """Each matrix on the CPU costs a round trip, so they should be few."""
    projections = spread([weight for weight in weights if weight.role is Role.PROJECTION])
    projections.sort(key=lambda weight: weight.parameters)
    first = _slabs(weights, Role.LATENT) + _slabs(weights, Role.HEAD)
    return first + _slabs(projections, Role.PROJECTION)


def _slabs(weights: Sequence[Weight], *roles: Role) -> list[Slab]:
    return [slab for weight in weights if weight.role in roles for slab in weight.slabs]
