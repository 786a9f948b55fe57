"""What a training run asks of memory, and how that is divided."""

import math
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outsize.memory import weight
from outsize.memory.arena import footprint
from outsize.memory.pin_order import spread
from outsize.memory.swap_files import Partition, Storage
from outsize.planning.rollouts import RolloutNeeds

OPTIMISER = "optimiser"  # The name of the moments' groups.


@dataclass(frozen=True)
class ActivationPolicy:
    """The size of a pass, and where the activations lie that its backward pass reads.

    The last `kept_blocks` keep them in memory. The others `spill` them, or `recompute` them from
    their input, which they then keep or `spill`.
    """

    pass_tokens: int
    head_sixteenths: int  # Of that: the rows in a chunk of the head.
    kept_blocks: int
    spill: bool = False
    recompute: bool = False
    least_heap: int = 0  # For rollouts, which use its memory between steps.

    @property
    def head_rows(self) -> int:
        return self.pass_tokens * self.head_sixteenths // 16


class ActivationUsage(NamedTuple):
    """The bytes that activations take under a policy."""

    heap: int = 0
    prepared: int = 0
    kv: int = 0
    spilled: int = 0  # By one full pass.
    held: int = 0  # In RAM, of what a GPU spills.

    @property
    def memory(self) -> int:
        return self.heap + self.prepared + self.kv + self.held


@dataclass(frozen=True)
class StateGroup:
    """Partitions that a step uses equally often: in each pass, and in each chunk of the head."""

    name: str
    partitions: Sequence[Partition]
    required: bool = False
    reads_per_pass: int = 0
    reads_per_chunk: int = 0
    reads_per_step: int = 0
    summed: bool = False  # Written as often as read.
    updated: bool = False  # Written once a step.
    sampled: bool = False  # Read by each pass of the rollouts.
    workspace: int = 0  # The bytes of RAM that updating them takes, outside the pool.

    @cached_property
    def order(self) -> "ClaimOrder":
        return ClaimOrder(spread(self.partitions))

    def beneath(self, on_gpu: Container[Partition]) -> list["StateGroup"]:
        """As RAM sees it. What stays on the GPU passes through RAM once a step at most."""
        staying, changes = [p for p in self.partitions if p in on_gpu], self.summed or self.updated
        once = StateGroup(
            self.name, staying, self.required, reads_per_step=int(changes), updated=changes
        )
        return [once, replace(self, partitions=[p for p in self.partitions if p not in on_gpu])]


class ClaimOrder:
    """Partitions in their order of claim to memory. A search tries a million in a hundred rooms."""

    def __init__(self, partitions: list[Partition]) -> None:
        self._pieces = partitions
        self._sizes = sizes = np.array([partition.size for partition in partitions], np.int64)
        storages = np.array([partition.storage for partition in partitions], object)
        self._in_storage = {storage: sizes * (storages == storage) for storage in Storage}
        self.size, self.largest = int(sizes.sum()), int(sizes.max(initial=0))
        self.by_storage = {storage: int(own.sum()) for storage, own in self._in_storage.items()}

    def fit(self, room: int) -> tuple[list[Partition], dict[Storage, int]]:
        """Takes each that fits in what is left. Also gives the others' bytes, by storage."""
        if self.size <= room:
            return self._pieces, dict.fromkeys(Storage, 0)
        taken, left = np.arange(0), np.arange(len(self._pieces))
        while len(left := left[self._sizes[left] <= room]):
            ends = self._sizes[left].cumsum()
            count = int(ends.searchsorted(room, "right"))
            taken, left = np.concatenate([taken, left[:count]]), left[count:]
            room -= int(ends[count - 1])
        others = {
            h: self.by_storage[h] - int(own[taken].sum()) for h, own in self._in_storage.items()
        }
        return [self._pieces[place] for place in taken.tolist()], others


@dataclass(frozen=True)
class Rates:
    """A machine's speed at training one model, from its probes."""

    forward_seconds: float  # For one token, through all blocks.
    backward_seconds: float
    head_seconds: float  # For one label, both ways.
    read_bytes_per_second: float
    write_bytes_per_second: float
    bus_bytes_per_second: float = math.inf
    busy_seconds_per_byte: float = 0  # Taken from the arithmetic, for each byte that is swapped.
    fill_tokens: float = 0  # Reading a weight takes as long as multiplying it by this many tokens.

    def over_bus(self) -> "Rates":
        """For a GPU's tier, whose drive is RAM."""
        bus = self.bus_bytes_per_second
        return replace(self, read_bytes_per_second=bus, write_bytes_per_second=bus)


class StepSizes(NamedTuple):
    """The sizes of a run's steps. Slots are a sequence's tokens, rounded up to whole KV pages."""

    longest: int  # The slots of a sequence,
    largest: int  # of a step,
    first_steps: Sequence[Sequence[int]]  # and of each sequence in those steps.
    tokens: float  # These three are means.
    labels: float
    sequence_tokens: float
    rollouts: RolloutNeeds | None = None
    updates: int = 1
    scorings: float = 0  # How many more times its tokens go forwards, as through a reference.

    def shared_by(self, ranks: int) -> "StepSizes":
        first_steps = [step[::ranks] for step in self.first_steps]
        return self._replace(
            first_steps=first_steps, tokens=self.tokens / ranks, labels=self.labels / ranks
        )


@dataclass(frozen=True)
class TrainingNeeds:
    """What a run asks of memory."""

    groups: Sequence[StateGroup]
    blocks: int
    head_share: float  # The rows of logits that take as much room as one token in a block.
    least_head_rows: int
    measure: Callable[[ActivationPolicy], ActivationUsage]
    step: StepSizes
    checkpoints: bool
    inbox_bytes: int = 0  # On a GPU, for other ranks' gradients.

    @property
    def largest_partition(self) -> int:
        return max(weight.SLAB_BYTES, *(group.order.largest for group in self.groups))


@dataclass(frozen=True)
class TrainingPlan:
    """The division of RAM, or of a GPU's memory. Sizes are in bytes."""

    ram: int
    process: int
    policy: ActivationPolicy
    usage: ActivationUsage
    resident: Sequence[Partition]
    ring: int
    in_memory: Counter[str]  # Bytes, by the name of the group.
    on_disk: Counter[str]
    disk: int
    scratch: int  # The part of `disk` that is neither weights nor moments.
    passes: float  # These are for a mean step.
    read: float
    written: float
    sampled: float  # Read by the rollouts.
    rollouts: int  # Room of their own, so that less memory changes hands.
    gpu: "TrainingPlan | None" = None  # Its memory is the GPU's, and its disk is all below that.
    staging: tuple[int, int] = (0, 0)  # The number and size of the pinned buffers in `process`.

    @property
    def capacity(self) -> int:
        """The pool's."""
        return self.usage.memory + self.ring + footprint(self.in_memory.total()) + self.rollouts

    @property
    def memory(self) -> int:
        return self.process + self.capacity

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
