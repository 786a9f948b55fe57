"""A model's experts, and the cache of those in memory. csrc/expert_cache.h has its policy."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from operator import attrgetter

import numpy as np
from torch import Tensor

from outsize import _native
from outsize.memory import arena
from outsize.memory.drive import SlabSource
from outsize.memory.space import Buffer
from outsize.memory.weight import Role, Slab, Weight
from outsize.system.sizes import MIB

Expert = tuple[Weight, ...]
TOP_UP_BYTES = 32 * MIB  # Little enough that a chosen expert never waits long behind them.
_SIZE = attrgetter("size")


class Experts:
    """A model's experts, through all its layers. Each is as many consecutive weights as the first.

    Those whose slabs are all `resident` in the tier anyway need no slot, and are counted apart.
    """

    def __init__(
        self, weights: Sequence[Weight], resident: Callable[[Slab], int | None] | None = None
    ) -> None:
        role = Role.EXPERT
        own = [weight for weight in weights if weight.role is role]
        self.matrices: list[Expert] = []
        self.resident: list[Expert] = []
        module = own[0].name.rsplit(".", 2)[0] if own else ""
        each = sum(weight.name.startswith(f"{module}.") for weight in own[:3]) or 1
        for expert in zip(*(own[first::each] for first in range(each)), strict=True):
            is_resident = resident and all(map(resident, _slabs(expert)))
            (self.resident if is_resident else self.matrices).append(expert)
        self.count = len(self.matrices)
        self.slot_bytes = max((sum(map(_SIZE, expert)) for expert in self.matrices), default=0)
        self.mean_uses = sum(expert[0].uses for expert in self.matrices) / max(1, self.count)
        self.total_bytes = arena.footprint(self.count * self.slot_bytes)
        self.least_bytes = arena.footprint(self.slot_bytes)

    def fitting(self, room: int) -> int:
        whole = room // arena.GRANULE * arena.GRANULE
        return min(self.count, whole // self.slot_bytes) if self.count else 0


class ExpertCache(_native.ExpertCache):
    """The experts with the best `scores`, which are moving averages of being chosen.

    A layer calls `request`, perhaps `observe`, and `prefetch` for the next layer. Then it takes
    waves of experts as they arrive. Those calls are the same whatever the routing, so they can be
    replayed.
    """

    def __init__(self, experts: Experts, source: SlabSource, buffer: Buffer) -> None:
        self._slot_bytes, self._buffer = experts.slot_bytes, buffer
        self.in_flight = max(1, TOP_UP_BYTES // max(1, experts.slot_bytes))  # For `top_up`.
        gates = [expert[0] for expert in experts.matrices + experts.resident]
        self.numbers = {gate: number for number, gate in enumerate(gates)}
        self.scores = np.zeros(len(gates), np.float32)
        self.layers: dict[Hashable, _native.ExpertLayer] = {}  # Kept for ops/expert_layers.py.
        self._experts = experts.matrices + experts.resident
        self._resident = [
            [source.resident(slab) or 0 for slab in _slabs(each)] for each in experts.resident
        ]
        self.tables: dict[Hashable, tuple[int, Tensor]] = {}  # So are these, each with `loads`.
        super().__init__(
            source.numbered(list(map(_slabs, experts.matrices))),
            [[size for w in expert for size in w.sizes] for expert in experts.matrices],
            self._resident,
            self.scores.ctypes.data,
            buffer.address,
            experts.slot_bytes,
        )

    @property
    def size(self) -> int:
        return arena.footprint(self.slots * self._slot_bytes)

    @property
    def held_bytes(self) -> int:
        """Of the slots that have an expert."""
        return int(self.held().sum()) * self._slot_bytes

    @property
    def bytes_read(self) -> int:
        return self.loads * self._slot_bytes

    def held(self) -> np.ndarray:
        """For each expert, whether it has a slot."""
        return np.fromiter(map(self.slot, range(count := len(self.scores))), bool, count)

    def addresses(self, gate: Weight) -> list[int]:
        """Of the slabs of an expert that is present. They hold until `loads` changes."""
        number, first_resident = self.numbers[gate], len(self._experts) - len(self._resident)
        if number >= first_resident:
            return self._resident[number - first_resident]
        sizes = [slab.size for slab in _slabs(self._experts[number])]
        return list(accumulate(sizes[:-1], initial=self.slot(number)))

    def find(self, slab: Slab) -> int | None:
        """Its address, if it is an expert's that is present. That holds until the next step."""
        number, offset = self._places.get(slab, (None, 0))
        if number is None or not self.is_present(number):
            return None
        return self.slot(number) + offset

    @cached_property
    def _places(self) -> dict[Slab, tuple[int, int]]:
        """Each slab's expert, and its offset from that one's slot. A resident one has no slot."""
        places: dict[Slab, tuple[int, int]] = {}
        first_resident = len(self._experts) - len(self._resident)
        for number, expert in enumerate(self._experts):
            slabs = _slabs(expert)
            offsets = list(accumulate(map(_SIZE, slabs[:-1]), initial=0))
            if number >= first_resident:
                offsets = self._resident[number - first_resident]
            places |= {slab: (number, at) for slab, at in zip(slabs, offsets, strict=True)}
        return places

    def resize(self, slots: int) -> None:
        """Between steps. The best experts stay."""
        if slots != self.slots:
            super().resize(slots)
            self._buffer.keep_first(slots * self._slot_bytes)


def _slabs(expert: Expert) -> list[Slab]:
    return [slab for weight in expert for slab in weight.slabs]
