"""A model's experts, and the cache of those in memory. csrc/expert_cache.h has its policy."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from outsize import _native
from outsize.memory import arena
from outsize.memory.drive import Slabs, SlabSource
from outsize.memory.space import Buffer
from outsize.memory.weight import Role, Slab, Weight

# Each expert's number within its layer, and the addresses of its gate's, up's and down's slabs.
Wave = list[tuple[int, Any]]  # TRANSITION: list[int]
Expert = tuple[Weight, Weight, Weight]


class Experts:
    """A model's experts, through all its layers. Each is three consecutive weights.

    Those whose slabs are all `resident` in the tier anyway need no slot, and are counted apart.
    """

    def __init__(
        self, weights: Sequence[Weight], resident: Callable[[Slab], int | None] | None = None
    ) -> None:
        role = Role.EXPERT
        own = [weight for weight in weights if weight.role is role]
        self.matrices: list[Expert] = []
        self.resident: list[Expert] = []
        for expert in zip(own[::3], own[1::3], own[2::3], strict=True):
            is_resident = resident and all(map(resident, _slabs(expert)))
            (self.resident if is_resident else self.matrices).append(expert)
        self.count = len(self.matrices)
        self.slot_bytes = max((a.size + b.size + c.size for a, b, c in self.matrices), default=0)
        self.total_bytes = arena.footprint(self.count * self.slot_bytes)
        self.least_bytes = arena.footprint(self.slot_bytes)

    def fitting(self, room: int) -> int:
        whole = room // arena.GRANULE * arena.GRANULE
        return min(self.count, whole // self.slot_bytes) if self.count else 0


class ExpertCache(_native.ExpertCache):
    """The experts with the best `scores`, which are moving averages of being chosen.

    A layer calls `request`, perhaps `observe`, and `prefetch` for the next layer. Then it takes
    waves of experts as they arrive. None of those calls depends on the routing, so all can be
    replayed.
    """

    def __init__(self, experts: Experts, source: Slabs, buffer: Buffer) -> None:
        self._experts, self._source, self._buffer = experts, source, buffer
        everyone = experts.matrices + experts.resident
        self.scores = np.zeros(len(everyone), np.float32)
        self.numbers = {gate: number for number, (gate, _, _) in enumerate(everyone)}
        self.layers: dict[Hashable, _native.ExpertLayer] = {}  # For ops/expert_layers.py.
        kind: Any = type(source) if isinstance(source, SlabSource) else SlabSource  # TRANSITION
        reads = kind.numbered(source, list(map(_slabs, experts.matrices)))
        sizes = [a.sizes + b.sizes + c.sizes for a, b, c in everyone]
        super().__init__(reads, sizes, self.scores.ctypes.data, buffer.address, experts.slot_bytes)
        self.invalidate()

    @property
    def size(self) -> int:
        return arena.footprint(self.slots * self._experts.slot_bytes)

    @property
    def bytes_read(self) -> int:
        return self.loads * self._experts.slot_bytes

    def resize(self, slots: int) -> None:
        """Between steps. The best experts stay."""
        if slots != self.slots:
            super().resize(slots)
            self._buffer.keep_first(slots * self._experts.slot_bytes)

    def invalidate(self) -> None:
        """For when the weights have changed. Drops every expert, and finds the resident anew."""
        slots = self.slots
        self.resize(0)
        self.resize(slots)
        self.layers.clear()
        source: Any = self._source  # TRANSITION
        for number, expert in enumerate(self._experts.resident, self._experts.count):
            self.set_resident(number, [source.resident(slab) for slab in _slabs(expert)])

    # TRANSITION: all that follows in this class.

    @property
    def foreseen(self) -> int:
        return self.prefetched

    def _old(self, layer: Weight, starts: Sequence[int], tokens: int = 1) -> tuple[Any, Any]:
        first, count, matrix = (
            self.numbers[layer],
            len(starts) - 1,
            _native.ExpertMatrix(0, 1, 1, 1),
        )
        (routing := _native.Routing(count, 1, False, 0, 0, 1.0)).transition(starts, tokens)
        numbers, gating = range(first, first + count), _native.Gating(1.0, 0.0)
        return _native.ExpertLayer(matrix, matrix, matrix, gating, numbers, []), routing

    def _using(self, layer: Any, used: Any) -> tuple[Any, Any]:
        if not isinstance(layer, Weight):
            return layer, used
        marks = np.zeros(max(used, default=0) + 2, int)
        marks[[expert + 1 for expert in used]] = 1
        return self._old(layer, marks.cumsum().tolist())

    def whole_layer(self, layer: Weight, count: int) -> Wave:
        return [(expert, self.slot(self.numbers[layer] + expert)) for expert in range(count)]

    def missing(self, layer: Any, used: Any) -> list[int]:
        return super().missing(*self._using(layer, used))

    def request(self, layer: Any, routing: Any, skipped: Sequence[int] = ()) -> None:
        self._layer = layer
        super().request(*self._using(layer, routing), skipped)

    def observe(self, starts: Any, tokens: Any) -> None:
        old = isinstance(tokens, int)
        super().observe(*(self._old(self._layer, starts, tokens) if old else (starts, tokens)))

    def prefetch(self, layer: Any, likely: Any) -> None:
        if not isinstance(layer, Weight) or layer in self.numbers:
            super().prefetch(*self._using(layer, likely))

    def waves(self) -> Iterator[Wave]:
        while wave := self.next_wave():
            yield [(expert, slabs[0]) for expert, slabs in wave]


def blend_scores(scores: np.ndarray, starts: Sequence[int], tokens: int) -> None:  # TRANSITION
    (routing := _native.Routing(len(scores), 1, False, 0, 0, 1.0)).transition(starts, tokens)
    routing.blend_into(scores.ctypes.data)


def _slabs(expert: Expert) -> tuple[Slab, ...]:
    gate, up, down = expert
    return gate.slabs + up.slabs + down.slabs
