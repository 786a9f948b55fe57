"""What a training run asks of memory, and how that is divided."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outsize.memory.pieces import Home, Piece
from outsize.memory.pin_order import spread
from outsize.planning.sampling import Sampling

OPTIMISER = "optimiser"  # The name of the moments' groups.


@dataclass(frozen=True)
class ActivationPolicy:
    """The last `kept_blocks` keep what their backward pass reads in memory. The others `spill`
    it, or `recompute` it from their input, which they then keep or `spill`."""

    pass_tokens: int
    head_sixteenths: int  # Of that: the rows in a chunk of the head.
    kept_blocks: int
    spill: bool = False
    recompute: bool = False
    lent: int = 0  # The least size of the heap, which rollouts use between steps.

    @property
    def head_rows(self) -> int:
        return self.pass_tokens * self.head_sixteenths // 16


class Usage(NamedTuple):
    heap: int
    prepared: int
    kv: int
    spilled: int  # By one full pass.
    held: int = 0  # In RAM, of what a GPU spills.

    @property
    def memory(self) -> int:
        return self.heap + self.prepared + self.kv + self.held


@dataclass(frozen=True)
class StateGroup:
    """Pieces that a step uses equally often: in each pass, and in each chunk of the head."""

    name: str
    pieces: Sequence[Piece]
    required: bool = False
    reads_per_pass: int = 0
    reads_per_chunk: int = 0
    reads_per_step: int = 0
    summed: bool = False  # Written as often as read.
    updated: bool = False  # Written once a step.
    sampled: bool = False  # Read by each pass of the rollouts.

    @cached_property
    def queue(self) -> "Queue":
        return Queue(spread(self.pieces))


class Queue:
    """Pieces in their order of claim to memory. A search tries a million in a hundred rooms."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self._sizes = sizes = np.array([piece.size for piece in pieces], np.int64)
        homes = np.array([piece.home for piece in pieces], object)
        self._at_home = {home: sizes * (homes == home) for home in Home}
        self.size, self.largest = int(sizes.sum()), int(sizes.max(initial=0))
        self.by_home = {home: int(own.sum()) for home, own in self._at_home.items()}

    def fit(self, room: int) -> tuple[list[Piece], dict[Home, int]]:
        """Takes each piece that fits in what is left. Also gives the others' bytes, by home."""
        if self.size <= room:
            return self._pieces, dict.fromkeys(Home, 0)
        taken, left = np.arange(0), np.arange(len(self._pieces))
        while len(left := left[self._sizes[left] <= room]):
            ends = self._sizes[left].cumsum()
            count = int(ends.searchsorted(room, "right"))
            taken, left = np.concatenate([taken, left[:count]]), left[count:]
            room -= int(ends[count - 1])
        others = {h: self.by_home[h] - int(own[taken].sum()) for h, own in self._at_home.items()}
        return [self._pieces[place] for place in taken.tolist()], others


@dataclass(frozen=True)
class Rates:
    forward_seconds: float  # For one token, through all blocks.
    backward_seconds: float
    head_seconds: float  # For one label, both ways.
    read_bytes_per_second: float
    write_bytes_per_second: float
    bus_bytes_per_second: float = math.inf


@dataclass(frozen=True)
class TrainingNeeds:
    groups: Sequence[StateGroup]
    blocks: int
    head_share: float  # The rows of logits that take as much room as one token in a block.
    measure: Callable[[ActivationPolicy], Usage]
    longest: int  # These count slots: each sequence's tokens, rounded up to whole pages.
    largest_step: int
    first_steps: Sequence[Sequence[int]]  # The slots of their sequences.
    step_tokens: float  # These two are means.
    step_labels: float
    checkpoints: bool
    least_head_rows: int = 1
    sampling: Sampling | None = None
    updates: int = 1  # In a step.


@dataclass(frozen=True)
class TrainingPlan:
    ram: int
    process: int
    policy: ActivationPolicy
    usage: Usage
    resident: Sequence[Piece]
    ring: int
    in_memory: Counter[str]  # Bytes, by the name of the group.
    on_disk: Counter[str]
    disk: int
    scratch: int  # The part of `disk` that is neither weights nor moments.
    passes: float  # These are for a mean step.
    read: float
    written: float
    sampled: float  # Read by the rollouts.
    gpu: "TrainingPlan | None" = None  # Its memory is the GPU's, and its disk is all below that.
    staging: int = 0  # The pinned part of `process`.

    @property
    def memory(self) -> int:
        return self.process + self.usage.memory + self.ring + self.in_memory.total()

    @property
    def ample_bytes(self) -> int:
        """About what would hold its state and its activations whole."""
        return self.usage.memory + self.usage.spilled + (self.in_memory + self.on_disk).total()


def describe_activations(plan: TrainingPlan, blocks: int) -> str:
    policy, near = plan.policy, "on the GPU" if plan.gpu else "in memory"
    if policy.kept_blocks == blocks:
        return f"all kept {near}"
    far = "in RAM" if plan.usage.held else "on disk"
    others = f"recomputed{f' from inputs {far}' * policy.spill}" if policy.recompute else far
    return f"{policy.kept_blocks} of {blocks} blocks' kept {near}, the others {others}"
