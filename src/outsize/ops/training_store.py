"""What the backward pass asks of a trainer's memory, besides what a forward pass does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from outsize._native import Routing
from outsize.memory.kv import KVPages
from outsize.memory.store import Store, WeightSource
from outsize.memory.weight import Slab, Weight
from outsize.memory.workspace import Allocator
from outsize.ops.layers import Linear


class Factors(NamedTuple):
    """A low-rank update that is being trained: scale * up @ down. Each factor is one slab."""

    down: Weight
    up: Weight
    scale: float


class GradientSlab(NamedTuple):
    """Where a slab's gradient lies, while it is being added to."""

    slab: Slab
    address: int
    fresh: bool  # Nothing was added yet, so its bytes are arbitrary.


class TrainableWeights(WeightSource, Protocol):
    """A trainer's policy for where weights and their gradients lie."""

    def trains(self, weight: Weight) -> bool: ...

    def factors(self, weight: Weight) -> Factors | None: ...

    def visit(
        self, routing: Routing, kinds: Sequence[Sequence[Linear]], backwards: bool = False
    ) -> Sequence[int]:
        """The experts to go through next, in order, for each one's matrices of those `kinds`."""

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        """To be added to. `lookup` marks the gradient of an embedding's rows."""


class TrainingStore(Store):
    """A Store that also leases gradients."""

    def __init__(self, weights: TrainableWeights, workspace: Allocator, kv: KVPages) -> None:
        super().__init__(weights, workspace, kv)
        self.trains, self.factors = weights.trains, weights.factors
        self.visit, self.gradients = weights.visit, weights.gradients
