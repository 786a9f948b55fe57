"""The memory that a pass over a model uses."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from outsize.memory.adapters import Adapter, AdapterPool
from outsize.memory.experts import ExpertCache
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.row_readers import RowReader
from outsize.memory.weight import Slab, Weight
from outsize.memory.workspace import Allocator


class Run(NamedTuple):
    """Consecutive slabs of one weight, at addresses that are good until the next run."""

    first_row: int
    rows: int
    addresses: list[int]


class WeightSource(Protocol):
    """A policy for where weights lie: the `WeightCache` of inference, or a trainer's."""

    @property
    def experts(self) -> ExpertCache | None:
        """None where experts are leased like any other weight."""

    @property
    def arrangement(self) -> Hashable | None:
        """Stands for where a pass finds its weights. None if such a pass cannot be replayed."""

    def lease(self, weight: Weight) -> Iterable[Run]:
        """All of a weight's rows, in order. A Sequence stays good for the whole step."""

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        """For lookups. Each address is good until the next is asked for."""

    def row_reader(self, parts: Sequence[Weight]) -> RowReader:
        """For a table that stays on the drive."""

    def vector(self, weight: Weight) -> int:
        """The address of a weight that is always in memory."""


class Store:
    """What operations lease from: weights, activations, KV pages and adapters, all in one tier.

    It owns nothing, so two may share parts: a draft model's has the model's KV pages.
    """

    def __init__(
        self,
        weights: WeightSource,
        workspace: Allocator,
        kv: KVPages,
        spilled: SpilledPages | None = None,
        adapters: AdapterPool | None = None,
    ) -> None:
        self.weights, self.workspace, self.kv, self.spilled = weights, workspace, kv, spilled
        self.experts, self.adapters = weights.experts, adapters
        self.lease, self.lease_out_of_turn = weights.lease, weights.lease_out_of_turn
        self.vector = weights.vector
        self.lookups: dict[Hashable, Any] = {}  # By table, the rows that a pass has requested.

    @property
    def arrangement(self) -> Hashable | None:
        return self.weights.arrangement

    def adapter_address(self, adapter: Adapter) -> int:
        """What the offsets of its updates count from."""
        return self.adapters.address(adapter) if self.adapters and adapter.size else 0
