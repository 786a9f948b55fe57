"""What the backward pass asks of a trainer's memory, besides what a forward pass does."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from outsize._native import Routing
from outsize.memory.adapters import Adapter
from outsize.memory.factors import ExpertFactors, Factors
from outsize.memory.kv import KVPages
from outsize.memory.store import Store, WeightSource
from outsize.memory.weight import Slab, Weight
from outsize.memory.workspace import Allocator
from outsize.ops.layers import Linear


class GradientSlab(NamedTuple):
    """Where a slab's gradient lies, while it is being added to."""

    slab: Slab
    address: int
    fresh: bool  # Nothing was added yet, so its bytes are arbitrary.


class TrainableWeights(WeightSource, Protocol):
    """A trainer's policy for where weights and their gradients lie."""

    def trains(self, weight: Weight) -> bool: ...

    def factors(self, weight: Weight) -> Mapping[Adapter, Factors | ExpertFactors]:
        """Its own, in each adapter that is being trained. The first expert stands for all."""

    def visit(
        self,
        routing: Routing,
        kinds: Sequence[Sequence[Linear]],
        factors: Sequence[ExpertFactors],
        backwards: bool = False,
    ) -> Sequence[int]:
        """The experts to go through next, in order, for each one's matrices of those `kinds`,
        and then its block of each of the `factors`."""

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        """To be added to. `lookup` marks the gradient of an embedding's rows."""


class TrainingStore(Store):
    """A Store that also leases gradients."""

    def __init__(self, weights: TrainableWeights, workspace: Allocator, kv: KVPages) -> None:
        super().__init__(weights, workspace, kv)
        self.trains, self.factors = weights.trains, weights.factors
        self.visit, self.gradients = weights.visit, weights.gradients
