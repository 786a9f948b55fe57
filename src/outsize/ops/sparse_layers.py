"""The parts of a model that the operations of sparse attention take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from outsize.kernels.sparse_types import PoolShape, ring_slots
from outsize.memory.kv import EntryCache, KVCache
from outsize.memory.weight import Weight


@dataclass(frozen=True, eq=False)
class Latest:
    """A sequence's last `reach` rows, which its state keeps in fp32."""

    reach: int
    columns: int

    @cached_property
    def cache(self) -> KVCache:
        return KVCache(0, 0, state_floats=ring_slots(self.reach) * self.columns)


@dataclass(frozen=True, eq=False)
class Pooling:
    """Makes an entry of each group of tokens."""

    shape: PoolShape
    bias: Weight | None = None  # Of the gates: a row for each place in a group.

    @property
    def weights(self) -> Sequence[Weight | None]:
        return [self.bias]

    @cached_property
    def inputs(self) -> Latest:
        return Latest(self.shape.reach, self.shape.columns)


class Index(NamedTuple):
    """An indexer's keys, and how many of them a token chooses."""

    cache: EntryCache
    top_k: int
    tail: bool = False  # Whether the group that is not yet whole is chosen too.

    @property
    def columns(self) -> int:
        return self.top_k + self.tail


class SparseHeads(NamedTuple):
    """Heads that attend to a cache of entries, or to a window, or to both under one softmax."""

    scale: float
    cache: EntryCache | None
    span: int = 1  # The consecutive entries that a choice stands for.
    window: Latest | None = None
    sinks: Weight | None = None

    @property
    def weights(self) -> Sequence[Weight | None]:
        return [self.sinks]
