"""What the native operations ask of whoever holds the memory."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from outsize._native import Routing
from outsize.memory.adapters import Adapter
from outsize.memory.experts import ExpertCache
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.store import Run
from outsize.memory.weight import Slab, Weight
from outsize.ops.interface import Linear
from outsize.ops.training_store import Factors, GradientSlab, Mover

__all__ = ["Factors", "GradientSlab", "Holdings", "Mover", "Room", "TrainedHoldings"]


class Room(Protocol):
    def take(self, rows: int, columns: int) -> Tensor: ...

    def borrow(self, rows: int, columns: int) -> Tensor:
        """Good until the next `take`."""

    def scratch(self, size: int) -> int: ...

    def rest(self) -> Tensor | None:
        """On a device, floats that are free until the next `take`."""


class Holdings(Protocol):
    @property
    def workspace(self) -> Room: ...

    @property
    def kv(self) -> KVPages: ...

    @property
    def spilled(self) -> SpilledPages | None: ...

    @property
    def experts(self) -> ExpertCache | None:
        """None where experts are leased like any other weight."""

    @property
    def arrangement(self) -> Hashable | None:
        """Stands for the addresses of all that a pass multiplies by. None if any can move in it."""

    def lease(self, weight: Weight) -> Iterable[Run]:
        """All of a weight's rows, in order. A Sequence stays good for the whole step."""

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        """Each address is good until the next is asked for."""

    def vector(self, weight: Weight) -> int:
        """The address of a weight that is always in memory."""

    def adapter_address(self, adapter: Adapter) -> int: ...


class TrainedHoldings(Holdings, Protocol):
    def trains(self, weight: Weight) -> bool: ...

    def factors(self, weight: Weight) -> Factors | None: ...

    def visit(
        self, routing: Routing, kinds: Sequence[Sequence[Linear]], backwards: bool = False
    ) -> Sequence[int]:
        """The experts to go through next, in order, for each one's matrices of those `kinds`."""

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        """To be added to. `lookup` marks the gradient of an embedding's rows."""
